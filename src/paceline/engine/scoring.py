"""Reads from a finished pass what only some requests need: logprobs, rechecks and retrieved blocks.

The next pass may be running by then, and none of this waits for it.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from paceline.backends.sampling import SampleBatch
from paceline.backends.segments import NO_TOKEN, ROOT, Ints, ints, padded_rows, ranges
from paceline.engine.batch import BatchLayout, TargetPass
from paceline.kv_cache.partial.protocol import Blocks, KvSelection
from paceline.runner.model_runner import ModelRunner
from paceline.sampling.logprobs import TokenLogprob, token_logprobs


class Scorer:
    def __init__(self, runner: ModelRunner, target_pass: TargetPass, layout: BatchLayout) -> None:
        self._backend, self._vocab_size = runner.backend, runner.vocab_size
        self._pass, self._requests = target_pass, target_pass.batch.requests
        self._layout = layout

    def logprobs(self, due: Sequence[int], tokens: Ints, paths: Ints) -> dict[int, list[TokenLogprob]]:
        """Scores the tokens that the requests of these indices have been given. The result is by row of `tokens`."""
        selections = self._pass.batch.selections
        wanted = {
            row: num_top
            for row, index in enumerate(due)
            if (num_top := self._requests[index].sampler.params.logprobs) is not None
            and not (index in selections and selections[index].holds_tokens)
        }
        if not wanted:
            return {}
        own = list(wanted)
        is_token = tokens[own] >= 0
        roots = self._layout.root_logit_rows[ints(due)[own], None]
        rows, counts = np.hstack([roots, roots + paths[own] - ROOT])[is_token], is_token.sum(1)
        scored = iter(self._score(rows, tokens[own][is_token], np.repeat(list(wanted.values()), counts).tolist()))
        return {row: [next(scored) for _ in range(count)] for row, count in zip(own, counts.tolist(), strict=True)}

    def add_prompt_logprobs(self) -> None:
        for index, scheduled in self._pass.batch.prompt_logprob_positions.items():
            request = self._requests[index]
            # Fewer positions are missing than were scheduled if another choice of this prompt was in the same step.
            missing = request.missing_prompt_logprobs(scheduled.stop)
            if missing and request.prompt_logprobs is not None and request.request_id not in self._pass.errors:
                first_row = self._layout.end_logit_rows[index] - self._layout.num_logit_rows[index]
                token_ids = ints(request.tokens[missing.start + 1 : missing.stop + 1])
                nums_top = [request.sampler.params.prompt_logprobs or 0] * len(missing)
                request.prompt_logprobs += self._score(ints(missing) + first_row - scheduled.start, token_ids, nums_top)

    def rechecks(self, selections: Mapping[int, KvSelection]) -> dict[int, list[int]]:
        """Samples again, from exact logits, the tokens that partial steps chose. Each request's form a chain."""
        rechecks = {i: one.rechecks for i, one in selections.items() if one.rechecks and self._requests[i].is_live}
        if not rechecks:
            return {}
        requests = [self._requests[index] for index in rechecks]
        starts = [min(positions) + 1 for positions in rechecks.values()]  # of the first token that is checked
        counts = ints(list(map(len, rechecks.values())))
        chains = [
            request.tokens[start : start + count]
            for request, start, count in zip(requests, starts, counts, strict=True)
        ]
        tokens = padded_rows(chains, NO_TOKEN)
        depths = ranges(0 * counts, counts)
        masks = [mask for positions in rechecks.values() for mask in positions.values()]
        batch = SampleBatch(
            states=[request.sampler.rewound(start) for request, start in zip(requests, starts, strict=True)],
            tokens=tokens,
            parents=np.tile(np.arange(tokens.shape[1]) + ROOT, (len(tokens), 1)),
            rows=ranges(self._layout.root_logit_rows[list(rechecks)] - counts, counts),
            requests=np.arange(len(counts)).repeat(counts),
            nodes=depths + ROOT,
            depths=depths,
            masks={row: mask for row, mask in enumerate(masks) if mask},
        )
        with self._backend.beside_queue():
            samples = self._backend.sample(self._pass.output.logits, self._vocab_size, batch, 1, 0.0).tokens[:, 0]
        return {index: part.tolist() for index, part in zip(rechecks, np.split(samples, counts.cumsum()), strict=False)}

    def retrieved_blocks(self, index: int) -> Blocks:
        with self._backend.beside_queue():
            return self._pass.output.retrieved_blocks(self._layout.first_segment + index)

    def _score(self, rows: Ints, token_ids: Ints, nums_top: list[int]) -> list[TokenLogprob]:
        if not nums_top:
            return []
        with self._backend.beside_queue():
            scored = self._backend.logprobs(
                self._pass.output.logits, rows, token_ids, min(max(nums_top), self._vocab_size)
            )
        return token_logprobs(scored, token_ids.tolist(), nums_top)
