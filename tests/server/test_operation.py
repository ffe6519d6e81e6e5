"""Keys, limits, clients that leave or stall, an engine that dies, and shutting down."""

import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.engines import random_prompt, runtime_with
from tests.server.servers import Turnstile, events, eventually, read_metrics, serving
from tests.server.soak import soak

LONG = {"prompt": random_prompt(40), "max_tokens": 200, "ignore_eos": True}


def test_the_api_key_guards_all_but_health_and_metrics(tiny):
    with serving(runtime_with(tiny), api_keys=("one", "two")) as server:
        for header in None, "Bearer", "Bearer on", "Basic one", "Bearer é".encode():
            for method, path in ("GET", "/v1/models"), ("POST", "/tokenize"), ("POST", "/v1/completions"):
                response = server.http.request(method, path, headers={"Authorization": header} if header else {})
                assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")
        assert server.http.get("/v1/models", headers={"Authorization": "bearer two"}).is_success
        assert all(server.http.get(path).is_success for path in ("/health", "/metrics"))


def test_only_allowed_origins_may_read(tiny):
    with serving(runtime_with(tiny), api_keys=("key",), allowed_origins=("http://a.test",)) as server:
        asks = [{"Origin": f"http://{name}.test", "Access-Control-Request-Method": "POST"} for name in "ab"]
        assert [server.http.options("/v1/completions", headers=ask).status_code for ask in asks] == [200, 400]


def test_bodies_that_are_too_large_or_too_slow(tiny):
    with serving(runtime_with(tiny), max_body_bytes=1000) as server:
        with server.send_raw({}, length=10**12) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
        assert server.http.post("/tokenize", content=iter([b" " * 600] * 2)).status_code == 413
    with serving(runtime_with(tiny), client_timeout=0.3) as server, server.send_raw({}, length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_full_queue_answers_429_while_the_engine_is_stuck(tiny):
    runtime = runtime_with(tiny)
    turnstile = Turnstile(runtime.engine)
    with serving(runtime, max_num_queued_reqs=3) as server, ThreadPoolExecutor() as pool:
        first = pool.submit(server.complete, n=2)
        eventually(lambda: server.dispatcher.num_open_requests == 2)
        refused = server.complete(n=2, stream=True)
        assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
        assert server.complete(n=4).status_code == 400
        assert server.http.get("/health").is_success
        turnstile.open()
        assert first.result().is_success
        assert server.complete(n=3).is_success


def test_a_slow_tokenizer_holds_up_no_other_request(tiny, monkeypatch):
    runtime, entered, release = runtime_with(tiny), threading.Event(), threading.Event()
    encode = runtime.input_processor.tokenizer.encode

    def slow_encode(text, **settings):
        if text == "slow":
            entered.set()
            assert release.wait(60)
        return encode(text, **settings)

    monkeypatch.setattr(runtime.input_processor.tokenizer, "encode", slow_encode)
    with serving(runtime) as server, ThreadPoolExecutor() as pool:
        slow = pool.submit(server.complete, "slow")
        assert entered.wait(60)
        assert server.complete().is_success
        release.set()
        assert slow.result().is_success


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 5], ids=["queued", "prefill", "decode"])
def test_a_client_that_leaves_is_aborted(tiny, stream, steps):
    runtime = runtime_with(tiny, draft=(str(tiny),), draft_tokens=3, max_num_batched_tokens=16, max_num_seqs=1)
    turnstile = Turnstile(runtime.engine)
    with serving(runtime) as server:
        with server.send_raw(LONG | {"stream": stream, "n": 2}):
            eventually(lambda: runtime.engine.scheduler.waiting == 2)
            if steps:
                turnstile.allow(steps)
        eventually(lambda: read_metrics(server.http)["request_success_total[abort]"] == 2)
        turnstile.open()
        server.wait_until_idle()
        assert turnstile.steps <= steps + 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_reads_nothing_stalls_no_one_and_is_dropped(tiny, stream, caplog):
    with (
        serving(runtime_with(tiny), client_timeout=1) as server,
        server.send_raw(LONG | {"stream": stream, "n": 4, "logprobs": 100}),
    ):
        with server.send_raw({"prompt": "abc"}) as other:  # in one piece, so that its body cannot be late
            assert other.recv(12) == b"HTTP/1.1 200"
        eventually(lambda: "dropped a client" in caplog.text)
        server.wait_until_idle()
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_stalled_clients_are_dropped_at_shutdown_with_no_error(tiny, caplog):
    with ExitStack() as clients, serving(runtime_with(tiny), shutdown_timeout=0) as server:
        clients.enter_context(server.send_raw({}, length=100))
        reader = clients.enter_context(server.send_raw(LONG | {"max_tokens": 50, "n": 4, "logprobs": 100}))
        assert reader.recv(12) == b"HTTP/1.1 200"
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_when_the_engine_dies_open_requests_fail(tiny):
    runtime = runtime_with(tiny)
    turnstile = Turnstile(runtime.engine)
    with serving(runtime) as server, ThreadPoolExecutor() as pool:
        whole, streamed = (pool.submit(server.complete, **LONG, stream=stream) for stream in (False, True))
        eventually(lambda: server.dispatcher.num_open_requests == 2)
        turnstile.allow(2)
        runtime.engine.runner.run = None
        turnstile.open()
        assert whole.result().status_code == 503
        assert "engine has failed" in events(streamed.result())[-1]["error"]["message"]


