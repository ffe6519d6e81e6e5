"""Reads the files of `--data`: JSONL conversations or texts, and plain text."""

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
from paceline.training.examples import THINKING_FRACTION, Example
from paceline.utils.textfiles import read_json_lines, read_text

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PIECE_CHARACTERS = 2**19  # a long text is tokenized in pieces of this size
_MAX_ANSWER_TOKENS = 512
_TEMPERATURE = 0.7
_SURROGATE = re.compile("[\ud800-\udfff]")
_EXPECTED_FIELDS = 'needs "messages" or "conversations" (a list of turns with a role and text), "prompt" or "text"'


@dataclass(frozen=True)
class _Item:
    """A piece of plain text, or a conversation."""

    location: str  # the file and line, for error messages
    content: str | list[dict[str, str]]


class UserData:
    """The contents of all data files.

    A bad line stops the run before it begins, since skipping it would silently change what is learned.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._items = [item for path in paths for item in _read_file(path)]
        digest = hashlib.sha256()
        for item in self._items:
            digest.update(json.dumps(item.content).encode())
        self.digest = digest.hexdigest()

    def check(self, tokenizer: Tokenizer) -> None:
        """Raises an error that names the first conversation that the model's chat template cannot render."""
        for item in self._items:
            if isinstance(item.content, str):
                continue
            if not tokenizer.chat_template and len(item.content) > 1:
                raise FileError(f'{item.location}: the model has no chat template; give it a "prompt" or a "text"')
            try:
                for messages, arguments in _chats(item.content, thinks=True) if tokenizer.chat_template else ():
                    if messages:
                        tokenizer.render_chat(messages, arguments)
            except OptionError as error:
                raise FileError(f"{item.location}: {error}") from error

    def examples(self, tokenizer: Tokenizer, context: int, seed: int) -> Iterator[Example | None]:
        """Yields the examples, and None for each conversation whose prompt does not fit in `context`.

        They are shuffled, so that a run that has no time for all of them still samples all of the data.
        """
        rng = random.Random(seed)
        special_tokens = tokenizer.encode("")  # such as BOS
        chunk_size = context - 1 - len(special_tokens)  # the target decodes one token, which must fit too
        for item in rng.sample(self._items, len(self._items)):
            if isinstance(item.content, str):
                tokens = tokenizer.encode(item.content, add_special_tokens=False)
                chunks = [
                    special_tokens + tokens[start : start + chunk_size] for start in range(0, len(tokens), chunk_size)
                ]
                yield from map(Example, rng.sample(chunks, len(chunks)))
            else:
                yield _conversation_example(item.content, tokenizer, context, thinks=rng.random() < THINKING_FRACTION)


def _conversation_example(
    messages: list[dict[str, str]], tokenizer: Tokenizer, context: int, *, thinks: bool
) -> Example | None:
    """A conversation that ends with an answer is only prefilled. Otherwise the target decodes the answer."""
    is_answered = messages[-1]["role"] == "assistant"
    if tokenizer.chat_template:
        chats = _chats(messages, thinks=thinks or is_answered)
        tokens, prompt = (tokenizer.encode_chat(turns, arguments) if turns else [] for turns, arguments in chats)
    else:
        tokens = prompt = tokenizer.encode(messages[0]["content"])
    if not tokens or len(prompt) > context - 3:
        return None
    tokens = tokens[: context - 1]
    new_tokens = 1 if is_answered else min(_MAX_ANSWER_TOKENS, context - len(tokens))
    return Example(tokens, new_tokens, first_trained=len(prompt), temperature=_TEMPERATURE)


def _chats(messages: list[dict[str, str]], *, thinks: bool) -> list[tuple[list[dict[str, str]], dict[str, bool]]]:
    """Returns the whole conversation, and then what comes before its first answer, each with its template arguments."""
    roles = [message["role"] for message in messages]
    arguments = {"enable_thinking": thinks}
    opening = messages[: roles.index("assistant")] if "assistant" in roles else messages
    return [(messages, arguments | {"add_generation_prompt": roles[-1] != "assistant"}), (opening, arguments)]


def _read_file(path: Path) -> list[_Item]:
    items: list[_Item] = []
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        for line in read_json_lines(path):
            location = f"line {line.number} of {path}"
            if line.error or (content := _parse_line(line.fields)) is None:
                raise FileError(f"{location}: {line.error or _EXPECTED_FIELDS}")
            if _SURROGATE.search(json.dumps(content, ensure_ascii=False)):
                raise FileError(f"{location}: a \\u escape is half of a character; remove it")
            items += _split_text(location, content) if isinstance(content, str) else [_Item(location, content)]
    else:
        items += _split_text(str(path), read_text(path))
    if not items:
        raise FileError(f"{path} is empty; give conversations as JSONL, or plain text")
    return items


def _split_text(location: str, text: str) -> list[_Item]:
    pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
    return [_Item(location, piece) for piece in pieces if piece.strip()]


def _parse_line(fields: dict[str, Any]) -> str | list[dict[str, str]] | None:
    """Returns a JSONL line's text or messages, or None if the line has none of the known layouts."""
    turns = fields.get("messages", fields.get("conversations"))
    if turns is None and "prompt" in fields:
        turns = [{"role": "user", "content": fields["prompt"]}]
    if turns is None:
        text = fields.get("text")
        return text if isinstance(text, str) else None
    if not turns or not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    pairs = [(turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))) for turn in turns]
    if not all(isinstance(role, str) and isinstance(text, str) for role, text in pairs):
        return None
    return [{"role": _SHAREGPT_ROLES.get(role, role), "content": text} for role, text in pairs]
