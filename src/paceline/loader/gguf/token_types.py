"""Which of a GGUF file's tokens are control tokens, and which of those end an answer.

Converters often give a marker the wrong type, and keep one end token where generation_config.json lists several. So, as
in llama.cpp, both are also known by their text.
"""

import re
from collections.abc import Mapping, Sequence

# The values of tokenizer.ggml.token_type.
NORMAL_TOKEN = 1
UNKNOWN_TOKEN = 2
CONTROL_TOKEN = 3
USER_DEFINED_TOKEN = 4
BYTE_TOKEN = 6

_END_MARKERS = {"<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"}
_END_MARKERS |= {"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"}
# In Harmony these end an answer, and <|end|> only ends one of its messages, such as the thinking.
_HARMONY_END_MARKERS = {"<|return|>", "<|call|>"}
_MARKERS = _END_MARKERS | _HARMONY_END_MARKERS | {"<bos>", "<start_of_turn>", "<|turn>", "<|im_start|>"}
# Training never joins such punctuation to a word, so a token of this shape was added by hand.
_MARKER_SHAPE = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<(start|end)_\w+>')
# This is Llama 2's and Mistral's end token, but only an HTML tag to Gemma and Qwen.
_END_OR_TAG = "</s>"
_GEMMA_MARKERS = ("<start_of_turn>", "<|tool_response>")


def corrected_types(tokens: Sequence[str], stated_types: Sequence[int]) -> list[int]:
    types = [
        CONTROL_TOKEN if token in _MARKERS or (stated == NORMAL_TOKEN and _MARKER_SHAPE.fullmatch(token)) else stated
        for token, stated in zip(tokens, stated_types, strict=True)
    ]
    if _END_OR_TAG in tokens and any(marker in tokens for marker in _GEMMA_MARKERS):
        index = tokens.index(_END_OR_TAG)
        types[index] = NORMAL_TOKEN if types[index] == CONTROL_TOKEN else types[index]
    return types


def end_token_ids(vocabulary: Mapping[int, str], types: Sequence[int]) -> list[int]:
    """`types` are the corrected ones."""
    controls = {token: token_id for token_id, token in vocabulary.items() if types[token_id] == CONTROL_TOKEN}
    markers = _END_MARKERS | {_END_OR_TAG}
    if controls.keys() >= _HARMONY_END_MARKERS:
        markers = markers - {"<|end|>"} | _HARMONY_END_MARKERS
    return [token_id for token, token_id in controls.items() if token in markers]
