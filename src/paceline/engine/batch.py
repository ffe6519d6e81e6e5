"""What the stages of a step hand to one another, and the layout of the step's rows.

The arrays here have an entry for each of `Batch.requests`. What only some requests have is kept by that index.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.backends.handles import TimeMark
from paceline.backends.rounds.table import Committed, Verification
from paceline.backends.rounds.tree import TreeBatch
from paceline.backends.segments import Ints, PageArray, PageTable, SegmentBatch
from paceline.engine.request import Request
from paceline.engine.step_output import StepOutput
from paceline.kv_cache.partial.protocol import KvSelection
from paceline.runner.model_output import ModelOutput


class Batch(NamedTuple):
    """The scheduler's result. A request gets rows for its next tokens that have no KV.

    The first `num_prompts` requests are in prefill or in a refresh. Each of the others has one row, for its last token,
    which the host may not have read yet.
    """

    requests: Sequence[Request]
    seats: Ints
    num_prompts: int
    num_tokens: Ints
    max_ends: Ints  # where the rows end, if the running round gives each request the most that it can
    samples_token: NDArray[np.bool_]  # whether the rows reach the request's last token, so that the step adds one
    max_nodes: Ints  # the KV slots that are reserved for a draft
    tables: Sequence[PageTable]
    source_layers: Mapping[int, PageArray]  # as in `Segment`
    selections: Mapping[int, KvSelection]  # a request that has none attends to every block, and has no view to tell
    prompt_logprob_positions: Mapping[int, range]
    aux_segments: SegmentBatch | None
    num_spare_rows: int  # the rows that are left for draft tokens
    concurrency: int  # the requests that decode together, now or as soon as their prefill is done
    admitted: Sequence[Request]
    failed: Mapping[Request, str]  # requests that were dropped, with the reason

    @property
    def is_empty(self) -> bool:
        return not self.requests and not self.aux_segments

    def num_visible_slots(self, ends: Ints) -> Ints:
        """The KV slots that the last of each request's rows attends to, if they end there."""
        counts = ends.copy() if self.selections else ends
        for index, selection in self.selections.items():
            counts[index] -= selection.num_skipped_slots
        return counts


class BatchLayout:
    """Owns every row offset of a step.

    The forward pass is a ragged batch. The auxiliary workload's segments come first. Each request then has one
    segment, with a row for each scheduled token and then a row for each draft node.

    Only the last rows of a segment get logits. Those are, in order: rows for prompt logprobs, rows that are sampled
    again to measure drift, the request's last token, and the draft nodes.
    """

    def __init__(self, batch: Batch, trees: TreeBatch) -> None:
        aux, sizes = batch.aux_segments, trees.sizes
        self.trees = trees
        self.first_segment = len(aux) if aux else 0
        self.num_logit_rows = batch.samples_token + sizes
        for index, selection in batch.selections.items():
            self.num_logit_rows[index] += len(selection.rechecks)
        for index, positions in batch.prompt_logprob_positions.items():
            self.num_logit_rows[index] += len(positions)
        # The row of each request's last scheduled token, in the pass and in its logits. Its tree's rows follow it.
        self.root_rows = (batch.num_tokens + sizes).cumsum() - sizes + (len(aux.token_ids) - 1 if aux else -1)
        self.end_logit_rows = self.num_logit_rows.cumsum() + (aux.num_logit_rows.sum() if aux else 0)
        self.root_logit_rows = self.end_logit_rows - sizes - batch.samples_token


class TargetPass(NamedTuple):
    """The executor's result: the target's forward pass, which may still be running."""

    batch: Batch
    segments: SegmentBatch
    output: ModelOutput
    started: TimeMark
    errors: Mapping[int, str]  # by request id, for each request whose offloaded KV could not be read or written


class Round(NamedTuple):
    """The verifier's first result: a pass and its verification, both of which are queued."""

    target_pass: TargetPass
    layout: BatchLayout
    selections: Mapping[int, KvSelection]  # those of the batch that count
    due: list[int]  # the indices in the batch of the requests that get a token
    requests: list[Request]  # those requests
    verification: Verification
    wait: Callable[[], Committed]
    ended: TimeMark

    @property
    def holds_up_scheduling(self) -> bool:
        """Whether the next step's rows depend on more of this round than how many tokens it gives."""
        has_logprobs = bool(self.target_pass.batch.prompt_logprob_positions)
        return has_logprobs or any(selection.kind != "partial" for selection in self.selections.values())


class Accepted(NamedTuple):
    """Its second: a round that the host has read. The arrays have a row for each of `Round.due`."""

    round: Round
    read_at: float  # the `time.monotonic()` at which the device had finished it
    seconds: float  # that the forward pass and the verification took
    tokens: Ints  # as in `Committed`, but with none for a request that has left
    counts: Ints  # of those tokens
    paths: Ints
    output: StepOutput
    ended: list[Request]  # those that have finished, or for which no token could be sampled
    taken_back: dict[Request, list[int]]  # the held tokens that a refresh is now to confirm
