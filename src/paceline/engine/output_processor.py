"""The last stage of a step: emits the pending tokens, with their stops, text and logprobs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from paceline.backends.protocol import Activations, Backend
from paceline.engine.batch import Accepted, ForwardResult, RequestRows
from paceline.engine.outputs import PredictionUse, RequestOutput, SpeculationMetrics, TokenOrigin
from paceline.engine.request import Request
from paceline.sampling.logprobs import TokenLogprob, token_logprob
from paceline.spec_decode.tree import ROOT, Source, TokenTree


class OutputProcessor:
    """Emits tokens one at a time, so an answer ends at the same token however many a step accepted."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def emit(self, result: ForwardResult, accepted: Mapping[int, Accepted]) -> dict[int, RequestOutput]:
        """Returns the step's outputs by request id. A request that is still in prefill has none."""
        outputs = {}
        for rows in result.layout.requests:
            request_id = rows.request.request_id
            if request_id in result.errors:
                outputs[request_id] = engine_error(rows.request, result.errors[request_id])
                continue
            self._add_prompt_logprobs(rows, result.logits)
            if rows.scheduled.samples_token:
                outputs[request_id] = self._emit_pending(rows, accepted[request_id], result.logits)
        return outputs

    def _emit_pending(self, rows: RequestRows, accepted: Accepted, logits: Activations) -> RequestOutput:
        request = rows.request
        texts = []
        while request.num_pending and not request.output_state.finish_reason:
            texts.append(request.emit_next())
        request.take_back_pending()  # the tokens that were accepted past the answer's end

        path = accepted.path[: len(texts)]
        _count_draft(request, rows.draft, path)
        sources = [*(rows.draft.nodes[node].source for node in path), None]
        is_partial = rows.scheduled.selection.kind == "partial"
        origins = [TokenOrigin(text, source, is_partial) for text, source in zip(texts, sources, strict=False)]

        logprobs = None
        if (num_alternatives := request.sampler.params.logprobs) is not None:
            logprobs = [
                self._logprob(logits, rows.logits_after(parent), token, num_alternatives)
                for parent, token in zip((ROOT, *path), request.tokens[rows.scheduled.end :], strict=False)
            ]
        failed = accepted.sampling_failed and not request.output_state.finish_reason
        return _output(request, origins, logprobs, error=_why_no_token(request) if failed else None)

    def _add_prompt_logprobs(self, rows: RequestRows, logits: Activations) -> None:
        request = rows.request
        if request.prompt_logprobs is None:
            return
        num_alternatives = request.sampler.params.prompt_logprobs or 0
        # Fewer positions are missing than were scheduled if another choice of this prompt was in the same step.
        for position in request.missing_prompt_logprobs(rows.scheduled.end):
            row, token = rows.logits_of_prompt(position), request.tokens[position + 1]
            request.prompt_logprobs.append(self._logprob(logits, row, token, num_alternatives))

    def _logprob(self, logits: Activations, row: int, token: int, num_alternatives: int) -> TokenLogprob:
        on_host = self._backend.to_host(self._backend.take_rows(logits, [row]))
        return token_logprob(on_host[0], token, num_alternatives)


def engine_error(request: Request, reason: str) -> RequestOutput:
    """The last output of a request that failed through no fault of its own, and so may succeed if sent again."""
    request.take_back_pending()
    return replace(_output(request, [], None, error=reason), is_engines_fault=True)


def _output(
    request: Request, origins: list[TokenOrigin], logprobs: list[TokenLogprob] | None, *, error: str | None
) -> RequestOutput:
    """The output for the request's last `len(origins)` tokens."""
    start = len(request.tokens) - len(origins)
    return RequestOutput(
        request_id=request.request_id,
        text=request.output_state.take_text(),
        token_ids=request.tokens[start:],
        origins=origins,
        logprobs=logprobs,
        finish_reason=request.output_state.finish_reason,
        stop_reason=request.output_state.stop_reason,
        cached_tokens=request.num_cached_tokens or 0,
        speculation=request.speculation,
        partial=request.view.metrics,
        prediction_use=request.prediction_use,
        prompt_logprobs=request.prompt_logprobs if start == request.prompt_length else None,
        error=error,
    )


def _count_draft(request: Request, draft: TokenTree, path: Sequence[int]) -> None:
    if not draft:
        return
    request.speculation += SpeculationMetrics(1, len(draft), len(path))
    if request.prediction:
        hits = [index in path for index, node in enumerate(draft.nodes) if node.source is Source.PREDICTION]
        request.prediction_use += PredictionUse(accepted=hits.count(True), rejected=hits.count(False))


def _why_no_token(request: Request) -> str:
    if (grammar := request.sampler.grammar) and grammar.error:
        return f"the schema is too complex to enforce ({grammar.error}); simplify it"
    return "the model gave no token a finite logit; check its weights, and that the request leaves some token allowed"
