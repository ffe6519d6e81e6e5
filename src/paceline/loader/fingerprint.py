"""Checks that two tokenizers map ids to the same tokens, as a target and its drafter must."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Fingerprint:
    """A summary of a vocabulary that is small enough to send to a remote drafter."""

    digest: str  # the SHA-256 of the vocabulary without the added tokens
    added_tokens: dict[int, str]  # Only a drafter of an earlier release compares these.


def first_difference(tokens: Mapping[int, str], others: Mapping[int, str]) -> str | None:
    """Describes the lowest id that both vocabularies have and map to different tokens, if there is one."""
    for token_id in sorted(tokens.keys() & others.keys()):
        if tokens[token_id] != others[token_id]:
            return f"token {token_id} is {tokens[token_id]!r}, not {others[token_id]!r}"
    return None
