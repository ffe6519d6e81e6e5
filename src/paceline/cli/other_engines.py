"""Reads a command line that was written for vLLM, llama-server or Ollama."""

import json
import re
from collections.abc import Iterator
from itertools import pairwise, takewhile
from typing import Any

from paceline.errors import OptionError
from paceline.utils.checks import refuse
from paceline.utils.foreign_names import counterparts, refuse_foreign

_SPELLINGS = {"-tp": "--tensor-parallel-size", "-q": "--quantization", "-sc": "--speculative-config"}
# These have no meaning here. The first set takes no value.
_IGNORED_SWITCHES = {
    *("--enable-auto-tool-choice", "--trust-remote-code", "--enforce-eager", "--enable-chunked-prefill"),
    *("--disable-log-requests", "--disable-log-stats", "--async-scheduling"),
    *("--disable-custom-all-reduce", "--enable-prompt-tokens-details", "--language-model-only", "--enable-reasoning"),
    *("--enable-lora", "--fully-sharded-loras"),
}
_IGNORED_SWITCHES |= {flag.replace("--", "--no-") for flag in {*_IGNORED_SWITCHES, "--enable-log-requests"}}
_IGNORED_FLAGS = {
    *("--gpu-memory-utilization", "--seed", "--swap-space", "--block-size", "--distributed-executor-backend"),
    *("--limit-mm-per-prompt", "--compilation-config", "--attention-backend", "--uvicorn-log-level"),
    *("--max-lora-rank", "--max-loras", "--max-cpu-loras", "--lora-dtype", "--task", "--runner"),
}
VLLM_FLAGS = sorted({*_IGNORED_SWITCHES, *_IGNORED_FLAGS, "--speculative-config"})
_VALUES = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "--tool-call-parser": {"qwen3_xml": "qwen3_coder", "granite4": "hermes"},
    "--reasoning-parser": {"deepseek_r1": "qwen3", "olmo3": "qwen3"},
    # A quantized checkpoint needs no flag.
    "--quantization": dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf"), "none"),
}
_SIZE_FLAGS = ("--max-model-len", "--max-num-batched-tokens", "--kv-cache-memory-bytes", "--prefix-cache-disk-bytes")
_SIZE_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}  # as in vLLM
_DRAFT_METHODS = {"ngram": "lookup", "suffix": "history", "mtp": "mtp"}
_TRANSLATED_FLAGS = {
    *(*_IGNORED_FLAGS, *_VALUES, *_SIZE_FLAGS),
    *("--speculative-config", "--model", "--api-key", "--allowed-origins"),
}


def refuse_foreign_names(group: Any, arguments: list[str]) -> None:
    """Refuses another engine's command, or all of its flags at once, before the parser can take one for a typo."""
    refuse_foreign("command", arguments[:1], group.commands)
    if not arguments or arguments[0] not in ("serve", "generate", "chat"):
        return
    options = [one for one in group.commands[arguments[0]].params if one.param_type_name == "option"]
    takes_value = {flag: not one.is_flag for one in options for flag in one.opts + one.secondary_opts}
    if arguments[0] == "serve":
        takes_value |= dict.fromkeys(_TRANSLATED_FLAGS, True) | dict.fromkeys(_IGNORED_SWITCHES, False)
    unknown = []
    remaining = takewhile(lambda argument: argument != "--", arguments[1:])
    for argument in remaining:
        flag = flag_of(argument) if arguments[0] == "serve" else argument.partition("=")[0]
        if takes_value.get(flag) and "=" not in argument:
            next(remaining, None)  # A value, such as a key, may look like a flag.
        elif flag.startswith("-"):
            unknown.append(flag)

    def as_flag(setting: re.Match[str]) -> str:
        return flag if (flag := flag_of(f"--{setting[1]}")) in takes_value else setting[0]

    refuse_foreign("option", unknown, takes_value, lambda text: re.sub(r"a request's `(\w+)`", as_flag, text))


