"""Drafts with a small language model in the target's process."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paceline.backends.growth import BRANCHES
from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.runner.latency_model import LatencyModel
from paceline.runner.model_runner import ModelRunner
from paceline.runner.warm_up import warm_up
from paceline.spec_decode.drafters.draft_context import (
    MAX_INLINE_TOKENS,
    Continued,
    DraftContext,
    extend_all,
    mark_grown,
    usable_seeds,
)
from paceline.spec_decode.drafters.tree_runner import TextBatch, TreeRunner, new_trees
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.compression import compress_prompt
from paceline.spec_decode.policy.planner import DraftPlan, DraftPlanner
from paceline.spec_decode.protocol import DraftBatch, DraftedAhead, Drafter
from paceline.spec_decode.tree import TreeBatch

_FREE_UNCOMPUTED_TOKENS = 8  # This many uncomputed tokens join a draft pass without counting as a prefill.
_MAX_EXPECTED_OUTPUT = 256  # A request with a distant limit is expected to generate this many more tokens.
_TOKENS_PER_ROUND = 2  # Roughly what a request gains in a round.


@dataclass
class _Text:
    """A request's observed tokens. `truncate` may need those that have left the context's window."""

    tokens: list[int]  # The compressed prompt, and all that followed it.
    num_omitted: int  # How many tokens compression took out of the prompt.


class ModelDrafter(Drafter):
    """Prefills a request only when it first drafts for it, so a request that gets no drafts costs no forward pass."""

    def __init__(
        self,
        model: ModelRunner,
        target_vocab_size: int,
        latency_model: LatencyModel,
        context_ratio: float | None = None,
        branches: int = BRANCHES,
        *,
        max_num_batched_tokens: int,
    ) -> None:
        self._chunk_rows = max_num_batched_tokens
        self._model = model
        self._vocab_size = min(model.vocab_size, target_vocab_size)
        self._context_ratio = context_ratio
        self._is_asynchronous = model.backend.traits.is_asynchronous
        self._runner = TreeRunner(model)
        self.drafts_ahead = self._is_asynchronous and self._runner.grower is not None
        self._planner = DraftPlanner(
            latency_model, min(branches, self._vocab_size), stops_early=not self._is_asynchronous
        )
        self._texts: dict[int, _Text] = {}
        self._contexts: dict[int, DraftContext] = {}

    def warm_up(self, max_requests: int) -> None:
        warm_up(self._model)
        self._runner.warm_up(max_requests, self._vocab_size, self._planner.branches)

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        known = [request_id for request_id in new_tokens if request_id in self._texts]
        extend_all(self._model, [self._contexts[id_] for id_ in known], [new_tokens[id_] for id_ in known])
        for request_id, token_ids in new_tokens.items():
            if text := self._texts.get(request_id):
                text.tokens += token_ids
            else:
                prompt = compress_prompt(
                    token_ids, self._context_ratio, self._planner.first_pass_model, len(new_tokens)
                )
                self._texts[request_id] = _Text(prompt, num_omitted=len(token_ids) - len(prompt))
                self._contexts[request_id] = DraftContext(self._model, prompt)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        if not budget.allows_drafts or time.monotonic() >= deadline:
            return TreeBatch.empty(len(batch))
        plan, contexts = self._prepare(batch, budget)
        if not contexts:
            return TreeBatch.empty(len(batch))
        trees = self._grow(list(contexts.values()), batch.take(list(contexts)), plan, budget, deadline)
        return TreeBatch.gather(len(batch), [(list(contexts), trees)])

    def draft_ahead(
        self, batch: DraftBatch, outcome: Outcome, hidden_states: Activations, budget: Budget, deadline: float
    ) -> DraftedAhead | None:
        plan, contexts = self._prepare(batch, budget)
        max_new_pages = self._model.allocator.pool.available // max(len(contexts), 1)
        max_tokens, by_row = outcome.max_tokens.tolist(), {}
        for row, context in contexts.items():
            text = context.text(max_tokens[row] + plan.max_slots, max_new_pages).with_placeholders(max_tokens[row])
            if text.num_tree_slots >= 0:
                by_row[row] = text
        if not by_row:
            return None
        ready, outcome = batch.take(list(by_row)), outcome.take(list(by_row), self._vocab_size)
        texts = TextBatch(list(by_row.values()), ready.samplers, self._vocab_size, outcome)
        trees = new_trees(ready, texts, budget, self._planner)
        ahead = self._runner.grow_ahead(trees, texts, self._planner, plan, deadline)
        for place, row in enumerate(by_row):
            contexts[row].grown = Continued(outcome, place)
        return ahead

    def truncate(self, request_id: int, num_tokens: int) -> None:
        text = self._texts.get(request_id)
        if text is None or (num_removed := text.num_omitted + len(text.tokens) - num_tokens) <= 0:
            return
        del text.tokens[-num_removed:]
        if not self._contexts[request_id].remove_last(num_removed):
            self._contexts[request_id].release()
            self._contexts[request_id] = DraftContext(self._model, text.tokens)

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)
        if context := self._contexts.pop(request_id, None):
            context.release()

    def _prepare(self, batch: DraftBatch, budget: Budget) -> tuple[DraftPlan, dict[int, DraftContext]]:
        """Returns a round's plan and, by row, the contexts that are to get a draft, which are ready for it."""
        contexts = [self._contexts[request_id] for request_id in batch.request_ids]
        for context, request_id in zip(contexts, batch.request_ids, strict=True):
            context.kv.salt = batch.salts[request_id]
        plan = self._planner.plan(len(batch), sum([len(context.tokens) for context in contexts]), budget)
        rows = self._worth_drafting_for(contexts, batch, plan, budget) if plan.net_gain > 0 else []
        rows = self._prefill({row: contexts[row] for row in rows}, is_alone=len(batch) == 1)
        return plan, {row: contexts[row] for row in rows}

    def _worth_drafting_for(
        self, contexts: Sequence[DraftContext], batch: DraftBatch, plan: DraftPlan, budget: Budget
    ) -> list[int]:
        """Leaves out each request that gets no pages, or whose prefill would cost more than its drafts would save."""
        row_cost = self._planner.first_pass_model.row_seconds * budget.tokens_per_second
        gain_per_token = plan.net_gain / len(batch) / _TOKENS_PER_ROUND
        gains = (gain_per_token * batch.max_depths.clip(max=_MAX_EXPECTED_OUTPUT)).tolist()
        return [
            row
            for row, context in enumerate(contexts)
            if context.reserve() and (context.num_uncomputed - _FREE_UNCOMPUTED_TOKENS) * row_cost <= gains[row]
        ]

    def _grow(
        self, contexts: Sequence[DraftContext], batch: DraftBatch, plan: DraftPlan, budget: Budget, deadline: float
    ) -> TreeBatch:
        # To expand hints takes a download after the first pass, which would stall a GPU.
        num_hints = 0 if self._is_asynchronous else batch.hints.width
        max_new_pages = self._model.allocator.pool.available // len(contexts)
        texts = TextBatch(
            [context.text(num_hints + plan.max_slots, max_new_pages) for context in contexts],
            batch.samplers,
            self._vocab_size,
        )
        seeds = TreeBatch.empty(len(batch))
        if num_hints:
            is_wanted = plan.is_worth_expanding(budget.expected_gains(batch.request_ids, batch.hints))
            is_wanted &= batch.hints.depths < batch.max_depths[:, None]
            seeds = usable_seeds(batch.hints, is_wanted, texts.num_tree_slots, self._vocab_size)
        trees = new_trees(batch, texts, budget, self._planner, seeds)
        self._runner.grow(
            trees, texts, self._planner, levels=plan.levels, width=plan.width, rule=plan.rule, deadline=deadline
        )
        mark_grown(contexts, trees)
        self._planner.record(trees.growth)
        return trees.trees()

    def _prefill(self, contexts: Mapping[int, DraftContext], *, is_alone: bool) -> list[int]:
        """Returns the rows whose texts are ready. Unless a request is alone, a step prefills one chunk's worth.

        A long prompt would otherwise stall every stream of the batch.
        """
        max_inline_rows = max(_FREE_UNCOMPUTED_TOKENS, MAX_INLINE_TOKENS // max(len(contexts), 1))
        num_rows_left = self._chunk_rows
        ready = []
        for row, context in contexts.items():
            while context.needs_prefill(max_inline_rows) and num_rows_left:
                chunk = context.prefill_segment(num_rows_left)
                self._model.forward([chunk])
                context.finish_prefill(chunk)
                num_rows_left -= 0 if is_alone else len(chunk.token_ids)
            if not context.needs_prefill(max_inline_rows):
                ready.append(row)
        return ready
