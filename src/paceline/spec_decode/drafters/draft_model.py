"""A small model in this process."""

import time
from collections.abc import Mapping, Sequence

from paceline.engine.model_runner import ModelRunner
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.drafters.expansion import Expansion
from paceline.spec_decode.drafters.local import LocalDrafter, Orders, reserved_parts
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.compression import compressed
from paceline.spec_decode.policy.forecast import BRANCHES
from paceline.spec_decode.policy.growth import leaves_that_pay
from paceline.spec_decode.policy.latency_model import LatencyModel
from paceline.spec_decode.tree import Node

_CHUNK_ROWS = 192
_SHORT_BACKLOG = 8
_HORIZON = 256  # tokens that an answer with a distant limit is expected to run for


class ModelDrafter(LocalDrafter):
    def __init__(
        self,
        model: ModelRunner,
        target_vocab_size: int,
        latency_model: LatencyModel,
        context_ratio: float | None = None,
        branches: int = BRANCHES,
    ) -> None:
        super().__init__(latency_model)
        self._model = model
        self._vocab_size = min(model.vocab_size, target_vocab_size)
        self._context_ratio = context_ratio
        self._branches = branches
        self._contexts: dict[int, DraftContext] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        if request_id in self._contexts:
            self._contexts[request_id].extend(token_ids)
        else:
            prompt = compressed(token_ids, self._context_ratio, self._latency_model)
            self._contexts[request_id] = DraftContext(self._model, request_id, prompt)

    def release(self, request_id: int) -> None:
        if context := self._contexts.pop(request_id, None):
            context.release()

    def _draft_tree(self, request_id: int) -> DraftTree | None:
        return context.draft_tree if (context := self._contexts.get(request_id)) else None

    def _begin(self, trees: list[DraftTree], orders: Orders, budget: Budget) -> list[DraftTree]:
        trees = [draft_tree for draft_tree in trees if self._contexts[draft_tree.request_id].reserve()]
        for draft_tree in trees:
            self._contexts[draft_tree.request_id].add_hints(orders[draft_tree.request_id].hint)
        return self._worth_catching_up(trees, budget)

    def _worth_catching_up(self, trees: list[DraftTree], budget: Budget) -> list[DraftTree]:
        """Leaves out requests whose unread text would cost more than drafting the rest of the answer saves."""
        if all(draft_tree.num_uncomputed <= _SHORT_BACKLOG for draft_tree in trees):
            return trees
        # A round nets about twice what its first pass does and yields about two tokens, so this is per token.
        saving = leaves_that_pay(trees, budget, self._latency_model, self._forecast)[1] / len(trees)
        row_price = self._latency_model.row_seconds * budget.tokens_per_second
        return [
            draft_tree
            for draft_tree in trees
            if (draft_tree.num_uncomputed - _SHORT_BACKLOG) * row_price <= saving * min(draft_tree.max_depth, _HORIZON)
        ]

    def _expand(self, nodes_of: Mapping[int, list[int]], orders: Orders) -> list[tuple[int, list[Node]]]:
        if not (parts := reserved_parts(self._contexts, nodes_of, orders)):
            return []
        chunk_rows = max(_SHORT_BACKLOG, _CHUNK_ROWS // len(parts))
        for context, _, _ in parts:
            while context.draft_tree.num_uncomputed > chunk_rows:
                self._model.forward([chunk := context.read(chunk_rows)])
                context.mark_read(len(chunk.token_ids))

        expansion = Expansion(parts, self._vocab_size, self._branches)
        self._model.backend.synchronize()
        started = time.perf_counter()
        families = expansion.finish(self._model.backend, self._model.forward(expansion.segments))
        self._latency_model.observe_pass(expansion.segments, time.perf_counter() - started)
        return families
