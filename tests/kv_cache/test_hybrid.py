"""Models with sliding windows or recurrent layers. Logprobs are compared to the bit, so any stale state would show."""

import random
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from paceline.kv_cache.allocator import PoolSizes
from paceline.loader.memory_plan import Pools
from tests.checkpoints import GEMMA4_EDGE, QWEN35, TEMPLATE, edited_copy, write_checkpoint
from tests.engines import (
    ScriptedDrafter,
    alone,
    assert_idle,
    complete,
    endless,
    load,
    outcome,
    random_prompt,
    runtime_with,
)
from tests.models.logits import oracle_logits
from tests.spec_decode.remote.fleet import drafter_thread, target_of

MODELS = {"recurrent": QWEN35, "windows": GEMMA4_EDGE, "only windows": {"family": "mistral", "sliding_window": 37}}
PROMPT = random_prompt(70)
SAMPLED = {"temperature": 1.5, "seed": 1, "logprobs": 1}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), max_position_embeddings=8192, **MODELS[request.param])


@pytest.fixture(scope="module")
def uncached(model):
    return load(model, draft="none", enable_prefix_caching=False)


@pytest.fixture
def small_pools(monkeypatch):
    """The windows and states are enough for about three requests."""
    monkeypatch.setattr(
        Pools, "sizes", lambda pools, num_pages: PoolSizes(num_pages, 17, 7 * bool(pools._claim.states))
    )


def outcomes(results):
    return list(map(outcome, results))


@pytest.mark.parametrize("options", [{}, {"backend": "reference"}])
def test_trees_give_the_greedy_text_of_transformers(model, uncached, options):
    """The decoys come first in each tree, so the accepted path must be moved in both pools."""
    (expected,) = uncached.generate(PROMPT, endless(50, logprobs=0))
    text = PROMPT + expected.token_ids
    assert expected.token_ids == oracle_logits(model, text).argmax(1)[69:-1].tolist()
    runtime = runtime_with(model, ScriptedDrafter([text, text], ["bushy"]), draft_tokens=12, **options)
    for num_cached in 0, 48:
        (result,) = complete(runtime, [PROMPT], [endless(50, logprobs=0)])
        assert result.token_ids == expected.token_ids
        assert options or result.logprobs == expected.logprobs
        assert num_cached <= result.num_cached_tokens <= 64 * bool(num_cached)
        assert result.speculation.num_accepted_draft_tokens > 35
    assert_idle(runtime)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("small_pools")
def test_no_bit_changes_in_a_crowd_that_shares_prefixes_and_is_preempted(model, uncached, seed):
    dice = random.Random(seed)
    stems = [random_prompt(150, stem) for stem in range(2)]
    prompts = [dice.choice(stems)[: dice.randrange(150)] + random_prompt(dice.randrange(1, 30), i) for i in range(12)]
    params = [endless(dice.randrange(1, 70), **SAMPLED) for _ in prompts]
    expected = alone(uncached, prompts, params)
    truths = [prompt + one.token_ids for prompt, one in zip(prompts, expected, strict=True)]
    drafter = ScriptedDrafter(truths, ["bushy", "right", "wrong"], seed)
    runtime = runtime_with(
        model, drafter, draft_tokens=12, max_num_batched_tokens=[23, 64, 100][seed], threads=1 + seed
    )
    allocator = runtime.engine.runner.allocator
    with allocator.borrowed(allocator.capacity - 16 * 20):
        results = complete(runtime, prompts, params)
    assert outcomes(results) == outcomes(expected)
    assert runtime.engine.scheduler.preemptions
    assert any(result.num_cached_tokens for result in results)
    assert_idle(runtime)


