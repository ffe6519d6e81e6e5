"""Keeps what clients write from becoming a control token, such as <|im_start|>, in a prompt that has markup."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import TypeVar, cast

import tokenizers

# A Unicode noncharacter. Put inside a control token's text, it keeps the tokenizer from recognizing that token.
BREAK = "\ufdd0"
# Added tokens of these shapes are markup, even where they are not special and the template does not name them.
_MARKUP = re.compile(r"<[|\uff5c].+>|</?(think|tool_\w+)>")
# The templates of SmolLM3 and Nemotron delete these from a message, which joins the text on either side.
_THINKING_SWITCH = re.compile("/(no_)?think")
# Templates look these up, so they must stay as they are.
_TEMPLATE_KEYS = {"role", "content", "type", "function", "name", "description", "parameters", "arguments", "text"}
_Json = TypeVar("_Json")


class ControlTokens:
    """The special tokens, and the other added ones that are markup, such as <tool_call>."""

    def __init__(self, backend: tokenizers.Tokenizer, template: str, marker_ids: Collection[int]) -> None:
        """`marker_ids` are those of further added tokens that are known to be markup."""
        self._backend = backend
        self._texts = {
            text
            for token_id, token in backend.get_added_tokens_decoder().items()
            if len(text := token.content) > 1
            and (
                token.special
                or token_id in marker_ids
                or _MARKUP.fullmatch(text)
                or (text.strip() and text in template)
            )
        }
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._texts))) or "(?!)")
        self._beginnings = {text[:end] for text in self._texts for end in range(1, len(text))}
        self._max_length = max(map(len, self._texts), default=0)
        self._breaking_starts = {ord(text[0]): text[0] + BREAK for text in self._texts if text[0] in "<["}

    @cached_property
    def escaping_backend(self) -> tokenizers.Tokenizer:
        """A copy that removes each BREAK after it has looked for added tokens, so that the text is tokenized whole."""
        state = json.loads(self._backend.to_str())
        for token in state["added_tokens"]:
            token["normalized"] &= token["content"] not in self._texts
        steps = [{"type": "Replace", "pattern": {"String": BREAK}, "content": ""}, state["normalizer"]]
        state["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        return tokenizers.Tokenizer.from_str(json.dumps(state))

    def escape(self, value: _Json) -> _Json:
        """Breaks the control tokens in a text, or throughout some JSON."""
        if isinstance(value, str):
            return cast(_Json, self._escape_text(value))
        if isinstance(value, Mapping):
            return cast(_Json, {self._escape_key(key): self.escape(member) for key, member in value.items()})
        return cast(_Json, list(map(self.escape, value))) if isinstance(value, list | tuple) else value

    def _escape_text(self, text: str) -> str:
        text = self._pattern.sub(lambda found: BREAK.join(found[0]), text)
        if "think" in text and _THINKING_SWITCH.search(text):
            return text.translate(self._breaking_starts)
        # A template may put two fields side by side, so none may end with the beginning of a token.
        end = len(text.rstrip())
        for start in reversed(range(max(0, end - self._max_length), end)):
            if text[start:end] in self._beginnings and not text[start].isalnum():
                return f"{text[: start + 1]}{BREAK}{text[start + 1 :]}"
        return text

    def _escape_key(self, key: object) -> object:
        """Qwen3-Coder's template writes a schema's keys as tags, which would make a token of the key "|im_end|"."""
        if not isinstance(key, str) or key in _TEMPLATE_KEYS:
            return key
        is_tag = self._pattern.search(f"<{key}></{key}>")
        return f"{BREAK}{self._escape_text(key)}{BREAK}" if is_tag else self._escape_text(key)
