"""Drafts with a small language model in the target's process."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from paceline.engine.model_runner import ModelRunner
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.drafters.draft_context import DraftContext
from paceline.spec_decode.drafters.expansion import ExpandedNode, ExpansionBatch
from paceline.spec_decode.drafters.local import LocalDrafter, RequestsById, reserve_nodes
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.policy.compression import compress_prompt
from paceline.spec_decode.policy.forecast import BRANCHES
from paceline.spec_decode.policy.growth import select_leaves
from paceline.spec_decode.policy.latency_model import LatencyModel

_PREFILL_CHUNK_ROWS = 192
_FREE_UNCOMPUTED_TOKENS = 8  # This many uncomputed tokens join a draft pass without counting as a prefill.
_MAX_EXPECTED_OUTPUT = 256  # A request with a distant limit is expected to generate this many more tokens.


@dataclass
class _Text:
    """A request's observed tokens. `truncate` may need those that have left the context's window."""

    tokens: list[int]  # The compressed prompt, and all that followed it.
    num_omitted: int  # How many tokens compression took out of the prompt.


class ModelDrafter(LocalDrafter):
    """Prefills a request only when it first drafts for it, so a request that gets no drafts costs no forward pass."""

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
        self._texts: dict[int, _Text] = {}
        self._contexts: dict[int, DraftContext] = {}

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        if request_id in self._contexts:
            self._texts[request_id].tokens += token_ids
            self._contexts[request_id].extend(token_ids)
        else:
            prompt = compress_prompt(token_ids, self._context_ratio, self._latency_model)
            self._texts[request_id] = _Text(prompt, num_omitted=len(token_ids) - len(prompt))
            self._contexts[request_id] = DraftContext(self._model, request_id, prompt)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        text = self._texts.get(request_id)
        if text is None or (num_removed := text.num_omitted + len(text.tokens) - num_tokens) <= 0:
            return
        del text.tokens[-num_removed:]
        if not self._contexts[request_id].remove_last(num_removed):
            self._contexts[request_id].release()
            self._contexts[request_id] = DraftContext(self._model, request_id, text.tokens)

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)
        if context := self._contexts.pop(request_id, None):
            context.release()

    def _draft_tree(self, request_id: int) -> DraftTree | None:
        return context.draft_tree if (context := self._contexts.get(request_id)) else None

    def _begin_round(self, trees: list[DraftTree], requests: RequestsById, budget: Budget) -> list[DraftTree]:
        trees = [draft_tree for draft_tree in trees if self._contexts[draft_tree.request_id].reserve()]
        for draft_tree in trees:
            self._contexts[draft_tree.request_id].add_hints(requests[draft_tree.request_id].hint)
        return self._without_costly_prefills(trees, budget)

    def _without_costly_prefills(self, trees: list[DraftTree], budget: Budget) -> list[DraftTree]:
        """Leaves out each request whose prefill would cost more than drafting the rest of its output would save."""
        if all(draft_tree.num_uncomputed <= _FREE_UNCOMPUTED_TOKENS for draft_tree in trees):
            return trees
        # A round nets about twice the gain of its first pass, and yields about two tokens. The two factors cancel.
        gain_per_token = select_leaves(trees, budget, self._latency_model, self._forecast).net_gain / len(trees)
        row_cost = self._latency_model.row_seconds * budget.tokens_per_second

        def is_profitable(draft_tree: DraftTree) -> bool:
            prefill_cost = (draft_tree.num_uncomputed - _FREE_UNCOMPUTED_TOKENS) * row_cost
            return prefill_cost <= gain_per_token * min(draft_tree.max_depth, _MAX_EXPECTED_OUTPUT)

        return [draft_tree for draft_tree in trees if is_profitable(draft_tree)]

    def _expand(self, nodes_by_request: Mapping[int, list[int]], requests: RequestsById) -> list[ExpandedNode]:
        if not (items := reserve_nodes(self._contexts, nodes_by_request, requests)):
            return []
        chunk_rows = max(_FREE_UNCOMPUTED_TOKENS, _PREFILL_CHUNK_ROWS // len(items))
        for context, _, _ in items:
            while context.draft_tree.num_uncomputed > chunk_rows:
                chunk = context.prefill_segment(chunk_rows)
                self._model.forward([chunk])
                context.finish_prefill(chunk)

        batch = ExpansionBatch(items, self._vocab_size, self._branches)
        self._model.backend.synchronize()
        started = time.perf_counter()
        expanded = batch.finish(self._model.backend, self._model.forward(batch.segments))
        self._latency_model.observe_pass(batch.segments, time.perf_counter() - started)
        return expanded
