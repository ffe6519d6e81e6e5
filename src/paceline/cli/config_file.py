"""Reads the file of `paceline serve --config`, which is as in vLLM: each key is a flag's name."""

import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from paceline.cli.other_engines import VLLM_FLAGS, flag_of, translate_serve_arguments
from paceline.config import EngineOptions
from paceline.errors import FileError, OptionError
from paceline.utils.api_keys import check_key
from paceline.utils.checks import check_choice, check_flag, check_known, refuse
from paceline.utils.foreign_names import refuse_foreign
from paceline.utils.paths import expand_home
from paceline.utils.yamlfiles import read_yaml


def with_config_file(command: Any, arguments: list[str]) -> tuple[list[str], list[str]]:
    """Takes `serve` and its arguments, in Paceline's spelling. Returns them with the file's, and what was left out."""
    given = command.make_context("serve", list(arguments), resilient_parsing=True).params
    if list(map(flag_of, arguments)).count("--config") > 1:  # All but the last would be passed over, with their keys.
        raise OptionError("--config is given more than once; put the settings in one file")
    if not given.get("config"):
        return arguments, []
    path = Path(expand_home(given["config"]))
    options = {flag: one for one in command.params for flag in one.opts + one.secondary_opts if flag.startswith("--")}
    del options["--config"]
    text_keys = ["model", *(option.name for option in options.values() if not option.is_flag)]
    settings = read_yaml(path, text_keys) or {}
    if not isinstance(settings, dict):
        raise FileError(f"{path} is not a config file, which has a line such as `port: 8000` for each setting")
    overridden = [options[flag] for flag in map(flag_of, arguments) if flag in options]
    added: list[str] = []
    ignored: list[str] = []
    known = ["model", *(flag[2:] for flag in [*options, *VLLM_FLAGS])]
    try:
        refuse_foreign("option", [key.replace("_", "-") for key in settings], known)
        for key, value in settings.items():
            name = key.replace("_", "-")
            check_known([name], known, "key")
            if name == "api-key" and options["--api-key"] not in overridden:
                _check_api_keys(value)
            if value is None or options.get(f"--{name}") in overridden or (name == "model" and given.get("model")):
                continue
            flags, left_out = translate_serve_arguments(list(_flags(name, value, options.get(f"--{name}"))))
            ignored += left_out
            flags = [flag for flag in flags if options.get(flag_of(flag)) not in overridden]
            for flag in flags if name != "model" else ():
                _check_value(command, name, flag)
            added += flags
    except OptionError as error:
        raise FileError(f"{path}: {error}") from error
    return added + arguments, ignored


def _check_api_keys(value: object) -> None:
    """Any other setting may be left empty. This one would then start a server that is open to all."""
    for key in value if isinstance(value, list) and value else [value]:
        if not isinstance(key, str):
            raise OptionError(
                "api-key is empty or is not text; put a key that begins with a sign such as # in single quotes, "
                "or remove the line to serve without one"
            )
        check_key("api-key", key)


def _flags(name: str, value: object, option: Any) -> Iterator[str]:
    if option and option.is_flag:
        check_flag(name, value)
        yield from [f"--{name}"] if value else [flag for flag in option.secondary_opts if flag != f"--{name}"]
        return
    if name == "lora-modules":  # It may be a mapping too.
        modules = EngineOptions.from_keywords(
            {"lora_modules": [value] if isinstance(value, str) else value}
        ).lora_modules
        yield from (f"--{name}={json.dumps({'name': one, 'path': path})}" for one, path in (modules or {}).items())
        return
    for item in value if isinstance(value, list) and (option.multiple if option else name == "model") else [value]:
        if isinstance(item, dict) and (name == "hf-overrides" or not option):
            item = json.dumps(item, default=str)
        if (option or name == "model") and isinstance(item, bool | list | dict | None):
            refuse(name, item, "a number or a text")
        yield f"--{name}={item}"


def _check_value(command: Any, name: str, flag: str) -> None:
    """Checks one value by itself, so that an error can name the file and the key."""
    try:
        given = command.make_context("serve", ["model", flag]).params
    except typer.TyperException as error:
        raise OptionError(error.format_message()) from None
    for option in fields(EngineOptions):
        if "choices" in option.metadata and given[option.name] is not None:
            check_choice(name, given[option.name], option.metadata["choices"])
