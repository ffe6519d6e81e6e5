"""Tells a remote drafter whether it has the target's tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fingerprint:
    """A summary of a vocabulary that is small enough to send to a remote drafter."""

    digest: str  # the SHA-256 of the vocabulary without the added tokens
    added_tokens: dict[int, str]  # Only a drafter of an earlier release compares these.
