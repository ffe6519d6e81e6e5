"""Refuses a body that is made of too many pieces, before it is parsed. Each piece takes far more memory than text."""

import numpy as np

from paceline.server.errors import bad_request

MAX_CONTAINERS = 2**17  # objects and arrays
MAX_STRINGS = 2**20  # keys included


def check_num_pieces(raw: bytes) -> None:
    if raw.count(b"{") + raw.count(b"[") <= MAX_CONTAINERS and raw.count(b'"') <= 2 * MAX_STRINGS:
        return
    # Texts may have such characters too. Without these two escapes, each quote opens or closes a string.
    codes = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quote = codes == ord('"')
    outside = codes[~np.logical_xor.accumulate(is_quote)]
    num_containers = np.count_nonzero(outside == ord("{")) + np.count_nonzero(outside == ord("["))
    _check(int(num_containers), MAX_CONTAINERS, "objects and arrays")
    _check(int(np.count_nonzero(is_quote)) // 2, MAX_STRINGS, "strings")


def _check(count: int, limit: int, name: str) -> None:
    if count > limit:
        raise bad_request(None, f"the body has {count:,} {name}, and the limit is {limit:,}; send fewer items")
