"""Reads the YAML files that users write. One may hold an API key, so no error quotes a value."""

import re
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import FileError
from paceline.utils.checks import has_variable
from paceline.utils.textfiles import read_text

_MAX_BYTES = 2**18
_MAX_VALUES = 10_000  # Values are counted with aliases expanded, since a small file can expand enormously.
_STRING_TAG = "tag:yaml.org,2002:str"
_GUESSED_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("int", "float", "bool", "timestamp", "value")}
_API_KEY_SETTING = re.compile(r"(?:^|\s)(?:--)?api[-_]key(?:$|[\s:=])")
_Keys = tuple[str, ...]  # the keys that lead to a node, from the top, spelled with underscores


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and keeps keys as text, so that `no` or `1.5` can name a model."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise _error_at(key, "a key must be text, and come once")
            seen.add(key.value)
            if key.value != "<<":
                key.tag = _STRING_TAG
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, text_keys: Collection[str]) -> object:
    """The values of `text_keys` stay as they were typed, where YAML would read 3.10 as 3.1, or 010 as 8."""
    text = read_text(path, max_bytes=_MAX_BYTES)
    # The library's errors are not chained, since a traceback would show the line.
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _prepare(root, text_keys)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise FileError(f"{line}{path} is not valid: {_without_input(error.problem or '')}") from None
    except Exception:  # Each of these faults raises a different type.
        problem = "it has a bad date, tag or character, or is nested too deeply"
        raise FileError(f"{path} is not valid YAML: {problem}") from None


def _prepare(root: yaml.Node, text_keys: Collection[str]) -> None:
    """Checks each value, and marks those that are text. The items of a list have the list's keys."""
    values: list[tuple[_Keys, yaml.Node]] = [((), root)]

    def visit(keys: _Keys, node: yaml.Node) -> yaml.Node:
        values.append((keys, node))
        if len(values) > _MAX_VALUES:
            raise _error_at(root, f"it has over {_MAX_VALUES:,} values")
        is_models_config = "hf_overrides" in keys  # Its keys only happen to have the names of settings.
        if keys and keys[-1] in text_keys and node.tag in _GUESSED_TAGS and not is_models_config:
            return yaml.ScalarNode(_STRING_TAG, node.value, node.start_mark)  # An alias may share the old node.
        return node

    for keys, node in values:
        _check_node(keys, node)
        if isinstance(node, yaml.SequenceNode):
            node.value = [visit(keys, item) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            node.value = [(key, visit((*keys, *_name_of(key)), value)) for key, value in node.value]


def _name_of(key: yaml.Node) -> _Keys:
    return (key.value.replace("-", "_"),) if isinstance(key, yaml.ScalarNode) and key.value != "<<" else ()


def _check_node(keys: _Keys, node: yaml.Node) -> None:
    """A line that is indented by mistake joins the setting above it. The server would then start with no key."""
    text = node.value if isinstance(node, yaml.ScalarNode) and keys != ("api_key",) else ""
    if keys != ("api_key",) and any(map(_API_KEY_SETTING.search, [text, *keys[-1:]])):
        raise _error_at(node, "an API key goes in a config file, at the start of a line, as `api-key: KEY`")
    if has_variable(text):
        raise _error_at(node, "variables are not expanded in this file; write the value itself")


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _without_input(problem: str) -> str:
    """PyYAML quotes what it found. Other quotes in its messages follow the word "expected"."""
    if problem.startswith(r"found character '\t'"):
        return "it has a tab; indent with spaces"
    if "expected " in problem:
        return problem.partition(", but")[0]
    kept = re.sub(r""" ?['"].*['"]""", "", problem)
    return kept if kept == problem else f"{kept}; a value that has signs such as * or ! needs single quotes"
