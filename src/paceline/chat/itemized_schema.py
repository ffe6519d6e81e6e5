"""Rewrites a tool for a template that prints a schema keyword by keyword, as Gemma 4's does, and so would drop some.

References are replaced by what they refer to. Whatever the template has no place for goes into a description.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from paceline.chat.calls.json_calls import to_json
from paceline.chat.conversation import Function
from paceline.chat.tool_schema import COMPOSING_KEYWORDS, Option, Schemas, ToolSchema
from paceline.sampling.schema import BOOKKEEPING, Schema, keyword, map_subschemas

_UNSAID = {*BOOKKEEPING, *COMPOSING_KEYWORDS, "type", "title", "description", "properties", "required", "discriminator"}
_MAX_DEPTH = 32
_MAX_REPEATS = 64  # Beyond so many, an object that was shown before is referred to by its path.


class SchemaDisplay(NamedTuple):
    """What a template prints of a schema."""

    keywords: Set[str]  # of a property, besides its type and its description; or "item_type", for less than "items"
    hidden_names: Set[str]  # of the properties that it takes for keywords, and leaves out


def itemized(function: Function, display: SchemaDisplay) -> Function:
    if not function.parameters:
        return function
    schema = ToolSchema(function.parameters)
    inlined = _Inliner(schema).inline((schema.root,), "the arguments", 0)
    if schema.is_too_complex or not isinstance(inlined, dict):
        inlined = {"schema": schema.root}
    parameters = _fitted(
        inlined | {"type": "object"}, display._replace(keywords={*display.keywords, "properties"}), display
    )
    description = " ".join(filter(None, [function.description, parameters.pop("description", "")]))
    return replace(function, description=description, parameters=parameters)


class _Inliner:
    def __init__(self, schema: ToolSchema) -> None:
        self._schema = schema
        self._paths: dict[frozenset[int], str] = {}  # where each object or array was first shown
        self._open: set[frozenset[int]] = set()
        self._num_repeats = 0

    def inline(self, schemas: Schemas, path: str, depth: int) -> Schema | bool:
        """Returns the schemas as one, without `$ref` or `allOf`, and with null as `nullable`."""
        self._schema.is_too_complex |= depth > _MAX_DEPTH
        if self._schema.is_too_complex or not (options := self._schema.options(schemas)):
            return False
        kept = [option for option in options if option.type != "null"] or options
        nullable = {"nullable": True} if len(kept) < len(options) else {}
        if len(kept) == 1:
            return self._merged(kept[0], path, depth) | nullable
        shared = set.intersection(*(set(map(id, option.parts)) for option in kept))
        common = Option(kept[0].type, tuple(part for part in kept[0].parts if id(part) in shared))
        rests = [Option(one.type, tuple(part for part in one.parts if id(part) not in shared)) for one in kept]
        members = [self._merged(one, f"{path}.anyOf[{index}]", depth) for index, one in enumerate(rests)]
        return self._merged(common, path, depth) | {"anyOf": members} | nullable

    def _merged(self, option: Option, path: str, depth: int) -> Schema:
        merged: Schema = {"type": option.type} if option.type else {}
        if descriptions := dict.fromkeys(text for text in option.each("description") if isinstance(text, str)):
            merged["description"] = " ".join(descriptions)
        key = frozenset(id(part) for part in option.parts if part.keys() - _UNSAID or "properties" in part)
        is_container = option.type in ("object", "array") and bool(key)
        self._num_repeats += is_container and key in self._paths
        if is_container and (key in self._open or (key in self._paths and self._num_repeats > _MAX_REPEATS)):
            return merged | {"sameAs": self._paths[key]}
        lookups_per_name = sum(1 + len(keyword(part, "patternProperties", dict)) for part in option.parts)
        if not self._schema.spend((1 + len(option.names)) * lookups_per_name):
            return merged
        if is_container:
            self._paths.setdefault(key, path)
            self._open.add(key)
        for part in option.parts:
            said = {name: value for name, value in part.items() if name not in _UNSAID}
            inlined = map_subschemas(said, lambda one: self.inline((one,), f"{path}[]", depth + 1))
            if clashes := {name: value for name, value in inlined.items() if merged.setdefault(name, value) != value}:
                merged.setdefault("allOf", []).append(clashes)
        if option.names:
            prefix = f"{path}." if depth else ""
            members = {name: self.inline(option.member(name), prefix + name, depth + 1) for name in option.names}
            merged["properties"] = {name: member for name, member in members.items() if member is not False}
        if option.required:
            merged["required"] = list(option.required)
        if is_container:
            self._open.remove(key)
        return merged


def _fitted(schema: Schema, own: SchemaDisplay, inner: SchemaDisplay) -> Schema:
    """`own` is for this schema, and `inner` for those inside it."""
    kind = schema.get("type")
    places: dict[Any, Sequence[str]] = {"string": ["enum"], "array": ["items"], "object": ["properties"]}
    shown = {"type", "description", *(name for name in (*places.get(kind, ()), "nullable") if name in own.keywords)}
    if "properties" in shown:
        shown.add("required")
    if not isinstance(items := schema.get("items"), dict):
        shown.discard("items")
    elif "item_type" in own.keywords and items.keys() == {"type"}:
        shown.add("items")
    fitted = {name: value for name, value in schema.items() if name in shown}
    rest = {name: value for name, value in schema.items() if name not in shown}
    if rest.get("additionalProperties") is False:  # A model assumes as much.
        del rest["additionalProperties"]
    if "items" in fitted:
        fitted["items"] = _fitted(schema["items"], inner, inner)
    if "properties" in shown:
        members = keyword(schema, "properties", dict)
        fitted["properties"] = {name: _fitted(member, inner, inner) for name, member in members.items()}
        if hidden := {name: member for name, member in members.items() if name in own.hidden_names}:
            rest["properties"] = hidden
    if rest:
        fitted["description"] = f"{schema.get('description', '')} Further schema: {to_json(rest)}".lstrip()
    return fitted
