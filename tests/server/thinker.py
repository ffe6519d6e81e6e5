"""A model that thinks, with a chat template that behaves like SmolLM3's."""

from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import byte_tokenizer, write_checkpoint

# Thinking is on unless `enable_thinking` is false, and a switch in the system message overrides that argument.
# With thinking on, the model writes <think> itself. With it off, the prompt ends with an empty thinking block.
TEMPLATE = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set off = '/no_think' in system or (enable_thinking is false and '/think' not in system) %}"
    "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}"
    "<|turn|>assistant:{% if off %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}"
)
WITH_THINKING = "<think>hm</think>\nok"
WITHOUT_THINKING = "ok"


def write_thinker(folder):
    """A model whose next token depends only on the last one. It thinks unless its prompt has closed the thinking."""
    write_checkpoint(folder, vocab_size=260)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)

    weights = load_file(folder / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensor.zero_()
    weights["model.norm.weight"].fill_(1)
    embeddings = torch.nn.functional.normalize(weights["model.embed_tokens.weight"])
    for token, next_token in pairwise(tokenizer.encode(f":{WITH_THINKING}<|end|>")):
        weights["lm_head.weight"][next_token] = 10 * embeddings[token]
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
