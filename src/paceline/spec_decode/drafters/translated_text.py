"""One request as a draft model with another tokenizer sees it. The local drafter and the draft service both use it."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paceline.sampling.grammar import Grammar
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.translation import Translation

_MAX_TAIL_TOKENS = 8
_WORD_START = re.compile(rb" \S")  # No later text changes the tokens before one.


class TranslatedText:
    """A request's text in both models' tokens.

    New text may change how the last word is cut. Only that word, the *tail*, is tokenized again, so the cost of a round
    does not grow with the context.
    """

    def __init__(self, translation: Translation, target_tokens: list[int], prompt_length: int) -> None:
        """Translates the prompt. `target_tokens` belong to the caller, who may append to them."""
        self._translation = translation
        self._translator = translator = translation.to_draft
        self._target_tokens = target_tokens
        self._num_translated = prompt_length
        # A model needs a token to continue from, even if none of the prompt can be translated.
        self.tokens = translator.dest.encode(translator.prompt_text(target_tokens[:prompt_length])) or [0]
        self.tail_start = 1
        self._shorten_tail()
        self._after_prompt = prompt_length, self.tail_start, self.tokens[self.tail_start :]
        self._sampler: RequestSampler | None = None

    def extend(self) -> int:
        """Translates the target's new tokens. Returns how many of the draft model's have stayed as they were."""
        new_tokens, self._num_translated = self._target_tokens[self._num_translated :], len(self._target_tokens)
        if self._sampler:
            self._sampler.commit(self._translator.counterparts(new_tokens))
        return self._replace_tail(self.tokens[self.tail_start :], new_tokens)

    def restart(self) -> int:
        """Translates the output again, since a cut in it may fall inside a token. Returns what `extend` does."""
        prompt_length, self.tail_start, tail = self._after_prompt
        self._sampler, self._num_translated = None, len(self._target_tokens)
        return self._replace_tail(tail, self._target_tokens[prompt_length:])

    def sampler(self, original: RequestSampler) -> RequestSampler:
        """Returns a sampler that gives each token the noise, the bias and the penalties of its counterpart.

        `extend` commits one token for each of the target's, so that the two are at the same position.
        """
        counterparts, size = self._translator.counterparts, self._translator.dest.size
        if self._sampler is None:
            bias = original.params.logit_bias or {}
            self._sampler = RequestSampler(
                replace(original.params, logit_bias=dict(zip(counterparts(list(bias)), bias.values(), strict=True))),
                original.seed,
                counterparts(self._target_tokens[: original.prompt_length]),
                self._translator.dest.end_tokens if original.end_tokens else set(),
                size,
                original.grammar and _TranslatedGrammar(original.grammar, self._translation),
            )
            self._sampler.noise_ids = self._translation.noise_ids
            self._sampler.commit(counterparts(self._target_tokens[original.prompt_length : self._num_translated]))
        return self._sampler

    def _replace_tail(self, tail: Sequence[int], target_tokens: Sequence[int]) -> int:
        vocabulary, start = self._translator.dest, self.tail_start
        text = b"".join([vocabulary.pieces[token] for token in tail]) + self._translator.text(target_tokens)
        old, new = self.tokens[start:], vocabulary.encode(text)
        self.tokens[start:] = new
        self._shorten_tail()
        changes = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
        return start + next(changes, min(len(old), len(new)))

    def _shorten_tail(self) -> None:
        pieces, first = self._translator.dest.pieces, max(self.tail_start, len(self.tokens) - _MAX_TAIL_TOKENS)
        starts = (index for index in range(first, len(self.tokens)) if _WORD_START.match(pieces[self.tokens[index]]))
        self.tail_start = max(starts, default=first)


class _TranslatedGrammar(Grammar):
    """A view of the target's grammar in the draft model's tokens. It errs towards allowing a token."""

    def __init__(self, original: Grammar, translation: Translation) -> None:
        self._original = original
        self._to_draft, self._to_target, _ = translation

    def commit(self, token: int) -> None:
        """Does nothing, since the target advances the original."""

    def mask(self, path: Sequence[int]) -> bytes:
        """Allows each token that begins with an allowed token of the target's, and the first token of each of those."""
        target, draft = self._to_target.dest, self._to_draft.dest
        mask = self._original.mask(target.encode(self._to_target.text(path)))
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=target.size, bitorder="little").astype(bool)
        if not allowed.any():  # The path may end inside a token that the grammar forces.
            return b"\xff" * -(-draft.size // 8)
        translated = np.append(np.append(allowed, False)[self._to_target.first_tokens], False)
        translated[self._to_draft.first_tokens[allowed]] = True
        return np.packbits(translated[:-1], bitorder="little").tobytes()
