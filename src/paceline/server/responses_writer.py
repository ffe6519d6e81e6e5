"""Writes a reply as the items or the events of OpenAI's Responses API."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.chat.conversation import Call, Turn
from paceline.chat.reply import Delta, Part, Reply
from paceline.engine.outputs import RequestOutput
from paceline.server.errors import ApiError
from paceline.server.generation import add_output
from paceline.server.reply import Json, Outputs, ResponseWriter, event
from paceline.server.responses_input import OWN_REASONING_PREFIX
from paceline.server.responses_tools import Toolbox

RESPONSE_PREFIX = "resp_"
_ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_TEXT_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}

Keep = Callable[[str, Turn, Mapping[str, Sequence[Turn]]], None]  # takes the response's id, its turn, and its items


class ReasoningCopies(NamedTuple):
    """Where a reasoning item repeats its content. OpenAI's models give none, so some clients read only these fields."""

    in_summary: bool
    in_encrypted_content: bool


class ResponsesWriter(ResponseWriter):
    """Each part of the reply is one item of the response's output."""

    def __init__(
        self,
        reply: Reply,
        *,
        echoed: Json,
        toolbox: Toolbox,
        copies: ReasoningCopies,
        num_prompt_tokens: int,
        keep: Keep,
    ) -> None:
        self._key = uuid.uuid4().hex
        self.response_id = RESPONSE_PREFIX + self._key
        self._echoed = echoed
        self._toolbox = toolbox
        self._copies = copies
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
                self._num_begun += 1
                yield from () if self._comes_whole(part) else self._begin_item(part)
            if self._comes_whole(part):
                continue
            if text and part.kind == "call":
                yield self._about_item("function_call_arguments.delta", delta=text)
            elif text:
                yield self._about_item(f"{_TEXT_TYPES[part.kind]}.delta", content_index=0, delta=text, logprobs=[])
                yield from self._about_summary(part, "text.delta", delta=text)
        if output.finish_reason:
            parts = self._reply.parts
            if parts and self._comes_whole(parts[-1]):
                parts = self._reply.complete_parts
            response = self._finish(output, parts)
            if len(parts) == self._num_begun:
                yield from self._end_item(response["status"])
            yield {"type": f"response.{response['status']}", "response": response}

    def _comes_whole(self, part: Part) -> bool:
        """Whether this is a call whose item can be made only from the whole arguments."""
        return part.kind == "call" and not self._toolbox.is_function(part.name)

    def _begin_item(self, part: Part) -> Iterator[Json]:
        empty = replace(part, text="")
        item = self._item(empty, self._num_begun - 1, "in_progress")
        yield self._about_item("output_item.added", item=item if part.kind == "call" else item | {"content": []})
        if part.kind != "call":
            yield self._about_item("content_part.added", content_index=0, part=_content(empty))
            yield from self._about_summary(part, "part.added", part=_summary(empty))

    def _end_item(self, status: str) -> Iterator[Json]:
        if not self._num_begun:
            return
        part = self._reply.parts[self._num_begun - 1]
        item = self._item(part, self._num_begun - 1, status)
        if item["type"] == "function_call":
            yield self._about_item("function_call_arguments.done", name=item["name"], arguments=part.text)
        elif item["type"] == "custom_tool_call":
            yield self._about_item("output_item.added", item=item | {"status": "in_progress", "input": ""})
            yield self._about_item("custom_tool_call_input.delta", delta=item["input"])
            yield self._about_item("custom_tool_call_input.done", input=item["input"])
        elif part.kind == "call":
            yield self._about_item("output_item.added", item=item | {"status": "in_progress"})
        else:
            yield self._about_item(f"{_TEXT_TYPES[part.kind]}.done", content_index=0, text=part.text, logprobs=[])
            yield self._about_item("content_part.done", content_index=0, part=_content(part))
            yield from self._about_summary(part, "text.done", text=part.text)
            yield from self._about_summary(part, "part.done", part=_summary(part))
        yield self._about_item("output_item.done", item=item)

    def _about_item(self, kind: str, **fields: object) -> Json:
        index = self._num_begun - 1
        item_id = self._item_id(self._reply.parts[index], index)
        return {"type": f"response.{kind}", "output_index": index, "item_id": item_id, **fields}

    def _about_summary(self, about: Part, kind: str, **fields: object) -> Iterator[Json]:
        if about.kind == "reasoning" and self._copies.in_summary:
            yield self._about_item(f"reasoning_summary_{kind}", summary_index=0, **fields)

    def _numbered(self, fields: Json) -> bytes:
        self._num_events += 1
        return event(fields | {"sequence_number": self._num_events - 1})

    def _item_id(self, part: Part, index: int) -> str:
        return f"{_ITEM_PREFIXES[part.kind]}_{self._key}{index:02}"

    def _item(self, part: Part, index: int, status: str) -> Json:
        item: Json = {"id": self._item_id(part, index), "status": status}
        if part.kind == "call":
            return item | {"call_id": part.call_id} | self._toolbox.call_fields(part.name, part.text)
        item["content"] = [_content(part)]
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if self._copies.in_encrypted_content:
            item["encrypted_content"] = OWN_REASONING_PREFIX + part.text
        return item | {
            "type": "reasoning",
            "summary": [_summary(part)] if part.text and self._copies.in_summary else [],
        }

    def _finish(self, output: RequestOutput, parts: list[Part]) -> Json:
        stored_items = {self._item_id(part, index): [_as_turn(part)] for index, part in enumerate(parts)}
        self._keep(self.response_id, self._reply.turn, stored_items)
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
        return {
            **self._echoed,
            "id": self.response_id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "output": items,
            **dict.fromkeys(("usage", "error", "incomplete_details")),
        }


def _content(part: Part) -> Json:
    return {"type": _TEXT_TYPES[part.kind], "text": part.text} | ({"annotations": []} if part.kind == "text" else {})


def _summary(part: Part) -> Json:
    return {"type": "summary_text", "text": part.text}


def _as_turn(part: Part) -> Turn:
    if part.kind == "call":
        return Turn("assistant", calls=[Call(part.call_id, part.name, part.text)])
    return Turn("assistant", part.text) if part.kind == "text" else Turn("assistant", reasoning=part.text)
