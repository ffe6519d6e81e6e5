"""What the completion and chat endpoints share: sampling parameters, limits, and the fields of every choice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from paceline.engine.input_processor import InputProcessor
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.server.errors import bad_request
from paceline.server.logprobs import LogprobFormatter
from paceline.server.protocol import Generation, joined_text
from paceline.spec_decode.tree import Source

MAX_LOGPROB_ENTRIES = 2**24
_ORIGIN_NAMES = {
    None: "target",
    Source.LOOKUP: "lookup",
    Source.DISPUTED: "lookup",
    Source.PREDICTION: "prediction",
    Source.MODEL: "model",
    Source.RUNNER_UP: "model",
    Source.AGREED: "both",
}
_SAMPLING_FIELDS = [setting.name for setting in fields(SamplingParams) if setting.name in Generation.model_fields]


@contextmanager
def option_errors_as_400(api_names: Mapping[str, str]) -> Iterator[None]:
    """Turns an OptionError into a 400. `api_names` maps the engine's field names to those of the HTTP request."""
    try:
        yield
    except OptionError as error:
        field = error.field or ""
        message = str(error)
        name = {"json_schema": "response_format", **api_names}.get(field, field)
        if message.startswith(f"{field} "):
            message = name + message.removeprefix(field)
        too_long = field == "prompt" and "context" in message
        raise bad_request(name or None, message, "context_length_exceeded" if too_long else None) from None


def sampling_params(body: Generation, **overrides: Any) -> SamplingParams:
    """Converts a body's sampling fields to SamplingParams. `overrides` are the fields that differ by endpoint."""
    if body.best_of not in (None, 1, body.n):
        raise bad_request("best_of", "best_of is not supported above n; leave it out", "unsupported_parameter")
    settings = {name: getattr(body, name) for name in _SAMPLING_FIELDS}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop
    settings["stop"] = [stop for stop in stops or () if stop]
    settings["prediction"] = body.prediction and joined_text(body.prediction.content)
    if body.seed == -1:  # vLLM and llama-server take -1 to mean a random seed.
        settings["seed"] = None
    settings |= overrides
    if settings["max_tokens"] == -1:  # llama-server takes -1 to mean no limit.
        settings["max_tokens"] = None
    if body.top_p == 0:  # OpenAI allows 0, which leaves only the likeliest token.
        settings |= {"top_p": None, "top_k": 1}
    return SamplingParams(**settings, json_schema=_response_schema(body))


def check_logprob_volume(requests: list[Request]) -> None:
    """Bounds the logprobs in one response. The separate limits multiply, and together could exhaust memory."""
    params = requests[0].sampler.params
    num_entries = 0
    if params.logprobs is not None:
        num_entries += (params.logprobs + 1) * sum(request.remaining for request in requests)
    if params.prompt_logprobs is not None:
        num_entries += (params.prompt_logprobs + 1) * sum(request.prompt_length for request in requests)
    if num_entries > MAX_LOGPROB_ENTRIES:
        raise bad_request(
            "logprobs",
            f"the answer could hold {num_entries:,} logprobs, and the limit is {MAX_LOGPROB_ENTRIES:,}; "
            "lower logprobs, max_tokens or n",
        )


def create_logprob_formatter(input_processor: InputProcessor, params: SamplingParams) -> LogprobFormatter:
    return LogprobFormatter(
        input_processor.byte_vocabulary,
        input_processor.tokenizer.special_token_ids if params.skip_special_tokens else (),
    )


def choice_fields(body: Generation, index: int, output: RequestOutput) -> dict[str, Any]:
    """Returns the fields that a choice has in both endpoints."""
    choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": output.finish_reason}
    if output.finish_reason:
        is_client_stop = isinstance(output.stop_reason, str) or output.stop_reason in (body.stop_token_ids or ())
        choice["stop_reason"] = output.stop_reason if is_client_stop else None
    if body.return_token_ids:
        choice["token_ids"] = output.token_ids
    if body.return_token_origins:
        choice["token_origins"] = [
            {"text": text, "origin": _ORIGIN_NAMES[source], "partial": is_partial}
            for text, source, is_partial in output.origins
        ]
    return choice


def must_be_streamed(body: Generation, output: RequestOutput) -> bool:
    """Whether an output must be streamed even if it has no text."""
    return bool(output.finish_reason or output.logprobs or body.return_token_ids or body.return_token_origins)


def _response_schema(body: Generation) -> dict[str, Any] | None:
    """Returns the JSON schema that `response_format` asks for, or None for free text."""
    response_format = body.response_format
    if response_format is None or response_format.type == "text":
        return None
    schema = response_format.json_schema.definition if response_format.json_schema else response_format.definition
    if schema is None and (response_format.json_schema or response_format.type == "json_schema"):
        raise bad_request("response_format.json_schema.schema", "response_format.json_schema.schema is missing")
    return {"type": "object"} if schema is None else schema
