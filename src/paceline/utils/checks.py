"""Checks of single values, shared by engine options and sampling settings."""

import difflib
import re
import reprlib
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import NoReturn

from paceline.errors import OptionError

# As shells, Compose, Kubernetes, Windows and template engines write a variable.
_VARIABLE = re.compile(r"\$\{[^${}]*\}|\$\(\w+\)|^\$(env:)?[A-Z_][A-Z0-9_]*($|/)|^%[A-Z_][A-Z0-9_]*%|^\{\{.*\}\}$")


def refuse(field: str, value: object, expected: str) -> NoReturn:
    """Raises the error "`field` must be `expected`, not `value`". A long value is shortened."""
    raise OptionError(f"{field} must be {expected}, not {reprlib.repr(value)}", field)


def check_integer(field: str, value: object, minimum: int, maximum: int | None = None) -> int:
    """Returns `value` as an int if it is within the bounds, which are inclusive. A bool or a float is refused."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if number >= minimum and (maximum is None or number <= maximum):
            return number
    bounds = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum}"
    refuse(field, value, f"a whole number {bounds}")


def check_number(field: str, value: object, minimum: float, maximum: float, *, above: bool = False) -> float:
    """Returns `value` as a float if it is within the bounds. With `above`, `minimum` itself is refused."""
    if isinstance(value, Real) and not isinstance(value, bool):
        # The value is compared before it is converted, since a huge integer overflows a float.
        is_too_small = value <= minimum if above else value < minimum
        if value <= maximum and not is_too_small:
            return float(value)
    bounds = f"above {minimum:g} and at most {maximum:g}" if above else f"from {minimum:g} to {maximum:g}"
    refuse(field, value, f"a number {bounds}")


def check_flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        refuse(field, value, "true or false")


def check_choice(field: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        refuse(field, value, f"one of {', '.join(choices)}")


def check_list(field: str, value: object, expected: str) -> tuple[object, ...]:
    """Returns the items of a list, tuple or set. Anything else, a string included, is refused as not `expected`."""
    if not isinstance(value, list | tuple | set | frozenset):
        refuse(field, value, expected)
    return tuple(value)


def has_variable(text: str) -> bool:
    """Whether a text has a variable such as ${NAME}, which its writer expected something to expand."""
    return bool(_VARIABLE.search(text))


def check_known(names: Iterable[str], known: Collection[str], kind: str) -> None:
    """Refuses the first name that is not `known`, and suggests the closest one. `kind` says what the names are."""
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(known)}"
            raise OptionError(f"unknown {kind} {reprlib.repr(name)}; {remedy}", name)
