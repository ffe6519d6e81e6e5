"""The fleet file."""

import reprlib
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from paceline.config import EngineOptions
from paceline.errors import FileError, OptionError, first_line
from paceline.utils.checks import check_integer, check_known, check_number, refuse
from paceline.utils.textfiles import check_version, read_text

FORMAT_VERSION = 1
_MAX_BYTES = 2**18
_MAX_VALUES = 10_000  # once aliases are spelled out
_TEXT = "tag:yaml.org,2002:str"
_FIELDS = ("model", "replicas", "cpus", "gpus", "drafted_by", "options")
_SET_BY_FLEET = {"device": "gpus", "draft_key": "drafted_by", "draft_insecure": "drafted_by"}


@dataclass(frozen=True)
class Member:
    """One model of a fleet. The resources are each replica's."""

    name: str
    model: str
    replicas: int
    cpus: float
    gpus: float
    drafted_by: str | None
    options: EngineOptions


def read_fleet(path: Path) -> list[Member]:
    stated = _parse(path)
    if not isinstance(stated, dict) or type(version := stated.get("version")) is not int or version < 1:
        raise FileError(f"{path} is not a fleet file, which begins with `version: {FORMAT_VERSION}` and `models:`")
    check_version(path, version, FORMAT_VERSION)
    place = str(path)
    try:
        check_known(stated, ["version", "models"], "field")
        if not isinstance(models := stated.get("models"), dict) or not models:
            refuse("models", models, "a mapping from names to models")
        members = {}
        for name, fields in models.items():
            place = f"{path}, model {reprlib.repr(name)}"
            members[name] = _member(name, fields)
        for member in members.values():
            place = f"{path}, model {member.name!r}"
            _check_drafter(member, members)
    except OptionError as error:
        raise FileError(f"{place}: {error}") from error
    return list(members.values())


def _member(name: str, fields: object) -> Member:
    if not (0 < len(name) <= 200 and name.isprintable()):
        refuse("the name", name, "1 to 200 printable characters")
    if not isinstance(fields := {} if fields is None else fields, dict):
        refuse("its entry", fields, f"a mapping of {', '.join(_FIELDS)}")
    check_known(fields, _FIELDS, "field")
    fields = {field: value for field, value in fields.items() if value is not None}
    model, drafted_by, given = fields.get("model", name), fields.get("drafted_by"), fields.get("options", {})
    if not isinstance(model, str) or not model:
        refuse("model", model, "a Hugging Face name or a folder")
    if not isinstance(drafted_by, str | None):
        refuse("drafted_by", drafted_by, "the name of another model in this file")
    if not isinstance(given, dict):
        refuse("options", given, "a mapping of engine options")
    given = {option: value for option, value in given.items() if value is not None}
    if taken := given.keys() & _SET_BY_FLEET.keys():
        raise OptionError(f"the option {min(taken)} follows from {_SET_BY_FLEET[min(taken)]}; leave it out")
    ranks = EngineOptions.from_keywords(given).tensor_parallel_size
    cpus = check_number("cpus", fields.get("cpus", ranks), 0, 1024)
    gpus = check_number("gpus", fields.get("gpus", 0), 0, 256)
    if gpus and max(gpus, 1) != ranks:
        refuse("gpus", fields["gpus"], f"{ranks}, one for each rank of tensor_parallel_size")
    if 0 < gpus < 1 and not given.get("kv_cache_memory_bytes"):
        raise OptionError("a share of a GPU needs the option kv_cache_memory_bytes, or its cache would take it all")
    usual = {"threads": max(1, int(cpus) // ranks), "draft": "lookup" if drafted_by else "auto"}
    options = EngineOptions.from_keywords(usual | given | {"device": "cuda" if gpus else "cpu"})
    replicas = check_integer("replicas", fields.get("replicas", 1), 1, 4096)
    return Member(name, model, replicas, cpus, gpus, drafted_by, options)


def _check_drafter(member: Member, members: dict[str, Member]) -> None:
    if member.drafted_by is None:
        return
    if member.options.draft not in (("lookup",), ("none",)):
        refuse("draft", member.options.draft[0], "lookup or none for a model that has drafted_by")
    check_known([member.drafted_by], members, "drafted_by")
    drafter = member
    for _ in members:
        if drafter.drafted_by not in members:
            return
        drafter = members[drafter.drafted_by]
    raise OptionError("drafted_by leads in a circle; the smallest model must have none")


class _Loader(yaml.SafeLoader):
    """Keys and names are text as it was typed, so `no` or `1.5` may name a model. No key may come twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                raise _problem_at(key, "a key must be text, and come once")
            seen.add(key.value)
            if key.value != "<<":
                key.tag = _TEXT
            if key.value in ("model", "drafted_by") and value.tag.endswith((":int", ":float", ":bool", ":timestamp")):
                value.tag = _TEXT
        return super().construct_mapping(node, deep)

    def construct_document(self, node: yaml.Node) -> Any:
        unread = [node]
        for _ in range(_MAX_VALUES):
            if not unread:
                return super().construct_document(node)
            if isinstance(one := unread.pop(), yaml.CollectionNode):
                unread += [value for _, value in one.value] if isinstance(one, yaml.MappingNode) else one.value
        raise _problem_at(node, f"it has over {_MAX_VALUES:,} values")


def _problem_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _parse(path: Path) -> object:
    text = read_text(path, most_bytes=_MAX_BYTES)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1} of " if error.problem_mark else ""
        raise FileError(f"{line}{path} is not valid: {error.problem}") from error
    except Exception as error:  # a date, a tag or deep nesting each fail in their own way
        raise FileError(f"{path} is not valid YAML ({first_line(error)})") from error
