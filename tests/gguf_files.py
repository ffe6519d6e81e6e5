"""Converts tiny checkpoints to GGUF with the `gguf` package's writer and its table of tensor names."""

import json
import re

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import edited_copy

ARCHITECTURES = {name: enum for enum, name in gguf.MODEL_ARCH_NAMES.items()}


def vocabulary_metadata(folder, *, rule="gpt-2", pad_to=0):
    """The keys for the byte-level BPE tokenizer in `folder`."""
    state = json.loads((folder / "tokenizer.json").read_text())
    tokens = {token_id: (token, gguf.TokenType.NORMAL) for token, token_id in state["model"]["vocab"].items()}
    for token in state["added_tokens"]:
        kind = gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        tokens[token["id"]] = (token["content"], kind)
    size = max(pad_to, max(tokens) + 1)
    rows = [tokens.get(token_id, (f"[PAD{token_id}]", gguf.TokenType.UNUSED)) for token_id in range(size)]
    special, merges = gguf.SpecialVocab(folder), state["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": rule,
        "tokenizer.ggml.tokens": [token for token, _ in rows],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in rows],
        "tokenizer.ggml.merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": special.special_token_ids.get("bos"),
        "tokenizer.ggml.eos_token_id": special.special_token_ids.get("eos"),
        "tokenizer.chat_template": special.chat_template,
    }


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val, vtype, add_vtype, sub_type=None):
        """The package refuses an empty array, which the merges of a tokenizer of single bytes are."""
        if val == []:
            return np.array([gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING, 0, 0], "<u4").tobytes()
        return super()._pack_val(val, vtype, add_vtype, sub_type)


def write_gguf(path, architecture, metadata, tensors=None, **writer_options):
    """A tensor is a float32 array, or a pair of its bytes and its type. A key whose value is None is left out."""
    writer = _Writer(path, architecture, **writer_options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not None:
            data, ggml_type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def encode(values, type_name):
    """Returns the stored form of `values`. The package cannot quantize to most types, so those get random blocks."""
    ggml_type = gguf.GGMLQuantizationType[type_name]
    try:
        return gguf.quantize(values, ggml_type), ggml_type
    except NotImplementedError:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        random = np.random.default_rng(int(abs(values.flat[0]) * 1e6))
        blocks = random.integers(256, size=(1024, block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            sizes = abs(gguf.dequantize(blocks, ggml_type)).max(1)
        usable = blocks[(sizes > 0.01) & (sizes < 0.6)]  # random scales span many orders of magnitude
        chosen = usable[random.integers(len(usable), size=values.size // block_size)]
        return chosen.reshape(*values.shape[:-1], -1), ggml_type


def convert(folder, path, *, types=lambda name: "F32", metadata=None, tensors=None, fuse=False, **writer_options):
    """Writes the checkpoint in `folder` as GGUF. `types` gives a matrix's type by its name in the file.

    `metadata` and `tensors` change what is written. Returns the weights that the file stands for, by their old names.
    """
    config = AutoConfig.from_pretrained(folder)
    architecture = config.model_type.replace("_", "")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    name_map = gguf.get_tensor_name_map(ARCHITECTURES[architecture], config.num_hidden_layers)
    weights = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    stored, decoded = {}, {}
    # Sorted so that experts are in order, and Q, K and V too.
    for name in sorted(weights, key=lambda name: (name.replace("q_proj", "a_proj").split("."), name)):
        values = weights[name].float().numpy()
        gguf_name = name_map.get_name(re.sub(r"experts\.\d+\.", "experts.", name), try_suffixes=(".weight", ".bias"))
        is_matrix = values.ndim == 2 and "gate_inp" not in gguf_name
        data, ggml_type = encode(values, types(gguf_name) if is_matrix else "F32")
        decoded[name] = torch.from_numpy(gguf.dequantize(data, ggml_type).copy())
        if architecture in ("llama", "smollm3") and re.search(r"attn_[qk]\.", gguf_name):
            data = data.reshape(-1, 2, head_dim // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        if fuse:
            gguf_name = re.sub(r"attn_[qkv]\.", "attn_qkv.", re.sub("(gate|up)_exps", "gate_up_exps", gguf_name))
        stored.setdefault(gguf_name, ([], ggml_type))[0].append(data)
    for name, (parts, ggml_type) in stored.items():
        data = np.concatenate(parts)
        stored[name] = (data.reshape(config.num_experts, -1, data.shape[-1]) if "_exps" in name else data, ggml_type)

    rope = config.rope_parameters
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": head_dim,
    }
    if head_dim * config.num_attention_heads != config.hidden_size:
        keys |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    if architecture == "qwen3moe":
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    if rope["rope_type"] == "llama3":
        scaled = AutoModelForCausalLM.from_config(config).model.rotary_emb.inv_freq
        stored["rope_freqs.weight"] = (
            rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim) / scaled
        ).numpy()
    elif rope["rope_type"] != "default":
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    keys |= vocabulary_metadata(folder, pad_to=config.vocab_size)
    write_gguf(path, architecture, keys | (metadata or {}), stored | (tensors or {}), **writer_options)
    return decoded


def as_gguf(folder, path, **options):
    """The same as `convert`, but returns the path."""
    convert(folder, path, **options)
    return path


def with_weights(folder, target, weights):
    """A copy of the checkpoint that has the weights which `convert` returned."""
    save_file(weights, edited_copy(folder, target) / "model.safetensors", metadata={"format": "pt"})
    return target
