"""`paceline serve` with several models, each in a real process."""

import json
import shutil
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest

from paceline.backends.reference import ReferenceBackend
from paceline.cli.served_models import served_models
from paceline.config import EngineOptions
from paceline.errors import FileError, ModelError, OptionError
from paceline.hosting.messages import Load
from paceline.hosting.process import EngineProcess
from paceline.loader.discovery import find_checkpoints
from paceline.loader.memory_plan import MemoryBudget
from paceline.loader.models_dir import list_models
from paceline.startup.sharing import claim_memory
from tests.engines import endless
from tests.server.servers import events, eventually
from tests.server.test_processes import LONG, has_ended, served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the tests find the engines below their fork server")


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    """Its `engine` is the fork server. The tests share it, and the last stops it."""
    folder = tmp_path_factory.mktemp("models")
    for name in "a", "b":
        (folder / name).symlink_to(tiny)
    shutil.copytree(tiny, folder / "broken", ignore=shutil.ignore_patterns("*.safetensors"))
    with served(tiny, "--models-dir", folder, "--max-loaded-models=2", "--log-format=json", "--draft=none") as running:
        yield running


def ask(server, model, **fields):
    body = {"model": model, "prompt": "abc", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body | fields)


def loaded(server):
    return [card["id"] for card in server.http.get("/v1/models").json()["data"] if card["loaded"]]


def test_nothing_is_loaded_by_listing_by_the_page_or_by_a_bad_request(server, tiny):
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == [str(tiny), "a", "b", "broken"]
    assert server.http.get("/page/state", params={"model": "a"}).json() == {"loaded": False}
    assert 'paceline:model_loaded{model_name="a"} 0.0' in server.http.get("/metrics").text
    for name in f"{tiny}/", "../a", "a/", "HuggingFaceTB/SmolLM2-135M-Instruct":
        assert ask(server, name).json()["error"]["code"] == "model_not_found"
    assert server.http.post("/v1/completions", content=b"{").status_code == 400
    assert (loaded(server), server.engine.children()) == ([], [])


def test_a_model_loads_on_its_first_request_and_its_responses_and_counts_outlast_it(server, tiny, plain):
    first = server.http.post("/v1/responses", json={"model": "a", "input": "hi", "max_output_tokens": 2}).json()
    for name in "b", str(tiny):
        answer = ask(server, name).json()
        assert (answer["model"], answer["choices"][0]["text"]) == (name, plain.generate("abc", endless(8))[0].text)
    assert (loaded(server), len(server.engine.children())) == ([str(tiny), "b"], 2)
    body = {"model": "b", "input": "more", "max_output_tokens": 2, "previous_response_id": first["id"]}
    assert server.http.post("/v1/responses", json=body).is_success
    metrics = server.http.get("/metrics").text
    assert 'vllm:generation_tokens_total{model_name="a"} 2.0' in metrics
    assert metrics.count("# TYPE paceline:generation_tokens_total") == 1


def test_a_model_that_cannot_load_says_why_and_leaves_the_others(server):
    before, refused = loaded(server), ask(server, "broken")
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "5")
    assert "safetensors" in refused.json()["error"]["message"]
    assert loaded(server) == before


def test_a_killed_engine_fails_only_its_own_requests_and_comes_back(server, tiny):
    engine_of_b, other = sorted(server.engine.children(), key=psutil.Process.create_time)
    with server.http.stream("POST", "/v1/completions", json=LONG | {"model": "b", "n": 512}) as stream:
        parts = stream.iter_text()
        first = next(parts)
        engine_of_b.kill()
        assert "engine has failed" in events(SimpleNamespace(text=first + "".join(parts)))[-1]["error"]["message"]
    assert [ask(server, name).status_code for name in (str(tiny), "b")] == [200, 200]
    assert other.is_running()


def test_the_loss_of_the_fork_server_fails_nothing_and_sigterm_leaves_no_process(server):
    engines = server.engine.children()
    server.engine.kill()
    eventually(lambda: has_ended(server.engine))
    assert [ask(server, name).status_code for name in "ba"] == [200, 200]
    engines += psutil.Process(server.front.pid).children(recursive=True)
    server.front.send_signal(signal.SIGTERM)
    assert server.front.wait(60) == 0
    assert all(map(has_ended, engines))
    lines = [json.loads(line) for line in server.front.stderr]
    assert {line.get("model") for line in lines if line.get("status") == 503} == {"broken"}
    assert any(line.get("message", "").startswith("b has failed: the engine's process was killed") for line in lines)


