"""What the two generating endpoints share: from a body to sequences, and the fields of every choice."""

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
from paceline.server.logprobs import LogprobWriter
from paceline.server.protocol import Generation, joined_text
from paceline.spec_decode.tree import Source

MAX_LOGPROB_ENTRIES = 2**24
_ORIGINS = {
    None: "target",
    Source.LOOKUP: "lookup",
    Source.DISPUTED: "lookup",
    Source.PREDICTION: "prediction",
    Source.MODEL: "model",
    Source.RUNNER_UP: "model",
    Source.AGREED: "both",
}
_PASSED_ON = [setting.name for setting in fields(SamplingParams) if setting.name in Generation.model_fields]


@contextmanager
def refusing(renamed: Mapping[str, str]) -> Iterator[None]:
    """Turns the engine's refusals into 400s that name fields as the request does."""
    try:
        yield
    except OptionError as error:
        field, message = error.field or "", str(error)
        name = {"json_schema": "response_format", **renamed}.get(field, field)
        if message.startswith(f"{field} "):
            message = name + message.removeprefix(field)
        too_long = field == "prompt" and "context" in message
        raise bad_request(name or None, message, "context_length_exceeded" if too_long else None) from None


def sampling_params(body: Generation, **overrides: Any) -> SamplingParams:
    if body.best_of not in (None, 1, body.n):
        raise bad_request("best_of", "best_of is not supported above n; leave it out", "unsupported_parameter")
    settings = {name: getattr(body, name) for name in _PASSED_ON}
    settings["stop"] = [stop for stop in ([body.stop] if isinstance(body.stop, str) else body.stop or ()) if stop]
    settings["prediction"] = body.prediction and joined_text(body.prediction.content)
    if body.seed == -1:  # a random seed, in vLLM and llama-server
        settings["seed"] = None
    settings |= overrides
    if settings["max_tokens"] == -1:  # no limit, in llama-server
        settings["max_tokens"] = None
    if body.top_p == 0:
        settings |= {"top_p": None, "top_k": 1}
    return SamplingParams(**settings, json_schema=_answer_schema(body))


def check_logprob_volume(sequences: list[Request]) -> None:
    """Each limit alone is generous, and together they could exhaust memory."""
    params = sequences[0].sampler.params
    answers = sum(sequence.output_state.remaining for sequence in sequences)
    prompts = sum(sequence.prompt_length for sequence in sequences)
    asked = (params.logprobs, answers), (params.prompt_logprobs, prompts)
    entries = sum((alternatives + 1) * tokens for alternatives, tokens in asked if alternatives is not None)
    if entries > MAX_LOGPROB_ENTRIES:
        raise bad_request(
            "logprobs",
            f"the answer could hold {entries:,} logprobs, and the limit is {MAX_LOGPROB_ENTRIES:,}; "
            "lower logprobs, max_tokens or n",
        )


def logprob_writer(input_processor: InputProcessor, params: SamplingParams) -> LogprobWriter:
    return LogprobWriter(
        input_processor.byte_vocabulary,
        input_processor.tokenizer.special_token_ids if params.skip_special_tokens else (),
    )


def choice_fields(body: Generation, index: int, update: RequestOutput) -> dict[str, Any]:
    choice: dict[str, Any] = {"index": index, "logprobs": None, "finish_reason": update.finish_reason}
    if update.finish_reason:
        was_asked_for = isinstance(update.stop_reason, str) or update.stop_reason in (body.stop_token_ids or ())
        choice["stop_reason"] = update.stop_reason if was_asked_for else None
    if body.return_token_ids:
        choice["token_ids"] = update.token_ids
    if body.return_token_origins:
        choice["token_origins"] = [
            {"text": text, "origin": _ORIGINS[source], "partial": is_partial}
            for text, source, is_partial in update.origins
        ]
    return choice


def has_news(body: Generation, update: RequestOutput) -> bool:
    """Whether an update is worth an event even if it has no text."""
    return bool(update.finish_reason or update.logprobs or body.return_token_ids or body.return_token_origins)


def _answer_schema(body: Generation) -> dict[str, Any] | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    schema = wanted.json_schema.definition if wanted.json_schema else wanted.definition
    if schema is None and (wanted.json_schema or wanted.type == "json_schema"):
        raise bad_request("response_format.json_schema.schema", "response_format.json_schema.schema is missing")
    return {"type": "object"} if schema is None else schema
