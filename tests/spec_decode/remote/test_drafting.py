"""Remote drafting when nothing goes wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import pytest

from paceline import LLM, SamplingParams
from paceline.spec_decode.policy.account import Account
from tests import mixed_load
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import REAL_MODEL, complete, endless, load, outcome, random_prompt
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import (
    accepted_with_same_tokens,
    drafter_thread,
    target_of,
    wait_until_empty,
)

pytestmark = pytest.mark.usefixtures("patient_target")

SAMPLED = {"temperature": 1.2, "top_p": 0.9, "frequency_penalty": 1.0, "repetition_penalty": 1.1, "seed": 2**64 - 1}
PREEMPTING = {"kv_cache_memory_bytes": 12 * 12288}


def verify_until_the_drafter_is_done(target, drafter):
    """Makes the target's pass the slower side, as a large model's is, however fast this machine runs."""
    forward, (client,) = target.engine.runner.run, target.remote.clients

    def slow_forward(*arguments):
        eventually(lambda: client.poll() or not (client.awaits_reply or drafter.sessions.draft_scheduler.jobs))
        client.poll()
        return forward(*arguments)

    def locked(*arguments):
        with target.remote.clients.lock:
            return slow_forward(*arguments)

    target.engine.runner.run = locked
    target.latency_model.floor_seconds = 10.0
    target.latency_model.observe = lambda *measured: None


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        *product([{"draft_mode": mode} for mode in ("hybrid", "ordinary", "parallel")], [{}, SAMPLED]),
        ({"draft_fanout": 0}, SAMPLED),
        ({"draft_fanout": 1}, {}),
        ({"draft_context_ratio": 0.5, "draft_mode": "ordinary"}, SAMPLED),  # Its pre-drafts seldom survive.
        ({"max_num_batched_tokens": 16}, {}),
        (PREEMPTING, SAMPLED),
        (PREEMPTING | {"is_behind": True, "draft_mode": "parallel"}, SAMPLED),
        (PREEMPTING | {"is_behind": True, "draft_mode": "ordinary"}, {}),
    ],
    ids=str,
)
def test_the_tokens_are_those_of_plain_decoding(tiny, plain, cousin, options, settings):
    with target_of(tiny, cousin.address, **options) as target:
        eventually(lambda: accepted_with_same_tokens(target, plain, requests=5, **settings) > 10)
        rounds = target.remote.modes.rounds
        assert options.get("draft_mode") not in rounds or rounds[options["draft_mode"]] == sum(rounds.values())
        assert bool(target.engine.scheduler.preemptions) == (PREEMPTING.keys() <= options.keys())
        wait_until_empty(cousin.http)


def test_a_request_with_an_adapter_keeps_its_tokens(tiny, adapters, cousin):
    adapted = load(tiny, draft="none", lora_modules=adapters)
    settings = {"lora": "a", "temperature": 5, "seed": 1, "logprobs": 0}  # The shared noise makes drafts right.
    with target_of(tiny, cousin.address, lora_modules=adapters) as target:
        eventually(lambda: accepted_with_same_tokens(target, adapted, **settings) > 10)
        wait_until_empty(cousin.http)


def test_with_lookup_a_grammar_and_the_adaptive_policy(tiny, plain, cousin, monkeypatch):
    monkeypatch.setattr(Account, "add", lambda *times: None)  # By the clock, drafting for so small a model loses.
    with target_of(tiny, cousin.address, "lookup", draft_tokens="auto") as target:
        verify_until_the_drafter_is_done(target, cousin)
        params = SamplingParams(max_tokens=60, seed=1, json_schema={"type": "array", "items": {"type": "string"}})
        assert outcome(complete(target, ["abc"], [params])[0]) == outcome(plain.generate("abc", params)[0])
        assert accepted_with_same_tokens(target, plain, tokens=100) > 50


@pytest.mark.parametrize("settings", [{}, SAMPLED])
def test_a_model_drafts_ahead_for_itself_without_a_miss(tiny, plain, twin, settings):
    """Any wrong KV, position or noise in the nodes that outlive a round would show as a rollback."""
    with target_of(tiny, twin.address, draft_mode="parallel", draft_fanout=1, draft_tokens=1) as target:
        verify_until_the_drafter_is_done(target, twin)
        (result,) = complete(target, [random_prompt(70)], [endless(151, **settings)])
        assert (target.remote.predrafts.rolled_back, target.remote.wait_seconds) == (0, 0)
        assert result.speculation.num_accepted_draft_tokens == 75


@pytest.mark.parametrize("settings", [{}, SAMPLED])
def test_so_does_one_gpu_for_another_whose_host_stays_behind(tiny, twin, settings, monkeypatch):
    """The drafter computes the accepted tokens again, and the target's table takes the subtree under the outcome."""
    backend = twin.runtime.engine.runner.backend
    monkeypatch.setattr(backend, "traits", replace(backend.traits, is_asynchronous=True), raising=False)
    with target_of(tiny, twin.address, draft_mode="parallel", draft_fanout=1, draft_tokens=1, is_behind=True) as target:
        repair, caught_up = target.remote._repair, []
        target.remote._repair = lambda *arguments: (caught_up.append(True), repair(*arguments))
        (result,) = complete(target, [random_prompt(20)], [endless(81, **settings)])
        assert (target.remote.predrafts.rolled_back, len(caught_up)) == (0, 1)  # for the first token
        assert result.speculation.num_accepted_draft_tokens == 40


