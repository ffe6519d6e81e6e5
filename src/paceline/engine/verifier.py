"""The fourth stage of a step: samples the target's tokens, follows each draft tree, and commits what was accepted."""

from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import NamedTuple

import numpy as np

from paceline.backends.handles import TimeMark
from paceline.backends.sampling import SampleBatch, Verified
from paceline.backends.segments import NO_TOKEN, ROOT, Ints, TreeSlots, ints, padded_rows, ranges
from paceline.engine.batch import Accepted, ForwardResult
from paceline.engine.request import Request
from paceline.runner.model_runner import ModelRunner
from paceline.sampling.logprobs import TokenLogprob, token_logprobs


class Verifying(NamedTuple):
    """A verification that is queued."""

    verification: Callable[[], Verified] | None  # There is none if no request is due a token.
    commit: Callable[[], Accepted]  # waits for it, and commits the tokens


class Verifier:
    """Accepts a draft token only if it is the very token that the target samples at that node.

    The sampling noise is a function of the seed, the position and the token id. So the target's sample at a node is
    the one that plain decoding would have made there, and speculation never changes a token.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._backend = runner.backend

    def start(self, result: ForwardResult) -> Verifying:
        """Queues the verification after the pass."""
        own = slice(result.layout.first_segment, None)
        slots = TreeSlots(result.segments.tables[own], (result.segments.seq_lens - result.segments.tree_sizes)[own])
        wait = None
        if result.batch.samples_token.any():
            vocab_size, cache = self._runner.vocab_size, self._runner.kv_cache
            wait = self._backend.verify(
                result.logits, vocab_size, _sample_batch(result), cache.full_tensors, slots, cache.window_tensors
            )
        return Verifying(wait, partial(self._commit, result, slots, wait, self._backend.mark_time()))

    def _commit(
        self, result: ForwardResult, slots: TreeSlots, wait: Callable[[], Verified] | None, ended: TimeMark
    ) -> Accepted:
        batch = result.batch
        no_tokens = np.full((len(batch.requests), 1), NO_TOKEN)
        tokens, paths = wait() if wait else (no_tokens, no_tokens[:, :0])
        self._runner.note_compaction(slots, paths)
        rechecked = self._recheck(result)
        num_sampled, num_accepted = (tokens >= 0).sum(1), (paths >= 0).sum(1)

        new_tokens: dict[int, list[int]] = {}
        held: set[int] = set()
        confirmed: set[int] = set()
        num_committed = [0] * len(batch.requests)
        columns = batch.requests, batch.samples_token.tolist(), tokens.tolist(), num_sampled.tolist()
        computed = (batch.ends + num_accepted).tolist()
        for index, (request, samples_token, row, count) in enumerate(zip(*columns, strict=True)):
            if request.is_removed or request.request_id in result.errors:
                continue
            if index in batch.selections:
                committed = self._commit_with_view(
                    result, index, row[:count], computed[index], rechecked.get(index, [])
                )
                if request.view.holds_tokens and batch.selections[index].kind == "partial":
                    held.add(index)
                    _hold(request, result.trees.sources[index, paths[index, : num_accepted[index]]], len(committed))
                elif request.unconfirmed and samples_token:
                    confirmed.add(index)
                    request.unconfirmed = []
            else:
                committed = request.commit(row[:count])
                request.kv.computed = request.kv.exact = min(computed[index], len(request.tokens))
            if samples_token:
                new_tokens[index] = committed
                num_committed[index] = len(committed)

        is_committed = np.arange(tokens.shape[1]) < ints(num_committed)[:, None]
        paths = np.where(is_committed[:, :-1], paths, ROOT)
        self._add_prompt_logprobs(result)
        lacks_bonus_token = (batch.samples_token & (num_sampled == num_accepted)).nonzero()[0].tolist()
        return Accepted(
            result=result,
            seconds=self._backend.seconds_between(result.started, ended),
            new_tokens=new_tokens,
            tokens=np.where(is_committed, tokens, NO_TOKEN),
            paths=paths,
            logprobs=self._logprobs(result, new_tokens, paths, held),
            held=held,
            confirmed=confirmed,
            failed={
                index: _why_no_token(batch.requests[index])
                for index in lacks_bonus_token
                if index in new_tokens and index not in held and batch.requests[index].remaining
            },
        )

    def _commit_with_view(
        self, result: ForwardResult, index: int, token_ids: list[int], computed: int, rechecked: list[int]
    ) -> list[int]:
        request, selection = result.batch.requests[index], result.batch.selections[index]
        grammar = request.sampler.grammar
        masks = [grammar.mask(token_ids[:depth]) if grammar else b"" for depth in range(len(token_ids))]
        committed = request.commit(token_ids)
        request.view.record_samples(selection, request.tokens, rechecked, masks[: len(committed)])
        retrieved = result.retrieved_blocks(result.layout.first_segment + index) if selection.retrieval else None
        request.view.advance(request.kv, selection, min(computed, len(request.tokens)), retrieved)
        return committed

    def _recheck(self, result: ForwardResult) -> dict[int, list[int]]:
        """Samples again, from exact logits, the tokens that partial steps chose. Each request's form a chain."""
        rechecks = {index: one.rechecks for index, one in result.batch.selections.items() if one.rechecks}
        if not rechecks:
            return {}
        requests = [result.batch.requests[index] for index in rechecks]
        starts = [min(positions) + 1 for positions in rechecks.values()]  # of the first token that is checked
        counts = ints(list(map(len, rechecks.values())))
        chains = [
            request.tokens[start:][:count] for request, start, count in zip(requests, starts, counts, strict=True)
        ]
        tokens = padded_rows(chains, NO_TOKEN)
        depths = ranges(0 * counts, counts)
        masks = [mask for positions in rechecks.values() for mask in positions.values()]
        batch = SampleBatch(
            states=[request.sampler.rewound(start) for request, start in zip(requests, starts, strict=True)],
            tokens=tokens,
            parents=np.tile(np.arange(tokens.shape[1]) + ROOT, (len(tokens), 1)),
            rows=ranges(result.layout.root_logit_rows[list(rechecks)] - counts, counts),
            requests=np.arange(len(counts)).repeat(counts),
            nodes=depths + ROOT,
            depths=depths,
            masks={row: mask for row, mask in enumerate(masks) if mask},
        )
        samples = self._backend.sample(result.logits, self._runner.vocab_size, batch, 1, 0.0).tokens[:, 0]
        return {index: part.tolist() for index, part in zip(rechecks, np.split(samples, counts.cumsum()), strict=False)}

    def _add_prompt_logprobs(self, result: ForwardResult) -> None:
        for index, scheduled in result.batch.prompt_logprob_positions.items():
            request = result.batch.requests[index]
            # Fewer positions are missing than were scheduled if another choice of this prompt was in the same step.
            missing = request.missing_prompt_logprobs(scheduled.stop)
            if missing and request.prompt_logprobs is not None and request.request_id not in result.errors:
                rows = ints(missing) + result.layout.first_logit_rows[index] - scheduled.start
                token_ids = request.tokens[missing.start + 1 : missing.stop + 1]
                nums_top = [request.sampler.params.prompt_logprobs or 0] * len(missing)
                request.prompt_logprobs += self._score(result, rows, token_ids, nums_top)

    def _logprobs(
        self, result: ForwardResult, new_tokens: Mapping[int, list[int]], paths: Ints, held: Set[int]
    ) -> dict[int, list[TokenLogprob]]:
        requests = result.batch.requests
        wanted = {
            index: num_top
            for index in new_tokens
            if (num_top := requests[index].sampler.params.logprobs) is not None and index not in held
        }
        if not wanted:
            return {}
        rows = [
            result.layout.root_logit_rows[index] + parent - ROOT
            for index in wanted
            for parent in [ROOT, *paths[index]][: len(new_tokens[index])]
        ]
        token_ids = [token for index in wanted for token in new_tokens[index]]
        nums_top = [num_top for index, num_top in wanted.items() for _ in new_tokens[index]]
        scored = iter(self._score(result, ints(rows), token_ids, nums_top) if rows else ())
        return {index: [next(scored) for _ in new_tokens[index]] for index in wanted}

    def _score(
        self, result: ForwardResult, rows: Ints, token_ids: list[int], nums_top: list[int]
    ) -> list[TokenLogprob]:
        num_top = min(max(nums_top), self._runner.vocab_size)
        return token_logprobs(
            self._backend.logprobs(result.logits, rows, ints(token_ids), num_top), token_ids, nums_top
        )


