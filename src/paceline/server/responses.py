"""The adapter for OpenAI's Responses API, at /v1/responses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

from pydantic import Field

from paceline.chat.conversation import Conversation, Turn
from paceline.chat.reply import Reply
from paceline.sampling.constraints import Constraint
from paceline.server.errors import bad_request
from paceline.server.fields import Integer, Items, NestedObject
from paceline.server.generation import ServedModel, sampling_params
from paceline.server.protocol import Sampled
from paceline.server.reply import Json, PreparedRequest
from paceline.server.response_store import ResponseStore
from paceline.server.responses_input import InputItems, Item, ToolsItem, input_turns
from paceline.server.responses_tools import Toolbox, ToolName, Tools
from paceline.server.responses_writer import RESPONSE_PREFIX, ReasoningCopies, ResponsesWriter

_ECHOED_FIELDS = {
    "model",
    "instructions",
    "previous_response_id",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
}


class AllowedTools(NestedObject):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[ToolName]


class TextFormat(NestedObject):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(NestedObject):
    format: TextFormat | None = None


class ReasoningOptions(NestedObject):
    effort: str | None = None
    summary: str | None = None


class ResponsesRequest(Sampled):
    input: str | InputItems
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    include: Items[str] | None = None
    max_output_tokens: Integer | None = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolName | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def prepare_response(body: ResponsesRequest, model: ServedModel, store: ResponseStore, owner: bytes) -> PreparedRequest:
    """`owner` identifies the request's API key."""
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    toolbox = Toolbox(chain(body.tools or (), *(item.tools for item in items if isinstance(item, ToolsItem))))
    turns = [*_earlier_turns(body, store, owner), *input_turns(items, toolbox, partial(_stored_items, store, owner))]
    choice, functions = body.tool_choice, toolbox.functions
    if isinstance(choice, AllowedTools):
        allowed = set(map(toolbox.chosen, choice.tools))
        choice, functions = choice.mode, [function for function in functions if function.name in allowed]
    conversation = Conversation(
        turns=[Turn("system", body.instructions), *turns] if body.instructions else turns,
        functions=() if choice == "none" else functions,
        requires_call=choice not in (None, "none", "auto"),
        required_name=toolbox.chosen(choice) if isinstance(choice, ToolName) else None,
        allows_parallel_calls=body.parallel_tool_calls is not False,
        constraint=_constraint(body.text.format if body.text else None),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        template_arguments=body.chat_template_kwargs or {},
    )
    with model.refusing(prompt="input", messages="input", max_tokens="max_output_tokens"):
        params = sampling_params(body, max_tokens=body.max_output_tokens)
        model.check_capacity(1, "input")
        prompt, specs, reply_format = model.chat_format.prepare(conversation, params)

    def keep(response_id: str, answer: Turn, output_items: Mapping[str, Sequence[Turn]]) -> None:
        if body.store is not False:  # As in OpenAI's API, the instructions are not carried over.
            store.add(owner, {response_id: [*turns, answer], **output_items})

    reply_format = replace(reply_format, functions=toolbox.with_short_names(reply_format.functions))
    copies = ReasoningCopies(
        in_summary=body.reasoning is not None and body.reasoning.summary not in (None, "none"),
        in_encrypted_content=body.store is False or "reasoning.encrypted_content" in (body.include or ()),
    )
    writer = ResponsesWriter(
        Reply(reply_format),
        echoed=_echoed(body),
        toolbox=toolbox,
        copies=copies,
        num_prompt_tokens=len(prompt),
        keep=keep,
    )
    return PreparedRequest(specs=specs, writer=writer, is_streamed=bool(body.stream))


def _earlier_turns(body: ResponsesRequest, store: ResponseStore, owner: bytes) -> Sequence[Turn]:
    if not (response_id := body.previous_response_id):
        return ()
    if not (response_id.startswith(RESPONSE_PREFIX) and (found := store.find(owner, [response_id]))):
        message = "the previous response is not stored, or no longer is; send the whole conversation as input"
        raise bad_request("previous_response_id", message, "previous_response_not_found")
    return found[response_id]


def _stored_items(store: ResponseStore, owner: bytes, ids: Sequence[str]) -> Mapping[str, Sequence[Turn]]:
    return store.find(owner, [id_ for id_ in ids if not id_.startswith(RESPONSE_PREFIX)])


def _echoed(body: ResponsesRequest) -> Json:
    """The fields of a request that its response repeats."""
    choice = body.tool_choice or "auto"
    return body.model_dump(include=_ECHOED_FIELDS) | {
        "tools": [tool.model_dump(exclude_none=tool.type != "function") for tool in body.tools or ()],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls is not False,
    }


def _constraint(text_format: TextFormat | None) -> Constraint | None:
    if text_format is None or text_format.type == "text":
        return None
    if text_format.type == "json_schema" and text_format.definition is None:
        raise bad_request("text.format.schema", "text.format.schema is missing")
    schema = {"type": "object"} if text_format.definition is None else text_format.definition
    return Constraint("json", schema, "text.format", bool(text_format.strict))
