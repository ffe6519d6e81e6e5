"""The schemas of request bodies. `SamplingParams` checks the ranges, as it does for Python and the command line."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from paceline.sampling.params import setting_range
from paceline.server.errors import bad_request

_Item = TypeVar("_Item")
# Validation stops at the first bad item. Otherwise a long list of bad items would build an error for each.
Items = Annotated[list[_Item], Field(fail_fast=True)]

# These fields of OpenAI, vLLM and llama-server cannot change the output, so they are accepted and ignored.
_IGNORED_FIELDS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "id_slot"),
    *("timings_per_token", "return_progress"),
}
# These fields are not supported. Each is accepted only with the value that has no effect.
_NO_OP_VALUES: dict[str, object] = {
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

# The error for one of these unsupported fields names the field to use instead.
_REPLACEMENT_FIELDS = {"n_predict": "max_tokens", "repeat_penalty": "repetition_penalty", "n_probs": "logprobs"}
_REPLACEMENT_FIELDS |= dict.fromkeys(("json_schema", "guided_json", "structured_outputs"), "response_format")
_REPLACEMENT_FIELDS |= {"functions": "tools", "function_call": "tool_choice"}


class _NestedObject(BaseModel):
    """An object inside a body. Unknown fields are ignored, because clients send whole response messages back."""

    model_config = ConfigDict(strict=True, extra="ignore")


def _describe_limits(schema: dict[str, Any]) -> None:
    """Adds to a body's OpenAPI schema the limits that are enforced outside pydantic."""
    schema["additionalProperties"] = False
    for name, field in schema["properties"].items():
        for member in field.get("anyOf", ()):
            if member.get("type") in ("integer", "number"):
                member.update(setting_range("logprobs" if name == "top_logprobs" else name))


class Body(BaseModel):
    """The base of all request bodies. A null stands for a field's default."""

    model_config = ConfigDict(strict=True, extra="allow", json_schema_extra=_describe_limits)

    model: str | None = None


class TextPart(_NestedObject):
    type: Literal["text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_other_media(cls, kind: object) -> object:
        if kind != "text":
            raise PydanticCustomError("text_only", "only text is supported; leave out images, audio, video and files")
        return kind


class CalledFunction(_NestedObject):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(_NestedObject):
    id: str | None = None
    function: CalledFunction


class Message(_NestedObject):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(_NestedObject):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_NestedObject):
    type: Literal["function"]
    function: Function


class JsonSchema(_NestedObject):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_NestedObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # llama-server takes the schema here.


class Prediction(_NestedObject):
    type: Literal["content"]
    content: str | Items[TextPart]


class StreamOptions(_NestedObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Generation(Body):
    """The fields that completion and chat requests share."""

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
    verify: Literal["full", "deferred"] | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    return_token_origins: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class Conversation(Body):
    """The fields that the chat template needs, which chat and /tokenize requests share."""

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


def parse_body(body_type: type[AnyBody], raw: bytes) -> AnyBody:
    """Parses and validates JSON. A bad or unsupported field raises a 400 that names it."""
    try:
        body = body_type.model_validate_json(raw.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        # Of a union's errors, the deepest comes from the member that the client meant.
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        first_field_problems = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
        problem = max(first_field_problems, key=lambda candidate: len(candidate["loc"]))
        path = _field_path(problem)
        raise bad_request(path or None, f"{path or 'the body'}: {problem['msg']}") from None
    for name, value in (body.model_extra or {}).items():
        if value is not None and name not in _IGNORED_FIELDS and value != _NO_OP_VALUES.get(name):
            remedy = f"use {_REPLACEMENT_FIELDS[name]}" if name in _REPLACEMENT_FIELDS else "leave it out"
            raise bad_request(name, f"the field {name!r} is not supported; {remedy}", "unsupported_parameter")
    return body


def joined_text(content: str | list[TextPart] | None) -> str:
    """Returns a message's content as one string, whether it came as a string or as a list of parts."""
    return "\n".join(part.text for part in content) if isinstance(content, list) else content or ""


def _field_path(problem: ErrorDetails) -> str:
    """Returns a path such as messages[0].content, without the names that pydantic gives to a union's members."""
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for part in problem["loc"]
        if isinstance(part, int) or (part.isidentifier() and part.islower() and part != "str")
    ]
    return "".join(parts).removeprefix(".")
