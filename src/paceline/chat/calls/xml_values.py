"""Finds where the values of an XML call end, when they hold tags themselves or the model has left some out.

Nothing in this format is escaped, so that can take all of the text.
Of two readings, the one in which the call is written exactly as the templates write it wins.
"""

import re
from collections.abc import Container, Iterator
from enum import IntEnum
from typing import NamedTuple

from paceline.chat.tool_schema import ToolSchema
from paceline.loader.thinking import SPACES

VALUE_CLOSER = "</parameter>"
_EXACT_END = "\n</parameter>\n</function>\n</tool_call>"
_MAX_LATER_CALLS = 8  # After so many whole calls the search ends, so that a long row of them takes linear time.
_OPENING = r"(?:<tool_call>\s*|^)<function=(?P<name>[^>\n]{1,256})>(?=\s*(?:<parameter=|</function>))"
_CALL_TAG = re.compile(rf"{_OPENING}|</function>|(?<=</parameter>\n)</tool_call>", re.MULTILINE)
_AFTER_CALL = re.compile(r"(?:\s*</tool_call>)?\s*(?:\Z|(?:<tool_call>\s*)?<function=(?P<name>[^>\n]{1,256})>)")
_CALL_CLOSER = re.compile(r"\s*</tool_call>")
_KEY = re.compile(r"<parameter=([^>\n]{1,256})>")
_INNER_CALL = re.compile(r"<function=[^>\n]{1,256}>\n<parameter=|\n</parameter>\n</function>")


class Rest(NamedTuple):
    """What remains of a call, from somewhere in one of its values."""

    value: str  # the rest of that value
    arguments: list[tuple[str, str]]
    end: int  # after </function>


class _Boundary(IntEnum):
    """How well the text around a parameter's tag ends the value before it."""

    NONE = 0
    UNCLOSED = 1  # The tag has a line of its own.
    CLOSED = 2
    EXACT = 3


class _End(NamedTuple):
    """A place where the call may end. The least is the likeliest."""

    depth: int  # of the calls that were opened inside the values; it is negative if all of those have been closed
    is_loose: bool
    start: int
    end: int


def read_rest(
    text: str,
    start: int,
    schema: ToolSchema,
    seen: Container[str],
    functions: Container[str],
    *,
    is_multiline: bool,
    is_cut: bool,
) -> Rest | None:
    """Returns None if the call never ends. `seen` has the keys so far. `is_multiline` is the last one's style."""
    end = min(_possible_ends(text, start, functions, is_multiline), default=None)
    if end is None or (is_cut and end.depth >= 0):
        return None
    body = text[start : end.start]
    tags = _key_tags(body, schema, seen, is_multiline)
    starts, ends = [0, *(tag.end() for tag in tags)], [*(tag.start() for tag in tags), len(body)]
    first, *values = (_without_closer(body[a:b]) for a, b in zip(starts, ends, strict=True))
    return Rest(first, [(tag[1], value.removeprefix("\n")) for tag, value in zip(tags, values, strict=True)], end.end)


def _possible_ends(text: str, start: int, functions: Container[str], is_multiline: bool) -> Iterator[_End]:
    depth, has_ended, num_later_calls = 0, False, 0
    for tag in _CALL_TAG.finditer(text, start):
        if tag["name"]:
            num_later_calls += depth < 0
            if num_later_calls > _MAX_LATER_CALLS:
                return
            depth += 1
            continue
        before = text[max(start, tag.start() - 64) : tag.start()]
        is_closed = before.rstrip(SPACES).endswith(VALUE_CLOSER)
        follower = _AFTER_CALL.match(text, tag.end())
        is_last = follower is not None and (follower["name"] is None or follower["name"] in functions)
        is_exact = text.startswith(_EXACT_END, max(start, tag.start() - len("\n</parameter>\n")))
        if not (is_closed or (before.endswith("\n") and (is_last or _CALL_CLOSER.match(text, tag.end())))):
            continue
        if has_ended and depth < 0 and not is_exact:
            continue  # The model has repeated its closing tags.
        depth -= 1
        has_ended |= is_exact and depth < 0
        is_loose = not is_exact and not (is_last and (before.endswith("\n") or not is_multiline))
        yield _End(depth, is_loose, tag.start(), tag.end())
        if depth < 0 and is_last and is_closed and (before.endswith("\n</parameter>\n") or not is_multiline):
            return


def _key_tags(body: str, schema: ToolSchema, seen: Container[str], is_multiline: bool) -> list[re.Match[str]]:
    """The tags that begin the later parameters. Of several with one key, that is the last of those written best."""
    body = _without_inner_calls(body)
    tags = list(_KEY.finditer(body))
    lacks_closers = body.count(VALUE_CLOSER) <= body.count("<parameter")
    best: dict[str, tuple[_Boundary, re.Match[str]]] = {}
    previous_end, follows_text_tag = 0, False
    for tag in tags:
        before, previous_end = body[previous_end : tag.start()], tag.end()
        boundary = _boundary(before, body[tag.end() : tag.end() + 1], is_multiline)
        if schema.declares(tag[1]):
            least = _Boundary.UNCLOSED if lacks_closers else _Boundary.CLOSED
            is_key = boundary >= least
        else:
            has_one_value = before.count(VALUE_CLOSER) == 1 and not before.startswith(f"\n{VALUE_CLOSER}")
            closes_text_tag = follows_text_tag and has_one_value and not lacks_closers
            least = _Boundary.EXACT if is_multiline else _Boundary.CLOSED
            is_key = boundary >= least and not closes_text_tag
        is_key &= tag[1] not in seen
        follows_text_tag = not is_key and before[-1:] in ("", "\n") and body.startswith("\n", tag.end())
        if is_key and (tag[1] not in best or boundary >= best[tag[1]][0]):
            best[tag[1]] = boundary, tag
    return sorted((tag for _, tag in best.values()), key=re.Match.start)


def _boundary(before: str, after: str, is_multiline: bool) -> _Boundary:
    if before.endswith(f"\n{VALUE_CLOSER}\n") and after == "\n":
        return _Boundary.EXACT
    text = before.rstrip(SPACES)
    if text.endswith(VALUE_CLOSER) and (not is_multiline or "\n" in before[len(text) :]):
        return _Boundary.CLOSED
    return _Boundary.UNCLOSED if before.endswith("\n") and after == "\n" else _Boundary.NONE


def _without_inner_calls(body: str) -> str:
    """Blanks out the whole calls that a value quotes, and keeps every position."""
    spans: list[tuple[int, int]] = []
    opened = []
    for tag in _INNER_CALL.finditer(body):
        if tag[0].startswith("<function="):
            opened.append(tag.start())
        elif opened:
            start = opened.pop()
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, tag.end()))
    pieces: list[str] = []
    kept_from = 0
    for start, end in spans:
        pieces += body[kept_from:start], "_" * (end - start)
        kept_from = end
    return "".join(pieces) + body[kept_from:]


def _without_closer(value: str) -> str:
    if (stripped := value.rstrip(SPACES)).endswith(VALUE_CLOSER):
        value = stripped.removesuffix(VALUE_CLOSER)
    return value.removesuffix("\n")
