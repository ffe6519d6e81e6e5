"""The whole engine on the CUDA back end, against the reference. In float32 no tie comes up in these few tokens."""

from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

from paceline.backends.cuda import graphs
from paceline.backends.cuda.device import Device, InterpretedDevice
from paceline.backends.cuda.plan import Plan
from tests.checkpoints import GEMMA4_EDGE, MOE, write_checkpoint
from tests.engines import (
    ScriptedDrafter,
    assert_idle,
    complete,
    endless,
    random_prompt,
    runtime_with,
)
from tests.heads import write_head

pytestmark = pytest.mark.cuda

PROMPTS = [random_prompt(21), random_prompt(5, 1)]
PARAMS = [endless(8), endless(8, temperature=1, seed=1, top_p=0.9, repetition_penalty=1.2)]
VIEW = {"verify": "partial", "kv_budget": 32, "kv_sink": 16, "kv_window": 16, "refresh_interval": 3}


def tokens(runtime, prompts=PROMPTS, params=PARAMS):
    found = [result.token_ids for result in complete(runtime, prompts, params)]
    assert_idle(runtime)
    return found


def reference(model, **options):
    return runtime_with(model, backend="reference", **{"draft": "none"} | options)


@pytest.fixture(scope="module")
def expected(tiny):
    return tokens(reference(tiny))


@pytest.fixture
def syncs(monkeypatch):
    """Counts what makes the host wait."""
    calls = []
    for kind in Device, InterpretedDevice:
        for name in "start_download", "synchronize":
            usual = getattr(kind, name)
            monkeypatch.setattr(kind, name, lambda *given, usual=usual: calls.append(usual) or usual(*given))
    return calls


def test_rounds_with_trees_give_the_same_tokens_and_wait_for_two_downloads_each(tiny, expected, syncs):
    truths = dict(enumerate(prompt + answer for prompt, answer in zip(PROMPTS, expected, strict=True)))
    runtime = runtime_with(tiny, ScriptedDrafter(truths, ["bushy"]), device="cuda", draft_tokens=4)
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        runtime.text_engine.add(*runtime.input_processor.create_requests(prompt, params))
    answers, steps = [[], []], 0
    syncs.clear()
    while runtime.engine.scheduler.concurrency:
        steps += 1
        for update in runtime.text_engine.step():
            answers[update.request_id] += update.token_ids
    assert answers == expected
    # One has the trees and one the tokens. The prefill has no trees, and the last step only reads the one before.
    assert len(syncs) == 2 * (steps - 1) - 1 < 14


@pytest.mark.parametrize("drafter", ["model", "head"])
def test_local_drafters_change_no_token(tiny, tmp_path, expected, drafter):
    draft = tiny if drafter == "model" else write_head(tmp_path, width=48)
    runtime = runtime_with(tiny, device="cuda", draft=draft, draft_tokens=2, draft_quantization="none")
    results = complete(runtime, PROMPTS, PARAMS)
    assert [result.token_ids for result in results] == expected
    speculation = results[0].speculation
    assert (speculation.num_accepted_draft_tokens if drafter == "model" else speculation.num_draft_tokens) > 1


def test_experts_in_recorded_passes(tmp_path):
    model = write_checkpoint(tmp_path, **MOE, num_hidden_layers=1)
    assert tokens(runtime_with(model, device="cuda", draft="none")) == tokens(reference(model))


def test_a_pass_that_is_not_recorded_mixes_a_prompt_with_trees(tmp_path, monkeypatch):
    """The last layers share KV, so they take only the logit rows. Logprobs are read while the next pass is queued."""
    monkeypatch.setattr(graphs, "MAX_ROWS", 8)
    model = write_checkpoint(tmp_path, **GEMMA4_EDGE, num_attention_heads=1, num_key_value_heads=1)
    prompts = [random_prompt(3), random_prompt(2, 1), random_prompt(12, 2)]  # The third waits for the second's seat.
    params = [endless(7, logprobs=0), endless(1), endless(1)]
    wanted = complete(reference(model), prompts, params)
    truths = {index: prompts[index] + result.token_ids for index, result in enumerate(wanted)}
    options = {"device": "cuda", "draft_tokens": 2, "max_num_seqs": 2}
    completed, real_fill = [], Plan.fill
    monkeypatch.setattr(
        Plan, "fill", lambda *given: completed.append(given[0].segments.completion) or real_fill(*given)
    )
    found = complete(runtime_with(model, ScriptedDrafter(truths, ["bushy"]), **options), prompts, params)
    assert [result.token_ids for result in found] == [result.token_ids for result in wanted]
    logprobs = [[entry.logprob for entry in results[0].logprobs] for results in (found, wanted)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert any(completion and completion.takes_chosen for completion in completed)


def test_two_ranks_with_experts_and_a_partial_view(tmp_path):
    if torch.cuda.device_count() == 1 or not find_spec("msgspec"):
        pytest.skip("needs two GPUs and msgspec")
    model, options = write_checkpoint(tmp_path, **MOE, num_hidden_layers=1), VIEW | {"draft": "none"}
    asked = [random_prompt(120)], [endless(6)]
    with closing(runtime_with(model, device="cuda", tensor_parallel_size=2, **options)) as runtime:
        assert tokens(runtime, *asked) == tokens(reference(model, **options), *asked)


def test_a_worker_says_when_it_is_on_a_slow_kernel(tmp_path, capfd):
    if torch.cuda.device_count():
        pytest.skip("a GPU may have Humming")
    model = write_checkpoint(tmp_path, num_hidden_layers=1)
    runtime_with(model, device="cuda", tensor_parallel_size=2, draft="none", quantization="int8", quiet=False).close()
    assert "Rank 1: Quantized matrices need Humming" in capfd.readouterr().err


def test_partial_verification_of_a_context_that_is_offloaded(tmp_path):
    model = write_checkpoint(
        tmp_path,
        num_hidden_layers=8,
        num_key_value_heads=1,
        num_attention_heads=1,
        head_dim=16,
        max_position_embeddings=512,
    )
    asked, options = ([random_prompt(440)], [endless(6)]), VIEW | {"max_num_batched_tokens": 128, "draft": "none"}
    runtime = runtime_with(model, device="cuda", kv_offload="cpu", kv_cache_memory_bytes=27 * 2**14, **options)
    assert runtime.engine.runner.allocator.capacity < 440
    (result,), (wanted,) = complete(runtime, *asked), complete(reference(model, **options), *asked)
    assert (result.token_ids, result.partial_verification) == (wanted.token_ids, wanted.partial_verification)
    assert result.partial_verification.num_partial_steps > 0
    runtime.close()
