"""An EAGLE-3 head, through the engine."""

from itertools import count

import pytest
import torch

from paceline import SamplingParams
from paceline.backends.noise import gumbel_noise, noise_key
from paceline.backends.segments import Segment, SegmentBatch
from paceline.engine.aux_workload import AuxBatch
from paceline.spec_decode.drafters.eagle3 import Eagle3Drafter
from tests.checkpoints import VOCAB, edited_copy
from tests.engines import assert_idle, complete, endless, load, outcome, random_prompt, runtime_with
from tests.heads import HeadOracle, write_head
from tests.kv_cache.views import PAGE_BYTES, SMALL_VIEW
from tests.spec_decode.trees import by_path

# With so few likely tokens, even a random head's tree holds the truth, and often not on its first branch.
FEW_TOKENS = {"logit_bias": {5: 30, 6: 30, 8: 30}}
SAMPLED = {"temperature": 1.5, "seed": 7}


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    return write_head(tmp_path_factory.mktemp("head"))


@pytest.fixture(scope="module")
def oracle(head, deep):
    return HeadOracle(head, deep)


@pytest.fixture(scope="module")
def undrafted(deep):
    return load(deep, draft="none")


@pytest.fixture
def drafts(monkeypatch):
    """Each tree that a head proposes, with its text and its request's sampler."""
    seen, learn, draft = [], Eagle3Drafter.learn, Eagle3Drafter.draft
    drafted = {}

    def spy_on_draft(self, batch, budget, deadline):
        drafted.clear()
        hints = batch.table.candidates(batch.seats)
        batch.table.drop_candidates(batch.seats)
        draft(self, batch, budget, deadline)
        trees = batch.table.candidates(batch.seats)
        drafted.update({batch.requests[row]: by_path(trees, row) for row in trees.sizes.nonzero()[0]})
        if batch.is_caught_up and hints.width:
            batch.add(hints)

    def spy_on_learn(self):
        """Only now does a host that is behind know the texts."""
        known = [request for request in drafted if request.is_live]
        seen.extend((request.tokens.copy(), drafted[request], request.sampler) for request in known)
        drafted.clear()
        learn(self)

    monkeypatch.setattr(Eagle3Drafter, "draft", spy_on_draft)
    monkeypatch.setattr(Eagle3Drafter, "learn", spy_on_learn)
    return seen


def engine(deep, head, *more, **options):
    return runtime_with(deep, **{"draft": (head, *more), "draft_tokens": 7, "draft_quantization": "none"} | options)


def worst_error(drafts, oracle, rounds=8):
    """Of a confidence, in a sample of the trees. Any wrong hidden state, KV, position or noise would show in it."""
    errors = []
    for text, tree, sampler in drafts[:: max(1, len(drafts) // rounds)]:
        hidden_states = oracle.hidden_states(text)
        for parent in {path[:-1] for path in tree}:
            path, params = list(parent), sampler.params
            scores = oracle.logits(hidden_states, text, path)
            scores[list(params.logit_bias)] += torch.tensor(list(params.logit_bias.values()))
            noise = gumbel_noise(noise_key(sampler.seed, len(text) + len(path)), VOCAB)
            shares = ((scores + params.temperature * torch.from_numpy(noise)) / 0.7).softmax(0)
            errors += [abs(value - float(shares[node[-1]])) for node, (_, value) in tree.items() if node[:-1] == parent]
    return max(errors)


@pytest.mark.parametrize("settings", [{}, SAMPLED])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"backend": "reference"},
        {"max_num_batched_tokens": 16},
        {"kv_cache_memory_bytes": 9 * PAGE_BYTES},
        {"more": ["lookup"]},
        {"is_behind": True},
        {"is_behind": True, "kv_cache_memory_bytes": 9 * PAGE_BYTES, "max_num_batched_tokens": 16},
    ],
    ids=str,
)
def test_the_tokens_are_plain_decodings_and_the_drafts_the_oracles(
    deep, head, oracle, undrafted, drafts, options, settings
):
    options = dict(options)
    runtime = engine(deep, head, *options.pop("more", ()), **options)
    prompts = [random_prompt(length, length) for length in (1, 17, 33, 50)]
    params = endless(40, **FEW_TOKENS, **settings)
    results = complete(runtime, prompts, [params] * 4)
    assert list(map(outcome, results)) == list(map(outcome, undrafted.generate(prompts, params)))
    assert min(result.speculation.mean_acceptance_length for result in results) > 1.5
    assert worst_error(drafts, oracle) < 1e-3
    assert max(max(map(len, tree)) for _, tree, _ in drafts) >= 3
    assert bool(runtime.engine.scheduler.preemptions) == ("kv_cache_memory_bytes" in options)
    assert_idle(runtime)


