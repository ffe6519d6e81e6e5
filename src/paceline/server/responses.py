"""The adapter for OpenAI's Responses API, at /v1/responses."""

import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.chat.reply import Delta, Part, Reply
from paceline.engine.outputs import RequestOutput
from paceline.sampling.constraints import Constraint
from paceline.server.errors import ApiError, bad_request
from paceline.server.generation import ServedModel, add_output, sampling_params
from paceline.server.protocol import (
    MAX_TOOLS,
    Content,
    FunctionName,
    Integer,
    Items,
    NestedObject,
    Role,
    Sampled,
    joined_text,
    only_of_types,
)
from paceline.server.reply import Json, Outputs, PreparedRequest, ResponseWriter, event
from paceline.server.response_store import ResponseStore

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output", "item_reference")
_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class InputItem(NestedObject):
    """The fields of every type of item. Items of hosted tools are passed over, as the tools are."""

    type: str = "message"
    role: Role | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None


class ResponsesTool(NestedObject):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class NamedFunction(NestedObject):
    type: Literal["function"]
    name: str


class TextFormat(NestedObject):
    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class TextOptions(NestedObject):
    format: TextFormat | None = None


class ReasoningOptions(NestedObject):
    effort: str | None = None


class ResponsesRequest(Sampled):
    input: str | Annotated[Items[InputItem], BeforeValidator(only_of_types("input item", _ITEM_TYPES))]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Integer | None = None
    tools: (
        Annotated[
            Items[ResponsesTool], Field(max_length=MAX_TOOLS), BeforeValidator(only_of_types("tool", ["function"]))
        ]
        | None
    ) = None
    tool_choice: Literal["none", "auto", "required"] | NamedFunction | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


def prepare_response(body: ResponsesRequest, model: ServedModel, store: ResponseStore, owner: bytes) -> PreparedRequest:
    """`owner` identifies the request's API key."""
    earlier = store.find(owner, body.previous_response_id) if body.previous_response_id else ()
    if earlier is None:
        message = "the previous response is not stored, or no longer is; send the whole conversation as input"
        raise bad_request("previous_response_id", message, "previous_response_not_found")
    turns = [*earlier, *_turns(body.input)]
    choice = body.tool_choice
    conversation = Conversation(
        turns=[Turn("system", body.instructions), *turns] if body.instructions else turns,
        functions=[
            Function(tool.name, tool.description, tool.parameters, bool(tool.strict))
            for tool in body.tools or ()
            if choice != "none"
        ],
        requires_call=choice not in (None, "none", "auto"),
        required_name=choice.name if isinstance(choice, NamedFunction) else None,
        allows_parallel_calls=body.parallel_tool_calls is not False,
        constraint=_constraint(body.text.format if body.text else None),
        reasoning_effort=body.reasoning.effort if body.reasoning else None,
        template_arguments=body.chat_template_kwargs or {},
    )
    with model.refusing(prompt="input", messages="input", max_tokens="max_output_tokens"):
        params = sampling_params(body, max_tokens=body.max_output_tokens)
        model.check_capacity(1, "input")
        prompt, requests, reply_format = model.chat_format.prepare(conversation, params)

    def keep(response_id: str, answer: Turn) -> None:
        if body.store is not False:  # As in OpenAI's API, the instructions are not carried over.
            store.add(owner, response_id, [*turns, answer])

    writer = ResponsesWriter(body, Reply(reply_format), len(prompt), keep)
    return PreparedRequest(requests=requests, writer=writer, is_streamed=bool(body.stream))


def _turns(items: str | list[InputItem]) -> list[Turn]:
    """The reasoning, the message and the calls of one reply come as separate items, and make one turn."""
    if isinstance(items, str):
        return [Turn("user", items)]
    turns: list[Turn] = []
    for index, item in enumerate(items):
        turn = _turn(item, f"input[{index}]")
        if turns and turn.role == (last := turns[-1]).role == "assistant":
            text = "\n".join(filter(None, [last.text, turn.text]))
            turns[-1] = replace(
                last, text=text, reasoning=last.reasoning + turn.reasoning, calls=[*last.calls, *turn.calls]
            )
        else:
            turns.append(turn)
    return turns


def _turn(item: InputItem, path: str) -> Turn:
    def required(field: str) -> Any:
        if (value := getattr(item, field)) is None:
            raise bad_request(f"{path}.{field}", f"{path}.{field} is missing")
        return value

    if item.type == "message":
        return Turn("system" if item.role == "developer" else required("role"), joined_text(required("content")))
    if item.type == "reasoning":
        return Turn("assistant", reasoning=joined_text(item.content))
    if item.type == "function_call":
        return Turn("assistant", calls=[Call(required("call_id"), required("name"), item.arguments or "")])
    if item.type == "function_call_output":
        return Turn("tool", joined_text(required("output")), call_id=required("call_id"))
    raise bad_request(path, f"{path} refers to a stored item; send the item itself, or previous_response_id")


def _constraint(text_format: TextFormat | None) -> Constraint | None:
    if text_format is None or text_format.type == "text":
        return None
    if text_format.type == "json_schema" and text_format.definition is None:
        raise bad_request("text.format.schema", "text.format.schema is missing")
    schema = {"type": "object"} if text_format.definition is None else text_format.definition
    return Constraint("json", schema, "text.format", bool(text_format.strict))


