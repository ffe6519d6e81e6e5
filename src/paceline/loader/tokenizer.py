"""A model's tokenizer and chat template."""

import hashlib
import inspect
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import accumulate, takewhile
from typing import TYPE_CHECKING, Any, TypeVar

import tokenizers
import transformers

from paceline.errors import ContextLengthError, ModelError, OptionError, first_line
from paceline.loader import harmony
from paceline.loader.control_tokens import BREAK, ControlTokens
from paceline.loader.fim_tokens import find_fim_tokens
from paceline.loader.fingerprint import Fingerprint
from paceline.loader.source import ModelSource
from paceline.loader.template_loops import with_breaks
from paceline.loader.thinking import Thinking, ThinkingFormat, ThinkingState, choose_thinking_format
from paceline.utils.checks import refuse

if TYPE_CHECKING:
    from paceline.loader.gguf.source import GgufSource

Message = Mapping[str, Any]

# The parameters of `apply_chat_template` that a request may set.
_ALLOWED_PARAMETERS = ("tools", "documents", "add_generation_prompt", "continue_final_message")
# A text with more bytes than this for each token of the context is first counted in slices, and may be refused early.
_LONG_BYTES_PER_TOKEN = 6
_SLICE_CHARACTERS = 2**14
_SLICING_MARGIN = 1.25  # Each cut between two slices may add a few tokens.
_PROMPT_END_TOKENS = 32
_OTHER_QUESTION = "¤"  # No real one begins like this.
_Json = TypeVar("_Json")


class ChatPrompt(list[int]):
    """The tokens of a chat. `count_system_tokens` renders it again, so only a model that needs that number asks."""

    count_system_tokens: Callable[[], int]  # those with which any chat begins that has its system message and tools


class ReplyPrompt(ChatPrompt):
    """The tokens of a chat that end where a reply begins. That reply starts a text, and does not continue one."""


