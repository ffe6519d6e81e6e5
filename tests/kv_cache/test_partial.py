"""Partial verification, against transformers with the same blocks masked."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline import OptionError, PartialMetrics, SamplingParams
from paceline.bench.quality import recheck
from paceline.engine.outputs import join_outputs
from paceline.kv_cache.partial.partial_view import PartialView
from paceline.spec_decode.policy.views import ViewPolicy
from tests.engines import REAL_MODEL, assert_idle, complete, endless, greedy, load, outcome, random_prompt
from tests.kv_cache.views import PAGE_BYTES, SMALL_VIEW, engine, run
from tests.server.servers import read_metrics, serving
from tests.spec_decode.remote.fleet import drafter_thread, target_of

PROMPT = random_prompt(300)


@pytest.fixture(scope="module")
def oracle(deep):
    return AutoModelForCausalLM.from_pretrained(deep, attn_implementation="eager")


@pytest.fixture
def steps(monkeypatch):
    """Each step's selection, and the positions at which it chose a token."""
    seen, advance = [], PartialView.advance

    def noting(view, state, selection, sampled):
        start = len(sampled.tokens) - len(sampled.sources) - 1
        seen.append((selection, range(start, state.computed), sampled.retrieved))
        return advance(view, state, selection, sampled)

    monkeypatch.setattr(PartialView, "advance", noting)
    return seen


