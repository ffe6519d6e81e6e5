"""Rebuilds the original tokenizer from a GGUF file's vocabulary.

A file does not hold the rule that splits text into words, only a name for it. A wrong rule gives wrong ids with no
sign of it, so a name that is not listed here is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from paceline.errors import ModelError
from paceline.loader.gguf.source import GgufSource
from paceline.loader.gguf.token_types import CONTROL_TOKEN, NORMAL_TOKEN, UNKNOWN_TOKEN, USER_DEFINED_TOKEN
from paceline.models.registry import find_gguf_family


@dataclass(frozen=True, kw_only=True)
class _SplitRule:
    """How a byte-level BPE tokenizer treats text, as its tokenizer.json has it."""

    pattern: str | None = None  # matches one word; None stands for GPT-2's, which `ByteLevel` has built in
    splits_digits: bool = False  # makes each digit a word, before the pattern applies
    normalizes_nfc: bool = False
    ignores_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges would give
    adds_bos: bool = False  # for a file that does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(numbers: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{numbers}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(numbers: str, ending: str = "") -> str:
    """A capital letter after a small one begins a new word."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|{numbers}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# By the value of tokenizer.ggml.pre.
_SPLIT_RULES = {
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3"),
        _SplitRule(pattern=_words(r"\p{N}{1,3}"), ignores_merges=True, adds_bos=True),
    ),
    "smaug-bpe": _SplitRule(pattern=_words(r"\p{N}{1,3}"), ignores_merges=True),  # also SmolLM3's
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _SplitRule(pattern=_words(r"\p{N}"), normalizes_nfc=True)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _SplitRule(splits_digits=True)),
    "qwen35": _SplitRule(pattern=_words(r"\p{N}", r"\p{L}\p{M}"), normalizes_nfc=True),
    "tekken": _SplitRule(pattern=_cased_words(r"\p{N}"), ignores_merges=True, adds_bos=True),
    "dbrx": _SplitRule(pattern=_words(r"\p{N}{1,3}")),  # Phi-4's
    "gpt-4o": _SplitRule(pattern=_cased_words(r"\p{N}{1,3}", f"{_CONTRACTION}?")),  # Phi-4-mini's
    "gpt-2": _SplitRule(),
}
_UNSUPPORTED_KEYS = ("normalizer.lowercase", "normalizer.strip_accents", "precompiled_charsmap")
_ADDED_TYPES = (UNKNOWN_TOKEN, CONTROL_TOKEN, USER_DEFINED_TOKEN)
_SPECIAL_TOKEN_KEYS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def load_gguf_tokenizer(source: GgufSource) -> Any:
    """Returns a transformers tokenizer, which renders the file's chat template in its sandbox as it does any other."""
    vocabulary = source.vocabulary
    if not vocabulary:
        raise _cannot_build(source, "has no vocabulary")
    if len(set(vocabulary.values())) < len(vocabulary):
        raise _cannot_build(source, "has the same token twice")
    for key in _UNSUPPORTED_KEYS:
        if source.metadata.get(f"tokenizer.ggml.{key}"):
            raise _cannot_build(source, f"has tokenizer.ggml.{key}, which Paceline does not implement")

    kind = source.get("tokenizer.ggml.model", str)
    if kind == "gpt2":
        rule = _split_rule(source)
        pipeline = _byte_level_pipeline(source, rule)
        adds_bos = rule.adds_bos
    elif kind == "llama":
        pipeline = _sentencepiece_pipeline(source)
        adds_bos = True
    elif kind == "gemma4":
        pipeline = _byte_fallback_pipeline(source)
        adds_bos = True
    else:
        raise _cannot_build(source, f"has a tokenizer of the kind {kind!r}; Paceline builds gpt2, llama and gemma4")

    _, mapping = find_gguf_family(source.name, source.get("general.architecture", str))
    added_tokens = [
        AddedToken(
            token,
            special=source.token_types[token_id] != USER_DEFINED_TOKEN,
            normalized=False,
            rstrip=kind == "llama" and mapping.strips_after(token),
        )
        for token_id, token in vocabulary.items()
        if source.token_types[token_id] in _ADDED_TYPES
    ]
    pipeline.add_tokens(added_tokens)
    special_ids = {
        name: token_id
        for name, role in _SPECIAL_TOKEN_KEYS.items()
        if (token_id := source.get(f"tokenizer.ggml.{role}_token_id", int)) in vocabulary
    }
    special_tokens = {name: vocabulary[token_id] for name, token_id in special_ids.items()}
    tokenizer = transformers.TokenizersBackend(  # type: ignore[no-untyped-call]
        tokenizer_object=pipeline, chat_template=_chat_template(source)
    )
    # Set afterwards, since the constructor would make each an added token. Some files pad with an ordinary token.
    for name, token in special_tokens.items():
        setattr(tokenizer, name, token)
    tokenizer.backend_tokenizer.post_processor = _post_processor(source, special_ids, adds_bos=adds_bos)
    return tokenizer


def check_fits(source: GgufSource, name: str, vocabulary: Mapping[int, str]) -> None:
    """Refuses the tokenizer `name` for this model if their ordinary tokens differ. Fine-tunes rename the others."""
    for token_id, token in source.vocabulary.items():
        if source.token_types[token_id] == NORMAL_TOKEN and vocabulary.get(token_id, token) != token:
            raise ModelError(
                f"{name} is not the tokenizer of {source.name}: its token {token_id} is {vocabulary[token_id]!r}, "
                f"not {token!r}; give --tokenizer the model that the file was converted from"
            )


