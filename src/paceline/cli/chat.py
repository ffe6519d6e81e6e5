"""paceline chat"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import Model, engine_flags, sampling_flags
from paceline.cli.terminal import one_line, show_answer
from paceline.config import EngineOptions
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import decode_text

if TYPE_CHECKING:
    from paceline.llm import LLM

_Turns = list[dict[str, str]]
_HELP = "/clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


@engine_flags
@sampling_flags
def chat(
    model: Model,
    *,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Hold a conversation in the terminal."""
    from paceline.llm import LLM

    reporter = Reporter(options.quiet)
    opening = [{"role": "system", "content": system}] if system else []
    history: _Turns = []
    with LLM(model, **vars(options)) as llm:
        reporter.notice(_HELP)
        for line in _lines():
            if line == "/exit":
                break
            if line == "/clear":
                history = []
            elif line == "/help":
                print(_HELP, file=sys.stderr)
            elif line:
                try:
                    history = _reply(llm, opening, [*history, {"role": "user", "content": line}], params, reporter)
                except KeyboardInterrupt:
                    reporter.notice("Stopped; that turn is forgotten.")
                except OptionError as error:
                    if error.field != "prompt" or not sys.stdin.isatty():
                        raise
                    print(f"error: {one_line(str(error))}", file=sys.stderr)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (decode_text(line, "standard input").strip() for line in sys.stdin.buffer)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield input("> ").strip()
            except KeyboardInterrupt:  # drops the line, as a shell does
                print()
    print()


def _reply(llm: LLM, opening: _Turns, turns: _Turns, params: SamplingParams, reporter: Reporter) -> _Turns:
    """Answers the last turn, and returns the conversation with the answer, less what no longer fits."""
    for dropped in range(0, len(turns), 2):
        try:
            pieces = llm.stream(opening + turns[dropped:], params)
        except OptionError as error:
            if error.field != "prompt" or dropped == len(turns) - 1:
                raise
        else:
            break
    if dropped:
        reporter.notice(f"The context is full: forgetting the oldest {dropped} messages.")
    return [*turns[dropped:], {"role": "assistant", "content": show_answer(pieces, reporter)}]
