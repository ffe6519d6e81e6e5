"""The engine runs ahead of the server, makes requests on its own threads, and may not answer at all."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from paceline.hosting import client
from paceline.hosting.channel import AsyncChannel, Channel
from paceline.hosting.messages import EngineStats, Failed
from tests.engines import assert_idle, endless, runtime_with
from tests.server.servers import eventually, read_metrics, serving

CHOICE = {"prompt": "abc", "n": 2, "structured_outputs": {"regex": "a{200}"}, "max_tokens": 200}


@pytest.fixture(scope="module")
def server(tiny):
    with serving(runtime_with(tiny, draft="none")) as running:
        yield running


def test_tokens_that_the_engine_wrote_past_a_stop_reach_nobody(server, plain, monkeypatch):
    stop = next(character for character in plain.generate("abc", endless(60))[0].text[8:] if character.isascii())
    (expected,) = plain.generate("abc", endless(60, stop=stop))
    assert len(expected.token_ids) < 60
    removed, before = [], read_metrics(server.http)["generation_tokens_total"]
    monkeypatch.setattr(server.service.engine, "remove", removed.extend)  # as if it came too late

    answer = server.complete(max_tokens=60, ignore_eos=True, stop=stop, return_token_ids=True).json()
    server.wait_until_idle()

    assert (answer["choices"][0]["text"], answer["choices"][0]["token_ids"]) == (expected.text, expected.token_ids)
    num_counted = read_metrics(server.http)["generation_tokens_total"] - before
    assert answer["usage"]["completion_tokens"] == num_counted == len(expected.token_ids)
    assert len(removed) == 1


def test_a_grammar_in_the_making_delays_nobody_and_its_request_can_be_aborted(server, monkeypatch):
    processor, engine = server.runtime.input_processor, server.runtime.engine
    requests_for, made, release = processor.requests_for, [], threading.Event()

    def slowly(specs):
        requests = requests_for(specs)
        if specs[0].grammar:
            made.extend(requests)
            assert release.wait(60)
        return requests

    monkeypatch.setattr(processor, "requests_for", slowly)
    aborts = read_metrics(server.http)["request_success_total[abort]"]
    with server.send_raw(CHOICE):
        eventually(lambda: made)
        assert server.complete(max_tokens=2).is_success
    eventually(lambda: read_metrics(server.http)["request_success_total[abort]"] == aborts + 2)
    monkeypatch.setattr(engine, "step", lambda: None)  # so that only the abort can end them
    release.set()
    eventually(lambda: all(request.is_removed for request in made))
    assert_idle(server.runtime)


def test_a_request_that_the_engine_cannot_make_fails_alone(server, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(server.runtime.input_processor, "requests_for", lambda specs: 1 / 0)
        assert server.complete(n=2).status_code == 500
    assert "ZeroDivisionError" in caplog.text
    assert server.complete(max_tokens=2).is_success


def test_large_messages_cross_in_both_directions_at_once(server):
    """Each is larger than the socket's buffer, so two sides that both waited to write would never finish."""
    fields = {"prompt": [5] * 200, "max_tokens": 1, "prompt_logprobs": 128}
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda _: server.complete(**fields, cache_salt="x" * 2**20), range(2)))
    assert [len(one.json()["choices"][0]["prompt_logprobs"]) for one in answers] == [200] * 2


def test_a_silent_engine_leaves_its_last_stats_and_a_lost_one_fails_once(monkeypatch):
    async def run(own, theirs):
        engine, listener = client.EngineClient(channel := await AsyncChannel.open(own)), mock.Mock()
        engine.listen(listener)
        asking = asyncio.ensure_future(engine.stats())
        await asyncio.to_thread(Channel(theirs).receive)
        Channel(theirs).send(EngineStats(kv_usage=0.5))
        assert (await asking).kv_usage == 0.5
        with monkeypatch.context() as patch:
            patch.setattr(client, "_STATS_SECONDS", 0.01)
            assert (await engine.stats()).kv_usage == 0.5
        Channel(theirs).send(Failed("first", ""))
        theirs.shutdown(socket.SHUT_WR)
        assert (await engine.stats()).kv_usage == 0.5
        engine.close()
        channel.close()
        assert listener.mock_calls == [mock.call.on_failure(Failed("first", ""))]

    own, theirs = socket.socketpair()
    with own, theirs:
        asyncio.run(run(own, theirs))
