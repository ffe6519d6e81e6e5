"""`paceline serve` as two real processes, either of which may be signalled or die."""

import json
import os
import pickle
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest

from tests.checkpoints import write_checkpoint
from tests.engines import complete, endless, random_prompt, runtime_with
from tests.server.servers import HELLO, events, eventually, read_metrics

PROMPT = random_prompt(40)
# One seat makes the choices take turns, so that the answer is far from finished when its first chunk arrives.
LONG = {"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True, "n": 16, "stream": True}


@contextmanager
def command(*arguments, **settings):
    arguments = [sys.executable, "-m", "paceline", "serve", *arguments, "--port=0", "--threads=1", "--max-num-seqs=1"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True, **settings) as front:
        try:
            yield front
        finally:
            with suppress(ProcessLookupError):
                os.killpg(front.pid, signal.SIGKILL)


@contextmanager
def served(*arguments):
    with command(*arguments) as front:
        url = next(found[1] for line in front.stderr if (found := re.match(r"Serving at (\S+)/v1", line)))
        (engine,) = psutil.Process(front.pid).children()
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            yield SimpleNamespace(front=front, engine=engine, http=http)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE  # An orphan may have nobody to reap it.
    except psutil.NoSuchProcess:
        return True


def test_it_serves_on_loopback_logs_no_prompts_and_drains_when_both_processes_are_signalled(tiny, tmp_path):
    (tmp_path / "config").write_text(f"model: {tiny}\nport: 1\nserved-model-name: small\nlog-format: json")
    with served("--config", tmp_path / "config", "--prefix-cache-dir", tmp_path / "cache") as server:
        assert server.http.base_url.host == "127.0.0.1"
        for fields in {"echo": True}, {"n": "secret"}, {"model": "secret"}:
            server.http.post("/v1/completions?secret", json={"prompt": "secret", **fields})
        answer = server.http.post("/v1/completions", json={"prompt": "a", "structured_outputs": {"choice": ["yes"]}})
        assert answer.json()["choices"][0]["text"] == "yes"
        assert not server.engine.net_connections("inet")
        if sys.platform == "linux":
            processes = psutil.Process(server.front.pid), server.engine
            assert ["libtorch" in str(process.memory_maps()) for process in processes] == [False, True]
            resident_bytes = sum(process.memory_info().rss for process in processes)
            assert read_metrics(server.http)["process_resident_memory_bytes"] == pytest.approx(resident_bytes, rel=0.05)

        body = LONG | {"model": "small", "stream_options": {"include_usage": True}}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            server.engine.send_signal(signal.SIGINT)
            os.killpg(server.front.pid, signal.SIGTERM)
            stream.read()
        assert events(stream)[-1]["usage"]["completion_tokens"] == 16 * 200
        assert (server.front.wait(60), has_ended(server.engine)) == (0, True)
        log = server.front.stderr.read()
    assert [json.loads(line)["status"] for line in log.splitlines()] == [200, 400, 404, 200, 200]
    assert "secret" not in log
    (result,) = complete(runtime_with(tiny, prefix_cache_dir=tmp_path / "cache"), [PROMPT], [endless(1)])
    assert result.num_cached_tokens == 32


def test_when_the_engine_is_killed_open_requests_fail_and_the_server_ends(tiny):
    with served(tiny) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG | {"n": 512}) as stream:
            parts = stream.iter_text()
            first = next(parts)
            server.engine.kill()
            assert "engine has failed" in events(SimpleNamespace(text=first + "".join(parts)))[-1]["error"]["message"]
        assert server.front.wait(60) == 1
        assert server.front.stderr.readlines()[-1].startswith("error: the engine's process was killed")


def test_when_the_server_is_killed_its_engine_ends_quietly(tiny):
    with served(tiny) as server, server.http.stream("POST", "/v1/completions", json=LONG | {"n": 512}) as stream:
        parts = stream.iter_text()
        next(parts)
        server.front.kill()
        eventually(lambda: has_ended(server.engine))
        assert server.front.stderr.read() == ""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_a_load_ends_with_the_server(tiny, tmp_path, signal_number):
    """The engine would wait for ever to read its template from the pipe."""
    os.mkfifo(tmp_path / "template")
    with command(tiny, "--chat-template", tmp_path / "template") as front:
        eventually(lambda: [child for child in psutil.Process(front.pid).children() if child.num_threads() > 1])
        (engine,) = psutil.Process(front.pid).children()
        front.send_signal(signal_number)
        # A shell reports both as one status. If an interrupt has passed through `exec`, as in an import that defines
        # a dataclass, Python ends by that signal even though it was handled.
        assert front.wait(60) in (128 + signal_number, -signal_number)
        assert front.stderr.read() == ""
        eventually(lambda: has_ended(engine))


@pytest.mark.parametrize("splits", [False, True])
def test_the_servers_copy_of_the_tokenizer_gives_the_same_tokens(tmp_path, splits):
    write_checkpoint(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"split_special_tokens": splits}))
    original = runtime_with(tmp_path, draft="none").input_processor
    copy = pickle.loads(pickle.dumps(original))
    assert (len(tokens := copy.tokenizer.encode("<|turn|>", add_special_tokens=False)) > 1) == splits
    assert tokens == original.tokenizer.encode("<|turn|>", add_special_tokens=False)
    assert copy.encode_chat(HELLO) == original.encode_chat(HELLO)
