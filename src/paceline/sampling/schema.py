"""Limits on a JSON schema, and weaker forms of one that the grammar compiler cannot enforce."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paceline.errors import OptionError
from paceline.utils.checks import refuse

MAX_SCHEMA_DEPTH = 100
MAX_SCHEMA_BYTES = 2**20

# The keywords whose value is a schema or a list of them, and those whose value has a schema for each name.
_SCHEMA_KEYWORDS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_SCHEMA_MAP_KEYWORDS = {"properties", "patternProperties", "$defs", "definitions"}
_NUMBER_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_SIZE_BOUNDS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_MAX_EXACT_NUMBER = 2**53
_MAX_TRIED_PATTERN = 1000


def checked_schema(field: str, value: object) -> dict[str, Any]:
    """Returns a copy of the schema that holds only plain JSON values. One that is too large or too deep is refused."""
    if not isinstance(value, Mapping):
        refuse(field, value, "a JSON schema, as an object")
    try:
        text = json.dumps(dict(value), allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        refuse(field, value, "a JSON schema that holds only JSON values")
    if len(text) > MAX_SCHEMA_BYTES:
        raise OptionError(f"{field} is larger than {MAX_SCHEMA_BYTES:,} bytes; shorten it", field)
    schema: dict[str, Any] = json.loads(text)
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise OptionError(f"{field} nests objects and arrays more than {MAX_SCHEMA_DEPTH} deep; flatten it", field)
    return schema


def relaxations(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the schema, and then ever weaker forms of it. Each allows every value that the one before it does."""
    yield schema
    yield (schema := _without(schema, _cannot_be_enforced))
    for keywords in _NUMBER_BOUNDS | _SIZE_BOUNDS, {"pattern", "patternProperties", "format"}, {"allOf", "oneOf"}:
        yield (schema := _without(schema, lambda keyword, value, dropped=keywords: keyword in dropped))  # type: ignore[misc]


def _cannot_be_enforced(keyword: str, value: object) -> bool:
    from llguidance import LLMatcher

    if keyword == "pattern":
        alone = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": value})
        return len(str(value)) > _MAX_TRIED_PATTERN or bool(LLMatcher.validate_grammar(alone))
    return keyword in _NUMBER_BOUNDS and isinstance(value, int | float) and abs(value) >= _MAX_EXACT_NUMBER


def _without(schema: Any, drops: Callable[[str, object], bool]) -> Any:
    """A property that is named like a keyword stays."""
    if isinstance(schema, list):
        return [_without(member, drops) for member in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {keyword: value for keyword, value in schema.items() if not drops(keyword, value)}
    if "patternProperties" in schema.keys() - kept.keys():  # The properties that it allowed now count as additional.
        kept.pop("additionalProperties", None)
    for keyword, value in kept.items():
        if keyword in _SCHEMA_KEYWORDS:
            kept[keyword] = _without(value, drops)
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            kept[keyword] = {name: _without(member, drops) for name, member in value.items()}
    return kept
