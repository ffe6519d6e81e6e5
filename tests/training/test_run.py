"""`paceline train-draft`, from the command to a head that drafts."""

import json
import math
import re
import shutil
import stat
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from paceline import PacelineError
from paceline.training import collection, run, steps, store
from paceline.training.folder import claim
from paceline.training.store import HiddenStateStore
from paceline.training.trainer import Trainer
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import REAL_MODEL, endless, load, outcome
from tests.heads import open_head, write_head
from tests.models.test_eagle3 import assert_all_agree, theirs
from tests.training.runs import flags, train

LONG_TEXT = "".join(f"Line {number * 37 % 101} follows line {number % 13}.\n" for number in range(150))


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "text.txt").write_text(LONG_TEXT)
    return tmp_path / "text.txt"


def weights(folder):
    return load_file(folder / "model.safetensors")


def run_info(folder):
    return json.loads((folder / "training/run.json").read_text())


def test_one_command_makes_a_head_that_learns_and_drafts(cli, deep, tmp_path, text_file):
    result = cli("train-draft", deep, "--output", tmp_path / "head", "--data", text_file, *flags(epochs=16))
    assert (result.status, result.out) == (0, "")
    lines = re.findall(r"held-out loss ([\d.]+), (\d+)% of first draft tokens accepted", result.err)
    *_, plain_row, default_row, head_row, advice = result.err.splitlines()
    assert plain_row.split()[1:] == ["1.00", "1.00", "none"]
    assert default_row.endswith("the default: prompt lookup")
    assert head_row.endswith("prompt lookup and this head (int8)")
    assert advice.startswith(("Use the head", "Keep the default"))
    (first_loss, first_share), (last_loss, last_share) = (map(float, lines[index]) for index in (0, -1))
    assert last_loss < first_loss - 0.3
    assert last_share > first_share + 10
    drafted, plain = (
        load(deep, draft=draft, draft_tokens=8).generate(LONG_TEXT[:60], endless(60))[0]
        for draft in (tmp_path / "head", "none")
    )
    assert outcome(drafted) == outcome(plain)
    assert drafted.speculation.num_accepted_draft_tokens > 0


def test_the_published_head_is_the_one_that_was_trained_and_speculators_loads_it(
    speculators, deep, tmp_path, monkeypatch
):
    trainers, evaluate = [], Trainer.evaluate
    monkeypatch.setattr(Trainer, "evaluate", lambda self, windows: trainers.append(self) or evaluate(self, windows))
    train(deep, head := tmp_path / "head", draft_vocab_size=200, epochs=2)
    network, published = trainers[-1].network, weights(head)
    assert {name.split(".")[0] for name in published} == {"fc", "midlayer", "norm", "lm_head", "d2t", "t2d"}
    assert published["t2d"].nonzero().flatten().tolist() == open_head(head, deep).token_ids.tolist()
    torch.testing.assert_close(
        published["fc.weight"], (network.tensors["fc.weight"] * network.feature_scale).bfloat16()
    )
    assert stat.S_IMODE((head / "model.safetensors").stat().st_mode) == stat.S_IMODE(
        (head / "config.json").stat().st_mode
    )
    assert str(deep) not in (head / "config.json").read_text()
    exact = edited_copy(head, tmp_path / "exact", torch_dtype="float32")
    assert_all_agree(speculators.convert(exact, deep, tmp_path / "converted"), exact, deep)


@pytest.mark.parametrize("fatal_step", [1, 3])  # before the first step, and inside the second epoch
def test_a_run_that_is_interrupted_in_training_ends_as_if_it_was_not(deep, trained, tmp_path, monkeypatch, fatal_step):
    def step(self, windows, number, rate, real=Trainer.step):
        if number == fatal_step:
            raise KeyboardInterrupt
        return real(self, windows, number, rate)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        patch.setattr(steps.ReportTimer, "is_due", lambda self: True)
        patch.setattr(steps, "_MAX_TASK_TIME_FRACTION", 1e9)
        with pytest.raises(KeyboardInterrupt):
            train(deep, tmp_path)
    assert (tmp_path / "model.safetensors").exists() == (fatal_step > 1)
    (tmp_path / "training/.checkpoint.safetensors.1.tmp").write_text("half")
    monkeypatch.setattr(run, "build", lambda *arguments: pytest.fail("it recorded again"))
    train(deep, tmp_path)
    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=0)
    assert not list(tmp_path.rglob(".*"))