class Tokenizer:
    """Converts between text and a model's token ids, and renders chat messages with the model's template."""

    def __init__(self, source: "ModelSource | GgufSource") -> None:
        try:
            self._tokenizer = _load(source) if isinstance(source, ModelSource) else _load_gguf(source)
        except ModelError:
            raise
        except Exception as error:  # the tokenizers library raises plain Exception
            raise ModelError(
                f"the tokenizer of {source.name} is damaged ({first_line(error)}); download it again"
            ) from error
        # The Rust tokenizer is called directly, since it releases the GIL and threads can share it.
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._model_name = source.name
        self.eos_token_id: int | None = self._tokenizer.eos_token_id
        self.fim_tokens = find_fim_tokens(source, self._backend)
        self._allows_control_tokens = False
        self._template_tokens: Mapping[str, str] = {}  # which take the place of the tokenizer's, such as eos_token

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The server gets its tokenizer from its engine's process. The Rust tokenizer's pickle lacks this setting."""
        self.__dict__ = state
        self._backend.encode_special_tokens = self._tokenizer.split_special_tokens

    def configure_chat(self, template: str | Mapping[str, str] | None, *, allows_control_tokens: bool) -> None:
        """Call this before the first chat is encoded. A `template` takes the place of the model's."""
        self._tokenizer.chat_template = template or self._tokenizer.chat_template
        self._allows_control_tokens = allows_control_tokens

    def with_chat_template(self, template: str | Mapping[str, str] | None, tokens: Mapping[str, str]) -> "Tokenizer":
        """Returns a tokenizer that shares this one's tokens. Call this before `configure_chat` and the first chat.

        A `template` of None keeps this one's. It gets `tokens` as its variables of those names.
        """
        template = template or self._tokenizer.chat_template
        tokens = {name: text for name, text in tokens.items() if text != getattr(self._tokenizer, name)}
        if template == self._tokenizer.chat_template and not tokens:
            return self
        other = object.__new__(Tokenizer)
        vars(other).update(vars(self), _tokenizer=copy(self._tokenizer), _template_tokens=tokens)
        other._tokenizer.chat_template = template
        return other

    @cached_property
    def vocabulary(self) -> dict[int, str]:
        """Every token by its id, added tokens included."""
        return {token_id: token for token, token_id in self._tokenizer.get_vocab().items()}

    def token_id(self, token: str) -> int | None:
        number: int | None = self._backend.token_to_id(token)
        return number

    @cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The ids of the tokens that `skip_special_tokens` leaves out of the text."""
        added_tokens = self._backend.get_added_tokens_decoder()
        return frozenset(token_id for token_id, token in added_tokens.items() if token.special)

    @cached_property
    def added_token_ids(self) -> frozenset[int]:
        return frozenset(self._backend.get_added_tokens_decoder())

    @cached_property
    def added_tokens(self) -> list[str]:
        """The strings that always become one token wherever a text has them, whether special or not."""
        return [token.content for token in self._backend.get_added_tokens_decoder().values()]

    @cached_property
    def end_token_ids(self) -> list[int]:
        """Those that end a reply, whatever the generation config says. Copies of gpt-oss's lack the one of a call."""
        ends = [self._backend.token_to_id(text) for text in harmony.REPLY_ENDS]
        return [token for token in (self.eos_token_id, *([] if None in ends else ends)) if token is not None]

    @cached_property
    def leading_token_ids(self) -> list[int]:
        """The beginning-of-sequence token, if `encode` adds one."""
        return [token for token in self.encode("")[:1] if token == self._tokenizer.bos_token_id]

    @property
    def chat_template(self) -> str:
        """The source of the template, or of all of them if the model has several."""
        template = self._tokenizer.chat_template or ""
        return template if isinstance(template, str) else "\n".join(template.values())

    @property
    def transformers_tokenizer(self) -> Any:
        return self._tokenizer

    def serialize(self) -> str:
        """Returns the tokenizer in the format of tokenizer.json."""
        text: str = self._backend.to_str()
        return text

    @cached_property
    def thinking_format(self) -> ThinkingFormat | None:
        """The markers between which the chat template has the model think."""
        return choose_thinking_format("auto", self.chat_template)

    def thinking_after(self, prompt: Sequence[int], markers: ThinkingFormat) -> ThinkingState:
        """Where a reply to this prompt begins."""
        prompt_end = self.decode(prompt[-_PROMPT_END_TOKENS:], skip_special_tokens=False)
        return ThinkingState(markers, markers.mode_after(prompt_end))

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        return ControlTokens(self._backend, self.chat_template, self.fim_tokens.markers if self.fim_tokens else ())

    def escape(self, value: _Json) -> _Json:
        """Marks the control tokens in a text, or throughout some JSON, so that `encode_chat` leaves them text."""
        return value if self._allows_control_tokens else self._control_tokens.escape(value)

    def escape_reply(self, text: str, markers: ThinkingFormat | None, *, is_whole_output: bool) -> str:
        """As `escape`, but the thinking with which an assistant's message begins keeps its markers.

        Templates find an earlier reply's thinking by them, and the prefix cache has them as tokens.
        A model's whole output lacks the opener if the prompt had it.
        """
        if markers is None:
            return self.escape(text)
        if markers.has_headers:  # The template writes them itself, and shows no thinking before an answer.
            has_header = is_whole_output and isinstance(harmony.header_at(text, 0), harmony.Header)
            return self.escape(ThinkingState(markers, Thinking.OPTIONAL).after(text)[1] if has_header else text)
        lead, opener, rest = text.partition(markers.opener)
        if not opener or lead.strip():
            lead, opener, rest = "", "", text
        thought, closer, answer = rest.partition(markers.closer)
        if opener or (closer and is_whole_output and self.template_opens_thinking):
            return lead + opener + self.escape(thought) + closer + self.escape(answer)
        return self.escape(text)

    @cached_property
    def template_opens_thinking(self) -> bool:
        """Whether a prompt ends with the thinking's opener, which the model's output then lacks."""
        try:
            prompt = self.render_chat([{"role": "user", "content": "Hello"}], {"enable_thinking": True})
        except OptionError:
            return False
        return self.thinking_format is not None and self.thinking_format.mode_after(prompt) is Thinking.OPEN

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None, field: str = "prompt"
    ) -> list[int]:
        """Tokenizes `text`, which errors call `field`.

        Text that is far longer than `limit` tokens is refused after about that many have been counted.
        """
        token_ids = self._encode(self._backend, text, field, limit, add_special_tokens=add_special_tokens)
        has_two_bos = add_special_tokens and token_ids[:2] == [self._tokenizer.bos_token_id] * 2
        return token_ids[1:] if has_two_bos and not text.startswith(2 * self._tokenizer.bos_token) else token_ids

    def encode_as_text(
        self, text: str, *, limit: int | None = None, field: str = "prompt", continues_text: bool = False
    ) -> list[int]:
        """As `encode`, but nothing is added, and control tokens stay text as they do in a chat."""
        backend = self._backend if self._allows_control_tokens else self._control_tokens.escaping_backend
        encode = partial(self._encode, backend, field=field, limit=limit, add_special_tokens=False)
        # SentencePiece puts a space before a text. A line end takes that space, and merges with nothing after it.
        if continues_text and len(line_end := encode("\n")) > 1:
            return encode("\n" + self.escape(text))[len(line_end) :]
        return encode(self.escape(text))

    def _encode(
        self, backend: tokenizers.Tokenizer, text: str, field: str, limit: int | None, *, add_special_tokens: bool
    ) -> list[int]:
        try:
            num_bytes = len(text.encode())
        except UnicodeEncodeError as error:
            raise OptionError(
                f"the {field} is not valid Unicode at character {error.start}; give it as UTF-8", field
            ) from error
        if limit is not None and num_bytes > limit * _LONG_BYTES_PER_TOKEN:
            slices = (text[start : start + _SLICE_CHARACTERS] for start in range(0, len(text), _SLICE_CHARACTERS))
            counts = accumulate(len(backend.encode_batch_fast([part], add_special_tokens=False)[0]) for part in slices)
            if any(count > limit * _SLICING_MARGIN for count in counts):
                raise ContextLengthError(
                    f"the {field} has more than {limit:,} tokens, which is the whole context; shorten it", field
                )
        token_ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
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
        is_escaped: bool = False,
    ) -> list[int]:
        """Renders and tokenizes a chat. No special token is added, since the template writes them.

        Every field stays text. With `is_escaped`, the caller has given the messages and the arguments to `escape`.
        """
        _check_messages(messages)
        arguments = dict(template_arguments or {})
        if not is_escaped:
            messages = list(map(self._escaped_message, messages))
            arguments = {name: self.escape(value) for name, value in arguments.items()}
        token_ids = self._encode_escaped(messages, arguments, limit)
        prompt = (ReplyPrompt if arguments.get("add_generation_prompt", True) else ChatPrompt)(token_ids)
        system = list(takewhile(lambda message: message["role"].strip().lower() in ("system", "developer"), messages))
        prompt.count_system_tokens = partial(self._count_system_tokens, token_ids, system, arguments)
        return prompt

    def _encode_escaped(
        self, messages: Sequence[Message], arguments: Mapping[str, Any], limit: int | None
    ) -> list[int]:
        text = self.render_chat(messages, arguments)
        backend = self._control_tokens.escaping_backend if BREAK in text else self._backend
        return self._encode(backend, text, "prompt", limit, add_special_tokens=False)

    def _count_system_tokens(self, prompt: list[int], system: list[Message], arguments: Mapping[str, Any]) -> int:
        """Compares with another question, since a template may put the system message in the user's turn."""
        try:
            messages = [*system, {"role": "user", "content": _OTHER_QUESTION}]
            other = self._encode_escaped(messages, {**arguments, "continue_final_message": False}, None)
        except OptionError:  # The template takes no such chat, so none will share this one's start.
            return 0
        return sum(takewhile(bool, map(operator.eq, prompt, other)))

    def _escaped_message(self, message: Message) -> Message:
        role = self.escape(message["role"].strip().lower())
        markers = self.thinking_format if role == "assistant" else None
        content = self.escape_reply(message["content"], markers, is_whole_output=True)
        return {**self.escape({**message, "content": ""}), "role": role, "content": content}

    def render_chat(self, messages: Sequence[Message], template_arguments: Mapping[str, Any] | None = None) -> str:
        """Returns the prompt that the chat template makes of `messages`."""
        _check_messages(messages)
        messages = [{**message, "role": message["role"].strip().lower()} for message in messages]
        arguments = {"add_generation_prompt": True, **self._template_tokens, **(template_arguments or {})}
        if self.thinking_format and "enable_thinking" in arguments:
            arguments.setdefault(self.thinking_format.switch, arguments["enable_thinking"])
        # The other parameters would let a request change what is returned, or supply a template to run.
        for name in arguments.keys() & inspect.signature(self._tokenizer.apply_chat_template).parameters.keys():
            if name not in _ALLOWED_PARAMETERS:
                raise OptionError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
        if not self._tokenizer.chat_template:
            raise OptionError(f"{self._model_name} has no chat template; give it a plain prompt (--raw)", "messages")
        try:
            source = self._tokenizer.get_chat_template(None, arguments.get("tools"))
            template = with_breaks(harmony.with_plain_results(source))
            text: str = self._tokenizer.apply_chat_template(
                list(messages), chat_template=template, tokenize=False, **arguments
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise OptionError(f"the chat template refuses these messages: {first_line(error)}", "messages") from error
        return text

    @property
    def fingerprint(self) -> Fingerprint:
        """A summary of the vocabulary, by which a remote drafter checks that it has the target's tokenizer."""
        vocabulary = sorted(self._backend.get_vocab(with_added_tokens=False).items())
        added = {token_id: token.content for token_id, token in self._backend.get_added_tokens_decoder().items()}
        return Fingerprint(hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest(), added)


def _load_gguf(source: "GgufSource") -> Any:
    # Imported here since it imports torch, which the server's front process does without.
    from paceline.loader.gguf.tokenizer import load_gguf_tokenizer

    return load_gguf_tokenizer(source)


def _load(source: ModelSource) -> Any:
    """Returns a transformers tokenizer, made from the most exact description that the model's folder has."""
    if (source.folder / "tokenizer.json").exists():
        return _load_tokenizer_json(source)
    if (source.folder / "vocab.json").exists():
        return _load_named_class(source)  # these files hold no rule for splitting text, so the class supplies it
    if (source.folder / "tokenizer.model").exists():
        return _load_sentencepiece(source)
    raise ModelError(f"{source.name} has no tokenizer.json; put the tokenizer's files beside the weights")


def _load_named_class(source: ModelSource) -> Any:
    """Loads the class that tokenizer_config.json or the model's family names, such as LlamaTokenizer."""
    return transformers.AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)


