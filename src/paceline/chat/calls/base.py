"""What every format of tool calls provides, and what they share in reading a function's schema."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.errors import OptionError
from paceline.sampling.constraints import Rules

Functions = Mapping[str, Function]  # by name

_NON_CONSTRAINING_KEYWORDS = {"type", "title", "description", "$schema"}
_MAX_NESTED_REFERENCES = 8
_JSON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


class CallFormat(ABC):
    """How one family of models writes a call."""

    sign: ClassVar[str]  # Only the chat templates that teach this format have it in their source.
    opener: ClassVar[str]  # begins a call anywhere in the text; it is empty if a call can only begin a reply
    other_openers: ClassVar[tuple[str, ...]] = ()  # that `read` is called before, and not after
    separator: ClassVar[str] = ""  # between two calls

    def __init__(self, template: str) -> None:
        self.template = template

    @property
    def accepts_bare_json(self) -> bool:
        """Whether a reply that begins with a JSON object, which names one of the functions, is a call too."""
        return False

    def template_id(self, call_id: str) -> str:
        """A call's id as the chat template wants it."""
        return call_id

    @abstractmethod
    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        """Reads what follows the opener, and emits it. If that is no call, it emits nothing and returns False."""

    @abstractmethod
    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Returns a call as the model would write it, with its opener."""

    @abstractmethod
    def rule(self, rules: Rules, function: Function) -> str:
        """Returns the Lark expression for what follows the opener in a call of `function`."""


class Parameter(NamedTuple):
    name: str
    schema: dict[str, Any]  # with the definitions that it may refer to
    is_required: bool

    @property
    def types(self) -> set[str]:
        """The JSON types that the schema allows, with "number" for integers too. It is empty if it does not say."""
        return _types(self.schema, self.schema, _MAX_NESTED_REFERENCES)


def arguments_schema(function: Function) -> dict[str, Any]:
    """A function that declares no parameters accepts none."""
    schema = {"type": "object", **(function.parameters or {})}
    if schema["type"] != "object":
        raise OptionError(f"the parameters of {function.name!r} must have the type object", "tools")
    takes_none = all(key in _NON_CONSTRAINING_KEYWORDS or value in ({}, []) for key, value in schema.items())
    return {"additionalProperties": False} | schema if takes_none else schema


def arguments_rule(rules: Rules, function: Function, schema: Mapping[str, Any] | None = None) -> str:
    """The rule for all of a function's arguments as JSON, or for the one that has `schema`."""
    schema = arguments_schema(function) if schema is None else schema
    return rules.json(schema, "tools", f"the tool {function.name!r}", is_strict=function.is_strict, one_line=True)


def parameters(function: Function | None) -> Iterator[Parameter]:
    schema = (function and function.parameters) or {}
    properties, required = schema.get("properties"), schema.get("required")
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    for name, own in properties.items() if isinstance(properties, dict) else ():
        is_required = isinstance(required, list) and name in required
        yield Parameter(name, definitions | (own if isinstance(own, dict) else {}), is_required)


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


def _types(schema: object, root: Mapping[str, Any], depth: int) -> set[str]:
    if not isinstance(schema, dict) or not depth:
        return set()
    if stated := schema.get("type"):
        return {str(name).replace("integer", "number") for name in (stated if isinstance(stated, list) else [stated])}
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(json_type, values))
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _types(target, root, depth - 1)
    members = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    # Only a few members are followed, since references can make a short schema into a vast tree.
    return {
        name for one in (members[:4] if isinstance(members, list) else ()) for name in _types(one, root, depth // 2)
    }
