"""The user's own data: JSONL conversations or texts, and plain text."""

import hashlib
import json
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paceline.errors import FileError, OptionError
from paceline.loader.tokenizer import Tokenizer
from paceline.training.examples import THINKING_SHARE, Example
from paceline.utils.textfiles import read_json_lines, read_text

_ROLES = {"human": "user", "gpt": "assistant"}  # ShareGPT's
_PIECE_CHARACTERS = 2**19  # tokenized at a time
_ANSWER_TOKENS, _TEMPERATURE = 512, 0.7
_SURROGATE = re.compile("[\ud800-\udfff]")
_EXPECTED = 'needs "messages" or "conversations" (a list of turns with a role and text), "prompt" or "text"'


@dataclass(frozen=True)
class _Item:
    place: str
    content: str | list[dict[str, str]]


class UserData:
    """A bad line stops the run before it begins, since skipping it would quietly change what is learned."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._items = [item for path in paths for item in _read(path)]
        digest = hashlib.sha256()
        for item in self._items:
            digest.update(json.dumps(item.content).encode())
        self.digest = digest.hexdigest()

    def check(self, tokenizer: Tokenizer) -> None:
        for item in self._items:
            if isinstance(item.content, str):
                continue
            if not tokenizer.chat_template and len(item.content) > 1:
                raise FileError(f'{item.place}: the model has no chat template; give it a "prompt" or a "text"')
            try:
                _render(item.content, tokenizer, thinks=True)
            except OptionError as error:
                raise FileError(f"{item.place}: {error}") from error

    def examples(self, tokenizer: Tokenizer, context: int, seed: int) -> Iterator[Example | None]:
        """Shuffled, so that a run that has no time for all takes from everywhere. None stands for one too long."""
        chance, opening = random.Random(seed), tokenizer.encode("")
        room = context - 1 - len(opening)  # the target adds a token, which must fit too
        for item in chance.sample(self._items, len(self._items)):
            if isinstance(item.content, str):
                tokens = tokenizer.encode(item.content, add_special_tokens=False)
                parts = [opening + tokens[start : start + room] for start in range(0, len(tokens), room)]
                yield from map(Example, chance.sample(parts, len(parts)))
            else:
                yield _conversation(item.content, tokenizer, context, thinks=chance.random() < THINKING_SHARE)


def _conversation(
    messages: list[dict[str, str]], tokenizer: Tokenizer, context: int, *, thinks: bool
) -> Example | None:
    """If it ends with a question, the target answers it."""
    is_answered = messages[-1]["role"] == "assistant"
    tokens, prompt = (
        tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
        for text in _render(messages, tokenizer, thinks=thinks or is_answered)
    )
    if not tokens or len(prompt) > context - 3:
        return None
    tokens = tokens[: context - 1]
    return Example(tokens, 1 if is_answered else min(_ANSWER_TOKENS, context - len(tokens)), len(prompt), _TEMPERATURE)


def _render(messages: list[dict[str, str]], tokenizer: Tokenizer, *, thinks: bool) -> tuple[str, str]:
    """The whole conversation, and what comes before its first answer."""
    if not tokenizer.chat_template:
        return messages[0]["content"], messages[0]["content"]
    roles, arguments = [message["role"] for message in messages], {"enable_thinking": thinks}
    opening = messages[: roles.index("assistant")] if "assistant" in roles else messages
    whole = tokenizer.render_chat(messages, arguments | {"add_generation_prompt": roles[-1] != "assistant"})
    return whole, tokenizer.render_chat(opening, arguments) if opening else ""


def _read(path: Path) -> list[_Item]:
    items: list[_Item] = []
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        for line in read_json_lines(path):
            place = f"line {line.number} of {path}"
            if line.error or (content := _content(line.fields)) is None:
                raise FileError(f"{place}: {line.error or _EXPECTED}")
            if _SURROGATE.search(json.dumps(content, ensure_ascii=False)):
                raise FileError(f"{place}: a \\u escape is half of a character; remove it")
            items += _pieces(place, content) if isinstance(content, str) else [_Item(place, content)]
    else:
        items += _pieces(str(path), read_text(path))
    if not items:
        raise FileError(f"{path} is empty; give conversations as JSONL, or plain text")
    return items


def _pieces(place: str, text: str) -> list[_Item]:
    pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
    return [_Item(place, piece) for piece in pieces if piece.strip()]


def _content(fields: dict[str, Any]) -> str | list[dict[str, str]] | None:
    turns = fields.get("messages", fields.get("conversations"))
    if turns is None and "prompt" in fields:
        turns = [{"role": "user", "content": fields["prompt"]}]
    if turns is None:
        return text if isinstance(text := fields.get("text"), str) else None
    if not turns or not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    pairs = [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in turns]
    if not all(isinstance(role, str) and isinstance(text, str) for role, text in pairs):
        return None
    return [{"role": _ROLES.get(role, role), "content": text} for role, text in pairs]
