"""The addresses of remote drafters: tcp://HOST:PORT and ipc://PATH."""

import ipaddress
import os
import re

from paceline.errors import OptionError
from paceline.utils.checks import refuse

_TCP = re.compile(r"tcp://(?P<host>[A-Za-z0-9][A-Za-z0-9._-]{0,252}|\[[0-9A-Fa-f:.]+\]|\*):(?P<port>[0-9]{1,5})")
_MAX_PATH = 103  # what a Unix socket's address holds, on Linux and macOS alike


def check_address(field: str, address: str, *, listens: bool, may_leave_host: bool) -> None:
    if address.startswith("ipc://") and address.isprintable():
        if not 0 < len(os.fsencode(address)) - len("ipc://") <= _MAX_PATH or address == "ipc://*":
            refuse(field, address, f"ipc:// and a path of 1 to {_MAX_PATH} bytes")
        return
    match = _TCP.fullmatch(address)
    if not match or int(match["port"]) > 65535 or (not listens and (match["host"] == "*" or not int(match["port"]))):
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
