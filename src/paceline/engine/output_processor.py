"""The caller's side of a step: turns the engine's tokens into text, finds stop strings, and keeps the counts."""

from collections import Counter
from functools import partial

from paceline.backends.rounds.tree import Source
from paceline.engine.outputs import PredictionUse, RequestOutput
from paceline.engine.request_spec import RequestSpec
from paceline.engine.step_output import DrafterSources, RowDetails, StepOutput
from paceline.kv_cache.partial.drift import PartialMetrics
from paceline.loader.tokenizer import Tokenizer
from paceline.sampling.output_state import Detokenizer, OutputState
from paceline.sampling.stop_strings import StopStrings


class _Answer:
    """An unfinished request's text and running totals."""

    __slots__ = (
        "accepted_per_drafter",
        "cached_tokens",
        "drafters",
        "partial",
        "prediction_use",
        "sources",
        "speculation_counts",
        "speculation_seconds",
        "state",
    )

    def __init__(self, state: OutputState) -> None:
        self.state = state
        self.speculation_counts = (0, 0, 0)
        self.speculation_seconds: tuple[float, float] | None = None  # until the first token, which a prefill gives
        self.cached_tokens = 0
        self.partial: PartialMetrics | None = None
        self.prediction_use = PredictionUse()
        self.drafters: DrafterSources = {}
        self.sources: list[int] = []  # of the tokens for which `drafters` have not been credited yet
        self.accepted_per_drafter: Counter[str] = Counter()

    def credit_drafters(self) -> None:
        """A token that two drafters proposed counts for both."""
        for name, sources in self.drafters.items():
            if count := sum(map(self.sources.count, sources)):
                self.accepted_per_drafter[name] += count
        self.sources = []


class OutputProcessor:
    """Follows each request from `add` to its last output.

    The engine may be steps ahead of it. Rows of a request that has ended or was removed are dropped, so no token
    past a stop string or an abort is given out or counted. The engine does not know of a stop string, so the caller
    must remove from it a request whose output `has_met_stop_string`.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._answers: dict[int, _Answer] = {}
        # Both are by skip_special_tokens.
        self._decoders = [partial(tokenizer.decode, skip_special_tokens=skips) for skips in (False, True)]
        self._token_texts: list[dict[int, str]] = [{}, {}]

    def add(self, spec: RequestSpec) -> None:
        params, skips = spec.params, spec.params.skip_special_tokens
        state = OutputState(
            Detokenizer(self._decoders[skips], () if spec.starts_text else spec.prompt, self._token_texts[skips]),
            stops=StopStrings(params.stop, spec.special_stop_texts, spec.thinking) if params.stop else None,
            end_tokens=spec.end_tokens,
            min_tokens=params.min_tokens,
            max_tokens=spec.max_tokens,
        )
        self._answers[spec.request_id] = _Answer(state)

    def remove(self, request_id: int) -> None:
        self._answers.pop(request_id, None)

    def process(self, step: StepOutput) -> list[RequestOutput]:
        """Returns an output for each request that has advanced or failed. This runs for each request in each step."""
        is_token = step.tokens >= 0
        all_tokens, all_sources = step.tokens[is_token].tolist(), step.sources[is_token].tolist()
        columns = step.request_ids.tolist(), is_token.sum(1).cumsum().tolist(), step.num_draft_tokens.tolist()
        answers, details, outputs, end = self._answers, step.details, [], 0
        round_seconds, plain_seconds, other_seconds = step.times
        for row, (request_id, row_end, num_drafted) in enumerate(zip(*columns, strict=True)):
            start, end = end, row_end
            if (answer := answers.get(request_id)) is None:
                continue
            state = answer.state
            token_ids = all_tokens[start:end]
            texts = state.add_all(token_ids)
            count = len(texts)
            if count < end - start:  # A stop string leaves out the tokens after it.
                del token_ids[count:]
            sources = all_sources[start : start + count]
            num_accepted = count - sources.count(0)
            if num_drafted or num_accepted:
                steps, drafted, accepted = answer.speculation_counts
                answer.speculation_counts = steps + (num_drafted > 0), drafted + num_drafted, accepted + num_accepted
                answer.sources += sources
            seconds = answer.speculation_seconds = (
                (before[0] + round_seconds, before[1] + count * plain_seconds + other_seconds)
                if (before := answer.speculation_seconds)
                else (0.0, 0.0)
            )
            # Keywords would double the cost of this call.
            output = RequestOutput(
                request_id,
                state.take_text(),
                token_ids,
                texts,
                sources,
                [False] * count,
                state.finish_reason,
                state.stop_reason,
                answer.cached_tokens,
                answer.speculation_counts,
                seconds,
                answer.partial,
                answer.prediction_use,
            )
            if row in details:
                _add_details(answer, output, details[row])
                if details[row].is_held:
                    continue
            outputs.append(output)
            if output.finish_reason or output.error:
                answer.credit_drafters()
                output.accepted_per_drafter = answer.accepted_per_drafter
                del answers[request_id]
        return outputs


def _add_details(answer: _Answer, output: RequestOutput, details: RowDetails) -> None:
    count = len(output.token_ids)
    if details.cached_tokens is not None:
        output.cached_tokens = answer.cached_tokens = details.cached_tokens
    if details.partial is not None:
        output.partial = answer.partial = details.partial
    if details.num_predicted_tokens is not None:
        num_hits = output.token_sources.count(Source.PREDICTION)
        answer.prediction_use += PredictionUse(accepted=num_hits, rejected=details.num_predicted_tokens - num_hits)
        output.prediction_use = answer.prediction_use
    if details.drafters is not None:
        answer.credit_drafters()
        answer.drafters = details.drafters
    if details.logprobs is not None:
        output.logprobs = details.logprobs[:count]
    output.prompt_logprobs = details.prompt_logprobs
    output.token_is_partial = [details.is_partial] * count
    if details.is_engines_fault:
        output.finish_reason = None  # A request for no tokens has one from its start.
        output.is_engines_fault = True
    if not output.finish_reason:
        output.error = details.error
