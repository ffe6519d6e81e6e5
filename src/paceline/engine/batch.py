"""What the stages of a step hand to one another, and the layout of the step's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from paceline.backends.protocol import Activations, Segment
from paceline.engine.request import Request
from paceline.kv_cache.partial.protocol import Blocks, KvSelection
from paceline.spec_decode.tree import ROOT, TokenTree

_NO_DRAFT = TokenTree()


@dataclass(frozen=True, kw_only=True, eq=False)
class ScheduledRequest:
    """A request's part in one step: a row for each of `request.tokens[start:end]`."""

    request: Request
    start: int
    end: int
    samples_token: bool  # whether the rows reach the request's last token, so that the step samples a new one
    selection: KvSelection
    prompt_logprob_positions: range

    @property
    def num_visible_slots(self) -> int:
        """The KV slots that the last of these rows attends to."""
        return self.end - self.selection.num_skipped_slots


@dataclass(frozen=True, kw_only=True)
class Batch:
    """The scheduler's result: which tokens of which requests the step computes."""

    requests: Sequence[ScheduledRequest]
    aux_segments: Sequence[Segment] = ()
    num_spare_rows: int = 0  # the rows that are left for draft tokens
    concurrency: int = 0  # the requests that decode together, now or as soon as their prefill is done
    preempted: Sequence[Request] = ()
    failed: Mapping[Request, str] = field(default_factory=dict)  # requests that were dropped, with the reason

    @property
    def is_empty(self) -> bool:
        return not self.requests and not self.aux_segments


@dataclass(frozen=True, kw_only=True)
class Drafts:
    """The speculator's result: the token trees that the step verifies. Their KV slots are already reserved."""

    trees: Mapping[int, TokenTree] = field(default_factory=dict)  # by request id
    aux_layers: Sequence[int] = ()  # the layers whose input hidden states the drafter wants from this pass


@dataclass(frozen=True, kw_only=True, eq=False)
class RequestRows:
    """Where one request's rows are in the forward pass, and in its logits."""

    scheduled: ScheduledRequest
    draft: TokenTree
    segment_index: int
    # Rows of the pass, and so of its hidden states.
    token_rows: range
    draft_rows: range
    # Rows of the logits.
    prompt_logprob_rows: range
    recheck_rows: range
    sample_rows: range  # the logits after the last token, then those after each draft node

    @property
    def request(self) -> Request:
        return self.scheduled.request

    @property
    def num_logit_rows(self) -> int:
        return self.sample_rows.stop - self.prompt_logprob_rows.start

    def logits_after(self, node: int) -> int:
        """The row of the logits that predict the token after a draft node, or after ROOT."""
        return self.sample_rows[node - ROOT]

    def logits_of_prompt(self, position: int) -> int:
        """The row of the logits at one of the scheduled `prompt_logprob_positions`."""
        return self.prompt_logprob_rows[position - self.scheduled.prompt_logprob_positions.start]

    def rows_along(self, path: Sequence[int]) -> list[int]:
        """The rows of the scheduled tokens, and then those of the draft nodes in `path`."""
        return [*self.token_rows, *(self.draft_rows[node] for node in path)]


class BatchLayout:
    """Owns every row offset of a step.

    The forward pass is a ragged batch. The auxiliary workload's segments come first. Each request then has one
    segment, with a row for each scheduled token and then a row for each draft node.

    Only the last rows of a segment get logits. Those are, in order: rows for prompt logprobs, rows that are sampled
    again to measure drift, the request's last token, and the draft nodes.
    """

    def __init__(self, batch: Batch, drafts: Drafts) -> None:
        pass_rows = _RowCounter(sum(len(segment.token_ids) for segment in batch.aux_segments))
        logit_rows = _RowCounter(sum(segment.logit_rows for segment in batch.aux_segments))
        self.requests: list[RequestRows] = []
        for index, scheduled in enumerate(batch.requests, len(batch.aux_segments)):
            draft = drafts.trees.get(scheduled.request.request_id, _NO_DRAFT)
            rows = RequestRows(
                scheduled=scheduled,
                draft=draft,
                segment_index=index,
                token_rows=pass_rows.take(scheduled.end - scheduled.start),
                draft_rows=pass_rows.take(len(draft)),
                prompt_logprob_rows=logit_rows.take(len(scheduled.prompt_logprob_positions)),
                recheck_rows=logit_rows.take(len(scheduled.selection.rechecks)),
                sample_rows=logit_rows.take(1 + len(draft) if scheduled.samples_token else 0),
            )
            self.requests.append(rows)


class _RowCounter:
    def __init__(self, start: int) -> None:
        self._next = start

    def take(self, count: int) -> range:
        self._next += count
        return range(self._next - count, self._next)


@dataclass(frozen=True, kw_only=True)
class ForwardResult:
    """The model runner's result: what the target's forward pass computed."""

    layout: BatchLayout
    segments: Sequence[Segment]
    logits: Activations
    aux_hidden_states: Sequence[Activations]  # a matrix for each of `Drafts.aux_layers`
    retrieved_blocks: Mapping[int, Blocks]  # by segment index, for each refresh
    errors: Mapping[int, str]  # by request id, for each request whose offloaded KV could not be read or written


@dataclass(frozen=True)
class Accepted:
    """The verifier's result for one request. The tokens themselves are pending in the request."""

    path: Sequence[int] = ()  # the accepted draft nodes, from the root down
    sampling_failed: bool = False  # the bonus token is missing, because no token had a finite logit
