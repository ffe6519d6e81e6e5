"""The one reading of a tool's schema, which the prompt, the grammar and the typing of arguments all use.

A schema is read as a list of `Option`s, of which a value must fit one. An option has no reference or union left in it.
"""

import json
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, TypeAlias

from pydantic_core import SchemaError, SchemaValidator, core_schema

from paceline.sampling.schema import (
    ANNOTATIONS,
    BOOKKEEPING,
    MAX_NAME_PATTERNS,
    References,
    Schema,
    keyword,
    required_names,
    stated_types,
)

Schemas: TypeAlias = tuple[object, ...]  # A value must fit all of them.

COMPOSING_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf"}
_SILENT_KEYWORDS = {"type", *COMPOSING_KEYWORDS, *ANNOTATIONS, *BOOKKEEPING}
_MAX_DEPTH = 64
# References can make a short schema into a vast one, so the work of reading it is bounded by its length.
_BASE_WORK, _WORK_PER_CHARACTER = 2000, 4
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}
_NUMBER_BOUNDS = {"minimum": operator.ge, "maximum": operator.le}
_NUMBER_BOUNDS |= {"exclusiveMinimum": operator.gt, "exclusiveMaximum": operator.lt}


@dataclass(frozen=True, eq=False)
class Option:
    type: str | None = None  # None allows any
    parts: tuple[Schema, ...] = ()  # All hold, apart from their `type` and the composing keywords.

    def each(self, name: str) -> list[Any]:
        """The values that the parts have for a keyword."""
        return [part[name] for part in self.parts if name in part]

    @cached_property
    def constraints(self) -> tuple[Schema, ...]:
        """The parts that say more about a value than its type."""
        return tuple(part for part in self.parts if not part.keys() <= _SILENT_KEYWORDS)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Options that reach the same definitions by different references have the same."""
        return self.type, *map(id, self.constraints)

    @cached_property
    def values(self) -> list[Any] | None:
        """The only values that are allowed, if `enum` or `const` lists them."""
        lists = [[value] for value in self.each("const")] + [one for one in self.each("enum") if isinstance(one, list)]
        if not lists:
            return None
        shared = set.intersection(*(set(map(_identity, values)) for values in lists))
        return [value for value in lists[0] if _identity(value) in shared and has_type(value, self.type)]

    @cached_property
    def required(self) -> dict[str, None]:
        return dict.fromkeys(name for part in self.parts for name in required_names(part))

    @cached_property
    def names(self) -> dict[str, None]:
        """The properties that are declared, in order."""
        return dict.fromkeys(name for part in self.parts for name in keyword(part, "properties", dict)) | self.required

    def member(self, name: str) -> Schemas:
        """The schemas of a property, be it declared or a further one."""
        schemas = []
        for part in self.parts:
            patterns = keyword(part, "patternProperties", dict)
            own = [part["properties"][name]] if name in keyword(part, "properties", dict) else []
            own += [
                schema for pattern, schema in islice(patterns.items(), MAX_NAME_PATTERNS) if _matches(pattern, name)
            ]
            schemas += own or [part.get("additionalProperties", True)]
        return tuple(schemas)

    def item(self, index: int) -> Schemas:
        schemas = []
        for part in self.parts:
            first, rest = keyword(part, "prefixItems", list), part.get("items", True)
            if isinstance(rest, list):  # the older spelling
                first, rest = rest, part.get("additionalItems", True)
            schemas.append(first[index] if index < len(first) else rest)
        return tuple(schemas)

    def as_schema(self) -> Schema:
        """It may hold references into the tool's schema."""
        parts = [{name: part[name] for name in part if name not in _SILENT_KEYWORDS} for part in self.constraints]
        stated = {"type": self.type} if self.type else {}
        first, *rest = [stated | part for part in parts] or [stated]
        return first | {"allOf": rest} if rest else first


