"""Refuses a body that is made of too many pieces, before it is parsed. Each piece takes far more memory than text."""

import numpy as np

from paceline.server.errors import bad_request

MAX_CONTAINERS = 2**17  # objects and arrays
MAX_STRINGS = 2**20  # keys included
MAX_COMMAS = 3_000_000  # More token ids of a real vocabulary do not fit in a body of the default size.


def check_num_pieces(raw: bytes) -> None:
    num_openers = raw.count(b"{") + raw.count(b"[")
    if num_openers <= MAX_CONTAINERS and raw.count(b'"') <= 2 * MAX_STRINGS and raw.count(b",") <= MAX_COMMAS:
        return
    # Texts may have such characters too. Without these two escapes, each quote opens or closes a string.
    codes = np.frombuffer(raw.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_quote = codes == ord('"')
    outside = codes[~np.logical_xor.accumulate(is_quote)]
    num_containers = np.count_nonzero(outside == ord("{")) + np.count_nonzero(outside == ord("["))
    _check(int(num_containers), MAX_CONTAINERS, "objects and arrays")
    _check(int(np.count_nonzero(is_quote)) // 2, MAX_STRINGS, "strings")
    _check(int(np.count_nonzero(outside == ord(","))), MAX_COMMAS, "commas between values")


def _check(count: int, limit: int, name: str) -> None:
    if count > limit:
        raise bad_request(None, f"the body has {count:,} {name}, and the limit is {limit:,}; send fewer items")
