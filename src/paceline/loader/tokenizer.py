"""A model's tokenizer and chat template."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from transformers import AutoTokenizer

from paceline.errors import ModelError, OptionError, first_line
from paceline.loader.fingerprint import Fingerprint, first_difference
from paceline.loader.source import ModelSource
from paceline.utils.checks import refuse

Message = Mapping[str, Any]

_OPEN_PARAMETERS = ("tools", "documents", "add_generation_prompt", "continue_final_message")


class Tokenizer:
    def __init__(self, source: ModelSource) -> None:
        if not any((source.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise ModelError(f"{source.name} has no tokenizer.json; put the tokenizer's files beside the weights")
        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ModelError(
                f"the tokenizer of {source.name} is damaged ({first_line(error)}); download it again"
            ) from error
        # Used directly, since it lets go of the GIL and threads can share it.
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._model = source.name
        self.eos_token_id: int | None = self._tokenizer.eos_token_id

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self._tokenizer.get_vocab().items()}

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.vocabulary.values()))

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """Those that `skip_special_tokens` leaves out."""
        return frozenset(key for key, token in self._backend.get_added_tokens_decoder().items() if token.special)

    @cached_property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self._backend.get_added_tokens_decoder().values()]

    @property
    def chat_template(self) -> str:
        """The source of the template, or of all of them if the model has several."""
        template = self._tokenizer.chat_template or ""
        return template if isinstance(template, str) else "\n".join(template.values())

    def serialize(self) -> str:
        text: str = self._backend.to_str()
        return text

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None, field: str = "prompt"
    ) -> list[int]:
        """Text that cannot fit in `limit` tokens is refused without the work of tokenizing it."""
        if limit is not None and len(text) > limit and len(text) > limit * self._longest_token:
            raise OptionError(
                f"the {field}'s {len(text):,} characters exceed the context of {limit:,} tokens; shorten it", field
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(
                f"the {field} is not valid Unicode at character {error.start}; give it as UTF-8", field
            ) from error
        token_ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return token_ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        text: str = self._backend.decode(token_ids, skip_special_tokens=skip_special_tokens)
        return text

    def encode_chat(
        self,
        messages: Sequence[Message],
        template_arguments: Mapping[str, Any] | None = None,
        *,
        limit: int | None = None,
    ) -> list[int]:
        return self.encode(self.render_chat(messages, template_arguments), add_special_tokens=False, limit=limit)

    def render_chat(self, messages: Sequence[Message], template_arguments: Mapping[str, Any] | None = None) -> str:
        _check_messages(messages)
        arguments = {"add_generation_prompt": True, **(template_arguments or {})}
        # The other parameters would let a request change what is returned, or run a template of its own.
        for name in arguments.keys() & inspect.signature(self._tokenizer.apply_chat_template).parameters.keys():
            if name not in _OPEN_PARAMETERS:
                raise OptionError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
        if not self._tokenizer.chat_template:
            raise OptionError(f"{self._model} has no chat template; give it a plain prompt (--raw)", "messages")
        try:
            text: str = self._tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may fail in any way
            raise OptionError(f"the chat template refuses these messages: {first_line(error)}", "messages") from error
        return text

    @property
    def fingerprint(self) -> Fingerprint:
        vocabulary = sorted(self._backend.get_vocab(with_added_tokens=False).items())
        added = {token_id: token.content for token_id, token in self._backend.get_added_tokens_decoder().items()}
        return Fingerprint(hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest(), added)

    def difference_from(self, other: "Tokenizer") -> str | None:
        """The first id that the two read differently. One may have tokens that the other lacks."""
        return first_difference(self.vocabulary, other.vocabulary)


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        refuse("messages", messages, "a list of one or more messages")
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            refuse("messages", message, "objects whose role and content are text")