@torch.no_grad()
def masked_logprobs(oracle, tokens, partial_steps):
    size, hooks = len(tokens), []
    for index, layer in enumerate(oracle.model.layers):
        seen = torch.ones(2, size, size, dtype=torch.bool).tril()
        for selection, positions, _ in partial_steps:
            for head, kept in enumerate(selection.kept[index].tolist()):
                for block in set(range(selection.tail)) - set(kept):
                    seen[head, positions.start : positions.stop, 16 * block : 16 * block + 16] = False
        mask = torch.where(seen, 0.0, -torch.inf).repeat_interleave(2, 0)[None]
        hooks.append(
            layer.self_attn.register_forward_pre_hook(
                lambda _, args, kwargs, mask=mask: (args, kwargs | {"attention_mask": mask}), with_kwargs=True
            )
        )
    logprobs = oracle(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    return logprobs


@pytest.mark.parametrize(("backend", "score"), [("auto", "mass"), ("auto", "summary"), ("reference", "summary")])
@pytest.mark.parametrize("refresh", ["rectify", "reselect"])
@pytest.mark.parametrize("drafts", [False, True])
def test_logprobs_are_those_of_attention_over_the_view(deep, oracle, steps, backend, score, refresh, drafts):
    drafting = {"draft": deep, "draft_tokens": 5} if drafts else {}
    drafting["is_behind"] = (backend, score) == ("auto", "summary")
    runtime = engine(deep, **SMALL_VIEW, **drafting, backend=backend, refresh=refresh, kv_score=score)
    result = run(runtime, PROMPT, endless(40, logprobs=0))
    tokens = PROMPT + result.token_ids
    # A row does not depend on later rows' masks, so one oracle pass serves all steps between two rectifications.
    periods = [([], [])]  # each has its partial steps, and the positions at which its steps chose a token
    for selection, positions, _ in steps:
        inexact = periods[-1][0]
        if selection.kind == "partial":
            inexact.append((selection, positions, None))
        elif refresh == "rectify":
            periods.append(([], []))
        periods[-1][1].extend(range(max(positions.start, 299), min(positions.stop, 339)))
    assert [position for _, positions in periods for position in positions] == list(range(299, 339))
    for inexact, positions in periods:
        expected = masked_logprobs(oracle, tokens, inexact) if positions else None
        for position in positions:
            actual = result.logprobs[position - 299].logprob
            assert actual == pytest.approx(expected[position, tokens[position + 1]].item(), abs=2e-3)
    counts, kinds = result.partial_verification, [selection.kind for selection, _, _ in steps]
    assert (counts.num_partial_steps, counts.num_refreshes) == (kinds.count("partial"), kinds.count("refresh"))
    assert counts.num_refreshes >= 3
    assert (counts.drift is None) == (refresh == "reselect")
    assert bool(result.speculation.num_accepted_draft_tokens) == drafts
    assert_idle(runtime)


def test_a_refresh_keeps_the_sink_the_window_and_the_blocks_with_most_attention(deep, oracle, steps):
    run(engine(deep, **SMALL_VIEW, kv_lookahead=0), PROMPT, endless(3))
    with torch.no_grad():
        attention = torch.cat(oracle(torch.tensor([PROMPT]), output_attentions=True).attentions)
    mass = attention[:, :, -32:, 16:272].reshape(7, 2, 2 * 32, 16, 16).sum((2, 4))
    best = (1 + mass.topk(3).indices).sort().values.tolist()
    selection = steps[-1][0]
    assert selection.kept.tolist() == [[[0, *blocks, 17] for blocks in layer] for layer in best]
    assert selection.tail == 18


@pytest.mark.parametrize("rows", [256, 4])
def test_drift_counts_the_buffered_tokens_that_the_full_model_would_not_choose(deep, oracle, rows):
    runtime = engine(deep, **SMALL_VIEW, max_num_batched_tokens=rows)
    result = run(runtime, PROMPT, endless(45))
    differs = masked_logprobs(oracle, PROMPT + result.token_ids, [])[299:-1].argmax(-1) != torch.tensor(
        result.token_ids
    )
    assert not differs[::10].any()  # a refresh gave these
    assert result.partial_verification == PartialMetrics(40, 5, 36, differs[:40].sum().item())
    assert 0 < result.partial_verification.drift < 1
    assert recheck(engine(deep), [result], [endless(45)]) == PartialMetrics(0, 0, 45, differs.sum().item())


def test_drift_is_judged_with_each_tokens_own_noise_and_penalties(deep, monkeypatch):
    """The view is made to keep every block, so nothing may drift."""
    select = PartialView.select

    def keeping_all(view, *arguments):
        usual = select(view, *arguments)
        retrieval = usual and usual.retrieval
        return replace(usual, retrieval=replace(retrieval, count=len(retrieval.blocks))) if retrieval else usual

    monkeypatch.setattr(PartialView, "select", keeping_all)
    params = endless(60, temperature=1, seed=3, frequency_penalty=1.5, repetition_penalty=1.3, logprobs=1)
    result = run(engine(deep, **SMALL_VIEW, draft=deep, draft_tokens=5), PROMPT, params)
    assert outcome(result) == outcome(run(engine(deep), PROMPT, params))
    assert result.partial_verification.num_checked_tokens > 20
    assert result.partial_verification.drift == 0


def test_neither_the_prefix_cache_nor_chunking_changes_the_answer(deep):
    runtime, params = engine(deep, **SMALL_VIEW), endless(30, logprobs=1)
    cold, cached = run(runtime, PROMPT, params), run(runtime, PROMPT, params)
    assert cached.num_cached_tokens == 256
    assert outcome(cold) == outcome(cached)
    assert outcome(cold) == outcome(run(engine(deep, **SMALL_VIEW, max_num_batched_tokens=59), PROMPT, params))


def test_a_budget_that_covers_the_context_and_a_request_that_opts_out_are_exact(deep):
    params = endless(50, temperature=1, seed=1, logprobs=2)
    expected = run(engine(deep), PROMPT, params)
    covered = run(engine(deep, **SMALL_VIEW | {"kv_budget": 350}), PROMPT, params)
    opted_out = run(engine(deep, **SMALL_VIEW), PROMPT, replace(params, verify="full"))
    assert outcome(covered) == outcome(opted_out) == outcome(expected)
    assert (covered.partial_verification, opted_out.partial_verification) == (PartialMetrics(), None)


@pytest.mark.parametrize(("refresh", "reduction"), [("rectify", "mean"), ("reselect", "max")])
def test_a_batch_that_mixes_all_kinds_of_step_gives_each_request_its_own_tokens(deep, refresh, reduction):
    """Under these reductions every scoring row counts, so a refresh that lost some to the step's budget would show."""
    options = SMALL_VIEW | {"refresh": refresh, "kv_reduction": reduction, "enable_prefix_caching": False}
    prompts = [random_prompt(length, length) for length in (300, 20, 90, 203, 417)]
    params = [endless(60, temperature=1, seed=1, logprobs=1)] * 5
    together = complete(engine(deep, **options, max_num_batched_tokens=33), prompts, params)
    alone = engine(deep, **options)
    assert list(map(outcome, together)) == [outcome(run(alone, prompt, params[0])) for prompt in prompts]


def test_eight_questions_on_a_cached_document_beside_running_requests_get_the_answers_that_they_get_alone(deep):
    """Each question needs 32 rows, so the running requests leave the eighth too few of the step's 256."""
    runtime, params = engine(deep, **SMALL_VIEW), endless(12, logprobs=1)
    document = random_prompt(304)
    questions = [document + random_prompt(32, seed) for seed in range(1, 9)]
    run(runtime, [*document, 5], endless(1))
    for running in runtime.input_processor.create_requests([5], endless(30, n=9)):
        runtime.text_engine.add(running)
    runtime.text_engine.step()
    requests = [runtime.input_processor.create_requests(question, params)[0] for question in questions]
    outputs = {request.request_id: [] for request in requests}
    for request in requests:
        runtime.text_engine.add(request)
    while runtime.engine.scheduler.concurrency:
        for output in runtime.text_engine.step():
            outputs.get(output.request_id, []).append(output)
    together = [join_outputs(own) for own in outputs.values()]
    assert [output.cached_tokens for output in together] == [304] * 8
    alone = engine(deep, **SMALL_VIEW)
    assert [output.logprobs for output in together] == [run(alone, question, params).logprobs for question in questions]


@pytest.mark.parametrize("refresh", ["rectify", "reselect"])
def test_only_exact_kv_is_cached_even_with_preemption(deep, refresh):
    options = {"refresh": refresh, "kv_score": "summary", "kv_cache_memory_bytes": 36 * PAGE_BYTES}
    runtime, fresh = engine(deep, **SMALL_VIEW, **options, draft="lookup"), engine(deep, enable_prefix_caching=False)
    prompts = [random_prompt(150, seed) for seed in range(3)]
    results = complete(runtime, prompts, [endless(90)] * 3)
    assert runtime.engine.scheduler.preemptions
    assert all(len(result.token_ids) == 90 and result.partial_verification.num_partial_steps for result in results)
    exact, hits = endless(3, logprobs=3, verify="full"), []
    for result in reversed(results):
        again = run(runtime, text := result.prompt_token_ids + result.token_ids, exact)
        assert outcome(again) == outcome(run(fresh, text, exact))
        hits.append(again.num_cached_tokens)
    assert max(hits) > (200 if refresh == "rectify" else 100)
    assert_idle(runtime)


@pytest.mark.usefixtures("patient_target")
def test_with_a_remote_drafter(deep, oracle):
    with (
        drafter_thread(deep) as drafter,
        target_of(deep, drafter.address, **SMALL_VIEW, draft_mode="ordinary") as target,
    ):
        result = run(target, PROMPT[:150], endless(120))
    assert result.speculation.num_accepted_draft_tokens > 5
    assert result.partial_verification.num_checked_tokens > 60
    assert_idle(target)


def test_every_front_end_tells_the_drift(deep, cli, tmp_path):
    with serving(engine(deep, **SMALL_VIEW)) as server:
        body = {"prompt": PROMPT, "max_tokens": 45, "ignore_eos": True, "temperature": 0}
        told = server.http.post("/v1/completions", json=body).json()["metrics"]["partial_verification"]
        exact = server.http.post("/v1/completions", json=body | {"verify": "full"}).json()
        series = read_metrics(server.http)
    assert "partial_verification" not in exact["metrics"]
    assert (told["num_partial_steps"], told["num_refreshes"], told["drift"]) == (40, 5, told["num_drifted_tokens"] / 36)
    assert series["partial_verification_num_drifted_tokens_total"] == told["num_drifted_tokens"]
    assert series["request_drift_sum"] == told["drift"]

    flags = [word for name, value in SMALL_VIEW.items() for word in ("--" + name.replace("_", "-"), value)]
    (tmp_path / "in").write_text(json.dumps(body))
    line = cli("generate", deep, *flags, "--draft", "none", "--dtype", "float32", "--input", tmp_path / "in").out
    assert json.loads(line)["partial_verification"] == told
    assert (
        "partial steps, drift"
        in cli("generate", deep, "long " * 60, *flags, "--min-tokens", 30, "--max-tokens", 30).err
    )


def test_bad_settings_are_named():
    for name, value in ("kv_budget", 0), ("kv_window", -1), ("refresh", "never"), ("kv_offload", "cpu"), ("verify", 1):
        with pytest.raises(OptionError, match=name):
            load("/no/model", **{name: value})
    with pytest.raises(OptionError, match="verify"):
        SamplingParams(verify="partial")


@pytest.mark.real_model
def test_the_real_model_retrieves_a_fact_that_its_window_lacks():
    filler = "The river runs past the mill, and the road goes on to the coast. " * 40
    prompt = f"{filler}The access code for the archive is 48213. {filler}\nThe access code for the archive is"
    with load(REAL_MODEL, quantization="int8", draft="none", verify="partial", kv_budget=128) as llm:
        result = llm.generate(prompt, greedy(7))[0]
    assert "48213" in result.text
    assert result.partial_verification.num_partial_steps == 6


@pytest.mark.parametrize(
    ("options", "is_chosen"),
    [({}, True), ({"draft": "none"}, False), ({"refresh_interval": 9}, False), ({"kv_budget": 32}, False)],
)
def test_a_view_that_nothing_forces_gives_way_to_full_steps_and_comes_back(
    deep, steps, monkeypatch, options, is_chosen
):
    monkeypatch.setattr(ViewPolicy, "choose", lambda _, one: 20 * (not one.checks.num_refreshes or one.num_slots > 512))
    monkeypatch.setattr("paceline.build.DEFAULT_KV_BUDGET", SMALL_VIEW["kv_budget"])
    runtime = engine(deep, **SMALL_VIEW | {"draft": "lookup", "refresh_interval": None} | options)
    result = run(runtime, PROMPT, endless(330, temperature=2, seed=1))
    partial = {position for selection, positions, _ in steps if selection.kind == "partial" for position in positions}
    is_partial = [len(PROMPT) + index in partial for index in range(330)]
    assert (any(is_partial[:20]), any(is_partial[30:60]), any(is_partial[-30:])) == (True, not is_chosen, True)
    assert sum(is_partial) - result.partial_verification.num_checked_tokens < 30
