"""Whether two tokenizers read ids alike. One may have tokens that the other lacks."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Fingerprint:
    digest: str  # of the vocabulary without the added tokens
    added_tokens: dict[int, str]

    def difference_from(self, other: "Fingerprint") -> str | None:
        if self.digest != other.digest:
            return "their vocabularies are not the same"
        return first_difference(self.added_tokens, other.added_tokens)


def first_difference(tokens: Mapping[int, str], others: Mapping[int, str]) -> str | None:
    for token_id in sorted(tokens.keys() & others.keys()):
        if tokens[token_id] != others[token_id]:
            return f"token {token_id} is {tokens[token_id]!r}, not {others[token_id]!r}"
    return None
