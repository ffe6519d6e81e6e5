"""Fits a conversation to what a model's chat template can show, so that no part of it is dropped or refused.

Templates differ in ways that their source does not state. So each ability is found by rendering a small probe.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from paceline.chat.calls.base import CallFormat
from paceline.chat.calls.json_calls import from_json, to_json
from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.chat.itemized_schema import SchemaDisplay, itemized
from paceline.errors import OptionError
from paceline.loader import harmony
from paceline.loader.thinking import ThinkingFormat
from paceline.loader.tokenizer import Message, Tokenizer

_PROBE_FUNCTION = Function(
    "probe_function", "It probes.", {"type": "object", "properties": {"key": {"type": "string"}}}
)
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_REASONING_KEYS = ("reasoning_content", "thinking")
# A template may search a message's calls for each result, as Gemma 4's does, which takes quadratic time.
_MAX_CALLS_TOGETHER = 256
_ACKNOWLEDGEMENT = "OK."  # for a template that wants the assistant to speak between a tool's result and the user


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, calls: CallFormat, thinking: ThinkingFormat | None) -> None:
        self._tokenizer = tokenizer
        self._calls = calls
        self._thinking = thinking
        user, reply, system = (
            Turn("user", "probe_user"),
            Turn("assistant", "probe_reply"),
            Turn("system", "probe_system"),
        )
        probe_calls = [Call(f"call_{n}", _PROBE_FUNCTION.name, to_json({"key": f"probe_argument_{n}"})) for n in "12"]
        results = [Turn("tool", f"probe_result_{call.id}", call_id=call.id) for call in probe_calls]
        one_call = [user, Turn("assistant", calls=probe_calls[:1]), results[0]]

        self._result_role, self._reasoning_key = "tool", _REASONING_KEYS[0]
        self._has_system = self._shows([system, user], "probe_system")
        late_system = [system, user, reply, Turn("system", "probe_late"), user]
        self._has_late_system = self._shows(late_system, "probe_system", "probe_late")
        self._alternates = not self._shows([user, Turn("user", "probe_again")], "probe_again")
        self._has_tools = self._shows([user], _PROBE_FUNCTION.name)
        self._has_system_tools = not self._has_tools and self._shows_system_tools()
        self._takes_text_arguments = False
        if not self._shows(one_call, "probe_argument_1"):
            self._takes_text_arguments = True  # as a template does that joins them to other strings
        self._has_calls = self._has_tools and self._shows(one_call, "probe_argument_1")
        self._has_results = (self._has_tools or self._has_system_tools) and self._choose_result_role(one_call)
        two_calls = [user, Turn("assistant", calls=probe_calls), *results]
        self._has_parallel_calls = not self._has_calls or self._shows(two_calls, "probe_argument_2")
        thinking_call = Turn("assistant", reasoning="probe_thinking", calls=probe_calls[:1])
        has_reasoning = self._choose_reasoning_key([user, thinking_call, results[0]])
        with_preamble = [user, replace(thinking_call, text=reply.text), results[0]]
        has_preambles = self._shows(with_preamble, thinking_call.reasoning, reply.text)
        self._joins_preambles = calls.has_headers and has_reasoning and not has_preambles
        self._schema_display = self._find_schema_display() if self._has_tools else None
        self._efforts = (thinking and thinking.efforts) or self._find_efforts()

    def effort_arguments(self, effort: str | None) -> dict[str, Any]:
        """Gives the nearest effort that the template takes, and of two the higher. A template may ignore both."""
        if effort is None:
            return {}
        arguments: dict[str, Any] = {"enable_thinking": effort != "none"}
        if effort in _EFFORTS:
            place = _EFFORTS.index(effort)
            effort = min(reversed(self._efforts), key=lambda one: abs(_EFFORTS.index(one) - place), default=effort)
        elif effort == "none" and not self._takes_effort(effort):
            effort = next(iter(self._efforts), None)
        return arguments if effort is None else arguments | {"reasoning_effort": effort}

    def encode(self, conversation: Conversation, arguments: Mapping[str, Any], limit: int) -> list[int]:
        """Returns the prompt. `arguments` are for the template, and `limit` is as in `Tokenizer.encode`."""
        escape = self._tokenizer.escape
        arguments = {name: escape(value) for name, value in arguments.items()}
        display = self._schema_display
        tools = [escape(_tool(itemized(one, display) if display else one)) for one in conversation.functions]
        turns = list(map(self._escaped, conversation.turns))
        if tools and not self._has_tools:
            num_leading = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
            turns.insert(num_leading, Turn("system", self._instructions(tools)))
        elif tools:
            arguments = {**arguments, "tools": tools}
        if not self._has_parallel_calls or any(len(turn.calls) > _MAX_CALLS_TOGETHER for turn in turns):
            turns = list(_with_single_calls(turns))
        turns = self._with_allowed_roles([self._inlined(turn) for turn in turns])
        messages = list(map(self._message, turns))
        if tools and self._has_system_tools:
            messages[0]["functions"] = to_json(tools)
        return self._tokenizer.encode_chat(messages, arguments, limit=limit, is_escaped=True)

    def _escaped(self, turn: Turn) -> Turn:
        """A call's arguments are escaped later, once they have been parsed."""
        tokenizer, escape = self._tokenizer, self._tokenizer.escape
        may_hold_thinking = turn.role == "assistant" and not turn.reasoning
        markers = (self._thinking or tokenizer.thinking_format) if may_hold_thinking else None
        text = tokenizer.escape_reply(turn.text, markers, is_whole_output=self._thinking is None)
        calls = [call._replace(name=escape(call.name)) for call in turn.calls]
        return Turn(escape(turn.role), text, escape(turn.reasoning), calls, turn.call_id, escape(turn.name))

    def _takes_effort(self, effort: str) -> bool:
        if self._thinking and self._thinking.efforts:
            return effort in self._thinking.efforts
        arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return bool(self._rendered([{"role": "user", "content": "probe_user"}], arguments))

    def _find_efforts(self) -> list[str]:
        """A template refuses an effort that it does not know, or else falls back to its default in silence.

        The latter shows in its source, which then names efforts on both sides. "medium" is often the unnamed default.
        """
        named = [one for one in _EFFORTS if re.search(f"[\"']{one}[\"']", self._tokenizer.chat_template)]
        between = _EFFORTS[_EFFORTS.index(named[0]) : _EFFORTS.index(named[-1])] if named else ()
        skipped = set(between) - {*named, "medium"}
        return [effort for effort in _EFFORTS if effort not in skipped and self._takes_effort(effort)]

    def _find_schema_display(self) -> SchemaDisplay | None:
        """It is None for a template that prints a schema whole."""

        def shows(text: str, name: str = "key", **schema: object) -> bool:
            parameters = {"type": "object", "properties": {name: {"type": "string", **schema}}}
            function = replace(_PROBE_FUNCTION, parameters=parameters | {"$defs": {"probe_definition": {}}})
            return self._shows([Turn("user", "probe_user")], text, function=function)

        if shows("probe_definition") and shows("probe_pattern", pattern="probe_pattern"):
            return None
        inner = {"type": "string", "description": "probe_inner"}
        keywords = {
            "enum": shows("probe_value", enum=["probe_value"]),
            "nullable": shows("nullable", nullable=True),
            "items": shows("probe_inner", type="array", items=inner),
            "item_type": shows("boolean", type="array", items={"type": "boolean"}),
            "properties": shows("probe_inner", type="object", properties={"key": inner}),
        }
        names = "description", "type", "properties", "required", "nullable", "enum", "items"
        hidden = {name for name in names if not shows("probe_inner", name, description="probe_inner")}
        return SchemaDisplay({name for name, is_shown in keywords.items() if is_shown}, hidden)

    def _choose_result_role(self, turns: Sequence[Turn]) -> bool:
        """Returns whether the template shows the last turn, which is a result, under any of the format's roles."""
        for role in self._calls.result_roles:
            self._result_role = role
            if self._shows(turns, turns[-1].text):
                return True
        return False

    def _choose_reasoning_key(self, turns: Sequence[Turn]) -> bool:
        """Returns whether the template shows the thinking before a call. gpt-oss's has a key of its own for that."""
        for key in _REASONING_KEYS:
            self._reasoning_key = key
            if self._shows(turns, turns[1].reasoning):
                return True
        self._reasoning_key = _REASONING_KEYS[0]
        return False

    def _shows_system_tools(self) -> bool:
        """OLMo 3 Think's template takes tools in the system message's `functions`, or else says that there are none."""
        system = {"role": "system", "content": "", "functions": _PROBE_FUNCTION.name}
        return _PROBE_FUNCTION.name in self._rendered([system, {"role": "user", "content": "probe_user"}], {})

    def _shows(self, turns: Sequence[Turn], *texts: str, function: Function = _PROBE_FUNCTION) -> bool:
        prompt = self._rendered(list(map(self._message, turns)), {"tools": [_tool(function)]})
        return all(text in prompt for text in texts)

    def _rendered(self, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str:
        """It is empty if the template refuses."""
        try:
            return self._tokenizer.render_chat(messages, arguments)
        except OptionError:
            return ""

    def _instructions(self, tools: Sequence[Mapping[str, Any]]) -> str:
        example = self._calls.write([("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})])
        listing = f"these functions:\n<tools>{to_json([tool['function'] for tool in tools])}</tools>"
        return (
            f"You can call {'the functions below.' if self._has_system_tools else listing}\n\n"
            f"To call one, reply with:\n{example}\n\n"
            "Once you have its result, or if none is needed, answer in plain words."
        )

    def _inlined(self, turn: Turn) -> Turn:
        """Writes calls, preambles and results into other fields, for a template that would drop or refuse them."""
        if turn.calls and not self._has_calls:
            calls = self._calls.write([(call.name, self._arguments(call)) for call in turn.calls])
            return replace(turn, text="\n".join(filter(None, [turn.text, calls])), calls=())
        if turn.calls and turn.text and turn.reasoning and self._joins_preambles:
            # gpt-oss's template has a place for one message before a call, so the preamble goes in with the thinking.
            preamble = harmony.END + harmony.START + harmony.opening(harmony.COMMENTARY) + turn.text
            return replace(turn, text="", reasoning=turn.reasoning + preamble)
        if turn.role == "tool" and not self._has_results:
            return Turn("user", f"<tool_response>\n{turn.text}\n</tool_response>")
        return turn

    def _with_allowed_roles(self, turns: list[Turn]) -> list[Turn]:
        """A system message that cannot stay one becomes the user's. It keeps its place, and so the cached prefix."""
        num_leading = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
        leading, rest = turns[:num_leading], turns[num_leading:]
        if not self._has_late_system:
            rest = [replace(turn, role="user") if turn.role == "system" else turn for turn in rest]
        turns = [replace(_joined(leading), role="system" if self._has_system else "user")] if leading else []
        turns += rest
        if not self._alternates:
            return turns
        fitted: list[Turn] = []
        spoken = [turn for turn in turns[:-1] if turn.role != "assistant" or turn.text or turn.calls] + turns[-1:]
        for role, run in groupby(spoken, lambda turn: turn.role):
            if role == "user" and fitted and (fitted[-1].role == "tool" or fitted[-1].calls):
                fitted.append(Turn("assistant", _ACKNOWLEDGEMENT))
            members = list(run)
            fitted += members if role == "tool" else [_joined(members)]
        return fitted

    def _message(self, turn: Turn) -> dict[str, Any]:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.role == "tool":
            message |= {"role": self._result_role, "tool_call_id": self._id(turn.call_id or "")}
        if turn.reasoning:
            message[self._reasoning_key] = turn.reasoning
        for call in turn.calls:
            arguments = self._arguments(call)
            function = {"name": call.name, "arguments": to_json(arguments) if self._takes_text_arguments else arguments}
            message.setdefault("tool_calls", []).append(
                {"id": self._id(call.id), "type": "function", "function": function}
            )
        return message

    def _id(self, call_id: str) -> str:
        return self._tokenizer.escape(self._calls.template_id(call_id))

    def _arguments(self, call: Call) -> dict[str, Any]:
        """Malformed arguments go back to the model as it wrote them, inside the object that templates expect."""
        arguments = from_json(call.arguments or "{}")
        return self._tokenizer.escape(arguments if isinstance(arguments, dict) else {"arguments": call.arguments})


def _tool(function: Function) -> dict[str, Any]:
    parameters = function.parameters or {"type": "object", "properties": {}}
    described = {"name": function.name, "description": function.description or "", "parameters": parameters}
    return {"type": "function", "function": described}


def _joined(turns: Sequence[Turn]) -> Turn:
    calls = [call for turn in turns for call in turn.calls]
    return replace(turns[-1], text="\n\n".join(turn.text for turn in turns if turn.text), calls=calls)


def _with_single_calls(turns: Sequence[Turn]) -> Iterator[Turn]:
    """Gives each call a turn of its own, just before its result."""
    waiting: dict[str, Turn] = {}
    for turn in turns:
        if turn.role != "tool":
            yield from waiting.values()
            waiting = {}
        elif waiting:
            yield waiting.pop(turn.call_id if turn.call_id in waiting else next(iter(waiting)))
        if len(turn.calls) < 2:
            yield turn
        for index, call in enumerate(turn.calls if len(turn.calls) > 1 else ()):
            key = call.id if call.id not in waiting else f"{call.id} {index}"
            waiting[key] = Turn("assistant", calls=[call]) if index else replace(turn, calls=[call])
    yield from waiting.values()
