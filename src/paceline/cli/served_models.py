"""Works out from the arguments of `paceline serve` which models it has, and their names."""

from pathlib import Path
from typing import Any

from paceline.config import EngineOptions
from paceline.errors import OptionError

_LIST_FLAGS = ("--api-key", "--allowed-origins", "--served-model-name")


def check_lists(command: Any, arguments: list[str], typed: list[str]) -> None:
    """vLLM takes several values after one of these flags. Here the second would be published as a model's name.

    `typed` are the arguments without those of a config file, in which the models may well follow a key.
    """
    given = command.make_context("serve", list(arguments), resilient_parsing=True).params
    if len(given.get("model") or ()) + bool(given.get("models_dir")) < 2:
        return
    for index, argument in enumerate(typed):
        flag, has_value, _ = argument.partition("=")
        following = typed[index + (1 if has_value else 2) :][:1]
        if flag in _LIST_FLAGS and following and not following[0].startswith("-"):
            raise OptionError(f"there are extra arguments; give {flag} once for each value, after the models")


def served_models(
    given: list[str], folder: Path | None, own_names: list[str], options: EngineOptions, draft_listen: str | None
) -> dict[tuple[str, ...], str]:
    """Returns each model under its names. `own_names` are the values of --served-model-name."""
    if len(given) == 1 and not folder:
        for name in own_names or given:
            if name in (options.lora_modules or ()):
                raise OptionError(f"{name!r} names both the model and an adapter; give --lora-modules another name")
        return {tuple(dict.fromkeys(own_names or given)): given[0]}
    if not given and not folder:
        raise OptionError("there is no model to serve; give MODEL, or --models-dir")
    for_one_model = {
        "--served-model-name": own_names,
        "--draft-listen": draft_listen,
        "--lora-modules": options.lora_modules,
        "--revision": options.revision,
        "--tokenizer": options.tokenizer,
        "--chat-template": options.chat_template,
        "--hf-overrides": options.hf_overrides,
    }
    for flag, value in for_one_model.items():
        if value:
            raise OptionError(
                f"{flag} is for a single MODEL; `paceline fleet` gives each model its own name and options"
            )
    named = [(name, name) for name in given]
    if folder:
        from paceline.loader.models_dir import list_models

        named += [(name, str(path)) for name, path in list_models(folder)]
    models: dict[tuple[str, ...], str] = {}
    for name, source in named:
        if models.setdefault((name,), source) != source:
            raise OptionError(f"{models[(name,)]} and {source} would both be served as {name!r}; rename one")
    return models
