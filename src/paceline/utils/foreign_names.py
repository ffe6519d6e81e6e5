"""Says what a name from vLLM, llama-server or Ollama is here. The names are in foreign_names.toml."""

import functools
import inspect
import re
import tomllib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from importlib.resources import files
from typing import Literal, ParamSpec, TypeVar

from paceline.errors import OptionError

Kind = Literal["option", "setting", "argument", "field", "route", "command"]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def counterparts(kind: Kind, name: str) -> dict[str, str]:
    """For each engine that has this name, gives the end of the sentence "Here, NAME ..."."""
    whole, beginnings = _tables(kind)
    name = name.removeprefix("--").replace("_", "-")
    found: dict[str, str] = {}
    # A switch has a negative form, and vLLM sets one key of a JSON value as --flag.key.
    for form in (name, name.removeprefix("no-").partition(".")[0]) if kind == "option" else (name,):
        found = found or whole.get(form, {})
        found = found or {engine: text for beginning, engine, text in beginnings if form.startswith(beginning)}
    return found


def explain_foreign(kind: Kind, names: Iterable[str], spell: Callable[[str], str] = str) -> str:
    """Returns one message for all of `names` that other engines have, or "". `spell` rewrites what they are here."""
    by_engine: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        for engine, text in counterparts(kind, name).items():
            by_engine[engine][name] = f"{name} {spell(text)}"
    owners: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for engine, own in by_engine.items():
        # Where engines share a name, such as -n, the user came from the one that has more of the other names.
        taken = {name for other in by_engine.values() if len(other) > len(own) for name in other}
        if clauses := tuple(clause for name, clause in own.items() if name not in taken):
            owners[clauses].append(engine)
    return ". ".join(
        f"Paceline lacks {f'these {kind}s' if clauses[1:] else f'this {kind}'} of {' and '.join(engines)}. "
        f"Here, {'; '.join(clauses)}"
        for clauses, engines in owners.items()
    )


def refuse_foreign(kind: Kind, names: Iterable[str], known: Collection[str], spell: Callable[[str], str] = str) -> None:
    """Refuses those of `names` that are not `known`, if other engines have them. Other names are left to the caller."""
    if foreign := [name for name in names if name not in known and counterparts(kind, name)]:
        raise OptionError(explain_foreign(kind, foreign, spell), foreign[0])


def refusing_foreign(kind: Kind) -> Callable[[Callable[_Parameters, _Result]], Callable[_Parameters, _Result]]:
    """Makes a function refuse other engines' keywords in those words, where Python would call them unexpected."""

    def decorate(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
        known = set(inspect.signature(function).parameters)

        @functools.wraps(function)
        def checked(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
            refuse_foreign(kind, keywords, known)
            return function(*arguments, **keywords)

        return checked

    return decorate


def as_keywords(text: str) -> str:
    """Rewrites each flag in a text as Python's keyword."""
    return re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), text)


@functools.cache
def _tables(kind: Kind) -> tuple[dict[str, dict[str, str]], list[tuple[str, str, str]]]:
    """Returns each engine's text by the whole name, and the beginnings of names with their engines and texts."""
    engines = tomllib.loads(files(__package__).joinpath("foreign_names.toml").read_text())[kind]
    whole: dict[str, dict[str, str]] = defaultdict(dict)
    beginnings = []
    for engine, table in engines.items():
        for text, names in table.items():
            for name in names.replace("_", "-").split():
                if name.endswith("*"):
                    beginnings.append((name[:-1], engine, text))
                else:
                    whole[name][engine] = text
    return whole, beginnings
