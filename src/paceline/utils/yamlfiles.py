"""Reads the YAML files that users write. One may hold an API key, so no error quotes a value."""

import re
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from paceline.errors import FileError
from paceline.utils.checks import has_variable
from paceline.utils.textfiles import read_text

_MAX_BYTES = 2**18
_MAX_VALUES = 10_000  # Values are counted with aliases expanded, since a small file can expand enormously.
_TAG_PREFIX = "tag:yaml.org,2002:"
_GUESSED_TAGS = {_TAG_PREFIX + kind for kind in ("int", "float", "bool", "timestamp", "value")}
_API_KEY_SETTING = re.compile(r"(?:^|\s)(?:--)?api[-_]key(?:$|[\s:=])")
_Keys = tuple[str, ...]  # the keys that lead to a node, from the top


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys, and keeps keys as text, so that `no` or `1.5` can name a model."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise _error_at(key, "a key must be text, and come once")
            seen.add(key.value)
            if key.value != "<<":
                key.tag = _TAG_PREFIX + "str"
        return super().construct_mapping(node, deep)


def read_yaml(path: Path, text_keys: Collection[str]) -> object:
    """The values of `text_keys` stay as they were typed, where YAML would read 3.10 as 3.1, or 010 as 8."""
    text = read_text(path, max_bytes=_MAX_BYTES)
    # The library's errors are not chained, since a traceback would show the line.
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        nodes = list(islice(_walk(root), _MAX_VALUES + 1))
        if len(nodes) > _MAX_VALUES:
            raise _error_at(root, f"it has over {_MAX_VALUES:,} values")
        for keys, node in nodes:
            _check_node(keys, node)
            if keys and keys[-1] in text_keys and "hf_overrides" not in keys and node.tag in _GUESSED_TAGS:
                node.tag = _TAG_PREFIX + "str"
        return loader.construct_document(root)  # type: ignore[no-untyped-call]
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise FileError(f"{line}{path} is not valid: {_without_input(error.problem or '')}") from None
    except Exception:  # Each of these faults raises a different type.
        raise FileError(
            f"{path} is not valid YAML: it has a bad date, tag or character, or is nested too deeply"
        ) from None


def _walk(root: yaml.Node) -> Iterator[tuple[_Keys, yaml.Node]]:
    """Yields each value. The keys are spelled with underscores, and the items of a list have the list's."""
    pending: list[tuple[_Keys, yaml.Node]] = [((), root)]
    while pending:
        keys, node = pending.pop()
        yield keys, node
        if isinstance(node, yaml.SequenceNode):
            pending += [(keys, item) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            named = [(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)]
            pending += [(keys if key == "<<" else (*keys, key.replace("-", "_")), value) for key, value in named]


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
    kept = problem.partition(", but")[0] if "expected " in problem else re.split("['\"]", problem)[0].strip()
    return kept if kept == problem else f"{kept}; a value that has signs such as * or ! needs single quotes"
