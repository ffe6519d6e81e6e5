"""The `paceline chat` command."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from paceline.cli.options import Model, check_lora, engine_flags, sampling_flags
from paceline.cli.terminal import one_line, print_stream
from paceline.config import EngineOptions
from paceline.errors import ContextLengthError, OptionError
from paceline.sampling.params import SamplingParams
from paceline.utils.imports import import_quickly
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import decode_text

if TYPE_CHECKING:
    from paceline.llm import LLM

_Messages = list[dict[str, str]]
_HELP = "/clear forgets the conversation, Ctrl-C stops an answer, and /exit or Ctrl-D leaves."


@engine_flags
@sampling_flags
def chat(
    model: Model,
    *,
    system: Annotated[
        str | None,
        typer.Option(
            help="System message that begins the conversation. For SmolLM3, /no_think in it turns thinking off."
        ),
    ] = None,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Chat with a model in the terminal."""
    check_lora(params, options)
    import_quickly("paceline.build")
    from paceline.llm import LLM

    reporter = Reporter(options.quiet)
    system_messages = [{"role": "system", "content": system}] if system else []
    history: _Messages = []
    with LLM(model, **vars(options)) as llm:
        reporter.notice(_HELP)
        for line in _input_lines():
            if line == "/exit":
                break
            if line == "/clear":
                history = []
            elif line == "/help":
                print(_HELP, file=sys.stderr)
            elif line:
                try:
                    history = _reply(
                        llm, system_messages, [*history, {"role": "user", "content": line}], params, reporter
                    )
                except KeyboardInterrupt:
                    reporter.notice("Stopped; that turn is forgotten.")
                except OptionError as error:
                    if error.field not in ("prompt", "max_tokens") or not sys.stdin.isatty():
                        raise
                    print(f"error: {one_line(str(error))}", file=sys.stderr)


def _input_lines() -> Iterator[str]:
    """Yields the user's messages, from a prompt in the terminal or from the lines of piped input."""
    if not sys.stdin.isatty():
        yield from (decode_text(line, "standard input").strip() for line in sys.stdin.buffer)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives input() editing and history)
    with contextlib.suppress(EOFError):
        while True:
            try:
                yield input("> ").strip()
            except KeyboardInterrupt:  # Ctrl-C discards the line, as it does in a shell.
                print()
    print()


def _reply(
    llm: LLM, system_messages: _Messages, messages: _Messages, params: SamplingParams, reporter: Reporter
) -> _Messages:
    """Streams a reply and returns the new history. The oldest turns are dropped if the context is full."""
    from paceline.cli.reply_display import reply_display

    for num_dropped in range(0, len(messages), 2):
        try:
            pieces = llm.stream(system_messages + messages[num_dropped:], params)
        except OptionError as error:
            if not isinstance(error, ContextLengthError) or num_dropped == len(messages) - 1:
                raise
        else:
            break
    if num_dropped:
        reporter.notice(f"The context is full: forgetting the oldest {num_dropped} messages.")
    reply = print_stream(pieces, reporter, reply_display(llm))
    return [*messages[num_dropped:], {"role": "assistant", "content": reply}]
