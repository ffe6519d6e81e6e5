"""Logprobs in the shapes of OpenAI's two endpoints, and in vLLM's for prompts."""

import codecs
from collections.abc import Collection, Sequence
from typing import Any

from paceline.engine.outputs import RequestOutput
from paceline.sampling.grammar import ByteVocabulary
from paceline.sampling.logprobs import TokenLogprob

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class LogprobWriter:
    def __init__(self, vocabulary: ByteVocabulary, skipped: Collection[int]) -> None:
        """`skipped` tokens add nothing to an answer's text."""
        self._vocabulary = vocabulary
        self._skipped = skipped

    def name(self, token: int) -> str:
        """Part of a character is escaped, which keeps different tokens apart."""
        return self._vocabulary.token_bytes(token).decode(errors="backslashreplace")

    def text_bytes(self, update: RequestOutput) -> list[bytes]:
        """What each of the update's tokens adds to the text."""
        pieces = [b"" if token in self._skipped else self._vocabulary.token_bytes(token) for token in update.token_ids]
        return [*pieces[:-1], b""] if isinstance(update.stop_reason, int) else pieces

    def for_chat(self, update: RequestOutput) -> dict[str, Any]:
        def entry(token: int, logprob: float, piece: bytes | None = None) -> dict[str, Any]:
            piece = self._vocabulary.token_bytes(token) if piece is None else piece
            return {"token": self.name(token), "logprob": _finite(logprob), "bytes": list(piece)}

        content = [
            entry(one.token_id, one.logprob, piece) | {"top_logprobs": [entry(*other) for other in one.top.items()]}
            for one, piece in zip(update.logprobs or (), self.text_bytes(update), strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], scores: Sequence[TokenLogprob | None], offsets: list[int], alternatives: int
    ) -> dict[str, Any]:
        return {
            "tokens": [self.name(token) for token in tokens],
            "token_logprobs": [score and _finite(score.logprob) for score in scores],
            "top_logprobs": [score and self._by_name(score, alternatives) for score in scores],
            "text_offset": offsets,
        }

    def for_prompt(self, scores: Sequence[TokenLogprob], alternatives: int) -> list[dict[int, Any] | None]:
        def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
            return {"logprob": _finite(logprob), "rank": rank, "decoded_token": self.name(token)}

        rows: list[dict[int, Any] | None] = [None]
        for score in scores:
            best = enumerate(list(score.top.items())[:alternatives], 1)
            own = {score.token_id: entry(score.token_id, score.logprob, score.rank)}
            rows.append(own | {token: entry(token, logprob, rank) for rank, (token, logprob) in best})
        return rows

    def prompt_offsets(self, tokens: Sequence[int], text: str) -> list[int]:
        """Where each token begins. The tokenizer may have added a token or a space that the text lacks."""
        encoded, read, offsets = text.encode(), 0, Offsets(0)
        found = []
        for token in tokens:
            piece = self._vocabulary.token_bytes(token)
            piece = next(part for part in (piece, piece.removeprefix(b" "), b"") if encoded.startswith(part, read))
            found.append(offsets.advance(piece))
            read += len(piece)
        return found

    def _by_name(self, score: TokenLogprob, alternatives: int) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, logprob in [*list(score.top.items())[:alternatives], (score.token_id, score.logprob)]:
            named.setdefault(self.name(token), _finite(logprob))  # of two that read alike, the better stays
        return named


class Offsets:
    """Counts characters, though a token may end in the middle of one."""

    def __init__(self, start: int) -> None:
        self._count = start
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, piece: bytes) -> int:
        """Where `piece` begins."""
        start = self._count
        self._count += len(self._decoder.decode(piece))
        return start


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB
