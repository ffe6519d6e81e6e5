"""Writing answers and messages so that their text cannot act on the terminal."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from paceline.utils.progress import Reporter

if TYPE_CHECKING:
    from paceline.engine.results import Piece

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def show_answer(pieces: Generator[Piece, None, None], reporter: Reporter) -> str:
    """Streams an answer to stdout and its speed to stderr, and returns its text."""
    shown: list[Piece] = []
    started = first = time.perf_counter()
    try:
        with closing(pieces):
            for piece in pieces:
                if not shown:
                    first = time.perf_counter()
                shown.append(piece)
                print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        if shown:
            print(flush=True)
    reporter.notice(_summary(shown, first - started, time.perf_counter() - first))
    return "".join(shown)


def _summary(pieces: list[Piece], first_seconds: float, later_seconds: float) -> str:
    tokens = sum(len(piece.token_ids) for piece in pieces)
    parts = [f"{tokens} token{'s' * (tokens != 1)}", f"first after {first_seconds:.2f} s"]
    if len(pieces) > 1:
        parts.append(f"then {(tokens - len(pieces[0].token_ids)) / later_seconds:.1f} tokens/s")
    if pieces[-1].speculation.num_spec_steps:
        parts.append(f"{tokens / len(pieces):.2f} tokens a step")
    if (partial := pieces[-1].partial_verification) and partial.num_partial_steps:
        checked = f"{partial.drift:.0%} of {partial.num_checked_tokens} checked" if partial.drift is not None else ""
        parts.append(f"{partial.num_partial_steps} partial steps, drift {checked or 'not measured'}")
    if pieces[-1].finish_reason == "length":
        parts.append("cut off at the length limit")
    return ", ".join(parts)
