"""Remote drafting when nothing goes wrong."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline import LLM, SamplingParams
from tests.checkpoints import edited_copy, write_checkpoint
from tests.engines import REAL_MODEL, complete, endless, load, outcome, random_prompt
from tests.server.servers import eventually
from tests.spec_decode.remote.fleet import (
    accepted_with_same_tokens,
    drafter_thread,
    target_of,
    wait_until_drafting,
    wait_until_empty,
)

pytestmark = pytest.mark.usefixtures("patient_target")

SAMPLED = {"temperature": 1.2, "top_p": 0.9, "frequency_penalty": 1.0, "repetition_penalty": 1.1, "seed": 2**64 - 1}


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


@pytest.mark.parametrize("settings", [{}, SAMPLED])
@pytest.mark.parametrize(
    "options",
    [
        {"draft_mode": "hybrid"},
        {"draft_mode": "ordinary"},
        {"draft_mode": "parallel"},
        {"draft_fanout": 0},
        {"draft_fanout": 1},
        {"draft_context_ratio": 0.5, "draft_mode": "ordinary"},  # Its pre-drafts seldom survive.
        {"max_num_batched_tokens": 16},
        {"kv_cache_memory_bytes": 12 * 12288},  # so that requests are preempted
    ],
    ids=str,
)
def test_the_tokens_are_those_of_plain_decoding(tiny, plain, cousin, options, settings):
    with target_of(tiny, cousin.address, **options) as target:
        eventually(lambda: accepted_with_same_tokens(target, plain, requests=5, **settings) > 10)
        rounds = target.remote.modes.rounds
        assert options.get("draft_mode") not in rounds or rounds[options["draft_mode"]] == sum(rounds.values())
        wait_until_empty(cousin.http)


def test_with_lookup_a_grammar_and_the_adaptive_policy(tiny, plain, cousin):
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
                assert held.num_tokens > 200
                assert held.context.tokens == prompt[:10] + prompt[-10:] + sequence.tokens[200 : held.num_tokens]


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
def test_the_real_model(real_pair):
    params = SamplingParams(max_tokens=48, ignore_eos=True, temperature=0.8, seed=3)
    with (
        drafter_thread(REAL_MODEL, quantization="int8") as drafter,
        target_of(REAL_MODEL, drafter.address, quantization="int8") as target,
    ):
        verify_until_the_drafter_is_done(target, drafter)
        wait_until_drafting(target, real_pair[0])
        (result,) = complete(target, ["The history of the bicycle"], [params])
    assert outcome(result) == outcome(real_pair[0].generate("The history of the bicycle", params)[0])
    assert result.speculation.num_accepted_draft_tokens > 10
