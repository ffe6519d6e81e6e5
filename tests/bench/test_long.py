"""The benchmarks of long contexts count and score correctly. No speed is asserted."""

import json
import random

import pytest

from paceline.bench.documents import read_documents
from paceline.bench.long_report import Step, Trial, long_report
from paceline.bench.rouge import rouge_l
from paceline.bench.timing import Decoded
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import runtime_with

VIEW = "--kv-budget", 32, "--kv-window", 16, "--refresh-interval", 5
MEETING = {
    "meeting_transcripts": [{"speaker": "Chair", "content": f"Item {number} is agreed."} for number in range(10, 40)],
    "general_query_list": [{"query": "Summarize.", "answer": "All agreed."}],
    "specific_query_list": [
        {"query": "Late?", "answer": "No.", "relevant_text_span": [["0", "1"], ["20", "25"]]},
        {"query": "Early?", "answer": "Yes.", "relevant_text_span": [["2", "3"]]},
    ],
}
TASK = {"input": "", "context": "start " + "middle " * 100 + "end", "answers": ["a", "b"], "length": 102}


@pytest.fixture
def model(tiny, tmp_path):
    return edited_copy(tiny, tmp_path / "model", max_position_embeddings=1024)


@pytest.fixture
def dataset(tmp_path):
    (tmp_path / "set").write_text(f"{json.dumps(MEETING)}\n{json.dumps(TASK)}\n")
    return tmp_path / "set"


# The values are those of Google's rouge-score 0.1.2, without stemming.
@pytest.mark.parametrize(
    ("candidate", "reference", "expected"),
    [
        ("The cat was found under the bed.", "the cat was under the bed", 92.3077),
        ("b a c a, it's 3-4", "a b c: IT is 4 a", 53.3333),
        ("", "words", 0),
    ],
)
def test_rouge(candidate, reference, expected):
    assert rouge_l(candidate, reference) == pytest.approx(expected, abs=1e-3)


def test_documents_are_cut_to_fit_and_facts_planted_by_depth(dataset, tiny):
    tokenizer = runtime_with(tiny, draft="none").input_processor.tokenizer
    meeting, task = (document.truncated(tokenizer, 260) for document in read_documents(dataset))
    assert (len(meeting.lines), [question.text for question in meeting.questions]) == (10, ["Summarize.", "Early?"])
    assert (task.lines[0][:5], len(task.lines[0]), task.lines[0][-3:]) == ("start", 260, "end")
    for document in meeting, task:
        text, facts = document.with_facts(3, random.Random(0))
        depths = [text.index(f"{fact.text[12:-1]} is {fact.references[0]}.") / len(text) for fact in facts]
        assert depths == pytest.approx([0.1, 0.45, 0.8], abs=0.1)


def test_quality_finds_no_loss_only_where_there_is_none(cli, model, dataset):
    flags = "--context", 300, "--facts", 2, "--max-tokens", 24, "--draft", "none", "--json", *VIEW
    rows = "--setting", "kv_budget=1024", "--setting", "refresh=reselect, temperature=0.5"
    document = json.loads(cli("bench", "quality", model, dataset, *flags, *rows).out)
    full, warm, covered, lossy = document["results"]["cells"]
    assert (full["setting"], warm["setting"]) == ("full", "full, temperature=0.5")
    assert (covered["drift"], covered["rouge_l_minus_full"], covered["rouge_l_against_full"]) == (
        *(0, 0),
        full["rouge_l_against_full"],
    )
    assert lossy["drift"] > 0
    assert lossy["reported_drift"] is None
    assert {"documents": 2, "summaries": 3, "planted_facts": 4}.items() <= document["settings"].items()


def test_bad_input_is_refused_before_the_model_loads(cli, dataset):
    assert "kv_bugdet" in cli("bench", "quality", "/no/model", dataset, "--setting", "kv_bugdet=1").err
    dataset.write_text(json.dumps(TASK) + "\n" + json.dumps(TASK | {"answers": []}))
    assert "line 2 of" in cli("bench", "quality", "/no/model", dataset).err


@pytest.mark.parametrize("offloads", [False, True])
def test_long_times_each_kind_of_step(cli, tmp_path, offloads):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=7, max_position_embeddings=1024)
    (tmp_path / "text").write_text(" ".join(map(str, range(400))))
    flags = ["--context", 40, "--context", 900, "--max-tokens", 20, "--repeats", 2, "--json", *VIEW]
    flags += ["--kv-offload", tmp_path, "--kv-cache-memory-bytes", 2_000_000, "--max-num-batched-tokens", 64] * offloads
    document = json.loads(cli("bench", "long", model, tmp_path / "text", *flags).out)
    cells = {(cell["context"], cell["contender"]): cell for cell in document["results"]["cells"]}
    assert len(cells) == 10
    for kind, names in ("partial", ["rectify", "reselect"]), ("refresh", ["deferred", "rectify", "reselect"]):
        assert [key for key, cell in cells.items() if cell[f"{kind}_step_seconds"]] == [(900, name) for name in names]
    assert cells[900, "plain"]["tokens_per_step"] == 1
    assert document["settings"]["alternated_every_second"] != offloads
    assert "too few" in cli("bench", "long", model, tmp_path / "text").err


def test_partial_pays_from_the_length_after_which_it_always_does():
    rates = {1000: 120, 2000: 101, 4000: 110, 8000: 150}
    trials = [Trial(context, "full", Decoded(100, 1.0)) for context in rates]
    trials += [
        Trial(context, "rectify", Decoded(rate, 1.0), [Step("partial", 0, 1)]) for context, rate in rates.items()
    ]
    assert long_report(trials, {}, []).results["pays_from"] == {"rectify": 4000}