@pytest.mark.parametrize(("width", "options"), [(48, {}), (48, {"backend": "reference"}), (80, {})], ids=str)
def test_a_head_of_another_width_than_its_target(deep, tmp_path, undrafted, drafts, width, options):
    norms = {f"fc_norm.{index}.weight": torch.ones(64) for index in range(3)}
    head = write_head(tmp_path, width=width, tensors=norms, fc_norm=True)
    prompts, params = [random_prompt(17), random_prompt(33)], endless(20, **FEW_TOKENS)
    results = complete(engine(deep, head, **options), prompts, [params] * 2)
    assert list(map(outcome, results)) == list(map(outcome, undrafted.generate(prompts, params)))
    assert worst_error(drafts, HeadOracle(head, deep), rounds=3) < 1e-3


def test_under_the_adaptive_policy_with_int8_a_grammar_and_penalties(deep, head, undrafted):
    params = [endless(60, **FEW_TOKENS, frequency_penalty=0.5), endless(30, speculative=False), endless(50, **SAMPLED)]
    params.append(SamplingParams(max_tokens=30, seed=1, json_schema={"type": "array"}))
    prompts = [random_prompt(20, seed) for seed in range(4)]
    runtime = runtime_with(deep, draft=(head, "lookup"))
    assert "the EAGLE-3 head" in runtime.description
    results = complete(runtime, prompts, params)
    assert list(map(outcome, results)) == list(map(outcome, undrafted.generate(prompts, params)))
    assert_idle(runtime)


@pytest.mark.parametrize("first", [endless(1), endless(40, speculative=False), endless(40, **FEW_TOKENS)], ids=range(3))
def test_a_prefix_cache_hit_leaves_the_drafts_as_they_were(deep, head, oracle, drafts, first):
    runtime, prompt = engine(deep, head), random_prompt(100)
    (earlier,) = complete(runtime, [prompt], [first])
    drafts.clear()
    text = prompt + (earlier.token_ids if first.speculative else []) + [9, 9]
    (result,) = complete(runtime, [text], [endless(20, **FEW_TOKENS)])
    assert result.num_cached_tokens == (128 if len(text) > 128 else 96)
    assert worst_error(drafts, oracle) < 1e-3
    assert_idle(runtime)


@pytest.mark.parametrize("length", [40, 70, 77])
def test_choices_that_find_a_prompt_during_its_prefill_miss_no_page(deep, head, oracle, drafts, length):
    runtime = engine(deep, head, max_num_batched_tokens=32)
    complete(runtime, [random_prompt(length)], [endless(9, n=3, **FEW_TOKENS, **SAMPLED)])
    assert worst_error(drafts, oracle, rounds=99) < 1e-3


@pytest.mark.drafter_fails("ZeroDivisionError")
def test_a_pass_that_failed_leaves_nothing_in_the_cache(deep, head):
    runtime = engine(deep, head)
    runtime.loaded.draft_head.expand = lambda segments, states: 1 / 0
    complete(runtime, [random_prompt(70)], [endless(2)])
    assert runtime.loaded.draft_head.allocator.pool.free_evictable() == []
    assert_idle(runtime)


def test_a_page_that_ends_in_another_requests_token_is_skipped_and_those_after_it_are_found(deep, head, drafts):
    runtime, shared = engine(deep, head), random_prompt(48)
    complete(runtime, [[*shared, 2]], [endless(2)])
    lengths, forward = [], runtime.loaded.draft_head.expand
    runtime.loaded.draft_head.expand = lambda parts, states: lengths.append(parts.seq_lens[0]) or forward(parts, states)
    confidences = []
    for cached in 48, 80:
        drafts.clear(), lengths.clear()
        assert complete(runtime, [shared + [3] * 40], [endless(3)])[0].num_cached_tokens == cached
        assert 88 - 16 in lengths
        confidences.append(drafts[0][1])
    assert confidences[0] == confidences[1]


@pytest.mark.drafter_fails("ZeroDivisionError")
def test_after_a_failure_it_drafts_again_from_the_next_page(deep, head, undrafted, drafts):
    runtime, params = engine(deep, head), endless(120, **FEW_TOKENS)
    fuse, calls = runtime.loaded.draft_head.fuse, count()
    runtime.loaded.draft_head.fuse = lambda hidden_states: 1 / 0 if next(calls) == 3 else fuse(hidden_states)
    (result,) = complete(runtime, [random_prompt(40)], [params])
    assert outcome(result) == outcome(undrafted.generate(random_prompt(40), params)[0])
    assert len(drafts[-1][0]) > 150
    assert_idle(runtime)


