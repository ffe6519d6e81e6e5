"""What the stages of a step hand to one another, and the layout of the step's rows.

The arrays here have an entry for each of `Batch.requests`. What only some requests have is kept by that index.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from paceline.backends.handles import Activations, TimeMark
from paceline.backends.segments import Ints, SegmentBatch
from paceline.engine.request import Request
from paceline.kv_cache.partial.protocol import Blocks, KvSelection
from paceline.sampling.logprobs import TokenLogprob
from paceline.spec_decode.tree import TreeBatch


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The scheduler's result. A request gets a row for each of `request.tokens[start:end]`."""

    requests: Sequence[Request]
    starts: Ints
    ends: Ints
    samples_token: NDArray[np.bool_]  # whether the rows reach the request's last token, so that the step adds one
    selections: Mapping[int, KvSelection]  # a request that has none attends to every block, and has no view to tell
    prompt_logprob_positions: Mapping[int, range]
    aux_segments: SegmentBatch | None
    num_spare_rows: int  # the rows that are left for draft tokens
    concurrency: int  # the requests that decode together, now or as soon as their prefill is done
    preempted: Sequence[Request]
    failed: Mapping[Request, str]  # requests that were dropped, with the reason

    @property
    def is_empty(self) -> bool:
        return not self.requests and not self.aux_segments

    @property
    def num_visible_slots(self) -> Ints:
        """The KV slots that the last of each request's rows attends to."""
        counts = self.ends.copy()
        for index, selection in self.selections.items():
            counts[index] -= selection.num_skipped_slots
        return counts


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """The speculator's result: the token trees that the step verifies. Their KV slots are already reserved."""

    trees: TreeBatch  # each tree's nodes come before its empty places
    aux_layers: Sequence[int] = ()  # the layers whose input hidden states the drafter wants from this pass


class BatchLayout:
    """Owns every row offset of a step.

    The forward pass is a ragged batch. The auxiliary workload's segments come first. Each request then has one
    segment, with a row for each scheduled token and then a row for each draft node.

    Only the last rows of a segment get logits. Those are, in order: rows for prompt logprobs, rows that are sampled
    again to measure drift, the request's last token, and the draft nodes.
    """

    def __init__(self, batch: Batch, trees: TreeBatch) -> None:
        aux = batch.aux_segments
        self.first_segment = len(aux) if aux else 0
        self.num_rows = batch.ends - batch.starts + trees.sizes
        self.num_sample_rows = batch.samples_token + trees.sizes
        self.num_logit_rows = self.num_sample_rows.copy()
        for index, selection in batch.selections.items():
            self.num_logit_rows[index] += len(selection.rechecks)
        for index, positions in batch.prompt_logprob_positions.items():
            self.num_logit_rows[index] += len(positions)
        # Rows of the pass, and so of its hidden states.
        end_rows = self.num_rows.cumsum() + (len(aux.token_ids) if aux else 0)
        self.first_rows = end_rows - self.num_rows
        self.first_draft_rows = end_rows - trees.sizes
        # Rows of the logits. Those after a draft node follow those after the request's last token, which is ROOT.
        end_logit_rows = self.num_logit_rows.cumsum() + (aux.num_logit_rows.sum() if aux else 0)
        self.first_logit_rows = end_logit_rows - self.num_logit_rows
        self.root_logit_rows = end_logit_rows - self.num_sample_rows


@dataclass(frozen=True, kw_only=True)
class ForwardResult:
    """The model runner's result: what the target's forward pass computes. The pass may still be running."""

    batch: Batch
    trees: TreeBatch
    layout: BatchLayout
    segments: SegmentBatch
    started: TimeMark
    logits: Activations
    aux_hidden_states: Sequence[Activations]  # a matrix for each of `Drafts.aux_layers`
    retrieved_blocks: Callable[[int], Blocks]  # waits for the blocks of the refresh in the segment of this index
    errors: Mapping[int, str]  # by request id, for each request whose offloaded KV could not be read or written


@dataclass(frozen=True, kw_only=True)
class Accepted:
    """The verifier's result. Its tokens are already committed to the requests."""

    result: ForwardResult
    seconds: float  # that the forward pass and the verification took
    new_tokens: Mapping[int, list[int]]  # for each request that was due a token, and is still in the engine
    tokens: Ints  # the same as [requests, depth + 1], with NO_TOKEN past the end
    paths: Ints  # [requests, depth]: the draft nodes whose tokens were committed, and then ROOT
    logprobs: Mapping[int, list[TokenLogprob]]
    held: Set[int]  # the requests whose new tokens wait for a refresh, and may have been taken back already
    confirmed: Set[int]  # those whose draft was the tokens that they had held
    failed: Mapping[int, str]  # the requests for which no token could be sampled, with the reason
