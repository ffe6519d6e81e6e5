"""Turns the items of a Responses request into the turns of a conversation."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator, Tag

from paceline.chat.calls.json_calls import to_json
from paceline.chat.conversation import Call, Turn
from paceline.server.content import Content, joined_text, refuse_media
from paceline.server.errors import bad_request
from paceline.server.fields import Items, NestedObject, Role, by_type, only_of_types
from paceline.server.responses_tools import CALL_FORMS, Toolbox, Tools, written_arguments

FindStored = Callable[[Sequence[str]], Mapping[str, Sequence[Turn]]]  # leaves out the ids that it does not have

# This server's `encrypted_content` is the plain text after this prefix, since the client has that text anyway.
OWN_REASONING_PREFIX = "paceline:"
_CALL_TYPES = {form.item_type: tool_type for tool_type, form in CALL_FORMS.items()}
_OUTPUT_TYPES = [form.output_type for form in CALL_FORMS.values()]
_ITEM_TYPES = {"message", "reasoning", "item_reference", "additional_tools", *_CALL_TYPES, *_OUTPUT_TYPES}


class Item(NestedObject):
    """A message, the model's reasoning, or a reference. Items of hosted tools are passed over, as the tools are."""

    type: str | None = None
    id: str | None = None
    role: Role | None = None
    content: Content | None = None
    summary: Content | None = None
    encrypted_content: str | None = None

    @property
    def reasoning(self) -> str:
        """A client sends back whichever of these fields it has read."""
        encrypted = self.encrypted_content or ""
        own = encrypted.removeprefix(OWN_REASONING_PREFIX) if encrypted.startswith(OWN_REASONING_PREFIX) else ""
        return joined_text(self.content) or own or joined_text(self.summary)

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role or self.content))


class CallItem(NestedObject):
    type: str
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    action: dict[str, Any] | None = None
    operation: dict[str, Any] | None = None


class OutputItem(NestedObject):
    type: str
    id: str | None = None
    call_id: str | None = None
    status: str | None = None
    output: Content | None = None


class ShellOutputItem(NestedObject):
    type: str
    call_id: str
    output: Items[dict[str, Any]]


class ToolsItem(NestedObject):
    """Tools that a client adds in the course of a conversation, or that its search has found."""

    type: str
    call_id: str | None = None
    tools: Tools


_TAGS = dict.fromkeys(_CALL_TYPES, "Call") | dict.fromkeys(_OUTPUT_TYPES, "Output")
_TAGS |= {"shell_call_output": "Shell", "tool_search_output": "Tools", "additional_tools": "Tools"}
AnyItem = Annotated[
    Annotated[Item, Tag("Other")]
    | Annotated[CallItem, Tag("Call")]
    | Annotated[OutputItem, Tag("Output")]
    | Annotated[ShellOutputItem, Tag("Shell")]
    | Annotated[ToolsItem, Tag("Tools")],
    by_type(**_TAGS),
]
InputItems = Annotated[Items[AnyItem], BeforeValidator(only_of_types("input item", _ITEM_TYPES))]


def input_turns(items: Sequence[AnyItem], toolbox: Toolbox, find_stored: FindStored) -> list[Turn]:
    """The reasoning, the message and the calls of one reply come as separate items, and make one turn."""
    messages = [(index, item) for index, item in enumerate(items) if isinstance(item, Item)]
    last_user = max((index for index, item in messages if item.role == "user"), default=None)
    for index, item in messages:
        if index == last_user or item.role in ("system", "developer"):
            refuse_media(item.content, f"input[{index}].content")
    references = Counter(item.id or "" for _, item in messages if item.is_reference)
    if len(references) < references.total():  # A small body could otherwise stand for any amount of text.
        raise bad_request("input", f"input refers to the item {references.most_common(1)[0][0]!r} more than once")
    stored = find_stored(list(references))
    pieces = (turn for index, item in enumerate(items) for turn in _turns(item, f"input[{index}]", toolbox, stored))
    turns: list[Turn] = []
    for role, run in groupby(pieces, lambda turn: turn.role):
        members = list(run)
        turns += [_joined_reply(members)] if role == "assistant" else members
    return turns


def _joined_reply(pieces: Sequence[Turn]) -> Turn:
    text = "\n".join(piece.text for piece in pieces if piece.text)
    calls = [call for piece in pieces for call in piece.calls]
    return Turn("assistant", text, "".join(piece.reasoning for piece in pieces), calls)


def _turns(item: AnyItem, path: str, toolbox: Toolbox, stored: Mapping[str, Sequence[Turn]]) -> Iterator[Turn]:
    def required(field: str) -> Any:
        if (value := getattr(item, field)) is None:
            raise bad_request(f"{path}.{field}", f"{path}.{field} is missing")
        return value

    if isinstance(item, CallItem):
        tool_type = _CALL_TYPES[item.type]
        if tool_type == "tool_search" and item.call_id is None:  # Another server ran that search.
            return
        name = toolbox.name_of(
            tool_type, item.namespace, required("name") if tool_type in ("function", "custom") else None
        )
        arguments = written_arguments(tool_type, getattr(item, CALL_FORMS[tool_type].field))
        yield Turn("assistant", calls=[Call(required("call_id"), name, arguments)])
    elif isinstance(item, OutputItem):
        if item.type == "apply_patch_call_output":
            text = "\n".join(filter(None, [item.status, joined_text(item.output)]))
        else:
            text = joined_text(required("output"))
        has_only_id = item.type == "local_shell_call_output" and item.call_id is None
        yield Turn("tool", text, call_id=required("id" if has_only_id else "call_id"))
    elif isinstance(item, ShellOutputItem):
        yield Turn("tool", to_json(item.output), call_id=item.call_id)
    elif isinstance(item, ToolsItem):
        if item.call_id:
            names = [function.name for function in Toolbox(item.tools).functions]
            yield Turn("tool", to_json({"found": names}), call_id=item.call_id)
    elif item.is_reference:
        if required("id") not in stored:
            message = f"{path} refers to an item that is not stored, or no longer is; send the item itself"
            raise bad_request(path, message, "item_not_found")
        yield from stored[required("id")]
    elif item.type == "reasoning":
        yield Turn("assistant", reasoning=item.reasoning)
    else:
        yield Turn("system" if item.role == "developer" else required("role"), joined_text(required("content")))
