"""Reads the messages and tools that a Python program gives, which are plain dictionaries in OpenAI's form."""

from collections.abc import Mapping, Sequence
from typing import Any

from paceline.chat.calls.json_calls import to_json
from paceline.chat.chat_format import ChatFormat
from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.errors import OptionError
from paceline.loader.tokenizer import Message


def encode_with_tools(
    chat_format: ChatFormat,
    tools: Sequence[Mapping[str, Any]],
    messages: Sequence[Message],
    template_arguments: Mapping[str, Any] | None,
) -> list[int]:
    try:
        described = [tool.get("function", tool) for tool in tools]
        functions = [Function(one["name"], one.get("description"), one.get("parameters")) for one in described]
        turns = list(map(_turn, messages))
    except (AttributeError, KeyError, TypeError) as error:
        raise OptionError(f"the tools and the messages must be in OpenAI's form ({error!r})", "tools") from error
    turns = [
        chat_format.from_whole_output(turn, functions) if turn.role == "assistant" and not turn.calls else turn
        for turn in turns
    ]
    return chat_format.encode(
        Conversation(turns=turns, functions=functions, template_arguments=template_arguments or {})
    )


def _turn(message: Message) -> Turn:
    calls = []
    for call in message.get("tool_calls") or ():
        arguments = call["function"].get("arguments") or {}
        text = arguments if isinstance(arguments, str) else to_json(arguments)
        calls.append(Call(call.get("id") or "", call["function"]["name"], text))
    role = message["role"].strip().lower()
    return Turn(
        role="system" if role == "developer" else role,
        text=message.get("content") or "",
        reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
        calls=calls,
        call_id=message.get("tool_call_id"),
        name=message.get("name"),
    )