def ignoring_notice(ignored: list[str]) -> str:
    """Words what `translate_serve_arguments` has left out."""
    texts = {flag: counterparts("option", flag).get("vLLM", "is not needed") for flag in ignored}
    clauses = "; ".join(f"{flag} {text}" for flag, text in texts.items() if text != "is not needed")
    notice = f"Ignoring the options of vLLM that Paceline lacks and runs without: {', '.join(ignored)}."
    return f"{notice} Here, {clauses}." if clauses else notice


def translate_serve_arguments(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Takes what follows `serve`. Returns it in Paceline's spelling, and the flags that were left out."""
    translated: list[str] = []
    ignored: list[str] = []
    remaining = iter(_with_one_module_each(arguments))
    for argument in remaining:
        flag = flag_of(argument)
        if flag in _IGNORED_SWITCHES:
            ignored.append(flag)
        elif flag in _TRANSLATED_FLAGS:
            value = argument.partition("=")[2] if "=" in argument else next(remaining, None)
            if value is None:
                raise OptionError(f"{flag} needs a value")
            translated += _translate(flag, value, ignored)
        else:
            translated.append(
                flag + argument[len(argument.partition("=")[0]) :] if argument.startswith("-") else argument
            )
    return translated, ignored


def _with_one_module_each(arguments: list[str]) -> Iterator[str]:
    """vLLM takes several adapters after one --lora-modules. A word that is not one of them is the model."""
    is_listing = False
    for before, argument in pairwise(["", *arguments]):
        is_value = flag_of(before) == "--lora-modules" and "=" not in before
        is_module = not argument.startswith("-") and ("=" in argument or argument.lstrip().startswith("{"))
        yield f"--lora-modules={argument}" if is_listing and is_module and not is_value else argument
        is_listing = is_value or (is_listing and is_module) or flag_of(argument) == "--lora-modules"


def flag_of(argument: str) -> str:
    flag = argument.partition("=")[0]
    return _SPELLINGS.get(flag, flag.replace("_", "-") if flag.startswith("--") else flag)


def _translate(flag: str, value: str, ignored: list[str]) -> Iterator[str]:
    if flag in _IGNORED_FLAGS or (flag == "--max-model-len" and value in ("auto", "-1")):
        ignored.append(flag)
    elif flag == "--model":
        yield value
    elif flag == "--speculative-config":
        yield from _draft_flags(value, ignored)
    elif flag == "--allowed-origins" and value.startswith("["):  # vLLM takes a JSON list.
        origins = _json(value)
        if not (isinstance(origins, list) and all(isinstance(origin, str) for origin in origins)):
            refuse(flag, value, "an origin, or a JSON list of origins")
        yield from (f"{flag}={origin}" for origin in origins)
    elif flag in _SIZE_FLAGS and (size := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmgKMG])", value)):
        yield f"{flag}={round(float(size[1]) * _SIZE_UNITS[size[2]])}"
    else:
        yield f"{flag}={_VALUES.get(flag, {}).get(value, value)}"


def _draft_flags(text: str, ignored: list[str]) -> Iterator[str]:
    """Only the drafter is taken over. The policy chooses the size of each draft by itself."""
    config = _json(text)
    if not isinstance(config, dict):
        refuse("--speculative-config", text, "a JSON object")
    method, model = str(config.pop("method", "")), config.pop("model", None)
    draft = _DRAFT_METHODS.get("mtp" if method.endswith("_mtp") else method) or _DRAFT_METHODS.get(str(model)) or model
    if not isinstance(draft, str):
        refuse("--speculative-config", text, f"an object with a model, or with a method of {', '.join(_DRAFT_METHODS)}")
    ignored += [f"{key} in --speculative-config" for key in config]
    yield f"--draft={draft}"


def _json(text: str) -> Any:
    """Returns None if the text is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
