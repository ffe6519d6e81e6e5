"""Carries text and token trees from one tokenizer to another, by way of their bytes.

A translation is allowed to be wrong, since the target verifies every draft. It only has to be right often.
"""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from paceline.backends.resident import ResidentArray
from paceline.backends.rounds.tree import Bools, Node, Source, TreeBatch
from paceline.backends.segments import ROOT, Ints, ints
from paceline.errors import OptionError
from paceline.loader.tokenizer import Tokenizer

_PLACEHOLDER = "\ue000"  # the content of each message of a probe; a private-use character, which no template has
_MODEL_SOURCES = Source.MODEL, Source.RUNNER_UP
_MIN_PROB = 1e-9
DRAFT_TOKENS_PER_TOKEN = 3  # A target's token is assumed to take at most this many, as a group of three digits does.


class TokenizerData(NamedTuple):
    """All that a translation needs to know of one model. A target sends this to a remote drafter."""

    json: str  # in the format of tokenizer.json
    num_ids: int  # The tokenizer's ids are below this.
    vocab_size: int  # The model's, which may be more or less.
    end_tokens: Collection[int]
    special_tokens: Collection[int]
    # The text that the chat template puts between two messages, by their roles. The first message follows the role "".
    chat_frames: dict[tuple[str, str], bytes]

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> Self:
        num_ids, special_tokens = max(tokenizer.vocabulary) + 1, sorted(tokenizer.special_token_ids)
        return cls(
            tokenizer.serialize(), num_ids, vocab_size, sorted(end_tokens), special_tokens, _chat_frames(tokenizer)
        )


class Vocabulary:
    """The bytes of a model's tokens. It raises ValueError if they cannot be read, as with WordPiece."""

    def __init__(self, data: TokenizerData) -> None:
        from llguidance import LLTokenizer  # Imported here, so that `make gpu-check` runs without it.

        self.size = min(data.num_ids, data.vocab_size)
        self.end_tokens = {token for token in data.end_tokens if token < self.size}
        self.special_tokens = {token for token in data.special_tokens if token < self.size} | self.end_tokens
        self.chat_frames = data.chat_frames
        with _PanicsAsValueErrors():
            self._tokenizer = LLTokenizer(data.json, data.num_ids, slices=[])
            self.pieces = [self._tokenizer.decode_bytes([token]) for token in range(self.size)]
        # SentencePiece has a byte token and a later, ordinary one for the same character. Text uses the later one.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}

    @cached_property
    def end_of_turn(self) -> bytes:
        """The end token that follows an answer. A model may have others, for plain text or for tool calls."""
        after_answer = self.chat_frames.get(("assistant", "user"), b"")
        ends = [self.pieces[token] for token in sorted(self.end_tokens)]
        return next((end for end in ends if end in after_answer), ends[0] if ends else b"")

    def encode(self, text: bytes) -> list[int]:
        """Tokenizes a part from the middle of a text: it adds no prefix space, and may begin or end in a character."""
        with suppress(ValueError), _PanicsAsValueErrors():
            return [token for token in self._tokenizer.tokenize_bytes(text) if token < self.size]
        return []  # This tokenizer cannot represent the text.

    def first_token(self, text: bytes) -> int:
        """Returns the longest token that `text` begins with, or `size` if there is none."""
        while text and text not in self.ids:
            text = text[:-1]
        return self.ids.get(text, self.size)


