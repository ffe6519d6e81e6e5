"""The addresses of remote drafters: tcp://HOST:PORT and ipc://PATH."""

import ipaddress
import os
import re

from paceline.errors import OptionError
from paceline.utils.checks import refuse

_TCP = re.compile(r"tcp://(?P<host>[A-Za-z0-9][A-Za-z0-9._-]{0,252}|\[[0-9A-Fa-f:.]+\]|\*):(?P<port>[0-9]{1,5})")
_MAX_PATH_BYTES = 103  # the longest path of a Unix socket that both Linux and macOS allow


def check_address(field: str, address: str, *, listens: bool, may_leave_host: bool) -> None:
    """Refuses an address that is malformed, or that is not loopback unless `may_leave_host` is set.

    Only the side that `listens` may give the host * (every interface) or the port 0 (any free port).
    """
    if address.startswith("ipc://") and address.isprintable():
        if not 0 < len(os.fsencode(address)) - len("ipc://") <= _MAX_PATH_BYTES or address == "ipc://*":
            refuse(field, address, f"ipc:// and a path of 1 to {_MAX_PATH_BYTES} bytes")
        return
    match = _TCP.fullmatch(address)
    has_wildcard = match and (match["host"] == "*" or int(match["port"]) == 0)
    if not match or int(match["port"]) > 65535 or (has_wildcard and not listens):
        refuse(field, address, "tcp://HOST:PORT or ipc://PATH")
    if not may_leave_host and not is_loopback(match["host"]):
        raise OptionError(
            f"prompts would cross the network to or from {address} unprotected; make keys with `paceline draft-keys` "
            "and give draft_key on both sides, or accept the risk with draft_insecure",
            field,
        )


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False