@pytest.mark.parametrize("is_behind", [False, True])
def test_deferred_verification_keeps_its_session_unless_tokens_drifted(tiny, plain, twin, is_behind):
    with target_of(tiny, twin.address, draft_mode="parallel", is_behind=is_behind, **mixed_load.DEFERRED) as target:
        remote, (client,) = target.remote, target.remote.clients
        take_back, open_session, sent, opened = remote.take_back, client.open_session, [], []

        def record(request, tokens):
            sent.append((request.tokens + tokens)[: client.sessions.get(request.request_id, 0)])
            take_back(request, tokens)

        remote.take_back = record
        client.open_session = lambda message: (opened.append(message), open_session(message))
        prompt, params = random_prompt(90), endless(50)
        (result,) = complete(target, [prompt], [params])
    assert outcome(result) == outcome(plain.generate(prompt, params)[0])
    num_drifted = sum(text != (prompt + result.token_ids)[: len(text)] for text in sent)
    assert 0 < num_drifted < len(sent)
    assert num_drifted <= len(opened) <= 1 + num_drifted  # The last may come when too little is left to draft for.


def test_more_outcomes_survive_more_often(tiny, plain, tmp_path):
    survived = {}
    with drafter_thread(write_checkpoint(tmp_path, noise=0.012)) as drafter:
        for fanout in 1, 16:
            with target_of(tiny, drafter.address, draft_mode="ordinary", draft_fanout=fanout) as target:
                verify_until_the_drafter_is_done(target, drafter)
                accepted_with_same_tokens(target, plain, tokens=150)
                counts = target.remote.predrafts
                survived[fanout] = counts.survived / (counts.survived + counts.rolled_back)
    assert survived[16] > 1.5 * survived[1] > 0


def test_the_drafter_works_while_the_target_verifies(tiny, twin):
    with target_of(tiny, twin.address) as target:
        forward, counts, passes = target.engine.runner.run, twin.sessions.counts, []

        def forward_once_the_drafter_has_run(*arguments):
            eventually(lambda: passes and counts.rows > passes[0])
            return forward(*arguments)

        passes.append(counts.rows)
        target.engine.runner.run = forward_once_the_drafter_has_run
        assert len(complete(target, ["abc"], [endless(2)])[0].token_ids) == 2


