"""Structured output through llguidance: masks of the tokens that may follow the output, or a draft after it."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from paceline.errors import OptionError, first_line

if TYPE_CHECKING:  # llguidance is imported where it is used, so that `make gpu-check` runs without it
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    from paceline.loader.tokenizer import Tokenizer

# Whitespace in JSON is allowed but bounded. Forbidding it forces a model onto unfamiliar tokens. Without a bound, a
# confused model writes nothing but whitespace.
_INDENTED = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# The compiler recurses along $ref chains, at about 4 kB a level, and an overflow would end the process.
_COMPILER_STACK_BYTES = 2**30
_stack_size_lock = threading.Lock()
_MAX_CACHED_GRAMMARS = 16
_MAX_ERROR_CHARACTERS = 300
_MAX_FURTHER_STEP_ITEMS = 2_000_000
UNSATISFIABLE = "no JSON value fits it"
# Clearer messages for the llguidance errors that contain these words.
_CLEARER_ERRORS = {
    "coerce_one_of": "oneOf has overlapping members; use anyOf",
    "NoExtension": UNSATISFIABLE,
    "schema too large": "it is too large once its allOf and unions are merged; make it smaller",
}


def json_rule(schema: Mapping[str, Any], *, one_line: bool = False, lenient: bool = False) -> str:
    """Returns the body of a Lark rule that matches JSON of this schema.

    If `lenient`, keywords that cannot be enforced are ignored instead of refused.
    """
    options = (_ONE_LINE if one_line else _INDENTED) | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps({**schema, 'x-guidance': options}, ensure_ascii=False)}"


class Grammar:
    """Tracks one request's output through a compiled grammar, and says which tokens may come next.

    A `path` is a run of draft tokens after the committed ones. A mask has one bit for each token of the vocabulary.
    Masks are cached by path, so that the target reuses those that were computed for the drafter.
    """

    def __init__(self, lark: str, matcher: LLMatcher, end_tokens: Collection[int], vocab_size: int) -> None:
        self.lark = lark
        self.error: str | None = None  # why the last empty mask was empty
        self._initial_matcher = matcher  # never advanced, so that all requests with this grammar can share it
        self._end_tokens = end_tokens
        self._empty_mask = bytes(-(-vocab_size // 8))
        self._matcher: LLMatcher | None = None  # copied from the initial matcher on first use
        self._committed: list[int] = []
        self._matcher_path: tuple[int, ...] = ()  # the tokens that the matcher has consumed beyond the committed ones
        self._masks: dict[tuple[int, ...], bytes] = {}

    def allows(self, path: Sequence[int]) -> bool:
        """Whether `path` may follow the committed tokens."""
        byte, bit = divmod(path[-1], 8)
        return bool(self.mask(path[:-1])[byte] >> bit & 1)

    def mask(self, path: Sequence[int]) -> bytes:
        """Returns the mask of the tokens that may follow `path`. It is empty if the path is invalid or has ended."""
        key = tuple(path)
        if key not in self._masks:
            can_continue = not key or (key[-1] not in self._end_tokens and self.allows(key))
            self._masks[key] = self._compute_mask(key) if can_continue else self._empty_mask
        return self._masks[key]

    def commit(self, token: int) -> None:
        """Advances past an output token, and keeps the cached masks of the paths that begin with it."""
        if token in self._end_tokens:
            return
        if self._matcher_path[:1] != (token,):
            self._move_matcher_to((token,))
        self._committed.append(token)
        self._matcher_path = self._matcher_path[1:]
        self._masks = {path[1:]: mask for path, mask in self._masks.items() if path[:1] == (token,)}

    def take_back(self, tokens: Sequence[int]) -> None:
        """Undoes the `commit` of the last tokens, which these are. They become a path again."""
        path = tuple(token for token in tokens if token not in self._end_tokens)
        del self._committed[len(self._committed) - len(path) :]
        self._matcher_path = path + self._matcher_path if self._matcher else ()
        self._masks = {}

    def _compute_mask(self, path: tuple[int, ...]) -> bytes:
        matcher = self._move_matcher_to(path)
        mask = matcher.compute_bitmask()
        if not matcher.is_error():
            return mask
        self.error = _summarize_error(matcher.get_error())
        # A matcher never leaves its error state. This path may be only a draft, so the next call builds a new matcher.
        self._matcher = None
        self._matcher_path = ()
        return self._empty_mask

    def _move_matcher_to(self, path: tuple[int, ...]) -> LLMatcher:
        """Rolls the matcher back to where its path and `path` part, and then consumes the rest of `path`."""
        if self._matcher is None:
            self._matcher = self._initial_matcher.deep_copy()
            self._matcher.consume_tokens(self._committed)
        num_shared = 0
        max_shared = min(len(path), len(self._matcher_path))
        while num_shared < max_shared and path[num_shared] == self._matcher_path[num_shared]:
            num_shared += 1
        if num_shared < len(self._matcher_path):
            self._matcher.rollback(len(self._matcher_path) - num_shared)
        if num_shared < len(path):
            self._matcher.consume_tokens(list(path[num_shared:]))
        self._matcher_path = path
        return self._matcher


class ByteVocabulary:
    """Gives the bytes of a model's tokens, and compiles grammars over them.

    llguidance's index of the tokens is built on first use, which takes about a second.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = max(vocab_size, max(tokenizer.vocabulary) + 1)
        self._end_tokens = sorted(token for token in end_tokens if token < vocab_size)
        self._cached_matcher = lru_cache(_MAX_CACHED_GRAMMARS)(self._new_matcher)

    @cached_property
    def _llguidance_tokenizer(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        try:
            return LLTokenizer(self._tokenizer.serialize(), self._vocab_size, self._end_tokens or None)
        except ValueError as error:
            raise OptionError(f"this model's tokens cannot be read as bytes ({first_line(error)})") from error

    def token_bytes(self, token: int) -> bytes:
        return self._llguidance_tokenizer.decode_bytes([token])

    def reserved_token(self, text: str) -> int | None:
        """Returns the id of `text` if it is a single special token, which a string in a grammar never matches."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return tokens[0] if len(tokens) == 1 and self._llguidance_tokenizer.is_special_token(tokens[0]) else None

    def literal(self, text: str) -> str:
        """Returns the Lark expression that matches `text`: a token id if it is a special token, or else a string."""
        return json.dumps(text) if (token := self.reserved_token(text)) is None else f"<[{token}]>"

    def compile(self, lark: str, field: str) -> Grammar:
        """Compiles a grammar in Lark syntax. It came from the option `field`."""
        if not self._end_tokens:
            raise OptionError(f"{field} needs a model with an end token", field)
        matcher = self._cached_matcher(lark)
        if matcher.is_error():
            raise OptionError(f"{field} cannot be enforced: {_summarize_error(matcher.get_error())}", field)
        return Grammar(lark, matcher, self._end_tokens, self._vocab_size)

    def warm_up(self) -> None:
        """Builds the index, which holds the GIL. Starts the compiler's thread while no other can get its stack size."""
        self.token_bytes(0)
        _compiler_thread()

    def _new_matcher(self, lark: str) -> LLMatcher:
        from llguidance import LLMatcher

        limits = _limits(lark)
        # llguidance tokenizes the text that a grammar forces. Text that spells an added token would become that token.
        if any(text in lark for text in self._tokenizer.added_tokens):
            lark = '%llguidance {"no_forcing": true}\n' + lark
        matcher = (
            _compiler_thread().submit(LLMatcher, self._llguidance_tokenizer, lark, log_level=0, limits=limits).result()
        )
        matcher.compute_bitmask()
        return matcher


def grammar_error(lark: str) -> str:
    """Says why a grammar cannot be compiled, or is empty. It needs no vocabulary, and is quicker than compiling."""
    from llguidance import LLMatcher

    error = _compiler_thread().submit(LLMatcher.validate_grammar, lark, limits=_limits(lark)).result()
    return error and _summarize_error(error)


def _limits(lark: str) -> LLParserLimits:
    """llguidance's limits end an output in its middle, and its defaults are too low for a schema within ours.

    So they grow with the grammar. They still bound what an ambiguous one can cost each step of the engine.
    """
    from llguidance import LLParserLimits

    usual, size = LLParserLimits(), len(lark)
    return LLParserLimits(
        max_items_in_row=usual.max_items_in_row + size,
        step_max_items=usual.step_max_items + min(100 * size, _MAX_FURTHER_STEP_ITEMS),
        initial_lexer_fuel=usual.initial_lexer_fuel + 20 * size,
        step_lexer_fuel=usual.step_lexer_fuel + 4 * size,
        max_grammar_size=usual.max_grammar_size + size,
        verbose_errors=False,  # They quote the output.
    )


@cache
def _compiler_thread() -> ThreadPoolExecutor:
    """One thread compiles every grammar, since its stack takes so much of the address space."""
    executor = ThreadPoolExecutor(1, "paceline-grammars")
    with _stack_size_lock:  # the stack size is a setting of the whole process
        previous_size = threading.stack_size(_COMPILER_STACK_BYTES)
        try:
            executor.submit(int)  # An executor starts its thread with its first task.
        finally:
            threading.stack_size(previous_size)
    return executor


def _summarize_error(error: str) -> str:
    """Reduces one of llguidance's errors, which span several lines, to one line that names the cause."""
    first, *later = re.sub(r"^at \d+\(\d+\): ", "", error.strip()).split("\n")
    cause = " ".join([first, *(line.removeprefix("error: ") for line in later if line.startswith("error: "))])
    cause = cause.replace("Unsatisfiable schema", UNSATISFIABLE)
    return next((message for word, message in _CLEARER_ERRORS.items() if word in cause), cause[:_MAX_ERROR_CHARACTERS])
