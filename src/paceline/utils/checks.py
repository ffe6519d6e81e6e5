"""Checks of single values, shared by engine options and sampling settings."""

import difflib
import reprlib
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import NoReturn

from paceline.errors import OptionError


def refuse(field: str, value: object, expected: str) -> NoReturn:
    raise OptionError(f"{field} must be {expected}, not {reprlib.repr(value)}", field)


def check_integer(field: str, value: object, least: int, most: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= least and (most is None or number <= most):
            return number
    refuse(
        field, value, f"a whole number of {least} or more" if most is None else f"a whole number from {least} to {most}"
    )


def check_number(field: str, value: object, least: float, most: float, *, above: bool = False) -> float:
    """With `above`, `least` itself is refused."""
    # Compared before it is converted, since a huge integer makes no float.
    if (
        isinstance(value, Real)
        and not isinstance(value, bool)
        and value <= most
        and not (value <= least if above else value < least)
    ):
        return float(value)
    refuse(
        field,
        value,
        f"a number above {least:g} and at most {most:g}" if above else f"a number from {least:g} to {most:g}",
    )


def check_flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        refuse(field, value, "true or false")


def check_choice(field: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        refuse(field, value, f"one of {', '.join(choices)}")


def check_list(field: str, value: object, expected: str) -> tuple[object, ...]:
    if not isinstance(value, list | tuple | set | frozenset):
        refuse(field, value, expected)
    return tuple(value)


def check_known(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise OptionError(f"unknown {kind} {reprlib.repr(name)}; {remedy}", name)