def test_compression_keeps_both_ends_of_the_prompt_and_all_of_the_answer(tiny, twin):
    wait_until_empty(twin.http)
    with target_of(tiny, twin.address, draft_context_ratio=0.1) as target:
        verify_until_the_drafter_is_done(target, twin)
        prompt = random_prompt(200)
        (sequence,) = target.input_processor.create_requests(prompt, endless(40))
        for _ in target.sync_engine.run([sequence]):
            if 220 < len(sequence.tokens) < 235:
                (held,) = [session for one in list(twin.sessions.targets.values()) for session in one.sessions.values()]
                assert (num_tokens := len(held.tokens)) > 200
                assert held.context.kept_tokens() == prompt[:10] + prompt[-10:] + sequence.tokens[200:num_tokens]


def test_a_drafter_with_a_short_window_serves_a_long_target(tiny, plain, tmp_path):
    short = edited_copy(tiny, tmp_path / "short", max_position_embeddings=48)
    with drafter_thread(short) as drafter, target_of(tiny, drafter.address, draft_mode="ordinary") as target:
        prompt, params = random_prompt(150), endless(100)
        (result,) = complete(target, [prompt], [params])
        assert outcome(result) == outcome(plain.generate(prompt, params)[0])
        assert result.speculation.num_draft_tokens > 50


@pytest.mark.parametrize("padded", ["target", "drafter"])
def test_an_embedding_padded_to_another_size(tiny, tmp_path, padded):
    wide = write_checkpoint(tmp_path, pad_to=320)
    large, small = (wide, tiny) if padded == "target" else (tiny, wide)
    prompt = [*random_prompt(9), 319 if padded == "target" else 257] * 2
    params = endless(80, repetition_penalty=1.2, logit_bias={prompt[-1]: 3})
    with drafter_thread(small) as drafter, target_of(large, drafter.address, "lookup") as target:
        (result,) = complete(target, [prompt], [params])
        assert outcome(result) == outcome(load(large, draft="none").generate(prompt, params)[0])
        assert drafter.sessions.counts.first_choices["right"] > 0
        assert drafter.sessions.counts.refusals == 0


def test_several_targets_and_the_drafters_local_users_all_get_their_own_tokens(tiny, plain, twin):
    prompts = [random_prompt(60, seed) for seed in range(12)]
    expected = [result.token_ids for result in plain.generate(prompts, endless(30))]

    def local_user(prompt):
        reply = twin.complete(prompt, max_tokens=30, ignore_eos=True, return_token_ids=True)
        return reply.json()["choices"][0]["token_ids"]

    def keep_drafting(seed):
        with target_of(tiny, twin.address) as target:
            while not done.is_set():
                accepted_with_same_tokens(target, plain, seed, tokens=100)

    done, shared = threading.Event(), twin.sessions.counts.steps["shared"]
    with ThreadPoolExecutor(4) as pool:
        targets = [pool.submit(keep_drafting, seed) for seed in range(2)]
        try:
            while twin.sessions.counts.steps["shared"] < shared + 10 and not any(one.done() for one in targets):
                assert list(pool.map(local_user, prompts)) == expected
        finally:
            done.set()
        for target in targets:
            target.result()
    wait_until_empty(twin.http)


def test_closing_an_llm_hangs_up(tiny, twin):
    eventually(lambda: not twin.sessions.targets)
    llm = LLM(tiny, draft=twin.address, quiet=True)
    eventually(lambda: len(twin.sessions.targets) == 1)
    llm.close()
    eventually(lambda: not twin.sessions.targets)


@pytest.mark.real_model
def test_the_real_model(real_plain):
    params = SamplingParams(max_tokens=21, ignore_eos=True, temperature=0.8, seed=3)
    with (
        drafter_thread(REAL_MODEL, quantization="int8") as drafter,
        target_of(REAL_MODEL, drafter.address, quantization="int8") as target,
    ):
        eventually(lambda: accepted_with_same_tokens(target, real_plain, tokens=12) > 10)
        verify_until_the_drafter_is_done(target, drafter)
        (result,) = complete(target, ["The history of the bicycle"], [params])
    assert outcome(result) == outcome(real_plain.generate("The history of the bicycle", params)[0])
    assert result.speculation.num_accepted_draft_tokens > 10
