"""The entry point of `paceline`. Commands import heavy modules only when they run, so that --help is instant."""

import errno
import io
import os
import re
import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from paceline import __version__
from paceline.cli import bench
from paceline.cli.chat import chat
from paceline.cli.fleet import fleet
from paceline.cli.generate import generate
from paceline.cli.help import GroupedCommand
from paceline.cli.keys import draft_keys
from paceline.cli.options import name_flags
from paceline.cli.other_engines import flag_of, ignoring_notice, refuse_foreign_names, translate_serve_arguments
from paceline.cli.serve import serve
from paceline.cli.served_models import check_lists
from paceline.cli.terminal import one_line
from paceline.cli.train import train_draft
from paceline.errors import OptionError, PacelineError
from paceline.utils.paths import expand_home

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=GroupedCommand)(generate)
app.command(cls=GroupedCommand)(chat)
app.command(cls=GroupedCommand)(serve)
app.command()(fleet)
app.command()(train_draft)
app.command()(draft_keys)
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """LLM inference built around lossless speculative decoding."""
    if show_version or context.invoked_subcommand is None:
        print(f"paceline {__version__}" if show_version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> NoReturn:
    """Runs a command, and turns each expected error into one line on stderr and an exit status."""
    # The warnings of these libraries are either harmless here, or Paceline reports the same problem in one line.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _check_key_flags(arguments)
        group = typer.main.get_group(app)  # for trial parses, after which a command would no longer know -h
        refuse_foreign_names(group, arguments)
        if arguments[:1] == ["serve"]:
            flags, ignored = translate_serve_arguments(arguments[1:])
            typed = flags
            if "--config" in map(flag_of, flags):
                from paceline.cli.config_file import with_config_file

                flags, ignored_keys = with_config_file(group.commands["serve"], flags)
                ignored += ignored_keys
            check_lists(group.commands["serve"], flags, typed)
            arguments = ["serve", *flags]
            if ignored:
                print(one_line(ignoring_notice(ignored)), file=sys.stderr)
        command = typer.main.get_command(app)
        _expand_paths(command)
        sys.exit(command(arguments, prog_name="paceline", standalone_mode=False))
    except typer.TyperException as error:
        if "--api-key" in map(flag_of, arguments) and "extra argument" in error.format_message():
            _fail("there are extra arguments, which may be keys; give --api-key once for each key. See --help.", 2)
        _fail(f"{error.format_message()} See --help.", 2)
    except PacelineError as error:
        _fail(name_flags(str(error)), 2 if isinstance(error, OptionError) else 1)
    except MemoryError:
        _fail("out of memory; try --quantization int8, or a lower --kv-cache-memory-bytes", 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        sys.stdout = None  # Otherwise Python would try the write again as it exits, and report it a second time.
        _fail(f"cannot write {error.filename or 'the output'}: {error.strerror}", 1)
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)


def _check_key_flags(arguments: list[str]) -> None:
    """Finds the mistakes that the parser would take for a key, or would quote in its error."""
    for argument, following in pairwise([*arguments, ""]):
        if re.match(r"--api[-_]key[^\w=-]", argument):
            raise OptionError("--api-key must be followed by = and the key, or by the key as another argument")
        if argument in ("--api-key", "--api_key") and following.startswith("--"):  # as an empty $KEY leaves it
            raise OptionError("--api-key is followed by another flag; give it a key")


def _expand_paths(command: Any) -> None:
    """Makes a command, and those below it, read ~ in every parameter that is a path."""

    def expanded(value: object) -> object:
        if isinstance(value, list | tuple):
            return type(value)(map(expanded, value))
        return Path(expand_home(value)) if isinstance(value, Path) else value

    if run := command.callback:
        command.callback = lambda **given: run(**{name: expanded(value) for name, value in given.items()})
    for inner in getattr(command, "commands", {}).values():
        _expand_paths(inner)


def _fail(message: str, status: int) -> NoReturn:
    print(f"error: {one_line(message)}", file=sys.stderr)
    sys.exit(status)
