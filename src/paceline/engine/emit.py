"""The last stage of a step: packs what the verifier has committed into the step's output."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from paceline.backends.segments import NO_TOKEN, ints
from paceline.engine.batch import Accepted
from paceline.engine.request import Request
from paceline.engine.step_output import RowDetails, StepOutput
from paceline.spec_decode.tree import Source


def emit(accepted: Accepted | None, failures: Mapping[Request, str]) -> StepOutput:
    """`failures` are the requests that the engine has dropped through no fault of theirs, with the reasons."""
    no_rows = np.empty((0, 1), np.int64)
    output = _advanced(accepted) if accepted else StepOutput(no_rows[:, 0], no_rows, no_rows, no_rows[:, 0], {})
    if not failures:
        return output
    errors = [RowDetails(partial=one.view.metrics, error=why, is_engines_fault=True) for one, why in failures.items()]
    more_rows = (0, len(errors))
    return StepOutput(
        np.append(output.request_ids, [request.request_id for request in failures]),
        np.pad(output.tokens, (more_rows, (0, 0)), constant_values=NO_TOKEN),
        np.pad(output.sources, (more_rows, (0, 0))),
        np.pad(output.num_draft_tokens, more_rows),
        {**output.details, **dict(enumerate(errors, len(output)))},
    )


def _advanced(accepted: Accepted) -> StepOutput:
    batch, trees = accepted.result.batch, accepted.result.trees
    requests, tokens, num_draft_tokens = batch.requests, accepted.tokens, trees.sizes
    sources = np.zeros_like(tokens)
    if accepted.paths.size:
        sources[:, :-1] = np.take_along_axis(trees.sources, accepted.paths, 1) * (accepted.paths >= 0)
    if accepted.held or accepted.confirmed:
        # A held token counts as drafted in its partial step, and as accepted once it is confirmed.
        tokens, num_draft_tokens = tokens.copy(), num_draft_tokens.copy()
        tokens[list(accepted.held)] = NO_TOKEN
        sources[list(accepted.held)] = num_draft_tokens[list(accepted.confirmed)] = 0

    indices, details = list(accepted.new_tokens), _details(accepted)
    request_ids = ints([requests[index].request_id for index in indices])
    if len(indices) == len(requests):
        return StepOutput(request_ids, tokens, sources, num_draft_tokens, details)
    details = {row: details[index] for row, index in enumerate(indices) if index in details}
    return StepOutput(request_ids, tokens[indices], sources[indices], num_draft_tokens[indices], details)


def _details(accepted: Accepted) -> dict[int, RowDetails]:
    """By index in the batch."""
    batch, trees = accepted.result.batch, accepted.result.trees
    details: defaultdict[int, RowDetails] = defaultdict(RowDetails)
    for index in (batch.ends == [request.prompt_length for request in batch.requests]).nonzero()[0].tolist():
        details[index].cached_tokens = batch.requests[index].num_cached_tokens
        details[index].prompt_logprobs = batch.requests[index].prompt_logprobs
    for index, selection in batch.selections.items():
        details[index].partial = batch.requests[index].view.metrics
        details[index].is_partial = selection.kind == "partial"
        details[index].is_held = index in accepted.held
    for index, logprobs in accepted.logprobs.items():
        details[index].logprobs = logprobs
    for index, reason in accepted.failed.items():
        details[index].error = reason
    if (is_predicted := trees.sources == int(Source.PREDICTION)).any():
        for index, count in enumerate(is_predicted.sum(1).tolist()):
            if count and batch.requests[index].prediction:
                details[index].num_predicted_tokens = 0 if index in accepted.confirmed else count
    return dict(details)
