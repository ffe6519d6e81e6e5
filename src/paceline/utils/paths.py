"""Paths as users write them. No shell has seen one that comes from a file, from Python or after `--flag=`."""

import os


def expand_home(path: str | os.PathLike[str]) -> str:
    """Replaces a leading ~ or ~user as a shell does, also in the path of an ipc:// address."""
    text = os.fspath(path)
    scheme = "ipc://" if text.startswith("ipc://") else ""
    return scheme + os.path.expanduser(text.removeprefix(scheme))  # noqa: PTH111 (Path's raises on an unknown user)