def test_a_run_that_is_interrupted_in_recording_has_each_example_once(deep, tmp_path, text_file, monkeypatch):
    def flush(self, real=HiddenStateStore.flush):
        if len(self.documents) > 8:
            raise KeyboardInterrupt
        real(self)

    with monkeypatch.context() as patch:
        patch.setattr(store, "_SHARD_BYTES", 200_000)
        patch.setattr(HiddenStateStore, "flush", flush)
        with pytest.raises(KeyboardInterrupt):
            train(deep, tmp_path / "head", data=(text_file,))
    assert 8 < len(HiddenStateStore(tmp_path / "head/training").documents) < 20
    train(deep, tmp_path / "head", data=(text_file,), epochs=1)
    recorded = HiddenStateStore(tmp_path / "head/training")
    assert sorted(one.example_id for one in recorded.documents) == list(range(len(recorded.documents)))
    assert recorded.num_tokens == len(LONG_TEXT)


def test_a_finished_run_changes_only_if_it_is_given_more(deep, trained, tmp_path):
    again = shutil.copytree(trained, tmp_path / "moved")
    score = train(deep, again)
    torch.testing.assert_close(weights(again), weights(trained), rtol=0, atol=0)
    assert train(deep, again, data_tokens=7000).loss != score.loss
    assert HiddenStateStore(again / "training").num_tokens >= 7000


def test_max_minutes_bounds_the_run_across_resumes(deep, tmp_path, monkeypatch):
    """The clock is the test's own, and moves only with the work."""
    clock = SimpleNamespace(now=time.monotonic())

    def taking(seconds, work):
        def timed(*arguments):
            clock.now += seconds
            return work(*arguments)

        return timed

    for module in run, collection, steps:
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr("tests.training.runs.time", run.time)
    monkeypatch.setattr(Trainer, "step", taking(4, Trainer.step))
    monkeypatch.setattr(Trainer, "evaluate", taking(2, Trainer.evaluate))
    monkeypatch.setattr(run.Recorder, "step", taking(0.8, run.Recorder.step))
    for minutes in 1, 2:
        train(deep, tmp_path, data_tokens=None, epochs=999, max_minutes=minutes)
        assert 60 * minutes - 10 < run_info(tmp_path)["seconds"] <= 60 * minutes
        assert run_info(tmp_path)["recording_seconds"] == pytest.approx(24 * minutes, abs=1)


