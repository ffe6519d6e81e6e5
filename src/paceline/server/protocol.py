"""The schemas of request bodies. `SamplingParams` checks the ranges, as it does for Python and the command line."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, Tag, ValidationError
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import ErrorDetails, PydanticCustomError

from paceline.sampling.params import setting_range
from paceline.server.body_limits import check_num_pieces
from paceline.server.content import Content
from paceline.server.errors import bad_request
from paceline.server.fields import (
    FunctionName,
    Integer,
    Items,
    NestedObject,
    Role,
    by_type,
    note_passed_over,
    only_of_types,
)
from paceline.utils.foreign_names import explain_foreign

MAX_TOOLS = 512

# These fields of OpenAI, vLLM and llama-server cannot change the output, so not even the log mentions them.
_IGNORED_FIELDS = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "priority"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt", "id_slot"),
    *("timings_per_token", "return_progress", "verbosity", "include", "stream_options", "client_metadata"),
}
# These fields would change the output, and are not supported. Each is accepted only with the value that has no effect.
_NO_OP_VALUES: dict[str, object] = {
    **dict.fromkeys(
        ("audio", "conversation", "prompt", "allowed_token_ids", "truncate_prompt_tokens", "chat_template")
    ),
    "background": False,
    "suffix": "",
    "modalities": ["text"],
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
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), 0),
    "top_n_sigma": -1,
    "tfs_z": 1,
    **{name: [] for name in ("documents", "lora", "logits_processors")},
    **dict.fromkeys(("prompt_embeds", "structural_tag", "n_predict", "repeat_penalty", "n_probs", "json_schema")),
    **dict.fromkeys(("grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar")),
    **dict.fromkeys(("think", "num_predict")),
    **dict.fromkeys(("format", "system", "template"), ""),
    "options": {},
    "images": [],
}

# These fields of completions would change the output of the other APIs too, which do not have them.
_COMPLETION_FIELDS = ("stop", "stop_token_ids", "min_tokens", "response_format", "structured_outputs")

# The error for one of these fields of OpenAI names the field to use instead.
_REPLACEMENT_FIELDS = {"functions": "tools", "function_call": "tool_choice"}


def _describe_limits(schema: dict[str, Any]) -> None:
    """Adds to a body's OpenAPI schema the limits that are enforced outside pydantic."""
    for name, field in schema["properties"].items():
        for member in field.get("anyOf", ()):
            if member.get("type") in ("integer", "number"):
                member.update(setting_range("logprobs" if name == "top_logprobs" else name))


class Body(BaseModel):
    """The base of all request bodies. A null stands for a field's default."""

    model_config = ConfigDict(strict=True, extra="allow", json_schema_extra=_describe_limits)
    no_op_values: ClassVar[dict[str, object]] = _NO_OP_VALUES

    model: str | None = None


class CalledFunction(NestedObject):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(NestedObject):
    id: str | None = None
    function: CalledFunction


class CalledCustomTool(NestedObject):
    name: str
    input: str = ""


class CustomToolCall(NestedObject):
    id: str | None = None
    type: Literal["custom"]
    custom: CalledCustomTool


_AnyCall = Annotated[
    Annotated[ToolCall, Tag("Other")] | Annotated[CustomToolCall, Tag("Custom")], by_type(custom="Custom")
]


def _refuse_images(images: object) -> None:
    """Ollama's clients put a message's images beside its content, where they would be dropped unseen."""
    if images:
        raise PydanticCustomError("unsupported", "{why}", {"why": explain_foreign("field", ["images"])})