def test_a_conversation_resumes_where_its_last_turn_ended_or_its_reply_began(model, uncached):
    llm, params = load(model, draft="none"), endless(100, **SAMPLED)
    prompt = random_prompt(300)
    (first,) = llm.generate(prompt, params)
    with_answer = prompt + first.token_ids + [7] * 9
    without_reasoning = prompt[:-4] + [8] * 30
    for second, num_shared in (with_answer, 400), (without_reasoning, 296):
        (result,) = llm.generate(second, params)
        assert num_shared - 24 <= result.num_cached_tokens <= num_shared
        assert outcome(result) == outcome(uncached.generate(second, params)[0])


def test_any_shared_start_is_cached_once_two_requests_have_had_it(model, uncached):
    llm, params = load(model, draft="none"), endless(2, **SAMPLED)
    prompts = [random_prompt(100) + random_prompt(120, seed) for seed in (1, 2, 3)]
    results = [llm.generate(prompt, params)[0] for prompt in prompts]
    assert [result.num_cached_tokens for result in results] == [0, 0, 96]
    assert outcomes(results) == outcomes(alone(uncached, prompts, [params] * 3))


# As Gemma 3's does, this template has no turn for the system message.
MERGING = "<|turn|>{{ messages | map(attribute='content') | join('\n\n') }}<|turn|>"


@pytest.mark.parametrize(("template", "tools"), [(None, None), (MERGING, None), (None, [{"name": "f"}])])
def test_a_chats_system_message_is_cached_for_the_second_question(model, tmp_path, template, tools):
    """The first prompt is one pass, which has more checkpoints than it can save states for."""
    (tmp_path / "template").write_text(template or TEMPLATE)
    options = {"draft": "none", "chat_template": tmp_path / "template", "max_num_batched_tokens": 4096}
    llm, params = load(model, **options), endless(2, **SAMPLED)
    system = {"role": "system", "content": "Be brief. " * 30}
    chats = [[system, {"role": "user", "content": question}] for question in ("a" * 1900, "b" * 50)]
    first, second = (llm.chat(chat, params, tools=tools)[0] for chat in chats)
    num_shared = list(map(int.__eq__, first.prompt_token_ids, second.prompt_token_ids)).index(False)
    assert second.num_cached_tokens == num_shared // 16 * 16 > 250
    (expected,) = load(model, enable_prefix_caching=False, **options).chat(chats[1], params, tools=tools)
    assert outcome(second) == outcome(expected)


def test_a_long_text_holds_only_its_window_and_can_be_resumed_at_intervals(model):
    runtime, prompt = runtime_with(model, draft="none", max_num_batched_tokens=64), random_prompt(2600)
    complete(runtime, [prompt], [endless(99)])
    pages, window_pages, states = runtime.engine.runner.allocator.touched
    assert pages == 169
    assert window_pages <= 16
    assert states <= 4
    assert complete(runtime, [prompt[:2300]], [endless(1)])[0].num_cached_tokens == 2048


@pytest.mark.parametrize("pools", ["ample", "small"])
def test_it_drafts_for_itself_with_every_first_choice_right(model, uncached, request, pools):
    if pools == "small":
        request.getfixturevalue("small_pools")
    prompts, params = [PROMPT, random_prompt(260), random_prompt(3)], [endless(60, logprobs=0)] * 3
    runtime = runtime_with(model, draft=model, draft_tokens=8, draft_quantization="none", draft_branches=2)
    results = complete(runtime, prompts, params)
    assert outcomes(results) == outcomes(alone(uncached, prompts, params))
    assert min(result.speculation.num_accepted_draft_tokens for result in results) > (40 if pools == "ample" else 20)
    assert_idle(runtime)


@pytest.mark.usefixtures("patient_target")
@pytest.mark.parametrize("fanout", [0, 4])
def test_it_drafts_remotely(model, uncached, fanout):
    """A pre-draft that survives may be shallower than a repair."""
    params, options = endless(60, logprobs=0), {"draft_tokens": 6, "draft_mode": "ordinary", "draft_fanout": fanout}
    with drafter_thread(model) as server, target_of(model, server.address, **options) as target:
        (result,) = complete(target, [PROMPT], [params])
    assert outcome(result) == outcome(uncached.generate(PROMPT, params)[0])
    assert result.speculation.num_accepted_draft_tokens > (20 if fanout else 30)


