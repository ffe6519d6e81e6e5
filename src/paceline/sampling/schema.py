"""The limits on a JSON schema, and its references."""

import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote

from paceline.errors import OptionError
from paceline.utils.checks import refuse

Schema: TypeAlias = dict[str, Any]

MAX_SCHEMA_DEPTH = 100
MAX_SCHEMA_BYTES = 2**20
# These hold for a schema that a grammar enforces. llguidance's cost grows as the square of an object's properties.
MAX_PROPERTIES = 5000
MAX_ENUM_VALUES = 20_000
MAX_OBJECT_PROPERTIES = 1000
MAX_OPTIONAL_PROPERTIES = 500
MAX_NAME_PATTERNS = 64
_MAX_MERGED_SCHEMAS = 200_000  # llguidance gives up long before

JSON_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
# Schemas that were written by hand or from Python's annotations often have these.
_TYPE_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"}
_TYPE_ALIASES |= {"list": "array", "tuple": "array"}
# The keywords whose value is a schema or a list of them, and those whose value has a schema for each name.
_SCHEMA_KEYWORDS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf", "not"}
_SCHEMA_KEYWORDS |= {"if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
# These serve references and tools, and say nothing about a value.
BOOKKEEPING = {"$defs", "definitions", "$schema", "$id", "$anchor", "$comment", "x-guidance"}
ANNOTATIONS = {"title", "description", "default", "examples"}


def checked_schema(field: str, value: object) -> Schema:
    """Returns a copy of the schema that holds only plain JSON values. One that is too large or too deep is refused."""
    if not isinstance(value, Mapping):
        refuse(field, value, "a JSON schema, as an object")
    try:
        text = json.dumps(dict(value), allow_nan=False, ensure_ascii=False, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError):
        refuse(field, value, "a JSON schema that holds only JSON values")
    if len(text) > MAX_SCHEMA_BYTES:
        raise OptionError(f"{field} is larger than {MAX_SCHEMA_BYTES:,} bytes; shorten it", field)
    schema: Schema = json.loads(text)
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise OptionError(f"{field} nests objects and arrays more than {MAX_SCHEMA_DEPTH} deep; flatten it", field)
    return schema


def check_size(schema: Schema, field: str, name: str) -> None:
    """Refuses a schema that is too large to enforce. An error calls it `name`."""

    def check(count: int, limit: int, what: str) -> None:
        if count > limit:
            raise OptionError(f"{name} has {count:,} {what}, and the limit is {limit:,}; make it smaller", field)

    nodes, references, num_merged = list(walk(schema)), References(schema), 0
    check(sum(len(keyword(node, "properties", dict)) for node in nodes), MAX_PROPERTIES, "properties")
    check(sum(len(keyword(node, "enum", list)) for node in nodes), MAX_ENUM_VALUES, "enum values")
    patterns = {pattern for node in nodes for pattern in keyword(node, "patternProperties", dict)}
    check(len(patterns), MAX_NAME_PATTERNS, "different patternProperties")
    for node in nodes:
        if node.keys().isdisjoint(("properties", "required", "allOf")):
            continue
        parts = references.merged_with(node)
        names = [name for part in parts for name in keyword(part, "properties", dict)]
        required = [name for part in parts for name in required_names(part)]
        check(len({*names, *required}), MAX_OBJECT_PROPERTIES, "properties in one object")
        check(len(set(names).difference(required)), MAX_OPTIONAL_PROPERTIES, "optional properties in one object")
        num_merged += len(parts) + len(names) + len(required)
        check(num_merged, _MAX_MERGED_SCHEMAS, "parts once each allOf is merged")


def keyword(schema: Schema, name: str, kind: type) -> Any:
    """The value of a keyword, or an empty one if it is missing or of another kind."""
    value = schema.get(name)
    return value if isinstance(value, kind) else kind()


def required_names(schema: Schema) -> list[str]:
    return [name for name in keyword(schema, "required", list) if isinstance(name, str)]


def stated_types(schema: Schema) -> list[str]:
    """The types that `type` names, by their proper names. It is empty if that allows any, or cannot be read."""
    stated = schema.get("type", [])
    names = [str(name).lower() for name in (stated if isinstance(stated, list) else [stated])]
    types = list(dict.fromkeys(_TYPE_ALIASES.get(name, name) for name in names))
    return types if all(name in JSON_TYPES for name in types) else []


def map_subschemas(schema: Schema, change: Callable[[Schema], Any]) -> Schema:
    """Returns a copy in which `change` has replaced each schema directly inside this one."""

    def changed(value: object) -> object:
        return change(value) if isinstance(value, dict) else value

    copy = dict(schema)
    for name, value in schema.items():
        if name in _SCHEMA_KEYWORDS:
            copy[name] = list(map(changed, value)) if isinstance(value, list) else changed(value)
        elif name in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            copy[name] = {key: changed(member) for key, member in value.items()}
    return copy


def subschemas(schema: Schema) -> list[Schema]:
    found: list[Schema] = []
    map_subschemas(schema, found.append)
    return found


def walk(schema: Schema) -> Iterator[Schema]:
    """Yields the schema and every one inside it."""
    waiting = [schema]
    while waiting:
        yield (node := waiting.pop())
        waiting += subschemas(node)


class References:
    """Resolves `$ref` within one schema."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    @cached_property
    def _named(self) -> dict[str, Schema]:
        named = {"": self._root}
        for node in walk(self._root):
            for name in keyword(node, "$id", str).removesuffix("#"), "#" + keyword(node, "$anchor", str):
                named.setdefault(name, node)
        return named

    def target(self, schema: Schema) -> Schema | bool | None:
        """What the schema's `$ref` refers to. It is None if there is none, or it leads nowhere."""
        if not isinstance(reference := schema.get("$ref"), str):
            return None
        document, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        node: Any = self._named.get(document) if document else self._root
        for step in unquote(fragment).split("/")[1:]:
            if isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
                node = node[int(step)]
            else:
                node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node if isinstance(node, dict | bool) else None

    def merged_with(self, schema: Schema) -> list[Schema]:
        """The schema, and all that `$ref` and `allOf` join to it."""
        parts, seen = [schema], {id(schema)}
        for part in parts:
            for other in self.target(part), *keyword(part, "allOf", list):
                if isinstance(other, dict) and id(other) not in seen:
                    seen.add(id(other))
                    parts.append(other)
        return parts

    def standalone(self, schema: Schema) -> Schema:
        """A copy of a part of the schema, without annotations, and with just the definitions that it needs."""
        numbers: dict[int, int] = {}
        targets: list[Schema | bool] = []

        def copied(node: Schema) -> Schema:
            kept = {name: value for name, value in node.items() if name not in BOOKKEEPING and name not in ANNOTATIONS}
            if (target := self.target(node)) is not None:
                if numbers.setdefault(id(target), len(targets)) == len(targets):
                    targets.append(target)
                kept["$ref"] = f"#/$defs/_{numbers[id(target)]}"
            return map_subschemas(kept, copied)

        copy = copied(schema)
        # The list grows while it is read.
        definitions = {f"_{at}": copied(one) if isinstance(one, dict) else one for at, one in enumerate(targets)}
        return copy | {"$defs": definitions} if definitions else copy
