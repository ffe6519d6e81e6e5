"""The adapter for Anthropic's Messages API, at /v1/messages."""

import uuid
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from paceline.chat.calls.json_calls import from_json, to_json
from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.chat.reply import Part, Reply
from paceline.engine.outputs import RequestOutput
from paceline.sampling.constraints import Constraint
from paceline.server.client_tools import MESSAGES_TOOLS
from paceline.server.content import PART_BY_TYPE, Attachments, Content, joined_text, refuse_media
from paceline.server.content import Part as ContentPart
from paceline.server.errors import MESSAGES_PATH, ApiError
from paceline.server.fields import FunctionName, Integer, Items, NestedObject, only_of_types, stated_type
from paceline.server.generation import ServedModel, add_output, sampling_params
from paceline.server.protocol import MAX_TOOLS, Sampled
from paceline.server.reply import Json, Outputs, PreparedRequest, ResponseWriter, event

# Claude Code begins its system prompt with this line, which differs in each request and would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
# Clients drop thinking that has no signature. This server checks none, so any text will do.
_SIGNATURE = "paceline"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(ContentPart):
    """The fields of every other type of block. One that a server's own tool made is passed over, as the tool is."""

    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str = ""
    content: Content | None = None


_BLOCK_TYPES = ("text", "thinking", "tool_use", "tool_result", "image", "document", "search_result")
_AnyBlock = Annotated[Attachments | Annotated[Block, Tag("Other")], PART_BY_TYPE]


class MessagesTurn(NestedObject):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[Items[_AnyBlock], BeforeValidator(only_of_types("block", _BLOCK_TYPES))]


class MessagesTool(NestedObject):
    name: FunctionName
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


def _with_schemas(tools: object) -> object:
    """Writes out the tools that Anthropic defines and the client runs, such as bash_20250124."""

    def written_out(tool: Any) -> object:
        if not (function := MESSAGES_TOOLS.get((stated_type(tool) or "").rpartition("_")[0])):
            return tool
        return {**tool, "type": "custom", "description": function.description, "input_schema": function.parameters}

    return list(map(written_out, tools)) if isinstance(tools, list) else tools