@pytest.mark.parametrize("refresh", ["rectify", "reselect"])
@pytest.mark.parametrize("model", ["recurrent", "windows"], indirect=True)
def test_partial_verification_applies_to_the_full_layers_alone(model, uncached, refresh):
    """After rectifying, the cached prefix is exact, though partial steps computed it first."""
    options = {"verify": "partial", "kv_budget": 32, "kv_sink": 16, "kv_window": 16, "refresh_interval": 20}
    llm = load(model, draft=model, draft_tokens=4, refresh=refresh, **options)
    prompt, params = random_prompt(200), endless(90, **SAMPLED)
    (result,) = llm.generate(prompt, params)
    assert result.partial_verification.num_partial_steps > 10
    assert result.logprobs != uncached.generate(prompt, params)[0].logprobs
    text, params = prompt + result.token_ids, replace(params, verify="full")
    (again,) = llm.generate(text, params)
    assert (again.num_cached_tokens > 230) == (refresh == "rectify")
    assert outcome(again) == outcome(uncached.generate(text, params)[0])


@pytest.mark.parametrize("model", ["recurrent", "windows"], indirect=True)
def test_partial_steps_change_nothing_if_the_full_layers_add_nothing(model, tmp_path):
    folder = without_full_attention(model, tmp_path / "muted")
    options = {"verify": "partial", "kv_budget": 32, "kv_sink": 16, "kv_window": 16}
    llm, params = load(folder, draft=folder, draft_tokens=4, **options), endless(60, **SAMPLED)
    partial, full = (llm.generate(random_prompt(200), replace(params, verify=one))[0] for one in (None, "full"))
    assert partial.partial_verification.num_partial_steps > 5
    assert outcome(partial) == outcome(full)


def without_full_attention(model, folder):
    path = edited_copy(model, folder) / "model.safetensors"
    tensors = load_file(path)
    muted = [f"model.layers.{index}.self_attn.o_proj.weight" for index in (1, 3)]
    save_file({name: tensor * (name not in muted) for name, tensor in tensors.items()}, path)
    return folder


@pytest.mark.cuda
def test_a_recurrent_model_drafts_for_itself_on_cuda(tmp_path):
    """The text crosses a page boundary, so a state is saved and loaded. The interpreter is slow, so it has one head."""
    sizes = {"num_hidden_layers": 2, "layer_types": QWEN35["layer_types"][:2]}
    folder = write_checkpoint(tmp_path, **QWEN35 | sizes | {"linear_num_key_heads": 1, "linear_num_value_heads": 1})
    prompt, params = random_prompt(15), endless(7)
    runtime = runtime_with(
        folder, device="cuda", draft=folder, draft_tokens=3, draft_quantization="none", max_num_seqs=1
    )
    (result,) = complete(runtime, [prompt], [params])
    assert result.token_ids == load(folder, draft="none").generate(prompt, params)[0].token_ids
    assert result.speculation.num_accepted_draft_tokens > 2


def test_the_state_of_a_pass_that_never_ran_is_not_cached(model, uncached, monkeypatch):
    runtime, prompt = runtime_with(model, is_behind=True, draft="none"), PROMPT[:28]
    passes = [runtime.engine.executor.execute] * 5  # The next would save the state after 32 tokens.
    with monkeypatch.context() as patch:
        patch.setattr(runtime.engine.executor, "execute", lambda *given: passes.pop()(*given))
        with pytest.raises(IndexError, match="empty list"):
            complete(runtime, [prompt], [endless(12)])
    prompt = prompt + uncached.generate(prompt, endless(4))[0].token_ids + [5, 6]
    params = endless(4, **SAMPLED)
    assert outcome(complete(runtime, [prompt], [params])[0]) == outcome(uncached.generate(prompt, params)[0])
