"""Limits on a JSON schema, checked before the grammar compiler sees it."""

import json
from collections.abc import Mapping
from typing import Any

from paceline.errors import OptionError
from paceline.utils.checks import refuse

MAX_SCHEMA_DEPTH = 100
MAX_SCHEMA_BYTES = 2**20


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