def _sample_batch(result: ForwardResult) -> SampleBatch:
    """Asks for the token after ROOT and after each draft node, for the requests that are due one."""
    trees, counts = result.trees, result.layout.num_sample_rows
    samplers = [request.sampler for request in result.batch.requests]
    requests = np.arange(len(counts)).repeat(counts)
    places = ranges(0 * counts, counts)  # ROOT's is 0
    depths = np.zeros_like(places)
    depths[places > 0] = trees.depths[trees.is_node]
    masks: dict[int, bytes] = {}
    for index, grammar in [(index, sampler.grammar) for index, sampler in enumerate(samplers) if sampler.grammar]:
        paths = [(), *trees.path_tokens(index)][: counts[index]]
        masks.update(enumerate(map(grammar.mask, paths), int(counts[:index].sum())))
    rows = result.layout.root_logit_rows[requests] + places
    return SampleBatch(samplers, trees.tokens, trees.parents, rows, requests, places + ROOT, depths, masks)


def _hold(request: Request, draft_sources: Ints, num_new: int) -> None:
    """Marks a partial step's tokens as held. If no further partial step is to follow, it takes all of them back."""
    request.held_sources += [*draft_sources.tolist(), 0][:num_new]
    is_refresh_due = request.kv.computed == request.kv.exact
    if is_refresh_due or not request.remaining or num_new <= len(draft_sources):
        request.take_back_held()


def _why_no_token(request: Request) -> str:
    if (grammar := request.sampler.grammar) and grammar.error:
        return f"the schema is too complex to enforce ({grammar.error}); simplify it"
    return "the model gave no token a finite logit; check its weights, and that the request leaves some token allowed"