class MessagesToolChoice(NestedObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(NestedObject):
    type: str
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None


class OutputFormat(NestedObject):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(NestedObject):
    format: OutputFormat | None = None
    effort: str | None = None


class MessagesRequest(Sampled):
    messages: Annotated[Items[MessagesTurn], Field(min_length=1)]
    system: Content | None = None
    max_tokens: Integer | None = None
    stop_sequences: Items[str] | None = None
    tools: (
        Annotated[
            Items[MessagesTool],
            Field(max_length=MAX_TOOLS),
            BeforeValidator(only_of_types("tool", ["custom"])),
            BeforeValidator(_with_schemas),
        ]
        | None
    ) = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of output_config.format
    chat_template_kwargs: dict[str, Any] | None = None


def prepare_message(body: MessagesRequest, model: ServedModel) -> PreparedRequest:
    with model.refusing(prompt="messages", stop="stop_sequences", continue_final_message="messages"):
        params = sampling_params(
            body,
            stop=[stop for stop in body.stop_sequences or () if stop],
            thinking_token_budget=body.thinking and body.thinking.budget_tokens,
        )
        model.check_capacity(1, "messages")
        prompt, specs, reply_format = model.chat_format.prepare(_conversation(body), params)
    writer = MessagesWriter(body.model, Reply(replace(reply_format, holds_calls=True)), len(prompt))
    return PreparedRequest(specs=specs, writer=writer, is_streamed=bool(body.stream))


def count_tokens(body: MessagesRequest, model: ServedModel) -> Json:
    with model.refusing(prompt="messages"):
        return {"input_tokens": len(model.chat_format.encode(_conversation(body)))}


def _conversation(body: MessagesRequest) -> Conversation:
    _refuse_new_media(body)
    system = joined_text(body.system)
    system = system.partition("\n")[2] if system.startswith(_BILLING_LINE) else system
    turns = [Turn("system", system)] if system else []
    turns += [turn for message in body.messages for turn in _turns(message)]
    choice, config = body.tool_choice or MessagesToolChoice(type="auto"), body.output_config or OutputConfig()
    output_format = config.format or body.output_format
    thinks = body.thinking is not None and body.thinking.type != "disabled"
    return Conversation(
        turns=turns,
        functions=[
            Function(tool.name, tool.description, tool.input_schema, bool(tool.strict))
            for tool in body.tools or ()
            if choice.type != "none"
        ],
        requires_call=choice.type in ("any", "tool"),
        required_name=choice.name if choice.type == "tool" else None,
        allows_parallel_calls=not choice.disable_parallel_tool_use,
        constraint=Constraint("json", output_format.definition, "output_config.format") if output_format else None,
        reasoning_effort=(config.effort or "medium") if thinks else "none",
        continues_last_turn=turns[-1].role == "assistant" and bool(turns[-1].text) and not turns[-1].calls,
        template_arguments=body.chat_template_kwargs or {},
    )


def _refuse_new_media(body: MessagesRequest) -> None:
    """Refuses media in the system prompt, and in the last user message."""
    refuse_media(body.system, "system")
    for index in [index for index, message in enumerate(body.messages) if message.role == "user"][-1:]:
        refuse_media(blocks := body.messages[index].content, path := f"messages[{index}].content")
        # A client joins the user's next words to a result that was refused. That result is then an earlier one.
        if isinstance(blocks, list) and not any(block.type == "text" for block in blocks):
            for place, block in enumerate(blocks):
                refuse_media(block.content if isinstance(block, Block) else None, f"{path}[{place}].content")


def _turns(message: MessagesTurn) -> Iterator[Turn]:
    """A user's message carries the tools' results, each of which is a turn of its own."""
    parts = [Block(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    blocks = [part for part in parts if isinstance(part, Block)]
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        yield Turn("tool", joined_text(block.content), call_id=block.tool_use_id)
    text = joined_text([part for part in parts if part.type not in ("tool_use", "tool_result")])
    calls = [Call(block.id, block.name, to_json(block.input or {})) for block in blocks if block.type == "tool_use"]
    if text or not results:
        yield Turn(message.role, text, "\n".join(block.thinking for block in blocks if block.thinking), calls)


class MessagesWriter(ResponseWriter):
    """Each part of the reply is one block of the message's content."""

    keep_alive = event({"type": "ping"})

    def __init__(self, model_name: str | None, reply: Reply, num_prompt_tokens: int) -> None:
        self.response_id = f"msg_{uuid.uuid4().hex}"
        self._model_name = model_name
        self._reply = reply
        self._num_prompt_tokens = num_prompt_tokens
        self._num_output_tokens = 0
        self._has_begun = False
        self._num_blocks = 0

    def whole(self, outputs: Outputs) -> Json:
        output = outputs[0]
        add_output(self._reply, output)
        self._num_output_tokens = len(output.token_ids)
        content = [_block(part, part.text) for part in self._reply.complete_parts]
        return self._message(output) | {"content": content, **self._stop(output)}

    def events(self, outputs: Outputs, is_finished: bool) -> bytes:
        return b"".join(map(event, self._events(outputs[0])))

    @staticmethod
    def failure(error: ApiError) -> bytes:
        return event(error.body(MESSAGES_PATH))

    def _events(self, output: RequestOutput) -> Iterator[Json]:
        self._num_output_tokens += len(output.token_ids)
        if not self._has_begun:
            self._has_begun = True
            yield {"type": "message_start", "message": self._message(output)}
        for part, text, is_first in add_output(self._reply, output):
            if is_first:
                yield from self._end_block()
                yield {"type": "content_block_start", "index": self._num_blocks, "content_block": _block(part, "")}
                self._num_blocks += 1
            if text:
                kind, field = _DELTAS[part.kind]
                yield {
                    "type": "content_block_delta",
                    "index": self._num_blocks - 1,
                    "delta": {"type": kind, field: text},
                }
        if output.finish_reason:
            yield from self._end_block()
            yield {"type": "message_delta", "delta": self._stop(output), "usage": self._usage(output)}
            yield {"type": "message_stop"}

    def _end_block(self) -> Iterator[Json]:
        if self._num_blocks and self._reply.parts[self._num_blocks - 1].kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": self._num_blocks - 1, "delta": delta}
        if self._num_blocks:
            yield {"type": "content_block_stop", "index": self._num_blocks - 1}

    def _message(self, output: RequestOutput) -> Json:
        message = {"id": self.response_id, "type": "message", "role": "assistant", "model": self._model_name}
        return message | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage(output)}

    def _usage(self, output: RequestOutput) -> Json:
        """This API counts the cached tokens beside the input tokens, and not among them."""
        return {
            "input_tokens": self._num_prompt_tokens - output.cached_tokens,
            "cache_read_input_tokens": output.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._num_output_tokens,
        }

    def _stop(self, output: RequestOutput) -> Json:
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        reason = "tool_use" if self._reply.has_calls else "end_turn"
        return {"stop_reason": "max_tokens" if output.finish_reason == "length" else reason, "stop_sequence": None}


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        arguments = from_json(text)
        return {
            "type": "tool_use",
            "id": part.call_id,
            "name": part.name,
            "input": arguments if isinstance(arguments, dict) else {},
        }
    return (
        {"type": "text", "text": text}
        if part.kind == "text"
        else {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    )
