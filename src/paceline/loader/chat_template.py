"""Reads the file that --chat-template names, and checks that it makes a prompt of a chat."""

import json
import re
from pathlib import Path

import jinja2

from paceline.errors import FileError, OptionError
from paceline.loader.tokenizer import Tokenizer
from paceline.utils.textfiles import read_text

_MAX_BYTES = 2**24  # A tokenizer_config.json that lists thousands of added tokens has over a megabyte.
_JSON_KEY = re.compile(r'"chat_template"\s*:')
_PROBE = "probe_user"
_PROBE_TOOL = {"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}


def read_chat_template(path: Path) -> str | dict[str, str]:
    """Reads Jinja, or the JSON in which transformers keeps it. The latter may hold several templates, by name."""
    text = read_text(path, _MAX_BYTES)
    try:
        stored = json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        if _JSON_KEY.search(text):
            raise FileError(f"{path} is not valid JSON ({error}); repair it, or give a Jinja file") from error
        return _with_output(text, path)
    match stored:
        case {"chat_template": str(template)} | str(template):
            return _with_output(template, path)
        case {"chat_template": [_, *_] as named} if all(map(_is_named_template, named)):
            return {one["name"]: one["template"] for one in named}
    raise FileError(f'{path} is JSON with no template under "chat_template"; give a Jinja file')


def check_chat_template(tokenizer: Tokenizer, path: Path) -> None:
    """Refuses a template whose prompt lacks the user's message.

    A template may insist on a system message or on tools, so a chat with both is tried too.
    """
    cause = "it leaves the user's message out of the prompt; it must print the `content` of each of `messages`"
    for opening, arguments in ([], {}), ([{"role": "system", "content": "Be brief."}], {"tools": [_PROBE_TOOL]}):
        try:
            if _PROBE in tokenizer.render_chat([*opening, {"role": "user", "content": _PROBE}], arguments).lower():
                return
            break
        except OptionError as error:
            if isinstance(mistake := error.__cause__, jinja2.TemplateSyntaxError):
                raise FileError(f"line {mistake.lineno} of {path} is not valid Jinja: {mistake.message}") from error
            cause = str(error)
    raise FileError(f"{path} cannot be used as a chat template: {cause}")


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _with_output(template: str, path: Path) -> str:
    if "{{" not in template:
        raise FileError(f"{path} is not a chat template, since it prints nothing with {{{{ }}}}; give a Jinja file")
    return template
