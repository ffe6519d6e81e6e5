"""Combines prompt lookup with a model-based drafter, so that one tree holds the drafts of both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.backends.handles import Activations
from paceline.backends.outcome import Outcome
from paceline.spec_decode.hints import with_hints
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, DraftedAhead, Drafter, HiddenStateSpan
from paceline.spec_decode.tree import TreeBatch


class MergedDrafter(Drafter):
    """Passes the drafts of `hint_drafter` to `main_drafter` as hints, which it may score and extend in one pass."""

    def __init__(self, hint_drafter: Drafter, main_drafter: Drafter) -> None:
        self.aux_layers = main_drafter.aux_layers
        self.drafts_ahead = main_drafter.drafts_ahead
        self._hint_drafter = hint_drafter
        self._main_drafter = main_drafter

    def warm_up(self, max_requests: int) -> None:
        self._hint_drafter.warm_up(max_requests)
        self._main_drafter.warm_up(max_requests)

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        self._hint_drafter.observe(new_tokens)
        self._main_drafter.observe(new_tokens)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        hints = self._hint_drafter.propose(batch, budget, deadline)
        return with_hints(self._main_drafter.propose(replace(batch, hints=hints), budget, deadline), hints)

    def predraft(self, batch: DraftBatch, verifying: TreeBatch, budget: Budget) -> None:
        self._main_drafter.predraft(batch, verifying, budget)

    def draft_ahead(
        self, batch: DraftBatch, outcome: Outcome, hidden_states: Activations, budget: Budget, deadline: float
    ) -> DraftedAhead | None:
        return self._main_drafter.draft_ahead(batch, outcome, hidden_states, budget, deadline)

    def complete(self, batch: DraftBatch, drafted: TreeBatch, budget: Budget, deadline: float) -> TreeBatch:
        return with_hints(drafted, self._hint_drafter.propose(batch, budget, deadline))

    def combine_hidden_states(self, hidden_states: Sequence[Activations]) -> Activations:
        return self._main_drafter.combine_hidden_states(hidden_states)

    def observe_hidden_states(self, hidden_states: Activations, spans: Sequence[HiddenStateSpan]) -> None:
        self._main_drafter.observe_hidden_states(hidden_states, spans)

    def truncate(self, request_id: int, num_tokens: int) -> None:
        self._hint_drafter.truncate(request_id, num_tokens)
        self._main_drafter.truncate(request_id, num_tokens)

    def release(self, request_id: int) -> None:
        self._hint_drafter.release(request_id)
        self._main_drafter.release(request_id)