class Message(NestedObject):
    role: Role
    content: Content | None = None
    name: str | None = None
    tool_calls: Items[_AnyCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    images: SkipJsonSchema[Annotated[object, AfterValidator(_refuse_images)]] = Field(None, exclude=True)


class Function(NestedObject):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(NestedObject):
    type: Literal["function"]
    function: Function


class CustomFormat(NestedObject):
    grammar: dict[str, Any] | None = None


class Custom(NestedObject):
    name: FunctionName
    description: str | None = None
    format: CustomFormat | None = None


class ChatCustomTool(NestedObject):
    type: Literal["custom"]
    custom: Custom


_AnyTool = Annotated[Annotated[Tool, Tag("Other")] | Annotated[ChatCustomTool, Tag("Custom")], by_type(custom="Custom")]


class JsonSchema(NestedObject):
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class ResponseFormat(NestedObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # llama-server takes the schema here.


class Prediction(NestedObject):
    type: Literal["content"]
    content: Content


class StreamOptions(NestedObject):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(NestedObject):
    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[Items[str], Field(min_length=1)] | None = None
    grammar: str | None = None


class Sampled(Body):
    """The fields that the requests of every API have."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    seed: Integer | None = None
    ignore_eos: bool | None = None
    speculative: bool | None = None
    verify: Literal["full", "deferred"] | None = None
    cache_salt: str | None = None
    stream: bool | None = None

    def keep_apart(self, key_digest: bytes) -> None:
        """Begins the salt with the API key's digest. Every cache honours the salt, so no two keys share an entry."""
        if key_digest and self.cache_salt != "":  # An empty salt must still be refused.
            self.cache_salt = key_digest.hex() + (self.cache_salt or "")


class Generation(Sampled):
    """The fields that completion and chat requests share."""

    n: Integer | None = None
    best_of: Integer | None = None
    max_tokens: Integer | None = None
    min_tokens: Integer | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Integer | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None
    return_token_ids: bool | None = None
    return_token_origins: bool | None = None
    stream_options: StreamOptions | None = None


class ChatFields(Body):
    """The fields that the chat template needs, which chat and /tokenize requests share."""

    messages: Annotated[Items[Message], Field(min_length=1)]
    tools: (
        Annotated[
            Items[_AnyTool], Field(max_length=MAX_TOOLS), BeforeValidator(only_of_types("tool", ["function", "custom"]))
        ]
        | None
    ) = None
    tool_choice: Literal["none", "auto", "required"] | _AnyTool | None = None
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None


class CompletionRequest(Generation):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    suffix: str | None = None
    max_tokens: Integer | None = 16
    echo: bool | None = None
    logprobs: Integer | None = None
    add_special_tokens: bool | None = None


class ChatRequest(Generation, ChatFields):
    max_completion_tokens: Integer | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = None
    thinking_token_budget: Integer | None = None


class TokenizeRequest(ChatFields):
    messages: Annotated[Items[Message], Field(min_length=1)] | None = None  # type: ignore[assignment]
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: Items[int]


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(body_type: type[AnyBody], raw: bytes) -> AnyBody:
    """A bad or unsupported field raises a 400 that names it. An unknown one is logged and passed over."""
    check_num_pieces(raw)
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
        if value is None or name in _IGNORED_FIELDS:
            continue
        if name in _COMPLETION_FIELDS and value and isinstance(body, Sampled):
            message = f"the field {name!r} is not supported on this route; use this API's own, or /v1/chat/completions"
            raise bad_request(name, message, "unsupported_parameter")
        if name not in body.no_op_values:
            note_passed_over("field", name)
        elif value != body.no_op_values[name]:
            remedy = f"use {_REPLACEMENT_FIELDS[name]}" if name in _REPLACEMENT_FIELDS else "leave it out"
            message = explain_foreign("field", [name]) or f"the field {name!r} is not supported; {remedy}"
            raise bad_request(name, message, "unsupported_parameter")
    return body


def _field_path(problem: ErrorDetails) -> str:
    """Returns a path such as messages[0].content, without the names that pydantic gives to a union's members."""
    parts = [
        f"[{part}]" if isinstance(part, int) else f".{part}"
        for part in problem["loc"]
        if isinstance(part, int) or (part.isidentifier() and part.islower() and part != "str")
    ]
    return "".join(parts).removeprefix(".")