def test_when_the_engine_dies_the_command_exits_with_an_error(cli, tiny, monkeypatch):
    monkeypatch.setattr("paceline.engine.aux_workload.NoAuxWorkload.wait", lambda self: 1 / 0)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("paceline.server.run.tune_interpreter_for_serving", lambda: None)
    done = cli("serve", tiny, "--port=0", "--quiet")
    assert (done.status, done.err.splitlines()[-1][:28]) == (1, "error: the engine has failed")


def test_a_request_that_is_being_prepared_ends_at_once_if_its_client_leaves_or_the_server_stops(tiny, monkeypatch):
    runtime, entered, release = runtime_with(tiny), [], threading.Event()
    monkeypatch.setattr(
        runtime.input_processor.tokenizer, "encode", lambda text, **_: entered.append(text[0]) or release.wait(60)
    )
    with serving(runtime) as server, ThreadPoolExecutor() as pool:
        stuck = pool.submit(server.complete, "a" * 10**5)
        eventually(lambda: entered)
        with server.send_raw({"prompt": "b" * 10**5}):
            eventually(lambda: len(server.front.preparer._jobs) == 2)
        eventually(lambda: read_metrics(server.http).get("http_requests_total[/v1/completions][499]"))
        server.server.handle_exit(signal.SIGTERM, None)
        assert stuck.result().status_code == 503
    release.set()
    eventually(lambda: not server.front.preparer.is_busy)
    assert entered == ["a"]


@pytest.mark.parametrize("logs_text", [False, True])
def test_each_request_has_one_line_and_a_count(tiny, caplog, logs_text):
    caplog.set_level("INFO", "paceline")
    with serving(runtime_with(tiny), api_keys=("key",), logs_request_text=logs_text) as server:
        server.complete()
        server.http.headers["authorization"] = "Bearer key"
        server.http.get("/a%0Ab")
        server.complete("secret\nstatus=1", logit_bias={"secret": "secret"})
        server.complete("secret", max_tokens=3, ignore_eos=True)
        server.wait_until_idle()
        metrics = read_metrics(server.http)
    lines = [re.sub(r" (seconds|id)=\S+", "", one.message) for one in caplog.records if hasattr(one, "fields")]
    assert [re.sub(' (body|error)=".*', "", line) for line in lines] == [
        "method=POST route=/v1/completions status=401 reason=invalid_api_key",
        'method=GET route="/a%0Ab" status=404 reason=not_found_error',
        "method=POST route=/v1/completions status=400 reason=invalid_request_error field=logit_bias",
        "method=POST route=/v1/completions status=200 prompt_tokens=6 output_tokens=3 outcome=finished",
    ]
    assert ["secret" in line for line in lines] == [False, False, logs_text, logs_text]
    assert "\n" not in "".join(lines)
    for labels in "[other][404]", *(f"[/v1/completions][{status}]" for status in (200, 400, 401)):
        assert metrics[f"http_requests_total{labels}"] == 1
    assert metrics["vllm:generation_tokens_total"] == metrics["generation_tokens_total"] == 3


@pytest.mark.parametrize(("shutdown_timeout", "status"), [(60, 200), (0, 503)])
def test_shutting_down_refuses_new_requests_and_gives_open_ones_their_time(tiny, shutdown_timeout, status):
    runtime = runtime_with(tiny)
    turnstile = Turnstile(runtime.engine)
    with serving(runtime, shutdown_timeout=shutdown_timeout) as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.complete)
        eventually(lambda: server.dispatcher.num_open_requests)
        server.server.handle_exit(signal.SIGTERM, None)
        eventually(server.front.preparer._closed.is_set)
        if shutdown_timeout:
            assert [server.http.get("/health").status_code, server.complete().headers["Retry-After"]] == [503, "5"]
        else:
            eventually(running.done)
        turnstile.open()
        assert running.result().status_code == status


def test_mixed_traffic_loses_nothing(server):
    outcome = soak(server.url, requests=120, clients=8)
    assert outcome.problems == []
    assert min(outcome.counts[kind] for kind in ("answered", "aborted", "refused")) >= 12


def test_a_port_in_use_or_an_empty_key_is_refused_before_the_model_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert "cannot listen" in cli("serve", "/no/model", "--port", other.getsockname()[1]).err
    assert "--api-key must be" in cli("serve", "/no/model", "--api-key", "").err
