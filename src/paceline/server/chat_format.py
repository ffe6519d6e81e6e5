"""How one model is told of tools, how it writes calls and thinking, and the grammars that hold it to that."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from paceline.engine.input_processor import InputProcessor
from paceline.sampling.grammar import json_rule
from paceline.sampling.schema import checked_schema
from paceline.server.errors import bad_request
from paceline.server.options import ServerOptions
from paceline.server.parsers import (
    CALL_CLOSE,
    CALL_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    BareCallParser,
    CallParser,
    ChainedCallParser,
    TaggedCallParser,
    ThinkingParser,
)
from paceline.server.protocol import Conversation, Function, Message, ToolCall, joined_text

_Turn = dict[str, Any]
_DESCRIPTIVE = {"type", "title", "description", "$schema"}
_PROMPT_END_TOKENS = 32


class ChatFormat:
    def __init__(self, input_processor: InputProcessor, options: ServerOptions) -> None:
        self._input_processor = input_processor
        self._template = template = input_processor.tokenizer.chat_template
        self._is_tagged = options.tool_call_parser == "hermes" or (
            options.tool_call_parser == "auto" and (CALL_OPEN in template or "ipython" not in template)
        )
        self._thinks = options.reasoning_parser == "qwen3" or (
            options.reasoning_parser == "auto" and THINK_CLOSE in template
        )
        special = {input_processor.tokenizer.vocabulary[token] for token in input_processor.tokenizer.special_token_ids}
        self.has_special_markers = not special.isdisjoint([CALL_OPEN, THINK_CLOSE])

    def encode(self, body: Conversation, functions: Sequence[Function]) -> list[int]:
        turns = [_turn(message, index) for index, message in enumerate(body.messages)]
        tools = [
            {"type": "function", "function": one.model_dump(exclude_none=True, exclude={"strict"})} for one in functions
        ]
        arguments = self._effort(body.reasoning_effort) | (body.chat_template_kwargs or {})
        if body.continue_final_message:
            arguments |= {"continue_final_message": True, "add_generation_prompt": False}
        if body.add_generation_prompt is not None:
            arguments["add_generation_prompt"] = body.add_generation_prompt
        if "tools" not in self._template:
            turns = self._spell_out(turns, tools)
        elif tools:
            arguments["tools"] = tools
        return self._input_processor.encode_chat(turns, arguments)

    def thinking_is_open(self, prompt: Sequence[int]) -> bool | None:
        """Whether the prompt has begun the thinking; None if the answer will have none."""
        end = self._input_processor.tokenizer.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False).rstrip()
        return None if not self._thinks or end.endswith(THINK_CLOSE) else end.endswith(THINK_OPEN)

    def thinking_parser(self, prompt: Sequence[int]) -> ThinkingParser | None:
        is_open = self.thinking_is_open(prompt)
        return None if is_open is None else ThinkingParser(is_open=is_open)

    def call_parser(self, functions: Sequence[Function]) -> CallParser | None:
        if not functions:
            return None
        bare = BareCallParser({one.name for one in functions})
        if not self._is_tagged:
            return bare
        # A model that knows the tags only from our system message often leaves them out.
        return TaggedCallParser() if CALL_OPEN in self._template else ChainedCallParser(bare, TaggedCallParser())

    def grammar(
        self, prompt: Sequence[int], functions: Sequence[Function], schema: Mapping[str, Any] | None, *, several: bool
    ) -> str:
        """In Lark: any thinking, and then calls of `functions` or JSON that fits `schema`."""
        rules = {} if schema is None else {"answer": json_rule(schema)}
        if functions:
            rules["calls"] = self._calls_rule(len(functions), several=several)
        rules["start"] = f"({' | '.join(rules)})"
        for number, function in enumerate(functions):
            key = "arguments" if self._is_tagged else "parameters"
            opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
            rules[f"call{number}"] = f'{json.dumps(opening, ensure_ascii=False)} arguments{number} "}}"'
            rules[f"arguments{number}"] = json_rule(_parameters(function), one_line=True, lenient=not function.strict)
        if (is_open := self.thinking_is_open(prompt)) is not None:
            vocabulary = self._input_processor.byte_vocabulary
            if vocabulary.reserved_token(THINK_CLOSE) is None:
                rules["thought[lazy]"] = r"/(?s:.*)<\/think>/"
            else:
                rules["thought"] = f"/(?s:.*)/ {vocabulary.literal(THINK_CLOSE)}"
            thinking = r'thought "\n\n"' if is_open else rf'({vocabulary.literal(THINK_OPEN)} thought "\n\n")?'
            rules["start"] = f"{thinking} {rules['start']}"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _calls_rule(self, count: int, *, several: bool) -> str:
        call, between = f"({' | '.join(f'call{number}' for number in range(count))})", '"; "'
        if self._is_tagged:
            literal = self._input_processor.byte_vocabulary.literal
            call, between = rf'{literal(CALL_OPEN)} "\n" {call} "\n" {literal(CALL_CLOSE)}', r'"\n"'
        return f"{call} ({between} {call})*" if several else call

    def _effort(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        if "reasoning_effort" in self._template:
            return {"reasoning_effort": effort}
        if "enable_thinking" in self._template:
            return {"enable_thinking": effort != "none"}
        if (effort != "none") != self._thinks:
            raise bad_request("reasoning_effort", "this model cannot change its reasoning_effort; leave it out")
        return {}

    def _spell_out(self, turns: list[_Turn], tools: list[dict[str, Any]]) -> list[_Turn]:
        """Puts tools, calls and results into plain messages, for a template that would silently drop them."""
        spelled: list[_Turn] = []
        for turn in turns:
            calls = [self._call_text(**call["function"]) for call in turn.get("tool_calls", ())]
            role, content = turn["role"], "\n".join(filter(None, [turn["content"], *calls]))
            if role == "tool":
                role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
            spelled.append({**turn, "role": role, "content": content})
        if tools:
            listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            example = self._call_text("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})
            offer = f"You can call these functions:\n<tools>{listed}</tools>\n\nTo call one, reply with:\n{example}"
            offer += "\n\nOnce you have its result, or if none is needed, answer in plain words."
            own = [spelled.pop(0)["content"]] if spelled[0]["role"] == "system" else []
            spelled.insert(0, {"role": "system", "content": "\n\n".join([*own, offer])})
        return spelled

    def _call_text(self, name: str, arguments: object) -> str:
        call = json.dumps(
            {"name": name, "arguments" if self._is_tagged else "parameters": arguments}, ensure_ascii=False
        )
        return f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}" if self._is_tagged else call


def _parameters(function: Function) -> dict[str, Any]:
    schema = {"type": "object"} | checked_schema("tools", function.parameters or {})
    if schema["type"] != "object":
        raise bad_request("tools", f"the parameters of {function.name!r} must have the type object")
    takes_none = all(key in _DESCRIPTIVE or value in ({}, []) for key, value in schema.items())
    return {"additionalProperties": False} | schema if takes_none else schema


def _turn(message: Message, index: int) -> _Turn:
    """A message as chat templates expect it."""
    if message.content is None and message.role != "assistant":
        raise bad_request(f"messages[{index}].content", f"messages[{index}].content is missing")
    turn = message.model_dump(exclude_none=True, include={"name", "tool_call_id"})
    turn |= {"role": "system" if message.role == "developer" else message.role, "content": joined_text(message.content)}
    if reasoning := message.reasoning or message.reasoning_content:
        turn["reasoning_content"] = reasoning
    if message.tool_calls:
        turn["tool_calls"] = [_past_call(call) for call in message.tool_calls]
    return turn


def _past_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # a model's own malformed call is shown to it as it was
            arguments = json.loads(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
