"""Lookup in earlier requests, and the salt that keeps requests apart."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline import OptionError
from paceline.config import EngineOptions
from paceline.spec_decode.drafters.history import History
from tests.engines import complete, endless, random_prompt, runtime_with
from tests.server.servers import eventually, serving
from tests.spec_decode.remote.fleet import drafter_thread, target_of

OWNED_TEXTS = st.tuples(st.sampled_from([0, 2**64 - 1]), st.lists(st.sampled_from([0, 1, 255]), max_size=90))


def matches(history, owners, texts, depth):
    found = history.find(owners, texts, depth)
    return {
        (row, length, bytes(continuation[continuation >= 0].tolist()))
        for row in found
        for length, continuation in zip(*found[row], strict=True)
    }


@given(st.lists(OWNED_TEXTS, max_size=6), st.lists(OWNED_TEXTS, min_size=1, max_size=3))
def test_every_match_is_in_a_text_of_its_owner_however_the_ring_has_wrapped(added, batch):
    history = History(64)
    for owner, text in added:
        history.add(owner, text)
    for row, length, continuation in matches(history, *zip(*batch, strict=True), 5):
        owner, text = batch[row]
        assert any(bytes(text[-length:]) + continuation in bytes(earlier) for other, earlier in added if other == owner)


def test_a_text_is_found_until_it_is_overwritten():
    history = History(130)
    texts = [bytes(range(start, start + 25)) for start in range(0, 250, 25)]
    for text in texts:
        history.add(7, text)
    found = matches(history, [7] * len(texts), [text[:15] for text in texts], 40)
    assert found == {(row, 15, texts[row][15:]) for row in range(5, 10)}


def test_a_request_shares_history_and_prefixes_only_with_those_that_have_its_key_and_salt(tiny):
    with serving(runtime_with(tiny, draft="history", draft_tokens=8), api_keys=("one", "two")) as server:

        def run(key, salt):
            server.http.headers["Authorization"] = f"Bearer {key}"
            fields = {"max_tokens": 40, "ignore_eos": True, "temperature": 2, "seed": 1, "cache_salt": salt}
            reply = server.complete(random_prompt(40), **fields).json()
            return (
                reply["choices"][0]["text"],
                reply["metrics"]["speculative_decoding"]["num_accepted_draft_tokens"] > 25,
                reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0,
            )

        clients = ("one", None), ("two", None), ("one", "a"), ("one", "b"), ("two", "a")
        text, *_ = first = run(*clients[0])
        assert [first, *(run(*client) for client in clients[1:])] == [(text, False, False)] * 5
        assert [run(*client) for client in clients] == [(text, True, True)] * len(clients)
        assert server.complete(cache_salt="").json()["error"]["param"] == "cache_salt"


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_draft_model_shares_prefixes_by_salt_too(tiny, is_remote, patient_target, monkeypatch):
    options = {"draft_tokens": 2, "draft_context_ratio": 1.0, "draft_mode": "ordinary"}
    with drafter_thread(tiny) as server, target_of(tiny, server.address, **options) as remote_target:
        eventually(lambda: all(client.is_up for client in remote_target.remote.clients))
        target = remote_target if is_remote else runtime_with(tiny, draft=tiny, **options)
        allocator = (server.runtime.models[0] if is_remote else target.models[1]).allocator
        num_cached, admit = [], allocator.admit
        monkeypatch.setattr(allocator, "admit", lambda kv, text: (admit(kv, text), num_cached.append(kv.computed))[0])
        for salt in "a", "b", "a":
            complete(target, [random_prompt(20)], [endless(30, cache_salt=salt)])
        assert num_cached == [0, 0, 16]


def test_a_request_that_was_never_drafted_for_is_remembered(tiny, plain):
    runtime, prompt = runtime_with(tiny, draft="history", draft_tokens=8), random_prompt(20)
    params = endless(30, temperature=2, seed=1)
    complete(runtime, [prompt + plain.generate(prompt, params)[0].token_ids], [endless(1)])
    assert complete(runtime, [prompt], [params])[0].speculation.num_accepted_draft_tokens > 15


def test_history_joins_the_other_drafters():
    assert EngineOptions(draft="history").draft == ("auto", "history")
    assert EngineOptions(draft=["history", "a/model", "lookup"]).draft_model == "a/model"
    with pytest.raises(OptionError, match="none with history"):
        EngineOptions(draft=["none", "history"])
