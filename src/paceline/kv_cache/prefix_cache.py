"""The prefix cache's index, which finds a full page by a hash of its tokens and all the tokens before them."""

import hashlib
from array import array
from collections.abc import Sequence


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Hashes a page's tokens with the digest of the page before it.

    The hash is cryptographic, because a collision would show one user another's context.
    """
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class PrefixIndex:
    """Maps digests to pages and back."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._digests

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def add(self, digest: bytes, page: int) -> bool:
        """Returns whether the digest is new. If it is not, the page that has it stays in the index."""
        if is_new := digest not in self._pages:
            self._pages[digest], self._digests[page] = page, digest
        return is_new

    def forget(self, page: int) -> None:
        if page in self._digests:
            del self._pages[self._digests.pop(page)]
