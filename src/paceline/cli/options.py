"""Flags that several commands share, made from the option classes so that each is described once."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, dataclass, fields
from pathlib import Path
from typing import Annotated, Any

import typer

from paceline.config import EngineOptions
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import refuse

Model = Annotated[str, typer.Argument(help="A Hugging Face name or a local folder.")]
Command = Callable[..., None]
_METAVARS = {int: "N", float: "X", Path: "FILE"}


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any
    help: str
    metavar: str | None = None

    @property
    def spelling(self) -> str:
        return "--" + self.name.replace("_", "-")

    def parameter(self) -> inspect.Parameter:
        negatable = self.name.startswith("enable_")
        spelling = f"{self.spelling}/--no-{self.spelling[2:]}" if negatable else self.spelling
        option = typer.Option(
            spelling, help=self.help, metavar=self.metavar or _METAVARS.get(self.kind, "TEXT"), show_default=False
        )
        annotation = Annotated[self.kind | None, option]  # type: ignore[name-defined]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _engine_flag(option: Field[Any]) -> Flag:
    description, default = option.metadata["help"], option.default
    if isinstance(default, bool):
        return Flag(option.name, bool, description)
    if default is not None:
        description += f" Default: {default[0] if isinstance(default, tuple) else default}."
    if "choices" in option.metadata:
        return Flag(option.name, str, description, "|".join(option.metadata["choices"]))
    kind = int if "range" in option.metadata else list[str] if isinstance(default, tuple) else str
    return Flag(option.name, kind, description)


_ENGINE_FLAGS = [_engine_flag(option) for option in fields(EngineOptions)]
_SAMPLING_FLAGS = [
    Flag("max_tokens", int, "The most tokens in an answer. Default: until it ends or the context is full."),
    Flag("min_tokens", int, "Do not stop before this many tokens."),
    Flag("temperature", float, "0 always takes the likeliest token. Default: the model's, or 1."),
    Flag("top_p", float, "Sample from the likeliest tokens that hold this much probability."),
    Flag("top_k", int, "Sample from this many of the likeliest tokens."),
    Flag("min_p", float, "Leave out tokens less likely than this share of the likeliest."),
    Flag("repetition_penalty", float, "Above 1, discourages tokens of the prompt and the answer."),
    Flag("presence_penalty", float, "Subtracted from the logit of each token in the answer so far."),
    Flag("frequency_penalty", float, "Subtracted once for each use of a token in the answer so far."),
    Flag("seed", int, "The same seed gives the same text, with any drafter or none."),
    Flag("stop", list[str], "End the answer before this text. Repeatable."),
    Flag("ignore_eos", bool, "Go on past the model's end token."),
]


def name_flags(message: str) -> str:
    """Spells the options that an error names as they are typed on the command line."""
    for flag in _ENGINE_FLAGS + _SAMPLING_FLAGS:
        pattern = (
            rf"(?<!\S){flag.name}(?![\w'/-])"
            if "_" in flag.name
            else rf"(?<!\S){flag.name}(?= (must|can|int8|lookup|cpu|cuda)\b)"
        )
        message = re.sub(pattern, flag.spelling, message)
    return message


def _read_engine_options(given: dict[str, Any]) -> EngineOptions:
    for name, number in ("draft_tokens", int), ("draft_fanout", int), ("draft_context_ratio", float):
        with suppress(KeyError, ValueError):  # text that is no number is for EngineOptions to judge
            given[name] = number(given[name])
    if "hf_overrides" in given:
        try:
            given["hf_overrides"] = json.loads(given["hf_overrides"])
        except (ValueError, RecursionError):
            refuse("hf_overrides", given["hf_overrides"], "a JSON object")
    options = EngineOptions.from_keywords(given)
    if options.tensor_parallel_size > 1:  # before the command opens any port or file
        from paceline.distributed.worker import run_if_worker

        run_if_worker(options.tensor_parallel_size)
    return options


def gathering(name: str, flags: list[Flag], read: Callable[[dict[str, Any]], object]) -> Callable[[Command], Command]:
    """A decorator that shows typer `flags` in place of the command's parameter `name`, and fills it from them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**arguments: Any) -> None:
            given = {flag.name: value for flag in flags if (value := arguments.pop(flag.name)) not in (None, [])}
            command(**arguments, **{name: read(given)})

        kept = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != name]
        parameters = kept + [flag.parameter() for flag in flags]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gathered

    return decorate


engine_flags = gathering("options", _ENGINE_FLAGS, _read_engine_options)
sampling_flags = gathering("params", _SAMPLING_FLAGS, lambda given: SamplingParams(**given))
