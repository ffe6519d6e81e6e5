"""The `paceline generate` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from paceline.cli.options import Model, check_lora, engine_flags, sampling_flags
from paceline.cli.terminal import print_stream
from paceline.config import EngineOptions
from paceline.errors import OptionError
from paceline.sampling.params import SamplingParams
from paceline.utils.imports import import_quickly
from paceline.utils.progress import Reporter
from paceline.utils.textfiles import decode_text, read_text


@engine_flags
@sampling_flags
def generate(
    model: Model,
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. If it is left out or is -, standard input is read.")
    ] = None,
    *,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from this file.")] = None,
    system: Annotated[
        str | None, typer.Option(help="System message before the prompt. For SmolLM3, /no_think turns thinking off.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without applying the chat template.")
    ] = False,
    input_file: Annotated[
        Path | None,
        typer.Option(
            "--input",
            help="Run a JSONL file as a batch. Each line is an object with `prompt` or `messages`, and may set "
            "sampling parameters.",
        ),
    ] = None,
    output_file: Annotated[
        Path | None,
        typer.Option(
            "--output",
            help="JSONL file for the results of --input. Running the command again resumes the batch. Default: "
            "standard output.",
        ),
    ] = None,
    params: SamplingParams,
    options: EngineOptions,
) -> None:
    """Generate text for one prompt or a batch.

    The prompt is sent as a user message through the model's chat template, unless --raw is given.
    """
    if sum(source is not None for source in (prompt, prompt_file, input_file)) > 1:
        raise OptionError("give only one of PROMPT, --prompt-file and --input")
    if system is not None and (raw or input_file is not None):
        raise OptionError("--system cannot go with --raw or --input; in a batch, give each line its own `messages`")
    check_lora(params, options, is_batch=input_file is not None)
    if input_file is not None:
        from paceline.cli.batch import run_batch

        raise typer.Exit(run_batch(model, options, params, raw=raw, input_file=input_file, output_file=output_file))
    if output_file is not None:
        raise OptionError("--output holds a batch's results; give --input too, or redirect standard output")
    text = _read_prompt(prompt, prompt_file)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": text})

    import_quickly("paceline.build")
    from paceline.cli.reply_display import reply_display
    from paceline.llm import LLM

    with LLM(model, **vars(options)) as llm:
        pieces = llm.stream(text if raw else messages, params)
        print_stream(pieces, Reporter(options.quiet), str if raw else reply_display(llm))


def _read_prompt(argument: str | None, file: Path | None) -> str:
    if file is None and argument not in (None, "-"):
        text = argument
    elif file is None and argument is None and sys.stdin.isatty():
        raise OptionError("no prompt; give PROMPT or --prompt-file, pipe one in, or use `paceline chat`")
    else:
        # Editors and shells add line ends around a text, which would change its tokens.
        text = (read_text(file) if file else decode_text(sys.stdin.buffer.read(), "standard input")).strip("\n")
    if not text or text.isspace():
        raise OptionError("the prompt is empty; give some text")
    return text
