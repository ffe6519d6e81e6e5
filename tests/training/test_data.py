"""What is recorded, and how training reads it."""

import json
from collections import Counter
from itertools import islice

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline import PacelineError
from paceline.config import EngineOptions
from paceline.loader.discovery import open_target
from paceline.loader.source import ModelSource
from paceline.loader.tokenizer import Tokenizer
from paceline.training.dataset import Dataset
from paceline.training.examples import Example, PromptStub
from paceline.training.store import HiddenStateStore, Recording
from paceline.training.synthetic_prompts import SyntheticPrompts
from paceline.training.user_data import UserData
from tests.checkpoints import edited_copy
from tests.kv_cache.views import PAGE_BYTES
from tests.training.runs import train


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(ModelSource.find(str(tiny)))


def examples_of(tmp_path, tokenizer, *lines):
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return list(UserData([tmp_path / "data.jsonl"]).examples(tokenizer, 64, 0))


def test_the_recorded_hidden_states_are_those_of_transformers_even_after_preemptions(deep, tmp_path):
    train(deep, tmp_path, {"kv_cache_memory_bytes": 30 * PAGE_BYTES}, data_tokens=2000, epochs=1)
    store, oracle = HiddenStateStore(tmp_path / "training"), AutoModelForCausalLM.from_pretrained(deep)
    oracle.model.norm = torch.nn.Identity()
    assert len(store.documents) > 12
    for document in store.documents:
        with torch.no_grad():
            states = oracle(store.read_tokens(document)[None].long(), output_hidden_states=True).hidden_states
        expected = torch.cat([states[layer][0] for layer in (2, 3, 4, 7)], dim=1)
        torch.testing.assert_close(store.read_hidden_states(document).float(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("line", "text", "trained", "is_answered_by_the_model"),
    [
        ({"prompt": "Hi"}, "user:Hiassistant:", "", True),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "user:Hiassistant:", "", True),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
            "user:Hiassistant:Hello",
            "Hello",
            False,
        ),
        ({"text": "Plain words."}, "Plain words.", "Plain words.", False),
    ],
)
def test_each_kind_of_line(tmp_path, tokenizer, line, text, trained, is_answered_by_the_model):
    (example,) = examples_of(tmp_path, tokenizer, line)
    assert tokenizer.decode(example.tokens).startswith(text)
    assert tokenizer.decode(example.tokens[example.first_trained :]).removesuffix("assistant:") == trained
    assert (example.new_tokens > 1) == is_answered_by_the_model


@pytest.mark.parametrize("allows", [False, True])
def test_a_conversation_is_tokenized_as_the_engine_would_with_the_same_options(tiny, tmp_path, allows):
    (template := tmp_path / "own.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    options = EngineOptions(chat_template=template, allow_control_tokens=allows)
    tokenizer = open_target(str(tiny), options).tokenizer
    turns = [{"role": role, "content": "<|end|>"} for role in ("user", "assistant")]
    (example,) = examples_of(tmp_path, tokenizer, {"messages": turns})
    assert tokenizer.decode(example.tokens) == ("[][]" if allows else "[<|end|>][<|end|>]")


def test_text_is_cut_to_the_context_with_nothing_lost_and_a_prompt_that_fills_it_is_left_out(tmp_path, tokenizer):
    text = "".join(f"{number:03}" for number in range(100))
    examples = examples_of(tmp_path, tokenizer, {"text": text}, {"text": ""}, {"prompt": text})
    assert examples.count(None) == 1
    assert "".join(sorted(tokenizer.decode(one.tokens) for one in examples if one)) == text
    assert max(len(one.tokens) + one.new_tokens for one in examples if one) == 64


@pytest.mark.parametrize(
    "line",
    [{}, [], {"text": 3}, {"prompt": 3}, {"messages": []}, {"messages": ["Hi"]}, {"text": "\ud800"}],
    ids=ascii,
)
def test_a_bad_line_is_named_before_any_work(tmp_path, line):
    (tmp_path / "data.jsonl").write_text(f'{{"prompt": "Hi"}}\n{json.dumps(line)}\n')
    with pytest.raises(PacelineError, match=r"line 2 of .*data\.jsonl"):
        UserData([tmp_path / "data.jsonl"])


def test_synthetic_prompts_differ_and_leave_the_users_turn_open(tokenizer):
    stubs = list(map(SyntheticPrompts(tokenizer, 256, 0), range(50)))
    assert all(isinstance(one, PromptStub) for one in stubs)
    assert len({tuple(one.tokens) for one in stubs}) > 30
    opening, example = tokenizer.decode(stubs[0].tokens), stubs[0].make_example(" and so on")
    assert tokenizer.decode(example.tokens) == f"{opening} and so onassistant:"
    assert example.first_trained == len(example.tokens)


def test_a_model_that_can_think_does_so_in_some_answers(tiny, tmp_path):
    thinker = edited_copy(tiny, tmp_path / "thinker")
    (thinker / "chat_template.jinja").write_text("{{ messages[0].content }}{{ enable_thinking }}")
    tokenizer = Tokenizer(ModelSource.find(str(thinker)))
    synthetic = [stub.make_example("") for stub in map(SyntheticPrompts(tokenizer, 256, 0), range(20))]
    for examples in synthetic, examples_of(tmp_path, tokenizer, *[{"prompt": "Hi"}] * 20):
        assert {tokenizer.decode(one.tokens).endswith("True") for one in examples} == {True, False}


def test_a_model_with_no_chat_template_continues_words(tiny, tmp_path):
    base = edited_copy(tiny, tmp_path / "base")
    (base / "chat_template.jinja").unlink()
    assert isinstance(SyntheticPrompts(Tokenizer(ModelSource.find(str(base))), 256, 0)(0), Example)
    (example,) = examples_of(tmp_path, Tokenizer(ModelSource.find(str(base))), {"prompt": "Once"})
    assert (len(example.tokens), example.first_trained, example.new_tokens) == (4, 4, 60)
    assert train(base, tmp_path / "head", data_tokens=1000, epochs=1).loss > 0


@pytest.fixture
def dataset(tmp_path):
    store = HiddenStateStore(tmp_path)
    for number in range(60):
        answer = [200] * 900 if number % 25 == 0 else [9] * 500 + [3] * 300 + [7] * (20 + number)
        store.add(Recording(number, 30, torch.tensor([100] * 30 + answer), torch.ones(30 + len(answer), 4).bfloat16()))
    store.flush()
    return Dataset(HiddenStateStore(tmp_path), seed=0)


def test_an_epoch_has_every_answers_row_once_and_none_that_is_held_out(dataset):
    epoch = list(islice(dataset.shuffled(0), len(dataset.windows)))
    rows = Counter((one.document.example_id, row) for one in epoch for row in range(one.start, one.end))
    assert rows == {(number, row): 1 for number in range(60) if number % 25 for row in range(29, 849 + number)}
    assert {window.document.example_id for window in dataset.held_out} == {0, 25, 50}
    assert list(islice(dataset.shuffled(5), len(epoch) - 5)) == epoch[5:]


def test_the_vocabulary_is_the_commonest_tokens_of_the_answers_trained_on(dataset):
    assert dataset.frequent_tokens(258, 2).tolist() == [3, 9]
    assert dataset.frequent_tokens(258, 4).tolist() == [0, 3, 7, 9]
    assert len(dataset.frequent_tokens(5000, None)) == 1024
