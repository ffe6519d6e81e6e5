"""Where the files of each release are, and how tests compare them with what the current code writes."""

import json
from pathlib import Path

RELEASES = Path(__file__).parent
RELEASE = RELEASES / "20607b6"  # the first, whose stored formats are still the current ones


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def key_paths(value, path=()):
    """The path of every key in a JSON value. The items of a list share one path."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, path)}
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in {(*path, key)} | key_paths(item, (*path, key))}
    return set()


def missing_keys(released, current):
    """The keys that the release wrote and the current code does not. New keys are allowed."""
    return sorted(key_paths(released) - key_paths(current))
