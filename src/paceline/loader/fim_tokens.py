"""The tokens with which a code model is asked to fill in the middle, between a prefix and a suffix."""

from typing import TYPE_CHECKING, NamedTuple

import tokenizers

from paceline.loader.source import ModelSource

if TYPE_CHECKING:  # It imports torch, which the server's front process does without.
    from paceline.loader.gguf.source import GgufSource

# Each family's tokens before the prefix, the suffix and the middle. All of these were trained in that order.
_SPELLINGS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen2.5-Coder, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # Granite 3
    ("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek-Coder
]
# In training, the middle was followed by the end of the text, by padding, or by the next file or repository.
_ENDINGS = ["<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|file_sep|>", "<|filename|>", "<filename>"]
_ENDINGS += ["<|repo_name|>", "<|reponame|>", "<reponame>"]
_GGUF_ROLES = ("pre", "suf", "mid", "pad", "rep", "sep")


class FimTokens(NamedTuple):
    prefix: int
    suffix: int
    middle: int
    markers: frozenset[int]  # those three, and the others that cannot be a part of the middle


def find_fim_tokens(source: "ModelSource | GgufSource", backend: tokenizers.Tokenizer) -> FimTokens | None:
    """A GGUF file may state their ids. Otherwise they are the added tokens that have a known spelling."""
    added = {token.content: token_id for token_id, token in backend.get_added_tokens_decoder().items()}
    candidates = [[added.get(text) for text in spelling] for spelling in _SPELLINGS]
    endings = [added.get(text) for text in _ENDINGS]
    if not isinstance(source, ModelSource):
        ids = [source.get(f"tokenizer.ggml.fim_{role}_token_id", int) for role in _GGUF_ROLES]
        stated = [token if token in source.vocabulary else None for token in ids]
        candidates.insert(0, stated[:3])
        endings += stated[3:]
    for candidate in candidates:
        match candidate:
            case [int(prefix), int(suffix), int(middle)]:
                markers = frozenset(token for token in (*candidate, *endings) if token is not None)
                return FimTokens(prefix, suffix, middle, markers)
    return None
