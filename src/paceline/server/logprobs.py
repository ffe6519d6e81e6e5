"""Formats logprobs as OpenAI's two endpoints do, and prompt logprobs as vLLM does."""

import codecs
from collections.abc import Collection, Sequence
from typing import Any

from paceline.engine.outputs import RequestOutput
from paceline.sampling.grammar import ByteVocabulary
from paceline.sampling.logprobs import TokenLogprob

_MIN_LOGPROB = -9999.0  # JSON has no infinity, so lower values are clamped to this.


class LogprobFormatter:
    """Converts the engine's logprobs to the JSON of a response."""

    def __init__(self, vocabulary: ByteVocabulary, skipped_token_ids: Collection[int]) -> None:
        """The tokens in `skipped_token_ids` add nothing to the generated text."""
        self._vocabulary = vocabulary
        self._skipped_token_ids = skipped_token_ids

    def token_name(self, token: int) -> str:
        """Returns a token's text. Bytes of an incomplete character are escaped, so different tokens stay distinct."""
        return self._vocabulary.token_bytes(token).decode(errors="backslashreplace")

    def text_bytes(self, output: RequestOutput) -> list[bytes]:
        """Returns the bytes that each of the output's tokens adds to the text. A stop token adds none."""
        pieces = [
            b"" if token in self._skipped_token_ids else self._vocabulary.token_bytes(token)
            for token in output.token_ids
        ]
        return [*pieces[:-1], b""] if isinstance(output.stop_reason, int) else pieces

    def for_chat(self, output: RequestOutput) -> dict[str, Any]:
        """Returns the `logprobs` field of a chat choice."""

        def entry(token: int, logprob: float, piece: bytes | None = None) -> dict[str, Any]:
            piece = self._vocabulary.token_bytes(token) if piece is None else piece
            return {"token": self.token_name(token), "logprob": _finite(logprob), "bytes": list(piece)}

        content = [
            entry(sampled.token_id, sampled.logprob, piece)
            | {"top_logprobs": [entry(*alternative) for alternative in sampled.top.items()]}
            for sampled, piece in zip(output.logprobs or (), self.text_bytes(output), strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], logprobs: Sequence[TokenLogprob | None], offsets: list[int], num_top_logprobs: int
    ) -> dict[str, Any]:
        """Returns the `logprobs` field of a completion choice."""
        return {
            "tokens": [self.token_name(token) for token in tokens],
            "token_logprobs": [token_logprob and _finite(token_logprob.logprob) for token_logprob in logprobs],
            "top_logprobs": [
                token_logprob and self._top_logprobs_by_name(token_logprob, num_top_logprobs)
                for token_logprob in logprobs
            ],
            "text_offset": offsets,
        }

    def for_prompt(self, logprobs: Sequence[TokenLogprob], num_top_logprobs: int) -> list[dict[int, Any] | None]:
        """Returns vLLM's `prompt_logprobs` field. Its first entry is None, since nothing predicts the first token."""

        def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
            return {"logprob": _finite(logprob), "rank": rank, "decoded_token": self.token_name(token)}

        positions: list[dict[int, Any] | None] = [None]
        for token_logprob in logprobs:
            ranked = enumerate(list(token_logprob.top.items())[:num_top_logprobs], 1)
            prompt_token = {
                token_logprob.token_id: entry(token_logprob.token_id, token_logprob.logprob, token_logprob.rank)
            }
            positions.append(prompt_token | {token: entry(token, logprob, rank) for rank, (token, logprob) in ranked})
        return positions

    def prompt_offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """Returns each token's character offset in `text`. The tokenizer may have added a token or a space to it."""
        encoded = text.encode()
        num_bytes_matched = 0
        offsets = TextOffsets(0)
        starts = []
        for token in tokens:
            piece = self._vocabulary.token_bytes(token)
            piece = next(
                part for part in (piece, piece.removeprefix(b" "), b"") if encoded.startswith(part, num_bytes_matched)
            )
            starts.append(offsets.advance(piece))
            num_bytes_matched += len(piece)
        return starts

    def _top_logprobs_by_name(self, token_logprob: TokenLogprob, num_top_logprobs: int) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in [
            *list(token_logprob.top.items())[:num_top_logprobs],
            (token_logprob.token_id, token_logprob.logprob),
        ]:
            # If two tokens have the same name, the likelier one is kept.
            named.setdefault(self.token_name(token), _finite(logprob))
        return named


class TextOffsets:
    """Tracks the character offset in a stream of tokens, any of which may end in the middle of a character."""

    def __init__(self, start: int) -> None:
        self._num_characters = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, piece: bytes) -> int:
        """Consumes a token's bytes, and returns the offset at which they begin."""
        start = self._num_characters
        self._num_characters += len(self._decoder.decode(piece))
        return start


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