@pytest.mark.parametrize("layout", ["ours", "authors", "speculators"])
def test_fine_tuning_on_long_text_adds_yarn_and_keeps_the_layout(
    speculators, deep, trained, tmp_path, text_file, layout
):
    start = trained if layout == "ours" else tmp_path / "start"
    if layout == "authors":
        write_head(start, pickled=True, max_position_embeddings=128)
    if layout == "speculators":
        theirs(speculators, deep, norm_before_residual=True, fc_norm=True).save_pretrained(start)
    settings = {"start_from": str(start), "data": (text_file,), "context": 512}
    brief, longer = (train(deep, tmp_path / str(epochs), **settings, epochs=epochs) for epochs in (1, 3))
    assert longer.loss < brief.loss
    before, after = open_head(start, deep), open_head(tmp_path / "1", deep)
    assert after.config.decoder.max_model_len == 512
    assert after.config.attention.rope.scale == pytest.approx(1.13863, abs=1e-5)  # 0.1 ln 4 + 1
    assert after.config.attention.rope.frequencies[-1] == pytest.approx(
        before.config.attention.rope.frequencies[-1] / 4
    )
    assert after.config.shapes == before.config.shapes
    assert after.token_ids.tolist() == before.token_ids.tolist()
    moved = after.weights.whole("fc.weight").float() - before.weights.whole("fc.weight").float()
    assert 0 < moved.norm() < 0.1 * before.weights.whole("fc.weight").float().norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "holds a run with another --seed"),
        ({"context": 200}, "another --context"),
        ({"context": 1281}, "past the model's 1,280 tokens"),
        ({"max_minutes": 0}, "--max-minutes must be a number above 0"),
        ({"max_minutes": "nan"}, "--max-minutes must be"),
        ({"draft": "lookup"}, "give --from"),
        ({"data": "missing.txt"}, "cannot read missing.txt"),
        ({"from": "OWN"}, "another --from"),
        ({"from": "OWN", "context": 512}, "needs long text"),
        ({"from": "OWN", "draft_vocab_size": 99}, "keeps its vocabulary"),
        ({"from": "MODEL"}, "is not an EAGLE-3 head"),
    ],
    ids=str,
)
def test_a_refused_command_changes_nothing(cli, deep, trained, changes, message):
    before = {path: path.read_bytes() for path in trained.rglob("*") if path.is_file()}
    changes = {name: {"OWN": trained, "MODEL": deep}.get(value, value) for name, value in changes.items()}
    result = cli("train-draft", deep, "--output", trained, *flags(**changes))
    assert result.status in (1, 2)
    assert message in result.err
    assert {path: path.read_bytes() for path in trained.rglob("*") if path.is_file()} == before


def test_an_output_that_is_taken(deep, trained, tmp_path):
    with pytest.raises(PacelineError, match="has files, but no run to resume"):
        train(deep, deep)
    with pytest.raises(PacelineError, match="cannot make the folder"):
        train(deep, deep / "config.json")
    with pytest.raises(PacelineError, match="another model"):
        train(write_checkpoint(tmp_path / "other", num_hidden_layers=7, noise=0.01), trained)
    with claim(tmp_path / "head", {}), pytest.raises(PacelineError, match="another run is writing"):
        train(deep, tmp_path / "head")


