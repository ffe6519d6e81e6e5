"""Runs a draft model or an EAGLE-3 head on a round's trees. The local drafters and the draft service share it."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from paceline.backends.growth import (
    CALIBRATION_POINTS,
    MAX_LEVELS,
    SPREAD,
    DraftTexts,
    Expansion,
    Grower,
    Growth,
    StopRule,
)
from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.backends.protocol import Backend
from paceline.backends.sampling import SamplerSettings, SamplerState
from paceline.backends.segments import Ints, PageTable, SegmentBatch, ints, pages_for, shared_table
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.policy.planner import DraftPlan, DraftPlanner
from paceline.spec_decode.protocol import DraftBatch, DraftedAhead, needs_masks
from paceline.spec_decode.tree import TreeBatch


class DraftModel(Protocol):
    backend: Backend

    def expand(self, segments: SegmentBatch, hidden_states: Activations | None) -> Sequence[Activations]:
        """Runs one forward pass. It returns the logits and, if it takes hidden states, the next ones."""

    def new_grower(self) -> Grower | None: ...


class Text(NamedTuple):
    """The end of one request's text in a draft model's KV cache."""

    uncomputed: Sequence[int]  # the tokens that the first pass computes; the last one gives ROOT its children
    end: int  # the position after them
    num_slots: int  # that the last of them attends to
    table: PageTable
    num_tree_slots: int  # that are reserved after the text

    def with_placeholders(self, count: int) -> "Text":
        """Returns the text with rows for up to `count` tokens of an `Outcome`, which take the first tree slots."""
        uncomputed = [*self.uncomputed, *[0] * count]
        return Text(uncomputed, self.end + count, self.num_slots + count, self.table, self.num_tree_slots - count)


class TextBatch:
    """The texts that a round's trees continue. With an `outcome`, each ends with placeholders for its tokens."""

    def __init__(
        self, texts: Sequence[Text], samplers: Sequence[RequestSampler], vocab_size: int, outcome: Outcome | None = None
    ) -> None:
        self.uncomputed, ends, num_slots, tables, num_tree_slots = zip(*texts, strict=True)
        self.num_tree_slots = ints(num_tree_slots)
        self.computed = DraftTexts(tables, samplers, ints(num_slots), ints(ends), vocab_size, outcome)
        self.grammars = {row: sampler.grammar for row, sampler in enumerate(samplers) if sampler.grammar}

    def segments(self, trees: DraftTrees, expansion: Expansion) -> SegmentBatch:
        """Returns the rows of the trees' next pass, which must then be run."""
        texts, seeds = self.computed, trees.seeds
        if trees.is_started:
            return trees.growth.level(expansion, texts)
        segments = SegmentBatch.of_trees(
            self.uncomputed,
            texts.ends,
            (seeds.tokens, seeds.parents, seeds.depths),
            num_visible_slots=texts.num_slots,
            num_logit_rows=seeds.sizes + 1,
            tables=texts.tables,
        )
        segments.ending_with = texts.following
        return segments


def new_trees(
    batch: DraftBatch, texts: TextBatch, budget: Budget, planner: DraftPlanner, seeds: TreeBatch | None = None
) -> DraftTrees:
    """Returns the trees that a local drafter is to grow."""
    return DraftTrees(
        batch.request_ids,
        TreeBatch.empty(len(batch)) if seeds is None else seeds,
        budget,
        branches=planner.branches,
        max_slots=texts.num_tree_slots,
        max_depths=batch.max_depths.clip(max=budget.max_tokens_per_request),
    )