def _split_rule(source: GgufSource) -> _SplitRule:
    name = source.get("tokenizer.ggml.pre", str)
    if name is None:
        raise _cannot_build(source, "does not name its tokenizer's split rule (tokenizer.ggml.pre)")
    if name not in _SPLIT_RULES:
        raise _cannot_build(source, f"has the tokenizer split rule {name[:80]!r}, which Paceline does not know")
    return _SPLIT_RULES[name]


def _base_vocabulary(source: GgufSource) -> dict[int, str]:
    """The tokens of the BPE model itself. As in the originals, that leaves out added tokens that follow all others.

    A remote drafter's `Fingerprint` depends on where this line is drawn.
    """
    vocabulary = source.vocabulary
    if max(vocabulary) >= len(vocabulary):  # after a gap in the ids, an added token would be given the wrong one
        return vocabulary
    size = 1 + max((index for index in vocabulary if source.token_types[index] not in _ADDED_TYPES), default=-1)
    return {token_id: vocabulary[token_id] for token_id in range(size)}


def _bpe_model(source: GgufSource, **settings: Any) -> models.BPE:
    if "tokenizer.ggml.merges" not in source.metadata:
        raise _cannot_build(source, "lacks its tokenizer's merges")
    merges = [merge.partition(" ")[::2] for merge in source.get_list("tokenizer.ggml.merges", str)]
    token_ids = {token: token_id for token_id, token in _base_vocabulary(source).items()}
    if not all(left in token_ids and right in token_ids and left + right in token_ids for left, right in merges):
        raise _cannot_build(source, "has merges of tokens that its vocabulary lacks")
    return models.BPE(token_ids, merges, **settings)


def _byte_fallback_pipeline(source: GgufSource) -> Tokenizer:
    """SentencePiece's alphabet with a list of merges, which apply across words."""
    pipeline = Tokenizer(_bpe_model(source, byte_fallback=True))
    pipeline.normalizer = normalizers.Replace(" ", "\u2581")
    pipeline.decoder = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()])
    return pipeline


def _byte_level_pipeline(source: GgufSource, rule: _SplitRule) -> Tokenizer:
    pipeline = Tokenizer(_bpe_model(source, ignore_merges=rule.ignores_merges))
    if _flag(source, "normalizer.nfc", default=rule.normalizes_nfc):
        pipeline.normalizer = normalizers.NFC()
    steps: list[pre_tokenizers.PreTokenizer] = []
    if rule.splits_digits:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    if rule.pattern:
        steps.append(pre_tokenizers.Split(Regex(rule.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.pattern is None))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(steps)
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _sentencepiece_pipeline(source: GgufSource) -> Tokenizer:
    # Imported here so that `make gpu-check` runs without sentencepiece and protobuf.
    from paceline.loader.sentencepiece_model import SentencePieceModel

    scores = source.get_list("tokenizer.ggml.scores", float)
    token_types = source.token_types
    # The scores give the order of the merges. A converter that had only a tokenizer.json makes them all equal.
    if len(scores) != len(token_types) or len(set(scores)) == 1:
        raise _cannot_build(source, "lacks the scores of its tokens")
    base = _base_vocabulary(source)
    stated_id = source.get("tokenizer.ggml.unknown_token_id", int)
    unknown_id = next((token_id for token_id in base if token_types[token_id] == UNKNOWN_TOKEN), stated_id)
    if unknown_id not in base or max(base) >= len(base):
        raise _cannot_build(source, "has a SentencePiece vocabulary with a gap, or with no unknown token")
    assert unknown_id is not None
    prefix_scheme = source.get("tokenizer.ggml.metaspace.prepend_scheme", str)
    model = SentencePieceModel.from_pieces(
        # SentencePiece numbers the types as GGUF does. A user-defined token was an added token in the original.
        [(token, scores[token_id], token_types[token_id]) for token_id, token in base.items()],
        unknown_id=unknown_id,
        removes_extra_spaces=_flag(source, "remove_extra_whitespaces", default=False),
        config={
            "add_prefix_space": _flag(source, "add_space_prefix", default=True) and prefix_scheme != "never",
            "legacy": prefix_scheme != "first",
        },
    )
    return model.build_pipeline()


def _post_processor(source: GgufSource, special_ids: Mapping[str, int], *, adds_bos: bool) -> Any:
    before = ["bos_token"] if _flag(source, "add_bos_token", default=adds_bos) else []
    after = ["eos_token"] if _flag(source, "add_eos_token", default=False) else []
    for name in before + after:
        if name not in special_ids:
            raise _cannot_build(source, f"adds its {name} to each prompt, but has no valid tokenizer.ggml.{name}_id")
    return processors.TemplateProcessing(
        single=[*before, "$A", *after],
        special_tokens=[
            {"id": name, "ids": [special_ids[name]], "tokens": [source.vocabulary[special_ids[name]]]}
            for name in before + after
        ],
    )


def _chat_template(source: GgufSource) -> str | dict[str, str] | None:
    """The template, or all of them by name if there are several, such as one for tool use."""
    names = source.get_list("tokenizer.chat_templates", str)
    keys = {"default": "tokenizer.chat_template"} | {name: f"tokenizer.chat_template.{name}" for name in names}
    templates = {name: template for name, key in keys.items() if (template := source.get(key, str))}
    return templates if templates.keys() - {"default"} else templates.get("default")


def _flag(source: GgufSource, key: str, *, default: bool) -> bool:
    value = source.get(f"tokenizer.ggml.{key}", bool)
    return default if value is None else value


def _cannot_build(source: GgufSource, cause: str) -> ModelError:
    return ModelError(f"{source.name} {cause}; give the original model's name or folder as --tokenizer")
