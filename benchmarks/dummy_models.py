"""Folders with the shapes of the papers' models, for `load_format="dummy"`. They need no network and no disk space."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedTokenizerFast

Shape = Mapping[str, Any]  # the fields of a config.json


def _shape(model_type: str, vocab: int, hidden: int, inner: int, layers: int, heads: int, *, tied: bool) -> Shape:
    return {
        "model_type": model_type,
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
    }


LLAMA_8B = _shape("llama", 128256, 4096, 14336, 32, 32, tied=False)
QWEN_32B = _shape("qwen3", 151936, 5120, 25600, 64, 64, tied=False)
QWEN_06B = _shape("qwen3", 151936, 1024, 3072, 28, 16, tied=True)
TINY = _shape("llama", 256, 32, 32, 3, 2, tied=False) | {"num_key_value_heads": 1, "head_dim": 16}
_HEAD_VOCAB_SHARE = 32000 / 128256  # as in the published head for Llama-3.1-8B


def write_model(folder: Path, shape: Shape) -> str:
    """Writes a config and a tokenizer, which is all that dummy weights need. Every token has a text to detokenize."""
    AutoConfig.for_model(**shape).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({f"t{token}": token for token in range(shape["vocab_size"])}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


def write_head(folder: Path, target: Shape) -> str:
    """Writes an EAGLE-3 head for `target`. A head's config is read from its tensors' shapes, so they exist as holes."""
    hidden, inner = target["hidden_size"], target["intermediate_size"]
    queries, keys = (target[name] * target["head_dim"] for name in ("num_attention_heads", "num_key_value_heads"))
    draft_vocab_size = round(_HEAD_VOCAB_SHARE * target["vocab_size"])
    layer = {
        "self_attn.q_proj": [queries, 2 * hidden],
        "self_attn.k_proj": [keys, 2 * hidden],
        "self_attn.v_proj": [keys, 2 * hidden],
        "self_attn.o_proj": [hidden, queries],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
        **{name: [hidden] for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")},
    }
    shapes = {f"midlayer.{name}.weight": shape for name, shape in layer.items()}
    shapes |= {"fc.weight": [hidden, 3 * hidden], "norm.weight": [hidden], "lm_head.weight": [draft_vocab_size, hidden]}
    header, end = {}, 0
    for name, shape in {"d2t": [draft_vocab_size], **shapes}.items():
        dtype, item_bytes = ("I64", 8) if name == "d2t" else ("BF16", 2)
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + item_bytes * math.prod(shape)],
        }
    encoded = json.dumps(header).encode()
    folder.mkdir(parents=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    config = {**target, "model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": draft_vocab_size}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["LlamaForCausalLMEagle3"]}))
    return str(folder)
