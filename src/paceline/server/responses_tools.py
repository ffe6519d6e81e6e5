"""The tools of a Responses request. The model sees each as a function, and its call goes back in the tool's form."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, Tag

from paceline.chat.calls.json_calls import from_json, to_json
from paceline.chat.conversation import Function
from paceline.server.client_tools import RESPONSES_TOOLS, custom_arguments, custom_function, custom_input
from paceline.server.errors import bad_request
from paceline.server.fields import FunctionName, Items, NestedObject, by_type, note_passed_over, only_of_types
from paceline.server.protocol import MAX_TOOLS
from paceline.server.reply import Json


class CallForm(NamedTuple):
    """How the calls of one type of tool are written as items."""

    item_type: str
    field: str  # that holds the arguments
    output_type: str  # of the item with the result


CALL_FORMS = {
    "function": CallForm("function_call", "arguments", "function_call_output"),
    "custom": CallForm("custom_tool_call", "input", "custom_tool_call_output"),
    "local_shell": CallForm("local_shell_call", "action", "local_shell_call_output"),
    "shell": CallForm("shell_call", "action", "shell_call_output"),
    "apply_patch": CallForm("apply_patch_call", "operation", "apply_patch_call_output"),
    "tool_search": CallForm("tool_search_call", "arguments", "tool_search_output"),
}
_FIXED_ARGUMENTS: dict[str, Json] = {"local_shell": {"type": "exec", "env": {}}}  # which the model is not asked for


class FunctionTool(NestedObject):
    type: Literal["function"] = "function"
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> Function:
        return Function(self.name, self.description, self.parameters, bool(self.strict))


class CustomTool(NestedObject):
    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: dict[str, Any] | None = None

    def function(self) -> Function:
        return custom_function(self.name, self.description, (self.format or {}).get("definition"))


class BuiltInTool(NestedObject):
    type: str
    environment: dict[str, Any] | None = None  # of a shell
    # These three are of a tool search.
    execution: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None

    def function(self) -> Function | None:
        """Returns None if the server is asked to run the tool."""
        if self.type == "tool_search":
            return Function(self.type, self.description, self.parameters) if self.execution == "client" else None
        return RESPONSES_TOOLS[self.type] if (self.environment or {}).get("type", "local") == "local" else None


_NamedTool = Annotated[FunctionTool, Tag("Other")] | Annotated[CustomTool, Tag("Custom")]


class Namespace(NestedObject):
    type: Literal["namespace"]
    name: FunctionName
    description: str | None = None
    tools: Annotated[
        Items[Annotated[_NamedTool, by_type(custom="Custom")]],
        BeforeValidator(only_of_types("tool", ["function", "custom"])),
    ]


Tool = Annotated[
    _NamedTool | Annotated[Namespace, Tag("Namespace")] | Annotated[BuiltInTool, Tag("BuiltIn")],
    by_type(custom="Custom", namespace="Namespace", **dict.fromkeys([*RESPONSES_TOOLS, "tool_search"], "BuiltIn")),
]
Tools = Annotated[
    Items[Tool], Field(max_length=MAX_TOOLS), BeforeValidator(only_of_types("tool", [*CALL_FORMS, "namespace"]))
]


class ToolName(NestedObject):
    """Names a tool in `tool_choice`. One that the API defines is named by its type."""

    type: Literal["function", "custom", "local_shell", "shell", "apply_patch", "tool_search"]
    name: str | None = None
    namespace: str | None = None


class _Callee(NamedTuple):
    """A tool as the client knows it."""

    type: str
    namespace: str | None
    name: str


class Toolbox:
    """A tool in a namespace is NAMESPACE__NAME to the model, as in vLLM."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        found = dict(pair for tool in tools for pair in _functions(tool))
        if len(found) > MAX_TOOLS:
            raise bad_request("tools", f"there are {len(found):,} tools in all, and the limit is {MAX_TOOLS}")
        self._callees: dict[str, _Callee] = {}  # by the name that the model sees
        # Plain functions come first, so that they keep their names if there is a clash.
        for callee in sorted(found, key=lambda one: (one.namespace is not None, one.type != "function")):
            name = _flat_name(callee)
            while name in self._callees:
                name += "_"
            self._callees[name] = callee
        self._names = {callee: name for name, callee in self._callees.items()}
        counts = Counter(callee.name for callee in found)
        self._full_names = {
            callee.name: name
            for callee, name in self._names.items()
            if counts[callee.name] == 1 and callee.name not in self._callees
        }
        self.functions = [replace(function, name=self._names[callee]) for callee, function in found.items()]

    def with_short_names(self, functions: Mapping[str, Function]) -> dict[str, Function]:
        """A model may leave out the namespace. Such a call counts if only one tool has that name."""
        short = {name: functions[full] for name, full in self._full_names.items() if full in functions}
        return {**functions, **{name: replace(function, name=name) for name, function in short.items()}}

    def name_of(self, tool_type: str, namespace: str | None, name: str | None) -> str:
        """The name that the model knows a tool by. The history may also have calls of tools that are gone."""
        callee = _Callee(tool_type, namespace or None, name or tool_type)
        return self._names.get(callee) or _flat_name(callee)

    def chosen(self, choice: ToolName) -> str:
        """The API has no field for a namespace here, so a name that is not ambiguous is enough."""
        matches = [name for name, one in self._callees.items() if (one.type, one.name) == (choice.type, choice.name)]
        if len(matches) == 1 and not choice.namespace:
            return matches[0]
        return self.name_of(choice.type, choice.namespace, choice.name)

    def call_fields(self, name: str, arguments: str) -> Json:
        """The fields of the item for a call that the model has written, apart from its ids and its status."""
        callee = self._callee(name)
        form = CALL_FORMS[callee.type]
        fields: Json = {"type": form.item_type}
        if callee.type in ("function", "custom"):
            fields |= {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
            return fields | {form.field: arguments if callee.type == "function" else custom_input(arguments)}
        parsed = from_json(arguments)
        fields[form.field] = (parsed if isinstance(parsed, dict) else {}) | _FIXED_ARGUMENTS.get(callee.type, {})
        return fields | ({"execution": "client"} if callee.type == "tool_search" else {})

    def is_function(self, name: str) -> bool:
        return self._callee(name).type == "function"

    def _callee(self, name: str) -> _Callee:
        return self._callees.get(self._full_names.get(name, name)) or _Callee("function", None, name)


def written_arguments(tool_type: str, value: str | Json | None) -> str:
    """The inverse of `call_fields`: the arguments as the model wrote them."""
    if not isinstance(value, dict):
        return custom_arguments(value or "") if tool_type == "custom" else value or ""
    if tool_type in RESPONSES_TOOLS:
        fixed = _FIXED_ARGUMENTS.get(tool_type, {})
        value = {name: member for name, member in value.items() if member not in (None, fixed.get(name))}
    return to_json(value)


def _functions(tool: Tool) -> Iterator[tuple[_Callee, Function]]:
    if isinstance(tool, Namespace):
        for index, member in enumerate(tool.tools):
            # A namespace's description may be long, so only its first tool carries it.
            description = "\n\n".join(filter(None, [None if index else tool.description, member.description]))
            yield _Callee(member.type, tool.name, member.name), replace(member.function(), description=description)
    elif function := tool.function():
        yield _Callee(tool.type, None, function.name), function
    else:
        note_passed_over("hosted tool of type", tool.type)


def _flat_name(callee: _Callee) -> str:
    return f"{callee.namespace.removesuffix('__')}__{callee.name}" if callee.namespace else callee.name
