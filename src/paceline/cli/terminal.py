"""Prints generated text and messages, with control characters escaped so that they cannot act on the terminal."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING

from paceline.utils.progress import Reporter

if TYPE_CHECKING:
    from paceline.engine.results import Piece

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escapes all control characters except tab and newline."""
    return _CONTROL_CHARACTERS.sub(lambda control: repr(control[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(" ".join(text.splitlines()))


def print_stream(pieces: Generator[Piece, None, None], reporter: Reporter, display: Callable[[Piece], str]) -> str:
    """Streams generated text to stdout, reports its speed on stderr, and returns the text as the model wrote it."""
    shown: list[Piece] = []
    start_time = first_token_time = time.perf_counter()
    try:
        with closing(pieces):
            for piece in pieces:
                if not shown:
                    first_token_time = time.perf_counter()
                shown.append(piece)
                text = display(piece)
                print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    finally:
        if shown:
            print(flush=True)
    reporter.notice(_summary(shown, first_token_time - start_time, time.perf_counter() - first_token_time))
    return "".join(shown)


def _summary(pieces: list[Piece], time_to_first_token: float, decode_seconds: float) -> str:
    """Returns the line of statistics that follows a response."""
    num_tokens = sum(len(piece.token_ids) for piece in pieces)
    parts = [f"{num_tokens} token{'s' * (num_tokens != 1)}", f"first after {time_to_first_token:.2f} s"]
    if len(pieces) > 1:
        parts.append(f"then {(num_tokens - len(pieces[0].token_ids)) / decode_seconds:.1f} tokens/s")
    if pieces[-1].speculation.num_spec_steps:
        parts.append(f"{num_tokens / len(pieces):.2f} tokens a step")
        parts.append(f"{pieces[-1].speculation.speedup:.2f} times the speed with no drafter")
    if (partial := pieces[-1].partial_verification) and partial.num_partial_steps:
        checked = f"{partial.drift:.0%} of {partial.num_checked_tokens} checked" if partial.drift is not None else ""
        parts.append(f"{partial.num_partial_steps} partial steps, drift {checked or 'not measured'}")
    if pieces[-1].finish_reason == "length":
        parts.append("cut off at the length limit")
    return ", ".join(parts)
