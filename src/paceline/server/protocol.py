"""The shapes of request bodies. Ranges are checked by `SamplingParams`, as for every other front end."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from paceline.sampling.params import setting_range
from paceline.server.errors import bad_request

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # or a long list of wrong items would make an error for each

# Fields of OpenAI, vLLM and llama-server that cannot change an answer.
_HARMLESS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "id_slot"),
    *("timings_per_token", "return_progress"),
}
# Fields that are not supported, and the value with which each asks for nothing.
_NEUTRAL: dict[str, object] = {
    "suffix": "",
    "modalities": ["text"],
    "verbosity": "medium",
    "functions": [],
    "function_call": "none",
    "echo": False,
    "use_beam_search": False,
    "length_penalty": 1,
    "include_stop_str_in_output": False,
    "spaces_between_special_tokens": True,
    "return_tokens_as_token_ids": False,
    "bad_words": [],
    "typical_p": 1,
    "mirostat": 0,
}

_OUR_NAMES = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "n_probs": "logprobs"}
_OUR_NAMES |= dict.fromkeys(("json_schema", "guided_json", "structured_outputs"), "response_format")
_OUR_NAMES |= {"functions": "tools", "function_call": "tool_choice"}


class _Part(BaseModel):
    """Clients send back whole messages, with fields that mean nothing in a request."""

    model_config = ConfigDict(strict=True, extra="ignore")


def _describe_limits(schema: dict[str, Any]) -> None:
    schema["additionalProperties"] = False
    for name, field in schema["properties"].items():
        for member in field.get("anyOf", ()):
            if member.get("type") in ("integer", "number"):
                member.update(setting_range("logprobs" if name == "top_logprobs" else name))


class Body(BaseModel):
    """A null stands for a field's default."""

    model_config = ConfigDict(strict=True, extra="allow", json_schema_extra=_describe_limits)

    model: str | None = None


class TextPart(_Part):
    type: Literal["text"]
    text: str


class CalledFunction(_Part):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(_Part):
    id: str | None = None
    function: CalledFunction


class Message(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(_Part):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Part):
    type: Literal["function"]
    function: Function


class JsonSchema(_Part):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # where llama-server takes it


class Prediction(_Part):
    type: Literal["content"]
    content: str | Items[TextPart]


class StreamOptions(_Part):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Body):
    n: int | None = None
    best_of: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    speculative: bool | None = None
    verify: Literal["full"] | None = None
    return_token_ids: bool | None = None
    return_token_origins: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Conversation(Body):
    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: Annotated[Items[Tool], Field(max_length=512)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


class CompletionRequest(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    max_tokens: int | None = 16
    echo: bool | None = None
    logprobs: int | None = None
    add_special_tokens: bool | None = None


class ChatRequest(Generation, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None


class TokenizeRequest(Conversation):
    messages: Annotated[Items[Message], Field(min_length=1)] | None = None  # type: ignore[assignment]
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: Items[int]


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(shape: type[AnyBody], raw: bytes) -> AnyBody:
    try:
        body = shape.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Of a union's errors, the deepest comes from the member that the client meant.
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        first_field = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(first_field, key=lambda one: len(one["loc"]))
        place = _place(problem)
        raise bad_request(place or None, f"{place or 'the body'}: {problem['msg']}") from None
    for name, value in (body.model_extra or {}).items():
        if value is not None and name not in _HARMLESS and value != _NEUTRAL.get(name):
            remedy = f"use {_OUR_NAMES[name]}" if name in _OUR_NAMES else "leave it out"
            raise bad_request(name, f"the field {name!r} is not supported; {remedy}", "unsupported_parameter")
    return body


def joined_text(content: str | list[TextPart] | None) -> str:
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


def _place(problem: ErrorDetails) -> str:
    """Such as messages[0].content, without the names that pydantic gives to a union's members."""
    steps = [
        f"[{step}]" if isinstance(step, int) else f".{step}"
        for step in problem["loc"]
        if isinstance(step, int) or (step.isidentifier() and step.islower() and step != "str")
    ]
    return "".join(steps).removeprefix(".")