@pytest.mark.parametrize("theirs", ['{"run": 7}', '{"version": 1, "loss": 2.5}'])
def test_another_programs_run_is_left_alone(deep, tmp_path, theirs):
    (tmp_path / "training").mkdir()
    (tmp_path / "training/run.json").write_text(theirs)
    with pytest.raises(PacelineError, match=r"run\.json"):
        train(deep, tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == [theirs]


@pytest.mark.parametrize("name", ["run.json", "checkpoint.safetensors", "features-000000.safetensors"])
def test_a_damaged_file_is_named(deep, trained, tmp_path, name):
    path = shutil.copytree(trained, tmp_path / "head") / "training" / name
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(PacelineError, match=f"{name} .*damaged"):
        train(deep, tmp_path / "head")
    path.unlink()
    if name.startswith("features"):
        assert train(deep, tmp_path / "head", epochs=1).loss > 0
    else:
        with pytest.raises(PacelineError, match="--from to go on from a head"):
            train(deep, tmp_path / "head")
    torch.testing.assert_close(weights(tmp_path / "head"), weights(trained), rtol=0, atol=0)


def test_the_files_have_the_names_of_format_1(trained):
    """Users keep these. A change here needs a new version, and a migration from this one."""
    assert run_info(trained).keys() == {"version", "identity", "seconds", "recording_seconds", "recorded_for"}
    assert run_info(trained)["identity"].keys() == {
        "model",
        "adapter",  # A run that lacks it is one with no adapter.
        "--hf-overrides",
        "--from",
        "--data",
        "--context",
        "--draft-vocab-size",
        "--seed",
    }
    assert run_info(trained)["version"] == json.loads((trained / "config.json").read_text())["paceline"]["version"] == 1
    with safe_open(trained / "training/checkpoint.safetensors", "pt") as file:
        assert json.loads(file.metadata()["progress"]).keys() == {"steps", "windows", "rows", "seconds"}
        names = {"token_ids", "feature_scale", "head/fc.weight", "optimizer/momentum.fc.weight"}
        assert names | {"optimizer/squares.norm.weight"} <= set(file.keys())
    with safe_open(trained / "training/features-000000.safetensors", "pt") as file:
        length = sum(length for _, _, length in json.loads(file.metadata()["documents"]))
        assert (file.get_tensor("tokens").shape, file.get_tensor("features").shape) == ((length,), (length, 4 * 64))


def test_a_run_from_a_later_release_is_left_alone(deep, trained, tmp_path):
    with pytest.raises(PacelineError, match="format version 2, from a later release"):
        train(deep, edited_copy(trained, tmp_path / "head", "training/run.json", version=2))


def test_a_line_that_the_template_refuses_stops_the_run_before_it_begins(deep, tmp_path):
    strict = edited_copy(deep, tmp_path / "strict")
    (strict / "chat_template.jinja").write_text("{{ raise_exception('no tools') if messages[0].role == 'tool' }}x")
    (data := tmp_path / "data.jsonl").write_text('{"prompt": "a"}\n{"messages": [{"role": "tool", "content": "a"}]}')
    with pytest.raises(PacelineError, match=r"line 2 of .* no tools"):
        train(strict, tmp_path / "head", data=(data,))
    assert not (tmp_path / "head").exists()


def test_running_out_of_memory_is_told_in_a_line(deep, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "evaluate", lambda *arguments: torch.empty(2**50))
    with pytest.raises(PacelineError, match="ran out of memory; lower --depth"):
        train(deep, shutil.copytree(trained, tmp_path / "head"))


def test_too_little_data_or_time(deep, tmp_path, text_file):
    text_file.write_text("Too short.")
    with pytest.raises(PacelineError, match="too little was recorded"):
        train(deep, tmp_path / "data", data=(text_file,))
    with pytest.raises(PacelineError, match="raise --max-minutes"):
        train(deep, tmp_path / "time", max_minutes=1e-6)
    train(deep, tmp_path / "data", epochs=1)


def test_the_recording_leaves_half_of_the_disk(cli, deep, tmp_path, monkeypatch):
    monkeypatch.setattr(collection.shutil, "disk_usage", lambda folder: SimpleNamespace(free=4_000_000))
    result = cli("train-draft", deep, "--output", tmp_path, "--max-num-seqs", 4, *flags(data_tokens=10**6, epochs=1))
    assert "half of the disk" in result.err
    assert 2_000_000 <= HiddenStateStore(tmp_path / "training").num_bytes < 2_500_000


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_is_refused_where_there_is_none(deep, tmp_path):
    with pytest.raises(PacelineError, match="no CUDA device"):
        train(deep, tmp_path, {"device": "cuda"})


@pytest.mark.real_model
def test_the_real_model(tmp_path, real_plain, monkeypatch):
    scores, evaluate = [], Trainer.evaluate
    monkeypatch.setattr(Trainer, "evaluate", lambda *arguments: scores.append(evaluate(*arguments)) or scores[-1])
    options = {"quantization": "int8", "max_num_seqs": 8}
    score = train(REAL_MODEL, tmp_path, options, data_tokens=500, context=64, epochs=4, draft_vocab_size=1024)
    assert score.loss < scores[0].loss - 0.8  # the first score is of the untrained EAGLE-3 head
    assert score.loss < math.log(1024) - 0.8  # what a uniform guess would score
    messages, params = [{"role": "user", "content": "Name three rivers."}], endless(24)
    (result,) = load(REAL_MODEL, draft=tmp_path, draft_tokens=8, quantization="int8").chat(messages, params)
    assert outcome(result) == outcome(real_plain.chat(messages, params)[0])
    assert result.speculation.num_draft_tokens > 0
