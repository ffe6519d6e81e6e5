"""Holds a string that is written as it is, without JSON's quotes and escapes, to a schema's keywords."""

import re
from collections.abc import Iterator

from paceline.sampling.schema import Schema

ANY_TEXT = "/(?s:.*)/"
STRING_KEYWORDS = ("minLength", "maxLength", "pattern", "format")

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([0-9]{{4}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_MAILBOX = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _groups(most: int) -> str:
    """Up to this many groups of an IPv6 address."""
    return f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{most - 1}}})?" if most else ""


# The formats that llguidance enforces in JSON, for which it does not give out its own expressions.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\((?:\?:)?|.", re.DOTALL)


def string_terminals(schema: Schema) -> Iterator[str]:
    """Yields a Lark terminal for each keyword. The string must match all of them."""
    from llguidance import regex_to_lark

    if "minLength" in schema or "maxLength" in schema:
        low, high = schema.get("minLength", 0), schema.get("maxLength")
        yield f"/(?s:.{{{int(low)},{'' if high is None else int(high)}}})/"
    if "pattern" in schema:
        yield f"/{regex_to_lark(_unanchored(schema['pattern']), 'dw')}/"
    if schema.get("format") in FORMATS:
        yield f"/{regex_to_lark(FORMATS[schema['format']], '')}/"


def exact_text(text: str) -> str:
    """A terminal for `text` that does not spell it, since a grammar that spells an added token loses forcing."""
    return f"/{''.join(map(_code, text))}/"


def text_without(marker: str) -> str:
    """A terminal for any text that does not hold `marker`, whose first character must not come again in it.

    llguidance has a negation, but beside a large maxLength that runs out of fuel in the middle of an output.
    """
    first, *rest = map(_code, marker)
    unlike = f"([^{first}{rest[-1]}][^{first}]*)?"
    for character in reversed(rest[:-1]):
        unlike = f"([^{first}{character}][^{first}]*|{character}{unlike})?"
    return f"/[^{first}]*({first}{unlike})*/"


def _code(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


def _unanchored(pattern: str) -> str:
    """A schema's pattern may match anywhere unless it has anchors. A terminal always matches the whole text."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += piece.startswith("(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    written = []
    for pieces in branches:
        has_start, has_end = pieces[:1] == ["^"], pieces[-1:] == ["$"]
        middle = "".join(pieces[has_start : len(pieces) - has_end])
        written.append(f"{'(?s:.*)' * (not has_start)}(?:{middle}){'(?s:.*)' * (not has_end)}")
    return "|".join(written)
