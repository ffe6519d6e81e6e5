"""Prompts, parsers and grammars for a model's format of tool calls and thinking."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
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

_TemplateMessage = dict[str, Any]
_NON_CONSTRAINING_KEYWORDS = {"type", "title", "description", "$schema"}
_PROMPT_END_TOKENS = 32


class _Thinking(Enum):
    """Whether a response can begin with thinking."""

    OFF = auto()  # The model does not think, or the prompt ends with a closed thinking block.
    OPTIONAL = auto()  # The model may write <think> itself, as Qwen3 and SmolLM3 do.
    OPEN = auto()  # The prompt ends with <think>, as it does for the DeepSeek-R1 distils.


class ChatFormat:
    """Knows how one model is told about tools, and how it writes tool calls and thinking.

    The format is inferred from the chat template, unless --tool-call-parser or --reasoning-parser names one.
    """

    def __init__(self, input_processor: InputProcessor, options: ServerOptions) -> None:
        self._input_processor = input_processor
        self._template = template = input_processor.tokenizer.chat_template
        # Templates of Llama 3.1 and later have an "ipython" role. Every other model gets the Hermes format.
        self._uses_call_tags = options.tool_call_parser == "hermes" or (
            options.tool_call_parser == "auto" and (CALL_OPEN in template or "ipython" not in template)
        )
        self._has_thinking = options.reasoning_parser == "qwen3" or (
            options.reasoning_parser == "auto" and THINK_CLOSE in template
        )
        special_tokens = {
            input_processor.tokenizer.vocabulary[token] for token in input_processor.tokenizer.special_token_ids
        }
        # Markers that are special tokens must be kept in the decoded text, or the parsers would never see them.
        self.has_special_markers = not special_tokens.isdisjoint([CALL_OPEN, THINK_CLOSE])

    def encode(self, body: Conversation, functions: Sequence[Function]) -> list[int]:
        """Applies the chat template to a conversation that offers `functions`, and returns the prompt's token ids."""
        messages = [_template_message(message, index) for index, message in enumerate(body.messages)]
        tools = [
            {"type": "function", "function": function.model_dump(exclude_none=True, exclude={"strict"})}
            for function in functions
        ]
        template_kwargs = self._reasoning_effort_arguments(body.reasoning_effort) | (body.chat_template_kwargs or {})
        if body.continue_final_message:
            template_kwargs |= {"continue_final_message": True, "add_generation_prompt": False}
        if body.add_generation_prompt is not None:
            template_kwargs["add_generation_prompt"] = body.add_generation_prompt
        if "tools" not in self._template:
            messages = self._inline_tools(messages, tools)
        elif tools:
            template_kwargs["tools"] = tools
        return self._input_processor.encode_chat(messages, template_kwargs)

    def thinking_parser(self, prompt: Sequence[int]) -> ThinkingParser | None:
        """Returns a parser for the response to `prompt`, or None if that response cannot contain thinking."""
        mode = self._thinking_mode(prompt)
        return None if mode is _Thinking.OFF else ThinkingParser(is_open=mode is _Thinking.OPEN)

    def call_parser(self, functions: Sequence[Function]) -> CallParser | None:
        """Returns a parser for calls of `functions`, or None if there are no functions to call."""
        if not functions:
            return None
        bare = BareCallParser({function.name for function in functions})
        if not self._uses_call_tags:
            return bare
        # A model that knows the tags only from our system message often leaves them out.
        return TaggedCallParser() if CALL_OPEN in self._template else ChainedCallParser(bare, TaggedCallParser())

    def grammar(
        self,
        prompt: Sequence[int],
        functions: Sequence[Function],
        schema: Mapping[str, Any] | None,
        *,
        parallel_calls: bool,
    ) -> str:
        """Returns a Lark grammar that allows any thinking, then calls of `functions` or JSON that fits `schema`."""
        rules = {} if schema is None else {"answer": json_rule(schema)}
        if functions:
            rules["calls"] = self._calls_rule(len(functions), parallel_calls=parallel_calls)
        rules["start"] = f"({' | '.join(rules)})"
        for number, function in enumerate(functions):
            key = "arguments" if self._uses_call_tags else "parameters"
            opening = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
            rules[f"call{number}"] = f'{json.dumps(opening, ensure_ascii=False)} arguments{number} "}}"'
            rules[f"arguments{number}"] = json_rule(
                _parameters_schema(function), one_line=True, lenient=not function.strict
            )
        if (mode := self._thinking_mode(prompt)) is not _Thinking.OFF:
            vocabulary = self._input_processor.byte_vocabulary
            if vocabulary.reserved_token(THINK_CLOSE) is None:
                rules["thought[lazy]"] = r"/(?s:.*)<\/think>/"
            else:
                rules["thought"] = f"/(?s:.*)/ {vocabulary.literal(THINK_CLOSE)}"
            thinking = r'thought "\n\n"'
            if mode is _Thinking.OPTIONAL:
                thinking = f"({vocabulary.literal(THINK_OPEN)} {thinking})?"
            rules["start"] = f"{thinking} {rules['start']}"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _thinking_mode(self, prompt: Sequence[int]) -> _Thinking:
        """Goes by the end of the rendered prompt, so it holds however the request switched thinking on or off."""
        tokenizer = self._input_processor.tokenizer
        prompt_end = tokenizer.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False).rstrip()
        if not self._has_thinking or prompt_end.endswith(THINK_CLOSE):
            return _Thinking.OFF
        return _Thinking.OPEN if prompt_end.endswith(THINK_OPEN) else _Thinking.OPTIONAL

    def _calls_rule(self, num_functions: int, *, parallel_calls: bool) -> str:
        call = f"({' | '.join(f'call{number}' for number in range(num_functions))})"
        separator = '"; "'
        if self._uses_call_tags:
            literal = self._input_processor.byte_vocabulary.literal
            call = rf'{literal(CALL_OPEN)} "\n" {call} "\n" {literal(CALL_CLOSE)}'
            separator = r'"\n"'
        return f"{call} ({separator} {call})*" if parallel_calls else call

    def _reasoning_effort_arguments(self, effort: str | None) -> dict[str, Any]:
        """Translates OpenAI's `reasoning_effort` into the arguments that this model's chat template takes."""
        if effort is None:
            return {}
        if "reasoning_effort" in self._template:
            return {"reasoning_effort": effort}
        if "enable_thinking" in self._template:
            return {"enable_thinking": effort != "none"}
        if (effort != "none") != self._has_thinking:
            raise bad_request("reasoning_effort", "this model cannot change its reasoning_effort; leave it out")
        return {}

    def _inline_tools(self, messages: list[_TemplateMessage], tools: list[dict[str, Any]]) -> list[_TemplateMessage]:
        """Writes tools, calls and results into plain messages, for a template that would silently drop them."""
        inlined: list[_TemplateMessage] = []
        for message in messages:
            calls = [self._call_text(**call["function"]) for call in message.get("tool_calls", ())]
            role = message["role"]
            content = "\n".join(filter(None, [message["content"], *calls]))
            if role == "tool":
                role = "user"
                content = f"<tool_response>\n{content}\n</tool_response>"
            inlined.append({**message, "role": role, "content": content})
        if tools:
            functions_json = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            example = self._call_text("FUNCTION_NAME", {"ARGUMENT_NAME": "VALUE"})
            instructions = (
                f"You can call these functions:\n<tools>{functions_json}</tools>\n\nTo call one, reply with:\n{example}"
            )
            instructions += "\n\nOnce you have its result, or if none is needed, answer in plain words."
            system_texts = [inlined.pop(0)["content"]] if inlined[0]["role"] == "system" else []
            inlined.insert(0, {"role": "system", "content": "\n\n".join([*system_texts, instructions])})
        return inlined

    def _call_text(self, name: str, arguments: object) -> str:
        call = json.dumps(
            {"name": name, "arguments" if self._uses_call_tags else "parameters": arguments}, ensure_ascii=False
        )
        return f"{CALL_OPEN}\n{call}\n{CALL_CLOSE}" if self._uses_call_tags else call


