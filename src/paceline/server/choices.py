"""The envelope that completions and chat completions share: a list of choices, with usage and metrics."""

import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence

from paceline.engine.outputs import PredictionUse, RequestOutput, SpeculationMetrics
from paceline.engine.request_spec import RequestSpec
from paceline.kv_cache.partial.drift import PartialMetrics, partial_figures
from paceline.server.errors import ApiError
from paceline.server.protocol import Generation, StreamOptions
from paceline.server.reply import Json, Outputs, ResponseWriter, encode_json, event

_DONE = b"data: [DONE]\n\n"
_SPECULATION_FIELDS = (
    *("num_spec_steps", "num_draft_tokens", "num_accepted_draft_tokens"),
    *("mean_acceptance_length", "draft_acceptance_rate", "speedup"),
)


class ChoicesWriter(ResponseWriter):
    def __init__(
        self,
        body: Generation,
        specs: Sequence[RequestSpec],
        *,
        id_prefix: str,
        object_name: str,
        write_choice: Callable[[int, RequestOutput], Json | None],
        write_prompt_fields: Callable[[RequestOutput], Json] = lambda first_output: {},
    ) -> None:
        """`write_choice` returns None for an output that adds nothing. A stream sends the prompt's fields first."""
        self.response_id = f"{id_prefix}-{uuid.uuid4().hex}"
        self._body = body
        self._write_choice = write_choice
        self._write_prompt_fields = write_prompt_fields
        self._common_fields = {
            "id": self.response_id,
            "object": object_name,
            "created": int(time.time()),
            "model": body.model,
        }
        # Most chunks differ only in their choice, so what surrounds it is encoded once.
        self._chunk_start, _, self._chunk_end = event({**self._common_fields, "choices": [0]}).rpartition(b"0")
        options = body.stream_options or StreamOptions()
        self._has_usage = options.include_usage
        self._has_continuous_usage = options.include_usage and options.continuous_usage_stats
        self._prompt_fields: Json | None = None
        self._latest_outputs: dict[int, RequestOutput] = {}
        self._num_output_tokens = 0
        self._num_prompt_tokens = sum(len(spec.prompt) for spec in specs[:: body.n or 1])

    def whole(self, outputs: Outputs) -> Json:
        choices = [self._choice(index, output) for index, output in outputs.items()]
        return {**self._common_fields, "choices": choices, **self._usage_and_metrics(), **(self._prompt_fields or {})}

    def events(self, outputs: Outputs, is_finished: bool) -> bytes:
        events = []
        for index, output in outputs.items():
            if choice := self._choice(index, output):
                fields, self._prompt_fields = self._prompt_fields, {}
                if self._has_continuous_usage:
                    fields = {**(fields or {}), "usage": self._token_counts()}
                if fields:
                    events.append(event({**self._common_fields, "choices": [choice], **fields}))
                else:
                    events += self._chunk_start, encode_json(choice), self._chunk_end
        if is_finished and self._has_usage:
            events.append(event({**self._common_fields, "choices": [], **self._usage_and_metrics()}))
        return b"".join(events) + _DONE * is_finished

    @staticmethod
    def failure(error: ApiError) -> bytes:
        return event(error.body()) + _DONE

    def _choice(self, index: int, output: RequestOutput) -> Json | None:
        if self._prompt_fields is None:
            self._prompt_fields = self._write_prompt_fields(output)
        self._latest_outputs[index] = output
        self._num_output_tokens += len(output.token_ids)
        return self._write_choice(index, output)

    def _token_counts(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }

    def _usage_and_metrics(self) -> Json:
        body, latest_outputs = self._body, self._latest_outputs
        # Each prompt is counted once, by its first choice.
        num_cached_tokens = sum(
            output.cached_tokens for index, output in latest_outputs.items() if index % (body.n or 1) == 0
        )
        usage = self._token_counts() | {"prompt_tokens_details": {"cached_tokens": num_cached_tokens}}
        if body.prediction:
            prediction_use = sum((output.prediction_use for output in latest_outputs.values()), PredictionUse())
            usage["completion_tokens_details"] = {
                "accepted_prediction_tokens": prediction_use.accepted,
                "rejected_prediction_tokens": prediction_use.rejected,
            }
        speculation = sum((output.speculation for output in latest_outputs.values()), SpeculationMetrics())
        figures = {name: getattr(speculation, name) for name in _SPECULATION_FIELDS}
        per_drafter: Counter[str] = Counter()
        for output in latest_outputs.values():
            per_drafter.update(output.accepted_per_drafter)
        metrics: Json = {"speculative_decoding": {**figures, "num_accepted_tokens_per_drafter": per_drafter}}
        if partial := [output.partial for output in latest_outputs.values() if output.partial]:
            metrics["partial_verification"] = partial_figures(sum(partial, PartialMetrics()))
        return {"usage": usage, "metrics": metrics}