def _load_tokenizer_json(source: ModelSource) -> Any:
    """Loads tokenizer.json as it is written.

    A named class would keep only the file's vocabulary, and build the rest of the pipeline for its family. When the
    name is wrong, as in the DeepSeek-R1 distils, that silently gives wrong ids or drops every space.
    """
    tokenizer = transformers.TokenizersBackend.from_pretrained(source.folder)
    if _is_llama_2_pipeline(tokenizer.backend_tokenizer):
        # LlamaTokenizer builds this very pipeline, and also applies `legacy` and `add_prefix_space` from the config.
        # It is called by name, since some versions of AutoTokenizer pass it over.
        config = source.read_json("tokenizer_config.json") or {}
        if config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast"):
            return transformers.LlamaTokenizer.from_pretrained(source.folder)
        named = _load_named_class(source)
        if getattr(named.backend_tokenizer.model, "byte_fallback", False):  # a class of the same kind, as Code Llama's
            return named
    if "eos_token" not in tokenizer.init_kwargs:  # the files rely on the named class's default special tokens
        _add_default_special_tokens(tokenizer, _load_named_class(source).special_tokens_map)
    return tokenizer


def _is_llama_2_pipeline(pipeline: tokenizers.Tokenizer) -> bool:
    """Whether this is BPE with byte fallback, which does nothing to the text but mark spaces and put one in front."""
    if not isinstance(pipeline.model, tokenizers.models.BPE) or not pipeline.model.byte_fallback:
        return False
    state = json.loads(pipeline.to_str())
    normalizer = state["normalizer"] or {}
    if pre_tokenizer := state["pre_tokenizer"]:
        is_unsplit_metaspace = pre_tokenizer["type"] == "Metaspace" and not pre_tokenizer["split"]
        return not normalizer and is_unsplit_metaspace and pre_tokenizer["prepend_scheme"] != "never"
    return [step["type"] for step in normalizer.get("normalizers", [])] == ["Prepend", "Replace"]