def test_with_no_pages_for_the_head_the_target_goes_on(deep, head, undrafted):
    runtime, params = engine(deep, head), endless(60, **FEW_TOKENS)
    allocator = runtime.loaded.draft_head.allocator
    with allocator.borrowed(allocator.capacity - 48):
        (result,) = complete(runtime, [random_prompt(30)], [params])
    assert outcome(result) == outcome(undrafted.generate(random_prompt(30), params)[0])
    assert result.speculation.num_accepted_draft_tokens > 0
    assert_idle(runtime)


@pytest.mark.parametrize(
    ("changes", "options", "most"),
    [({"max_position_embeddings": 64}, {}, 64), ({}, {"draft_context_ratio": 0.25}, 180)],
)
def test_it_attends_to_no_more_than_its_length_or_its_share(deep, tmp_path, undrafted, changes, options, most):
    runtime = engine(deep, write_head(tmp_path, **changes), **options)
    segments, forward = [], runtime.loaded.draft_head.expand
    runtime.loaded.draft_head.expand = lambda parts, states: segments.extend(parts) or forward(parts, states)
    (result,) = complete(runtime, [random_prompt(400)], [params := endless(50, **FEW_TOKENS)])
    assert outcome(result) == outcome(undrafted.generate(random_prompt(400), params)[0])
    assert most - 16 < max(one.seq_len - len(one.parents) for one in segments if one.logit_rows) <= most
    assert max(one.positions[-1] for one in segments) > 440


def test_in_passes_that_begin_with_an_aux_workloads_rows(deep, head, oracle, drafts):
    runtime, steps = engine(deep, head), count()
    with runtime.engine.runner.borrowed_pages(3) as page:
        aux_batches = [AuxBatch(), AuxBatch(SegmentBatch.of([Segment([1, 2, 3], range(3), 3, page)]))]
        runtime.engine.aux_workload.shares_steps = True
        runtime.engine.aux_workload.begin = lambda demand: aux_batches[next(steps) % 3 // 2]
        complete(runtime, [random_prompt(30)], [endless(30, **FEW_TOKENS)])
    assert worst_error(drafts, oracle) < 1e-3


def test_one_branch_makes_a_chain(deep, head, drafts):
    complete(engine(deep, head, draft_branches=1), [random_prompt(20)], [endless(30, **FEW_TOKENS)])
    assert all(list(map(len, tree)) == list(range(1, len(tree) + 1)) for _, tree, _ in drafts)
    assert max(len(tree) for _, tree, _ in drafts) > 2


@pytest.mark.parametrize("refresh", ["rectify", "reselect"])
@pytest.mark.parametrize("offloaded", [False, True])
def test_partial_verification_leaves_only_exact_pages_in_the_heads_cache(
    deep, head, oracle, drafts, tmp_path, refresh, offloaded
):
    options = {"kv_offload": tmp_path, "kv_cache_memory_bytes": 36 * PAGE_BYTES, "max_num_batched_tokens": 64}
    runtime = engine(deep, head, **SMALL_VIEW, refresh=refresh, **options if offloaded else {})
    prompt = random_prompt(600 if offloaded else 200)
    (result,) = complete(runtime, [prompt], [endless(100, **FEW_TOKENS)])
    assert result.partial_verification.num_refreshes > 3
    assert result.speculation.mean_acceptance_length > 1.5
    assert len(drafts) >= result.partial_verification.num_partial_steps - 1
    drafts.clear()
    (again,) = complete(runtime, [prompt + result.token_ids], [endless(5, verify="full", **FEW_TOKENS)])
    assert (again.num_cached_tokens > len(prompt) + 40) == (refresh == "rectify")
    assert worst_error(drafts, oracle) < 1e-3
    assert_idle(runtime)


@pytest.mark.parametrize(
    ("rope", "base"),
    [({"type": "yarn"}, 1e4), ({"type": "yarn", "finetuned": True}, 1e4), ({"rope_type": "yarn"}, 1e6)],
)
def test_a_head_from_specpvs_trainer_gets_the_rope_base_that_it_was_trained_with(tiny, tmp_path, capsys, rope, base):
    rope = rope | {"factor": 2.0, "original_max_position_embeddings": 128}
    changes = {"rope_scaling": rope, "rope_theta": 1e6, "rope_parameters": None}
    head = edited_copy(write_head(tmp_path / "head"), tmp_path / "edited", **changes)
    frequencies = runtime_with(tiny, draft=head, quiet=False).loaded.draft_head.config.attention.rope.frequencies
    assert frequencies[1] == pytest.approx(base ** (-1 / len(frequencies)), rel=0.3)
    assert ("its rope base is 10,000" in capsys.readouterr().err) == (base == 1e4)
