"""Verifies a pass's drafts in the seat table, and later reads what that has committed into the requests."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

import numpy as np

from paceline.backends.rounds.table import Committed, SeatTable, Verification
from paceline.backends.rounds.tree import Bools, Source, TreeBatch
from paceline.backends.segments import NO_TOKEN, Ints, TreeSlots, ints
from paceline.engine.batch import Accepted, BatchLayout, Round, TargetPass
from paceline.engine.request import Request
from paceline.engine.scoring import Scorer
from paceline.engine.step_output import RowDetails, StepOutput
from paceline.kv_cache.partial.protocol import Sampled
from paceline.runner.model_runner import ModelRunner


class Verifier:
    """Accepts a draft token only if it is the very token that the target samples at that node.

    The sampling noise is a function of the seed, the position and the token id. So the target's sample at a node is
    the one that plain decoding would have made there, and speculation never changes a token.
    """

    def __init__(self, runner: ModelRunner, table: SeatTable) -> None:
        self._runner = runner
        self._table = table

    def start(self, target_pass: TargetPass, layout: BatchLayout) -> Round:
        """Queues the verification after the pass. The host must have read the round before."""
        batch, cache = target_pass.batch, self._runner.kv_cache
        is_due = batch.samples_token.tolist()
        due = [index for index, request in enumerate(batch.requests) if request.is_live and is_due[index]]
        selections = {index: one for index, one in batch.selections.items() if batch.requests[index].is_live}
        requests = [batch.requests[index] for index in due]
        rows, trees = (slice(None), layout.trees) if len(due) == len(is_due) else (due, layout.trees.take(due))
        lengths = [len(request.tokens) for request in requests]
        tables = [batch.tables[index] for index in due]
        verification = Verification(
            seats=batch.seats[rows],
            samplers=[request.sampler for request in requests],
            trees=trees,
            root_rows=layout.root_rows[rows],
            root_logit_rows=layout.root_logit_rows[rows],
            slots=TreeSlots(tables, ints([n - one.num_skipped_slots for n, one in zip(lengths, tables, strict=True)])),
            masks=_masks(requests, trees),
        )
        wait = _nothing_committed
        if due:
            wait = self._table.verify(target_pass.output.logits, verification, cache.full_tensors, cache.window_tensors)
        ended = self._runner.backend.mark_time()

        # Whatever is queued from now on finds the KV of this pass's tokens.
        for index in range(batch.num_prompts):
            if not is_due[index] and batch.requests[index].is_live:
                batch.requests[index].kv.advance(int(batch.max_ends[index]))
        depths = np.maximum.reduce(trees.depths, 1, initial=0).tolist()
        partial = {index for index, selection in selections.items() if selection.kind == "partial"}
        for index, request, length, depth in zip(due, requests, lengths, depths, strict=True):
            request.kv.advance(length, depth + 1, is_partial=index in partial)
        return Round(target_pass, layout, selections, due, requests, verification, wait, ended)

    def finish(self, round_: Round) -> Accepted:
        """Waits for a round, and gives its tokens to the requests that are still there."""
        target_pass, requests = round_.target_pass, round_.requests
        tokens, paths, remaining = round_.wait()
        seconds = self._runner.backend.seconds_between(target_pass.started, round_.ended)
        read_at = time.monotonic()
        self._runner.note_compaction(round_.verification.slots, paths)
        errors = target_pass.errors
        gone = {row for row, request in enumerate(requests) if not request.kv.pending or request.request_id in errors}
        if gone:
            tokens = tokens.copy()
            tokens[list(gone)] = NO_TOKEN
        counts, is_accepted = np.add.reduce(tokens >= 0, 1), paths >= 0
        lacks_bonus_token = counts == np.add.reduce(is_accepted, 1)
        output = _output(round_, tokens, paths, is_accepted)
        scorer = Scorer(self._runner, target_pass, round_.layout)
        for row, logprobs in scorer.logprobs(round_.due, tokens, paths).items():
            output.details[row].logprobs = logprobs
        sampled = _sampled(round_, scorer, output, remaining, lacks_bonus_token, gone) if round_.selections else {}

        columns = requests, tokens.tolist(), counts.tolist(), remaining.tolist()
        for row, (request, padded, count, num_left) in enumerate(zip(*columns, strict=True)):
            if row not in gone:
                request.commit(padded[:count], num_left)
        scorer.add_prompt_logprobs()
        taken_back = _advance_views(round_, sampled, output) if sampled else {}

        ended = []
        for row in (lacks_bonus_token | (remaining == 0)).nonzero()[0].tolist():
            if row not in gone and (request := requests[row]) not in taken_back:
                ended.append(request)
                if request.remaining:
                    output.details[row].error = _why_no_token(request)
        output.details = dict(output.details)
        return Accepted(round_, read_at, seconds, tokens, counts, paths, output.without(gone), ended, taken_back)


def _output(round_: Round, tokens: Ints, paths: Ints, is_accepted: Bools) -> StepOutput:
    """Its `details` make an entry for any row that is asked for."""
    batch, trees, requests = round_.target_pass.batch, round_.verification.trees, round_.requests
    sources = np.zeros(tokens.shape, np.int64)
    details: defaultdict[int, RowDetails] = defaultdict(RowDetails)
    if paths.size:
        sources[:, :-1] = trees.sources[np.arange(len(paths))[:, None], paths] * is_accepted
        for row in [row for row, request in enumerate(requests) if request.prediction]:
            details[row].num_predicted_tokens = int(np.count_nonzero(trees.sources[row] == Source.PREDICTION))
    for row, index in enumerate(round_.due[: batch.num_prompts]):
        if index < batch.num_prompts and batch.max_ends[index] == (request := requests[row]).prompt_length:
            details[row].cached_tokens = request.num_cached_tokens
            details[row].prompt_logprobs = request.prompt_logprobs
            details[row].partial = request.view.metrics
    return StepOutput(ints([request.request_id for request in requests]), tokens, sources, trees.sizes, details)


def _sampled(
    round_: Round, scorer: Scorer, output: StepOutput, remaining: Ints, lacks_bonus_token: Bools, gone: Set[int]
) -> dict[int, Sampled]:
    """Returns what each view is to hear, by index in the batch. The requests must not have committed the round yet."""
    requests, rechecked = round_.target_pass.batch.requests, scorer.rechecks(round_.selections)
    sampled = {index: Sampled(requests[index].tokens, [], [], samples) for index, samples in rechecked.items()}
    for row, index in enumerate(round_.due):
        if row not in gone and (selection := round_.selections.get(index)):
            is_token, grammar = output.tokens[row] >= 0, requests[index].sampler.grammar
            new_tokens = output.tokens[row, is_token].tolist()
            sampled[index] = Sampled(
                tokens=requests[index].tokens,
                sources=output.sources[row, is_token].tolist(),
                masks=[grammar.mask(new_tokens[:depth]) if grammar else b"" for depth in range(len(new_tokens))],
                rechecked=rechecked.get(index, []),
                retrieved=scorer.retrieved_blocks(index) if selection.retrieval else None,
                has_ended=not remaining[row],
                lacks_bonus_token=bool(lacks_bonus_token[row]),
            )
    return sampled


def _advance_views(round_: Round, sampled: Mapping[int, Sampled], output: StepOutput) -> dict[Request, list[int]]:
    """Returns the tokens that the views have had taken back, and leaves all held ones out of the output."""
    taken_back, rows = {}, {index: row for row, index in enumerate(round_.due)}
    output.tokens, output.num_draft_tokens = output.tokens.copy(), output.num_draft_tokens.copy()
    for index, news in sampled.items():
        request, selection = round_.target_pass.batch.requests[index], round_.selections[index]
        if count := request.view.advance(request.kv, selection, news):
            taken_back[request] = request.take_back(count)
        if (row := rows.get(index)) is None:
            continue
        details = output.details[row]
        details.partial, details.is_partial = request.view.metrics, selection.kind == "partial"
        # A held token counts as drafted in its partial step, and as accepted once it is confirmed.
        if selection.holds_tokens:
            output.tokens[row], output.sources[row], details.is_held = NO_TOKEN, 0, True
        elif selection.unconfirmed is not None:
            output.num_draft_tokens[row] = 0
            if details.num_predicted_tokens:
                details.num_predicted_tokens = 0
    return taken_back


def _nothing_committed() -> Committed:
    no_rows = np.empty((0, 1), np.int64)
    return Committed(no_rows, no_rows[:, :0], no_rows[:, 0])


def _masks(requests: Sequence[Request], trees: TreeBatch) -> dict[int, list[bytes]]:
    """On a GPU the pass is running meanwhile."""
    return {
        row: list(map(grammar.mask, [(), *trees.path_tokens(row)[: trees.sizes[row]]]))
        for row, request in enumerate(requests)
        if (grammar := request.sampler.grammar)
    }


def _why_no_token(request: Request) -> str:
    if (grammar := request.sampler.grammar) and grammar.error:
        return f"the schema is too complex to enforce ({grammar.error}); simplify it"
    return "the model gave no token a finite logit; check its weights, and that the request leaves some token allowed"
