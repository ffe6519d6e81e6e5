"""Checks API keys, however they were given. No message quotes one."""

import os
from collections.abc import Sequence

from paceline.errors import OptionError
from paceline.utils.checks import has_variable

KEY_VARIABLE = "PACELINE_API_KEY"


def server_keys(given: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the keys that were given as flags, or else those of the environment, which spaces separate."""
    if given or KEY_VARIABLE not in os.environ:
        return tuple(check_key("--api-key", key) for key in given)
    keys = os.environ[KEY_VARIABLE].split()
    if not keys:
        raise OptionError(f"{KEY_VARIABLE} is empty; give it a key, or unset it to serve without one")
    if len(keys) > 1 and any(key.lower() == "bearer" or key == "#" for key in keys):
        raise OptionError(f"each word of {KEY_VARIABLE} is a key; leave out `Bearer` and any comment")
    return tuple(check_key(KEY_VARIABLE, key) for key in keys)


def check_key(source: str, key: str) -> str:
    """`source` is the flag, the setting or the variable that gave the key."""
    if not (key and key.isascii() and key.isprintable() and " " not in key):
        raise OptionError(f"{source} must be printable ASCII with no spaces, and not empty")
    if has_variable(key):  # Whoever knows the variable's name would have the key.
        raise OptionError(f"{source} names a variable, which is not expanded here; give the key itself")
    return key
