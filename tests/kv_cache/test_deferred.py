"""Deferred verification gives the outcome of full verification, to the last bit of each logprob."""

import random
from dataclasses import replace

import pytest

from paceline import OptionError, SamplingParams
from tests.checkpoints import GEMMA4_EDGE, QWEN35, word_tokenizer, write_checkpoint
from tests.engines import assert_idle, complete, endless, outcome, random_prompt
from tests.heads import write_dflash, write_head
from tests.kv_cache.views import PAGE_BYTES, SMALL_VIEW, engine, run
from tests.server.servers import NAME, serving
from tests.spec_decode.remote.fleet import drafter_thread, target_of

DEFERRED = SMALL_VIEW | {"verify": "deferred"}
PROMPT = random_prompt(170)
# With so much noise, about two in three of a random model's partial steps agree with its full ones.
SAMPLED = {"temperature": 2, "seed": 3, "logprobs": 2}
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 999}, "minItems": 12, "maxItems": 14}


@pytest.fixture(scope="module")
def full(tiny):
    return engine(tiny)


def assert_same(runtime, full, prompts, params):
    """Returns the results, of which some must have had held tokens confirmed, and some corrected."""
    results = complete(runtime, prompts, params)
    assert list(map(outcome, results)) == [outcome(run(full, *pair)) for pair in zip(prompts, params, strict=True)]
    counts = [result.partial_verification for result in results if result.partial_verification]
    assert 0 < sum(one.num_drifted_tokens for one in counts) < sum(one.num_checked_tokens for one in counts)
    assert_idle(runtime)
    return results


@pytest.mark.parametrize("kind", ["none", "lookup", "model", "head", "dflash", "other tokenizer"])
def test_with_every_local_drafter(tiny, tiny_cousin, full, tmp_path, kind):
    draft = {"model": tiny_cousin}.get(kind, kind)
    if kind in ("head", "dflash"):
        draft = (write_head if kind == "head" else write_dflash)(tmp_path / "head")
    elif kind == "other tokenizer":
        draft = write_checkpoint(tmp_path, vocab_size=320)
        word_tokenizer(["the quick brown fox jumps over the lazy dog"], 320).save_pretrained(draft)
    runtime = engine(tiny, draft=draft, draft_tokens=4, **DEFERRED)
    few_tokens = endless(70, **SAMPLED, logit_bias=dict.fromkeys([70, 71, 72], 30))
    results = assert_same(runtime, full, [PROMPT, PROMPT[:-9]], [endless(70, **SAMPLED), few_tokens])
    assert (results[1].speculation.num_accepted_draft_tokens > 0) == (kind != "none")


@pytest.mark.parametrize("mode", ["ordinary", "parallel"])
@pytest.mark.usefixtures("patient_target")
def test_with_a_remote_drafter(tiny, full, mode):
    with (
        drafter_thread(tiny) as drafter,
        target_of(tiny, drafter.address, draft_mode=mode, dtype="float32", **DEFERRED) as runtime,
    ):
        (result,) = assert_same(runtime, full, [PROMPT], [endless(80, **SAMPLED)])
        assert result.speculation.num_accepted_draft_tokens > 0
        assert [client.counts.failures for client in runtime.remote.clients] == [0]


@pytest.mark.parametrize("seed", range(4))
def test_a_mixed_batch_with_stops_grammars_penalties_and_preemption(tiny, tiny_cousin, full, seed):
    rng, prompts, params = random.Random(seed), [], []
    for index in range(8):
        prompts.append(random_prompt(rng.randrange(110, 170), index))
        one = SamplingParams(max_tokens=rng.randrange(30, 80), **SAMPLED | {"seed": seed + index})
        answer = run(full, prompts[-1], one)
        kinds = [
            {"json_schema": SCHEMA},
            {"stop_token_ids": answer.token_ids[-9:-8]},
            {"stop": answer.text[-7:-5] or None},
            {"frequency_penalty": 1.5, "repetition_penalty": 1.3, "min_tokens": 20},
            {"verify": "full", "speculative": False},
        ]
        params.append(replace(one, **kinds[index % len(kinds)]))
    options = {"refresh_interval": rng.choice([2, 9, 30]), "max_num_batched_tokens": rng.choice([40, 256])}
    runtime = engine(tiny, draft=tiny_cousin, kv_cache_memory_bytes=34 * PAGE_BYTES * 2 // 7, **DEFERRED | options)
    assert_same(runtime, full, prompts, params)
    assert runtime.engine.scheduler.preemptions > 0


@pytest.mark.parametrize("settings", [QWEN35, GEMMA4_EDGE])
def test_a_hybrid_model_with_int8_kv(tmp_path, settings):
    model = write_checkpoint(tmp_path, **settings)
    runtime = engine(model, draft=model, draft_tokens=3, kv_cache_dtype="int8", **DEFERRED)
    assert_same(runtime, engine(model, kv_cache_dtype="int8"), [PROMPT], [endless(80, **SAMPLED)])


@pytest.mark.parametrize(("params", "interval"), [({}, 9), ({"logit_bias": dict.fromkeys([5], 9)}, 64)])
def test_with_offloaded_int8_kv(deep, tmp_path, params, interval):
    options = DEFERRED | {"draft": "lookup", "draft_tokens": 64, "refresh_interval": interval, "kv_cache_dtype": "int8"}
    runtime = engine(deep, kv_offload=tmp_path, kv_cache_memory_bytes=16 * PAGE_BYTES, **options)
    assert runtime.engine.runner.allocator.capacity < 950
    settings = endless(300 if params else 40, **SAMPLED | params)
    assert_same(runtime, engine(deep, kv_cache_dtype="int8"), [random_prompt(950)], [settings])


def test_a_request_asks_for_it_and_streams_only_confirmed_tokens(tiny, plain):
    (expected,) = plain.generate(PROMPT, endless(60, temperature=2, seed=3))
    with serving(engine(tiny, **SMALL_VIEW | {"verify": "full"})) as server:
        fields = {
            "max_tokens": 60,
            "temperature": 2,
            "seed": 3,
            "extra_body": {"verify": "deferred", "ignore_eos": True},
        }
        chunks = list(server.openai.completions.create(model=NAME, prompt=PROMPT, stream=True, **fields))
        answer = server.complete(PROMPT, max_tokens=60, ignore_eos=True, verify="deferred").json()
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert answer["metrics"]["partial_verification"]["num_drifted_tokens"] > 0


def test_a_request_that_drifts_much_holds_nothing_unless_it_is_told_to(tiny, full):
    runtime = engine(tiny, **DEFERRED | {"refresh_interval": None, "verify": "full"})
    result = run(runtime, PROMPT, params := endless(60, verify="deferred", **SAMPLED))
    assert outcome(result) == outcome(run(full, PROMPT, replace(params, verify=None)))
    assert result.partial_verification.num_partial_steps < 30
    with pytest.raises(OptionError, match="refresh_interval must be at most 64"):
        engine(tiny, **DEFERRED | {"refresh_interval": 65})