class Translator:
    """Translates in one direction. An id of `dest.size` stands for no token."""

    def __init__(self, source: Vocabulary, dest: Vocabulary) -> None:
        self.source, self.dest = source, dest
        self._pieces = list(source.pieces)
        self._prompt_edits = {}
        for token in source.special_tokens:
            piece = source.pieces[token]
            if token in source.end_tokens:
                self._pieces[token] = dest.end_of_turn
            elif dest.ids.get(piece) not in dest.special_tokens:
                self._pieces[token] = b""
            if piece:
                self._prompt_edits[piece] = self._pieces[token]
        special_pieces = list(self._prompt_edits)
        for roles, frame in source.chat_frames.items():
            # A frame with no special token, such as a blank line, could as well be part of a message.
            if roles in dest.chat_frames and any(piece in frame for piece in special_pieces):
                self._prompt_edits[frame] = dest.chat_frames[roles]
        longest_first = sorted(self._prompt_edits, key=len, reverse=True)
        self._prompt_pattern = re.compile(b"|".join(map(re.escape, longest_first)) or b"(?!)")
        self._counterparts = [dest.ids.get(piece, dest.size) for piece in self._pieces]

    @cached_property
    def first_tokens(self) -> Ints:
        """For each source token, the longest token of `dest` that it begins with."""
        return ints(list(map(self.dest.first_token, self._pieces)))

    def counterparts(self, tokens: Sequence[int]) -> list[int]:
        """Returns for each token the one with the same bytes."""
        return [self._counterparts[token] if token < self.source.size else self.dest.size for token in tokens]

    def text(self, tokens: Sequence[int]) -> bytes:
        """An end token becomes the end of a turn. Any other special token that `dest` lacks is left out."""
        return _joined(self._pieces, tokens)

    def prompt_text(self, tokens: Sequence[int]) -> bytes:
        """Also puts a conversation into the chat template of `dest`."""
        text = _joined(self.source.pieces, tokens)
        return self._prompt_pattern.sub(lambda match: self._prompt_edits[match[0]], text)

    def trees(self, trees: TreeBatch, is_wanted: Bools) -> TreeBatch:
        """Translates the wanted nodes whose parents are wanted too."""
        if not trees.width:
            return trees
        kept = trees.pruned(trees.along_paths(is_wanted & trees.is_node, np.logical_and))
        return TreeBatch.of([self._tree(kept.nodes(row)) for row in range(len(kept))])

    def _tree(self, nodes: Sequence[Node]) -> list[Node]:
        """Tokenizes the text of each path, and merges the results into a tree.

        A longer text may be cut differently, as when two digits become one token. So each path counts with the
        probability that the text follows it and none of its children, and a new node adds up the paths through it.
        """
        texts, probs, end_probs = {ROOT: b""}, {ROOT: 1.0}, {ROOT: 1.0}
        for index, node in enumerate(nodes):
            if node.parent in texts and (piece := self.text([node.token])):
                texts[index] = texts[node.parent] + piece
                probs[index] = end_probs[index] = probs[node.parent] * node.confidence
                end_probs[node.parent] -= probs[index]

        places: dict[tuple[int, int], int] = {}  # by parent and token
        sources: list[Source] = []
        new_probs = {ROOT: 1.0}
        for index, text in texts.items():
            place = ROOT
            for token in self.dest.encode(text):
                place = places.setdefault((place, token), len(places))
                if place == len(sources):
                    sources.append(nodes[index].source)
                new_probs[place] = new_probs.get(place, 0.0) + max(end_probs[index], _MIN_PROB)

        first_choices = {parent: place for (parent, _), place in sorted(places.items(), key=lambda x: new_probs[x[1]])}
        translated = []
        for (parent, token), place in places.items():
            source = sources[place]
            if source in _MODEL_SOURCES:
                source = Source.MODEL if first_choices[parent] == place else Source.RUNNER_UP
            translated.append(Node(token, parent, source, min(new_probs[place] / new_probs[parent], 1.0)))
        return translated


class Translation(NamedTuple):
    """Both directions between a target and its draft model."""

    to_draft: Translator
    to_target: Translator
    noise_ids: ResidentArray  # as in `SamplerState`

    @classmethod
    def between(cls, target: Vocabulary, draft: Vocabulary) -> Self:
        to_target = Translator(draft, target)
        return cls(Translator(target, draft), to_target, ResidentArray(to_target.first_tokens.astype(np.int32)))


class _PanicsAsValueErrors:
    """A panic in Rust arrives as a BaseException whose class cannot be imported. It must not end the engine."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        if kind and kind.__name__ == "PanicException":
            raise ValueError(str(error)) from None


def _joined(pieces: Sequence[bytes], tokens: Sequence[int]) -> bytes:
    """An embedding may have more rows than its tokenizer has tokens. Those have no text."""
    size = len(pieces)
    return b"".join([pieces[token] for token in tokens if token < size])


def _chat_frames(tokenizer: Tokenizer) -> dict[tuple[str, str], bytes]:
    """The frames of a system message come first, so that another frame which is written alike prevails."""
    frames: dict[tuple[str, str], bytes] = {}
    for roles in ("system", "user"), ("user", "assistant", "user"):
        with suppress(OptionError):  # The model may have no template, or one that refuses a system message.
            messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
            parts = tokenizer.render_chat(messages).split(_PLACEHOLDER)
            if len(parts) == len(roles) + 1:
                frames |= dict(zip(zip(("", *roles), roles, strict=False), map(str.encode, parts), strict=False))
    return frames