class TreeRunner:
    """Runs all levels in one call of the back end where it can. It measures them for the planner."""

    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._backend = model.backend
        self.grower = model.new_grower()

    def warm_up(self, max_requests: int, vocab_size: int, branches: int) -> None:
        """Compiles and records the levels now. Later, a target that waited for that would give up on its drafter."""
        if self.grower is None:
            return
        sampler = SamplerState(SamplerSettings(), 0, [0], vocab_size)
        for num_requests, width in self.grower.warm_up_levels(max_requests):
            ones = np.ones(num_requests, np.int64)
            growth = Growth.start(
                num_seeds=0,
                branches=branches,
                max_slots=0 * ones,  # So no node is expanded, and no KV is written.
                max_depths=ones,
                calibration=np.zeros((num_requests, 2, CALIBRATION_POINTS)),
            )
            table = PageTable(shared_table([0] * pages_for(1 + width)))
            texts = DraftTexts([table] * num_requests, [sampler] * num_requests, ones, ones, vocab_size)
            self.grower.grow(growth, texts, [], 1, width, None)

    def attach(
        self, trees: DraftTrees, texts: TextBatch, expansion: Expansion, logits: Activations, first_row: int = 0
    ) -> None:
        """Waits for a pass over `TextBatch.segments`, and gives its nodes their children."""
        batch = trees.growth.sample_batch(expansion, texts.computed, first_row)
        if grammars := texts.grammars:
            rows = enumerate(expansion.requests.tolist())
            batch = batch._replace(masks={row: grammars[i].mask(batch.path(row)) for row, i in rows if i in grammars})
        trees.attach(
            expansion, self._backend.sample(logits, texts.computed.vocab_size, batch, trees.growth.branches, SPREAD)
        )

    def grow(
        self,
        trees: DraftTrees,
        texts: TextBatch,
        planner: DraftPlanner,
        *,
        levels: int,
        width: int,
        rule: StopRule | None,
        deadline: float = np.inf,
        hidden_states: Activations | None = None,
    ) -> list[int]:
        """Runs the first pass unless that is done, and then the levels that fit. Returns the rows of each pass.

        `hidden_states` are the inputs of the first pass's rows, for a model that takes them.
        """
        backend, started = self._backend, time.monotonic()
        num_requests, num_slots = len(trees.seeds), int(texts.computed.num_slots.sum())
        first_pass, outputs = None, []
        grower = None if needs_masks(len(texts.grammars), num_requests) else self.grower
        if not trees.is_started:
            expansion = trees.first_expansion
            first_pass = texts.segments(trees, expansion)
            outputs = list(self._model.expand(first_pass, hidden_states))
            if grower is None or trees.seeds.width:
                self.attach(trees, texts, expansion, outputs.pop(0))
            trees.is_started = True

        levels_started = backend.mark_time()
        levels = min(levels, _levels_before(deadline, planner, texts, 1 if rule else width))
        if grower is None:
            level_rows = self._run_levels(trees, texts, outputs, levels, lambda: trees.growth.select(width, rule))
        else:
            level_rows = (
                grower.grow(trees.growth, texts.computed, outputs, levels, width, rule) if levels or outputs else []
            )
        seconds = backend.seconds_between(levels_started, backend.mark_time()) if level_rows else 0.0
        if level_rows:
            mean_rows = round(sum(level_rows) / len(level_rows))
            planner.level_model.observe(mean_rows, seconds / len(level_rows), num_slots, num_requests)
        if first_pass is None:
            return level_rows
        planner.first_pass_model.observe_pass(first_pass, time.monotonic() - started - seconds)
        return [len(first_pass.token_ids), *level_rows]

    def grow_ahead(
        self,
        trees: DraftTrees,
        texts: TextBatch,
        planner: DraftPlanner,
        plan: DraftPlan,
        deadline: float,
        hidden_states: Activations | None = None,
    ) -> DraftedAhead:
        """Queues the first pass and the levels, for texts that end with an outcome."""
        assert self.grower is not None
        backend, num_requests = self._backend, len(trees.seeds)
        levels = min(plan.levels, _levels_before(deadline, planner, texts, plan.width))
        first_pass = texts.segments(trees, trees.first_expansion)
        started = backend.mark_time()
        outputs = self._model.expand(first_pass, hidden_states)
        levels_started = backend.mark_time()
        wait_for_levels = self.grower.start(trees.growth, texts.computed, outputs, levels, plan.width)
        ended = backend.mark_time()

        def wait() -> tuple[TreeBatch, float]:
            wait_for_levels()
            return trees.trees(), backend.seconds_between(started, ended)

        def learn() -> None:
            planner.first_pass_model.observe_pass(first_pass, backend.seconds_between(started, levels_started))
            if levels:
                seconds, num_slots = backend.seconds_between(levels_started, ended), texts.computed.num_slots.sum()
                planner.level_model.observe(num_requests * plan.width, seconds / levels, int(num_slots), num_requests)
            planner.record(trees.growth)

        return DraftedAhead(trees.request_ids, wait, learn)

    def _run_levels(
        self,
        trees: DraftTrees,
        texts: TextBatch,
        hidden_states: list[Activations],
        levels: int,
        select: Callable[[], Expansion],
    ) -> list[int]:
        """Does what a `Grower` does, a pass at a time. `hidden_states` has the roots' outputs, if there are any."""
        growth, backend = trees.growth, self._backend
        output_rows: Ints = np.arange(len(growth.tokens))[:, None].repeat(growth.tokens.shape[1], 1)
        level_rows: list[int] = []
        while len(level_rows) < levels and len((expansion := select()).nodes):
            inputs = None
            if hidden_states:
                parent_rows = output_rows[expansion.requests, growth.parents[expansion]]
                inputs = backend.take_rows(backend.stack_rows(hidden_states), parent_rows.tolist())
                output_rows[expansion] = len(output_rows) + sum(level_rows) + np.arange(len(expansion.nodes))
            logits, *outputs = self._model.expand(texts.segments(trees, expansion), inputs)
            hidden_states += outputs
            self.attach(trees, texts, expansion, logits)
            level_rows.append(len(expansion.nodes))
        return level_rows


def _levels_before(deadline: float, planner: DraftPlanner, texts: TextBatch, width: int) -> int:
    """Returns how many levels are expected to begin in time."""
    num_requests, num_slots = len(texts.uncomputed), int(texts.computed.num_slots.sum())
    level_seconds = planner.level_model.seconds(num_requests * width, num_slots, num_requests)
    return int(np.ceil((deadline - time.monotonic()) / level_seconds).clip(0, MAX_LEVELS))
