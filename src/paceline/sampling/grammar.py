"""Structured output through llguidance: which tokens may follow the answer so far, or any draft of its future."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

from paceline.errors import OptionError, first_line

if TYPE_CHECKING:  # llguidance is imported where it is used, so that `make gpu-check` runs without it
    from llguidance import LLMatcher, LLTokenizer

    from paceline.loader.tokenizer import Tokenizer

# With none, a model is pushed off the tokens that it knows; with any amount, one that is lost writes nothing else.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The compiler recurses along $ref chains, at about 4 kB a level, and an overflow would end the process.
_COMPILER_STACK_BYTES = 2**30
_stack_size_lock = threading.Lock()
_IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9]")  # look-around and back-references
_MAX_ERROR = 300
_PLAINER = {"coerce_one_of": "oneOf has overlapping members; use anyOf", "NoExtension": "no JSON value fits it"}


def json_rule(schema: Mapping[str, Any], *, one_line: bool = False, lenient: bool = False) -> str:
    """The body of a Lark rule. If `lenient`, keywords that cannot be enforced are passed over instead of refused."""
    options = (_ONE_LINE if one_line else _INDENTED) | {"lenient": lenient, "coerce_one_of": lenient}
    text = json.dumps({**schema, "x-guidance": options}, ensure_ascii=False)
    return "%json " + (
        json.dumps(json.loads(text, object_hook=_drop_irregular), ensure_ascii=False) if lenient else text
    )


def _drop_irregular(node: dict[str, Any]) -> dict[str, Any]:
    if isinstance(node.get("pattern"), str) and _IRREGULAR.search(node["pattern"]):
        del node["pattern"]
    return node


class Grammar:
    """One answer's place in a grammar. Masks have a bit for each token, and are shared by the drafter and target."""

    def __init__(self, matcher: LLMatcher, end_tokens: Collection[int], vocab_size: int) -> None:
        self.error: str | None = None  # why the last empty mask was empty
        self._start = matcher  # never changed, so that the choices of a request can share it
        self._end_tokens = end_tokens
        self._nothing = bytes(-(-vocab_size // 8))
        self._matcher: LLMatcher | None = None
        self._committed: list[int] = []
        self._ahead: tuple[int, ...] = ()  # what the matcher has read beyond the committed tokens
        self._masks: dict[tuple[int, ...], bytes] = {}

    def fresh(self) -> Grammar:
        return Grammar(self._start, self._end_tokens, 8 * len(self._nothing))

    def allows(self, path: Sequence[int]) -> bool:
        """Whether the committed tokens can go on with `path`."""
        return bool(self.mask(path[:-1])[path[-1] // 8] >> path[-1] % 8 & 1)

    def mask(self, path: Sequence[int]) -> bytes:
        """The tokens that may follow the committed ones and `path`."""
        key = tuple(path)
        if key not in self._masks:
            is_open = not key or (key[-1] not in self._end_tokens and self.allows(key))
            self._masks[key] = self._compute_mask(key) if is_open else self._nothing
        return self._masks[key]

    def commit(self, token: int) -> None:
        if token in self._end_tokens:
            return
        if self._ahead[:1] != (token,):
            self._walk_to((token,))
        self._committed.append(token)
        self._ahead = self._ahead[1:]
        self._masks = {path[1:]: mask for path, mask in self._masks.items() if path[:1] == (token,)}

    def _compute_mask(self, path: tuple[int, ...]) -> bytes:
        matcher = self._walk_to(path)
        mask = matcher.compute_bitmask()
        if not matcher.is_error():
            return mask
        # A matcher never leaves its error state, and this path may be only a draft.
        self.error, self._matcher, self._ahead = _short(matcher.get_error()), None, ()
        return self._nothing

    def _walk_to(self, path: tuple[int, ...]) -> LLMatcher:
        if self._matcher is None:
            self._matcher = self._start.deep_copy()
            self._matcher.consume_tokens(self._committed)
        shared = 0
        while shared < min(len(path), len(self._ahead)) and path[shared] == self._ahead[shared]:
            shared += 1
        if shared < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - shared)
        if shared < len(path):
            self._matcher.consume_tokens(list(path[shared:]))
        self._ahead = path
        return self._matcher


class ByteVocabulary:
    """A model's tokens as bytes, and grammars over them. Built on first use, which takes about a second."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = max(vocab_size, max(tokenizer.vocabulary) + 1)
        self._end_tokens = sorted(token for token in end_tokens if token < vocab_size)

    @cached_property
    def _tokens(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._tokenizer.serialize(), self._vocab_size, self._end_tokens or None)
        except ValueError as error:
            raise OptionError(f"this model's tokens cannot be read as bytes ({first_line(error)})") from error

    def token_bytes(self, token: int) -> bytes:
        return self._tokens.decode_bytes([token])

    def reserved_token(self, text: str) -> int | None:
        """The token that `text` is, if it is one that text in a grammar never matches."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return tokens[0] if len(tokens) == 1 and self._tokens.is_special_token(tokens[0]) else None

    def literal(self, text: str) -> str:
        """`text` in a Lark rule."""
        return json.dumps(text) if (token := self.reserved_token(text)) is None else f"<[{token}]>"

    def compile(self, lark: str, field: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)  # verbose errors quote the answer
        if not self._end_tokens:
            raise OptionError(f"{field} needs a model with an end token", field)
        # llguidance tokenizes the text that a grammar forces, and would turn this text into the token that it spells.
        if any(text in lark for text in self._tokenizer.added_tokens):
            lark = '%llguidance {"no_forcing": true}\n' + lark
        with ThreadPoolExecutor(1) as deep_thread:
            with _stack_size_lock:  # the setting is the whole process's
                usual = threading.stack_size(_COMPILER_STACK_BYTES)
                try:
                    compiling = deep_thread.submit(LLMatcher, self._tokens, lark, log_level=0, limits=limits)
                finally:
                    threading.stack_size(usual)
            matcher = compiling.result()
        matcher.compute_bitmask()
        if matcher.is_error():
            raise OptionError(f"{field} cannot be enforced: {_short(matcher.get_error())}", field)
        return Grammar(matcher, self._end_tokens, self._vocab_size)


def _short(error: str) -> str:
    first, *later = re.sub(r"^at \d+\(\d+\): ", "", error.strip()).split("\n")
    cause = " ".join([first, *(line.removeprefix("error: ") for line in later if line.startswith("error: "))])
    return next((plain for word, plain in _PLAINER.items() if word in cause), cause[:_MAX_ERROR])