def test_a_folder_lists_what_people_keep_in_one(tmp_path):
    models = [
        "One.GGUF",
        "big-00001-of-00002.gguf",
        "blob",
        "hf/config.json",
        "repo/x.gguf",
        "two/p.gguf",
        "two/q.gguf",
    ]
    others = ["big-00002-of-00002.gguf", "mmproj-f16.gguf", "mtp-One.gguf", "._One.gguf", "new.gguf.part", "hf/z.gguf"]
    for name in [*models, *others, "hf/model.safetensors", "repo/mmproj.gguf", ".cache/y.gguf"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"GGUF")
    (tmp_path / "README.md").write_text("# Models")
    (tmp_path / "gone.gguf").symlink_to(tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    assert [name for name, _ in list_models(tmp_path)] == ["One", "big", "blob", "hf", "p", "q", "repo"]
    for folder, words in (tmp_path / "empty", "has no GGUF file"), (tmp_path / "missing", "cannot read"):
        with pytest.raises(FileError, match=words):
            list_models(folder)
    (tmp_path / "hf.gguf").touch()
    with pytest.raises(OptionError, match="would both be served as 'hf'"):
        served_models([], tmp_path, [], EngineOptions(), None)


def test_a_config_beside_gguf_files_makes_a_model_only_with_safetensors(tmp_path):
    for name in "both/config.json", "both/x.gguf", "both/model.safetensors", "only/config.json", "only/x.gguf":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_models(tmp_path) == [("both", tmp_path / "both"), ("only", tmp_path / "only/x.gguf")]


@pytest.mark.parametrize(("rest", "models"), [("model: [a, b]", []), ("", ["a", "b"])])
def test_several_models_may_follow_the_key_of_a_config_file(cli, tmp_path, rest, models):
    (tmp_path / "config").write_text(f"api-key: Xy9\n{rest}")
    done = cli("serve", *models, "--config", str(tmp_path / "config"), "--revision=x")
    assert "--revision is for a single MODEL" in done.err  # It got as far as that check.


def test_a_process_that_the_server_killed_is_not_blamed_on_memory():
    child = SimpleNamespace(wait=lambda: -signal.SIGKILL, kill=int)
    process = EngineProcess(Load("a", EngineOptions()), lambda _: child)
    with process.socket:
        process.kill()
        process.wait()
    assert "did not end when it was told to" in str(process.crash())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "no model to serve"),
        (["a", "b", "--lora-modules", "x=y"], "--lora-modules is for a single MODEL"),
        (["a", "b", "--served-model-name=c"], "--served-model-name is for a single MODEL"),
        (["a", "--api-key", "one", "Xy9"], "give --api-key once for each value"),
        (["--models-dir=.", "--api-key=one", "Xy9"], "give --api-key once for each value"),
        (["a", "--allowed-origins", "one", "two"], "give --allowed-origins once"),
        (["a", "--idle-unload-seconds=nan"], "--idle-unload-seconds must be"),
    ],
)
def test_arguments_that_make_no_sense_are_refused(cli, arguments, words):
    done = cli("serve", *arguments)
    assert (done.status, words in done.err, "Xy9" in done.err) == (2, True, False)


def test_a_model_gets_a_whole_context_and_a_share_of_the_rest(tiny, monkeypatch):
    backend, options = ReferenceBackend(), EngineOptions(draft=("none",))
    checkpoints = find_checkpoints(str(tiny), options, backend)
    budget = MemoryBudget(checkpoints, options, backend, 2**40)

    def claim(spare_pages, num_sharing):
        spare_bytes = budget.num_bytes(spare_pages) - budget.num_bytes(0)
        asked, reserved = [], []
        neighbours = SimpleNamespace(
            num_sharing=num_sharing,
            wait_for_room=lambda num_bytes, _: asked.append(num_bytes) or num_bytes + spare_bytes,
            reserve=reserved.append,
        )
        num_pages = claim_memory(checkpoints, options, backend, 1, neighbours)
        assert budget.num_bytes(budget.context_pages) < asked[0] <= reserved[0] <= asked[0] + spare_bytes
        assert budget.num_bytes(num_pages) < reserved[0]
        return num_pages - budget.context_pages

    assert [claim(0, 2), claim(100, 1), claim(100, 2), claim(100, 50)] == pytest.approx([0, 90, 45, 22], abs=1)
    monkeypatch.setattr(ReferenceBackend, "total_bytes", lambda *_: 1000)
    with pytest.raises(ModelError, match="does not fit"):
        claim_memory(checkpoints, options, backend, 1, neighbours=None)  # It asks no other model to leave.