def _parameters_schema(function: Function) -> dict[str, Any]:
    """Returns the JSON schema of a function's arguments. A function that declares no parameters accepts none."""
    schema = {"type": "object"} | checked_schema("tools", function.parameters or {})
    if schema["type"] != "object":
        raise bad_request("tools", f"the parameters of {function.name!r} must have the type object")
    takes_no_arguments = all(key in _NON_CONSTRAINING_KEYWORDS or value in ({}, []) for key, value in schema.items())
    return {"additionalProperties": False} | schema if takes_no_arguments else schema


def _template_message(message: Message, index: int) -> _TemplateMessage:
    """Converts a message of the OpenAI API to the form that chat templates expect."""
    if message.content is None and message.role != "assistant":
        raise bad_request(f"messages[{index}].content", f"messages[{index}].content is missing")
    converted = message.model_dump(exclude_none=True, include={"name", "tool_call_id"})
    converted |= {
        "role": "system" if message.role == "developer" else message.role,
        "content": joined_text(message.content),
    }
    if reasoning := message.reasoning or message.reasoning_content:
        converted["reasoning_content"] = reasoning
    if message.tool_calls:
        converted["tool_calls"] = [_template_tool_call(call) for call in message.tool_calls]
    return converted


def _template_tool_call(call: ToolCall) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # Malformed arguments go back to the model as it wrote them.
            arguments = json.loads(arguments)
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}