class ToolSchema:
    """Never fails. What it cannot read allows any value, and sets `is_too_complex` if its size was the reason."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.root = dict(schema)
        self.references = References(self.root)
        self.is_too_complex = False
        self._work_left = _BASE_WORK + _WORK_PER_CHARACTER * len(json.dumps(self.root))
        self._kept: list[Schema] = []
        self._expanded: dict[int, list[Option]] = {}
        self._options: dict[tuple[int, ...], list[Option]] = {}

    @cached_property
    def shapes(self) -> list[Option]:
        """The objects that the arguments may be."""
        return [option for option in self.options((self.root,)) if option.type in ("object", None)]

    def declares(self, name: str) -> bool:
        return any(name in shape.names for shape in self.shapes)

    def options(self, schemas: Schemas) -> list[Option]:
        """The schemas must be parts of this one."""
        key = tuple(id(schema) for schema in schemas if schema is not True)
        if key not in self._options:
            options = self._product(self._expand(schema, 0) for schema in schemas)
            self._options[key] = [typed for option in options for typed in _with_implied_type(option)]
        return self._options[key]

    def keep(self, schema: Schema) -> Schema:
        """Makes a new schema a part of this one. Parts are known by their address, so each must stay alive."""
        self._kept.append(schema)
        return schema

    def spend(self, work: int) -> bool:
        """Accounts for work on this schema, and returns whether it may be done."""
        self._work_left -= work
        self.is_too_complex |= self._work_left < 0
        return not self.is_too_complex

    def fits(self, value: object, options: Iterable[Option]) -> bool:
        """Tells the members of a union apart by types, listed values, bounds of numbers, and properties."""
        known: dict[tuple[int, Option], bool] = {}

        def fits_any(value: object, options: Iterable[Option], depth: int) -> bool:
            for option in options:
                if (id(value), option) not in known:
                    known[id(value), option] = depth > _MAX_DEPTH or fits_one(value, option, depth + 1)
                if known[id(value), option]:
                    return True
            return False

        def fits_one(value: Any, option: Option, depth: int) -> bool:
            if value is None and True in option.each("nullable"):  # as OpenAPI has it
                return True
            if not has_type(value, option.type):
                return False
            if option.values is not None:
                return value in option.values
            if isinstance(value, dict):
                members = (fits_any(one, self.options(option.member(key)), depth) for key, one in value.items())
                return option.required.keys() <= value.keys() and all(members)
            if isinstance(value, list):
                return all(fits_any(one, self.options(option.item(at)), depth) for at, one in enumerate(value))
            bounds = ((holds, bound) for name, holds in _NUMBER_BOUNDS.items() for bound in option.each(name))
            return not has_type(value, "number") or all(
                holds(value, bound) for holds, bound in bounds if has_type(bound, "number")
            )

        return fits_any(value, options, 0)

    def _expand(self, schema: object, depth: int) -> list[Option]:
        while isinstance(schema, dict) and schema.keys() == {"$ref"} and self.spend(1):
            schema = self.references.target(schema)
        if not isinstance(schema, dict):
            return [] if schema is False else [Option()]
        if id(schema) not in self._expanded:
            self.is_too_complex |= depth > _MAX_DEPTH
            if self.is_too_complex:
                return [Option()]
            self._expanded[id(schema)] = []  # A schema that is its own member adds nothing by that.
            self._expanded[id(schema)] = self._product(self._factors(schema, depth + 1))
        return self._expanded[id(schema)]

    def _factors(self, schema: Schema, depth: int) -> Iterator[list[Option]]:
        types: list[str | None] = [*stated_types(schema)] or [None]
        yield [Option(name, (schema,)) for name in types]
        for member in self.references.target(schema), *keyword(schema, "allOf", list):
            yield self._expand(member, depth)
        for members in filter(None, (keyword(schema, name, list) for name in ("anyOf", "oneOf"))):
            expanded = [self._expand(member, depth) for member in members]
            if self.spend(sum(map(len, expanded))):
                yield list(dict.fromkeys(option for options in expanded for option in options))

    def _product(self, factors: Iterable[list[Option]]) -> list[Option]:
        product = [Option()]
        for factor in factors:
            if len(factor) == 1 and not factor[0].parts:
                continue
            sizes = [sum(1 + len(option.parts) for option in options) for options in (product, factor)]
            if not self.spend(sizes[0] * len(factor) + sizes[1] * len(product)):
                return [Option()]
            product = [both for first in product for second in factor for both in _intersection(first, second)]
        return product


def has_type(value: object, name: str | None) -> bool:
    own = _type_name(value)
    return name in (None, own) or (name, own) == ("number", "integer")


def _type_name(value: object) -> str:
    is_whole = isinstance(value, float) and math.isfinite(value) and value.is_integer()
    return "integer" if is_whole else _TYPE_NAMES.get(type(value), "null")


def _identity(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _intersection(first: Option, second: Option) -> Iterator[Option]:
    types = {first.type, second.type} - {None}
    if len(types) < 2 or types == {"integer", "number"}:
        parts = {id(part): part for part in first.parts + second.parts}
        yield Option("integer" if len(types) == 2 else first.type or second.type, tuple(parts.values()))


def _with_implied_type(option: Option) -> list[Option]:
    """Many schemas leave out a type that their values or their other keywords make plain."""
    if option.type:
        return [option]
    if option.values is not None:
        return [Option(name, option.parts) for name in dict.fromkeys(map(_type_name, option.values))]
    return [Option(next((kind for name, kind in _IMPLIED_TYPES.items() if option.each(name)), None), option.parts)]


@lru_cache(MAX_NAME_PATTERNS)
def _searcher(pattern: str) -> SchemaValidator | None:
    """pydantic's regular expressions take linear time, as those that a client has written must."""
    with suppress(SchemaError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    return None


def _matches(pattern: str, text: str) -> bool:
    searcher = _searcher(pattern)
    return searcher is not None and searcher.isinstance_python(text)
