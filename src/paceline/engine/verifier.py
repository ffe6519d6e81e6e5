"""The fourth stage of a step: samples the target's tokens, follows each draft tree, and compacts the KV."""

from collections.abc import Mapping
from dataclasses import replace

from paceline.backends.protocol import SampleSpec
from paceline.engine.batch import Accepted, ForwardResult, RequestRows
from paceline.engine.model_runner import ModelRunner
from paceline.spec_decode.tree import ROOT


class Verifier:
    """Accepts a draft token only if it is the very token that the target samples at that node.

    The sampling noise is a function of the seed, the position and the token id. So the target's sample at a node is
    the one that plain decoding would have made there, and speculation never changes a token.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner

    def verify(self, result: ForwardResult) -> dict[int, Accepted]:
        """Adds each request's new tokens to it as pending, and returns what was accepted, by request id."""
        requests = [rows for rows in result.layout.requests if rows.request.request_id not in result.errors]
        sample_specs = {spec.row: spec for rows in requests for spec in self._sample_specs(rows)}
        rankings = self._runner.backend.sample(result.logits, self._runner.vocab_size, list(sample_specs.values()))
        samples = {row: ranking[0][0] if ranking else None for row, ranking in zip(sample_specs, rankings, strict=True)}

        accepted = {}
        for rows in requests:
            request, scheduled = rows.request, rows.scheduled
            token_ids, path = _follow_draft(rows, samples) if scheduled.samples_token else ([], [])
            request.add_pending(token_ids)
            request.view.record_samples(
                scheduled.selection,
                request.tokens,
                rechecked=[samples[row] for row in rows.recheck_rows],
                new=[sample_specs[rows.logits_after(node)] for node in (ROOT, *path)[: len(token_ids)]],
            )
            self._runner.compact(request.kv, scheduled.end, path)
            retrieved = result.retrieved_blocks.get(rows.segment_index)
            request.view.advance(request.kv, scheduled.selection, scheduled.end + len(path), retrieved)
            has_bonus_token = len(token_ids) > len(path)
            accepted[request.request_id] = Accepted(path, scheduled.samples_token and not has_bonus_token)
        return accepted

    def _sample_specs(self, rows: RequestRows) -> list[SampleSpec]:
        """Says how to sample each of the request's rows that are rechecked or that may yield a token."""
        rechecks = zip(rows.recheck_rows, rows.scheduled.selection.rechecks.values(), strict=True)
        sample_specs = [replace(spec, row=row) for row, spec in rechecks]
        for node, row in enumerate(rows.sample_rows, ROOT):
            path_tokens = rows.draft.path_tokens(node)
            sample_specs.append(rows.request.sampler.sample_spec(row, path_tokens, self._runner.vocab_size))
        return sample_specs


def _follow_draft(rows: RequestRows, samples: Mapping[int, int | None]) -> tuple[list[int], list[int]]:
    """Walks down the tree for as long as it holds the target's samples. Returns the tokens and the accepted nodes.

    `samples` has the token for each row of the logits, or None where no token has a finite logit.
    """
    token_ids: list[int] = []
    path: list[int] = []
    node: int | None = ROOT
    while node is not None and (token := samples[rows.logits_after(node)]) is not None:
        token_ids.append(token)
        node = rows.draft.child(node, token)
        if node is not None:
            path.append(node)
    return token_ids, path