class ResponsesWriter(ResponseWriter):
    """Each part of the reply is one item of the response's output."""

    def __init__(
        self, body: ResponsesRequest, reply: Reply, num_prompt_tokens: int, keep: Callable[[str, Turn], None]
    ) -> None:
        self._key = uuid.uuid4().hex
        self.response_id = f"resp_{self._key}"
        self._body = body
        self._reply = reply
        self._keep = keep
        self._created = int(time.time())
        self._num_prompt_tokens = num_prompt_tokens
        self._num_output_tokens = 0
        self._num_reasoning_tokens = 0
        self._num_events = 0
        self._num_begun = 0

    def whole(self, outputs: Outputs) -> Json:
        """The tokens are taken one by one, so that those of the reasoning can be counted."""
        output, start = outputs[0], 0
        for text in output.token_texts[:-1] if self._reply.may_think else ():
            piece = replace(
                output, text=output.text[start : (start := start + len(text))], token_ids=[0], finish_reason=None
            )
            self._take(piece)
        self._take(replace(output, text=output.text[start:], token_ids=output.token_ids[self._num_output_tokens :]))
        return self._finish(output, self._reply.complete_parts)

    def events(self, outputs: Outputs, is_finished: bool) -> bytes:
        return b"".join([self._numbered(fields) for fields in self._events(outputs[0])])

    def failure(self, error: ApiError) -> bytes:
        failed = self._response("failed", []) | {"error": {"code": "server_error", "message": str(error)}}
        return self._numbered({"type": "response.failed", "response": failed})

    def _take(self, output: RequestOutput) -> list[Delta]:
        deltas = add_output(self._reply, output)
        self._num_output_tokens += len(output.token_ids)
        if self._reply.parts and self._reply.parts[-1].kind == "reasoning":
            self._num_reasoning_tokens = self._num_output_tokens
        return deltas

    def _events(self, output: RequestOutput) -> Iterator[Json]:
        for kind in () if self._num_events else ("created", "in_progress"):
            yield {"type": f"response.{kind}", "response": self._response("in_progress", [])}
        for part, text, is_first in self._take(output):
            if is_first:
                yield from self._end_item("completed")
                yield from self._begin_item(part)
            if text and part.kind == "call":
                yield self._about_item("function_call_arguments.delta", delta=text)
            elif text:
                yield self._about_item(f"{_TEXT_TYPES[part.kind]}.delta", content_index=0, delta=text, logprobs=[])
        if output.finish_reason:
            response = self._finish(output, self._reply.parts)
            yield from self._end_item(response["status"])
            yield {"type": f"response.{response['status']}", "response": response}

    def _begin_item(self, part: Part) -> Iterator[Json]:
        self._num_begun += 1
        empty = replace(part, text="")
        item = self._item(empty, self._num_begun - 1, "in_progress")
        yield self._about_item("output_item.added", item=item if part.kind == "call" else item | {"content": []})
        if part.kind != "call":
            yield self._about_item("content_part.added", content_index=0, part=_content(empty))

    def _end_item(self, status: str) -> Iterator[Json]:
        if not self._num_begun:
            return
        part = self._reply.parts[self._num_begun - 1]
        if part.kind == "call":
            yield self._about_item("function_call_arguments.done", name=part.name, arguments=part.text)
        else:
            yield self._about_item(f"{_TEXT_TYPES[part.kind]}.done", content_index=0, text=part.text, logprobs=[])
            yield self._about_item("content_part.done", content_index=0, part=_content(part))
        yield self._about_item("output_item.done", item=self._item(part, self._num_begun - 1, status))

    def _about_item(self, kind: str, **fields: object) -> Json:
        index = self._num_begun - 1
        item_id = self._item_id(self._reply.parts[index], index)
        return {"type": f"response.{kind}", "output_index": index, "item_id": item_id, **fields}

    def _numbered(self, fields: Json) -> bytes:
        self._num_events += 1
        return event(fields | {"sequence_number": self._num_events - 1})

    def _item_id(self, part: Part, index: int) -> str:
        return f"{_ITEM_PREFIXES[part.kind]}_{self._key}{index:02}"

    def _item(self, part: Part, index: int, status: str) -> Json:
        item = {"id": self._item_id(part, index), "status": status}
        if part.kind == "call":
            return item | {"type": "function_call", "call_id": part.call_id, "name": part.name, "arguments": part.text}
        kind: Json = (
            {"type": "message", "role": "assistant"} if part.kind == "text" else {"type": "reasoning", "summary": []}
        )
        return item | kind | {"content": [_content(part)]}

    def _finish(self, output: RequestOutput, parts: list[Part]) -> Json:
        self._keep(self.response_id, self._reply.turn)
        status = "incomplete" if output.finish_reason == "length" else "completed"
        items = [
            self._item(part, i, status if part is self._reply.parts[-1] else "completed")
            for i, part in enumerate(parts)
        ]
        usage = {
            "input_tokens": self._num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": output.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self._num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._response(status, items) | {"usage": usage, "incomplete_details": details}

    def _response(self, status: str, items: list[Json]) -> Json:
        body = self._body
        echoed = {
            "model",
            "instructions",
            "previous_response_id",
            "max_output_tokens",
            "temperature",
            "top_p",
            "metadata",
        }
        return {
            **body.model_dump(include=echoed),
            "id": self.response_id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "output": items,
            "tools": [{"type": "function", **tool.model_dump()} for tool in body.tools or ()],
            "tool_choice": body.model_dump(include={"tool_choice"})["tool_choice"] or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            **dict.fromkeys(("usage", "error", "incomplete_details")),
        }


def _content(part: Part) -> Json:
    return {"type": _TEXT_TYPES[part.kind], "text": part.text} | ({"annotations": []} if part.kind == "text" else {})
