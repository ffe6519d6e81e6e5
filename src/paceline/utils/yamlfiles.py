"""Reads the YAML files that users write."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import FileError, first_line
from paceline.utils.textfiles import read_text

_MAX_BYTES = 2**18
_MAX_VALUES = 10_000  # Values are counted with aliases expanded, since a small file can expand enormously.
_STRING_TAG = "tag:yaml.org,2002:str"


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and keeps keys and names as text, so that `no` or `1.5` can name a model."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise _error_at(key, "a key must be text, and come once")
            seen.add(key.value)
            if key.value != "<<":
                key.tag = _STRING_TAG
            if key.value in ("model", "drafted_by") and value.tag.endswith((":int", ":float", ":bool", ":timestamp")):
                value.tag = _STRING_TAG
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        pending = [node]
        for _ in range(_MAX_VALUES):
            if not pending:
                return super().construct_document(node)
            if isinstance(current := pending.pop(), yaml.CollectionNode):
                pending += (
                    [value for _, value in current.value] if isinstance(current, yaml.MappingNode) else current.value
                )
        raise _error_at(node, f"it has over {_MAX_VALUES:,} values")


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def read_yaml(path: Path) -> object:
    text = read_text(path, max_bytes=_MAX_BYTES)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise FileError(f"{line}{path} is not valid: {error.problem}") from error
    except Exception as error:  # A bad date, a bad tag and deep nesting each raise a different type.
        raise FileError(f"{path} is not valid YAML ({first_line(error)})") from error