def _load_sentencepiece(source: ModelSource) -> Any:
    # Imported here so that `make gpu-check` runs without sentencepiece and protobuf.
    from paceline.loader.sentencepiece_model import SentencePieceModel

    config = source.read_json("tokenizer_config.json") or {}
    model = SentencePieceModel.read(source.folder / "tokenizer.model", config)
    # The empty `vocab_file` keeps transformers from converting the file a second time.
    tokenizer = transformers.TokenizersBackend.from_pretrained(
        source.folder, tokenizer_object=model.build_pipeline(), vocab_file=""
    )
    _add_default_special_tokens(tokenizer, model.special_tokens)
    tokenizer.add_bos_token = config.get("add_bos_token", True)  # the default is Llama's

    # A token that is matched after normalization would need the prefix space before it.
    settings = [token.__getstate__() | {"normalized": False} for token in tokenizer.added_tokens_decoder.values()]
    tokenizer.backend_tokenizer.add_tokens([tokenizers.AddedToken(**setting) for setting in settings])

    for token_id, token in config.get("added_tokens_decoder", {}).items():
        if tokenizer.backend_tokenizer.token_to_id(token["content"]) != int(token_id):
            raise ModelError(
                f"tokenizer_config.json of {source.name} gives {token['content']!r} the id {token_id}, which does not "
                "fit tokenizer.model; put the model's tokenizer.json beside it"
            )
    return tokenizer


def _add_default_special_tokens(tokenizer: Any, defaults: Mapping[str, str]) -> None:
    """Fills in the special tokens that the model's files do not mention. The vocabulary never grows."""
    for key, token in defaults.items():
        if key not in tokenizer.init_kwargs and tokenizer.backend_tokenizer.token_to_id(token) is not None:
            tokenizer.add_special_tokens({key: token})


def _check_messages(messages: object) -> None:
    if not isinstance(messages, list | tuple) or not messages:
        refuse("messages", messages, "a list of one or more messages")
    for message in messages:
        if not isinstance(message, Mapping) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            refuse("messages", message, "objects whose role and content are text")
