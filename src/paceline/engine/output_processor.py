"""The last stage of a step: turns the committed tokens into text, finds stop strings, and builds the outputs."""

import numpy as np

from paceline.engine.batch import Accepted
from paceline.engine.outputs import PredictionUse, RequestOutput, SpeculationMetrics
from paceline.engine.request import Request
from paceline.spec_decode.tree import Source


def emit(accepted: Accepted) -> dict[Request, RequestOutput]:
    """Returns the step's outputs. A request that is still in prefill, or whose tokens are held, has none."""
    batch, trees = accepted.result.batch, accepted.result.trees
    sources = np.zeros_like(accepted.tokens)
    if accepted.paths.size:
        sources[:, :-1] = np.take_along_axis(trees.sources, accepted.paths, 1) * (accepted.paths >= 0)
    all_sources, draft_sizes = sources.tolist(), trees.sizes.tolist()
    partial = {index for index, selection in batch.selections.items() if selection.kind == "partial"}

    outputs = {}
    for index, token_ids in accepted.new_tokens.items():
        request = batch.requests[index]
        state = request.output_state
        is_held = index in accepted.held
        texts = [] if is_held else state.add_all(token_ids)
        count = len(texts)  # a stop string leaves out the tokens after it
        token_sources = all_sources[index][:count]
        if draft_size := draft_sizes[index]:
            # A held token counts as drafted in its partial step, and as accepted once it is confirmed.
            is_round = index not in accepted.confirmed
            before = request.speculation
            request.speculation = SpeculationMetrics(
                before.num_spec_steps + is_round,
                before.num_draft_tokens + is_round * draft_size,
                before.num_accepted_draft_tokens + count - token_sources.count(0),
            )
            if request.prediction:
                num_hits = token_sources.count(Source.PREDICTION)
                num_verified = is_round * int(np.count_nonzero(trees.sources[index] == Source.PREDICTION))
                request.prediction_use += PredictionUse(accepted=num_hits, rejected=num_verified - num_hits)
        if is_held:
            continue
        output = outputs[request] = _output(request, token_ids[:count], texts, token_sources, index in partial)
        if index in accepted.logprobs:
            output.logprobs = accepted.logprobs[index][:count]
        if request.prompt_logprobs is not None and batch.ends[index] == request.prompt_length:
            output.prompt_logprobs = request.prompt_logprobs
        if index in accepted.failed and not state.finish_reason:
            output.error = accepted.failed[index]
    return outputs


def engine_error(request: Request, reason: str) -> RequestOutput:
    """The last output of a request that failed through no fault of its own, and so may succeed if sent again."""
    output = _output(request, [], [], [], is_partial=False)
    output.finish_reason = None  # A request for no tokens has one from its start.
    output.error = reason
    output.is_engines_fault = True
    return output


def _output(
    request: Request, token_ids: list[int], texts: list[str], sources: list[int], is_partial: bool
) -> RequestOutput:
    state = request.output_state
    return RequestOutput(
        request_id=request.request_id,
        text=state.take_text(),
        token_ids=token_ids,
        token_texts=texts,
        token_sources=sources,
        token_is_partial=[is_partial] * len(texts),
        finish_reason=state.finish_reason,
        stop_reason=state.stop_reason,
        cached_tokens=request.num_cached_tokens or 0,
        speculation=request.speculation,
        partial=request.view.metrics,
        prediction_use=request.prediction_use,
    )
