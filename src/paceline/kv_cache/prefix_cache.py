"""Finds a full page by the tokens in it and before it."""

import hashlib
from array import array
from collections.abc import Sequence


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Cryptographic, since a collision would show one user another's context."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class PrefixIndex:
    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._digests

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def add(self, digest: bytes, page: int) -> None:
        """The first page with these tokens stays the one that is found."""
        if self._pages.setdefault(digest, page) == page:
            self._digests[page] = digest

    def forget(self, page: int) -> None:
        if page in self._digests:
            del self._pages[self._digests.pop(page)]
