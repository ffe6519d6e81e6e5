"""Rewrites the header of a GGUF file from Ollama's converter as llama.cpp's converter would have written it.

Ollama keeps a model's vision and audio towers in the same file, has other names for some keys and tensors, and leaves
out settings that its own engine knew. No file says who wrote it, so each rule leaves llama.cpp's files alone.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from paceline.loader.gguf.header import GgufTensor
from paceline.loader.gguf.token_types import BYTE_TOKEN, NORMAL_TOKEN, USER_DEFINED_TOKEN

_TOWER_TENSORS = ("v.", "a.", "mm.", "model.vision_tower.")
_TOWER_KEYS = ("vision.", "vision_", "audio.", "mm.", "image_token_", "spatial_merge_size")
_TOKEN_LISTS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")
_SPLIT_RULE = "tokenizer.ggml.pre"
_LLAMA_3_END_OF_TURN = 128_009

# Gemma 3 stretches its rope eightfold in the sizes that have this context, or these numbers of layers.
_GEMMA_3_LONG_CONTEXT = 131_072
_GEMMA_3_STRETCHED_LAYERS = (34, 48, 62)
# Gemma 3 has no system role. That message goes before the first one of the user.
_GEMMA_3_TEMPLATE = (
    "{{ bos_token }}"
    "{% set system = messages[:1] | selectattr('role', 'eq', 'system') | list %}"
    "{% for message in messages[system | length:] %}"
    "{% if message.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('The user and the assistant must take turns') }}"
    "{% endif %}"
    "<start_of_turn>{{ loop.cycle('user', 'model') }}\n"
    "{{ system[0].content + '\\n\\n' if system and loop.first else '' }}{{ message.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)

# An earlier converter left Qwen3.5's MTP layer under `mtp.`, with these names for the parts outside its decoder layer.
_MTP_PARTS = {
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
    "shared_head.norm": "nextn.shared_head_norm",
}
_MTP_EXPERT = re.compile(r"mlp\.experts\.(\d+)\.(gate|up|down)_proj")


class _File:
    """A header under repair. `settings` has the keys under the architecture's name, without that name."""

    def __init__(self, prefix: str, metadata: dict[str, Any], tensors: dict[str, GgufTensor]) -> None:
        self.metadata = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
        settings = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.settings = {key: value for key, value in settings.items() if not key.startswith(_TOWER_KEYS)}
        self.tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_TOWER_TENSORS)}
        self.had_towers = len(self.settings) < len(settings) or len(self.tensors) < len(tensors)

    def rename_keys(self, names: dict[str, str]) -> None:
        for old, new in names.items():
            if old in self.settings:
                self.settings.setdefault(new, self.settings.pop(old))

    def drop_keys(self, *keys: str) -> None:
        for key in keys:
            self.settings.pop(key, None)

    def drop_key_if(self, key: str, value: object) -> None:
        if self.settings.get(key) == value:
            del self.settings[key]

    def rename_tensors(self, old_ending: str, new_ending: str) -> None:
        for old in [name for name in self.tensors if name.endswith(old_ending)]:
            if (new := old.removesuffix(old_ending) + new_ending) not in self.tensors:
                self.tensors[new] = replace(self.tensors.pop(old), name=new)

    def number(self, key: str) -> int:
        """Zero if the key is missing or damaged, which reading the config reports."""
        return value if type(value := self.settings.get(key)) is int else 0

    def token_list(self, key: str = _TOKEN_LISTS[0]) -> list[Any]:
        return items if isinstance(items := self.metadata.get(key), list) else []

    def name_split_rule(self, name: str) -> None:
        if self.metadata.get(_SPLIT_RULE) in (None, "", "default"):
            self.metadata[_SPLIT_RULE] = name


def _repair_gemma3(file: _File) -> None:
    settings, metadata = file.settings, file.metadata
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    is_ollamas = (
        file.had_towers
        or "attention.layer_norm_rms_epsilon" not in settings
        or settings.keys() & {"rope.global.freq_base", "rope.local.freq_base"}
        or metadata.keys() & {"tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"}
    )
    if not is_ollamas:
        return
    if "rope.global.freq_base" in settings:  # That converter wrote Gemma 2's cap for a model that has none.
        file.drop_key_if("final_logit_softcapping", 30)
    file.rename_keys({"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"})
    settings.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    settings.setdefault("rope.freq_base", 1e6)
    is_long = file.number("context_length") >= _GEMMA_3_LONG_CONTEXT
    if is_long or file.number("block_count") in _GEMMA_3_STRETCHED_LAYERS:
        settings.setdefault("rope.scaling.factor", 8.0)
    if embedding := file.tensors.get("token_embd.weight"):  # It has no row for the last token, which is for images.
        metadata |= {key: items[: embedding.shape[0]] for key in _TOKEN_LISTS if (items := file.token_list(key))}
    if "<start_of_turn>" in file.token_list():
        metadata.setdefault("tokenizer.chat_template", _GEMMA_3_TEMPLATE)
    _restore_user_defined_pieces(file)


def _restore_user_defined_pieces(file: _File) -> None:
    """Ollama calls them normal, and merges do not reach them all. SentencePiece has them before its bytes, unscored."""
    tokens, scores, types = map(file.token_list, _TOKEN_LISTS)
    if BYTE_TOKEN in types and len(tokens) == len(scores) == len(types):
        file.metadata[_TOKEN_LISTS[2]] = types = list(types)
        for index in range(types.index(BYTE_TOKEN)):
            if types[index] == NORMAL_TOKEN and scores[index] == 0 and len(str(tokens[index])) > 1:
                types[index] = USER_DEFINED_TOKEN


def _repair_gemma4(file: _File) -> None:
    if file.metadata.get("tokenizer.ggml.model") == "llama" and "tokenizer.ggml.merges" in file.metadata:
        # Its scores are only the ids, so they do not give the order of the merges.
        file.metadata["tokenizer.ggml.model"] = "gemma4"
    file.rename_tensors(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")


def _repair_llama(file: _File) -> None:
    if file.token_list()[_LLAMA_3_END_OF_TURN:][:1] == ["<|eot_id|>"]:
        file.name_split_rule("llama-bpe")


def _repair_mistral3(file: _File) -> None:
    file.rename_keys(
        {
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        }
    )
    file.drop_key_if("rope.scaling.mscale", 1)
    # What the model's config leaves out is written as zero.
    for key in "attention.key_length", "attention.value_length":
        file.drop_key_if(key, 0)
    file.name_split_rule("tekken")


def _repair_qwen35(file: _File) -> None:
    # The sections of the rope are for images, and this family always renormalizes its experts' weights.
    file.drop_keys("mrope_sections", "rope.mrope_section", "rope.mrope_interleaved", "norm_top_k_prob")
    file.drop_key_if("ssm.v_head_reordered", True)
    file.drop_key_if("feed_forward_length", 0)
    kv_heads = file.settings.get("attention.head_count_kv")
    if isinstance(kv_heads, list) and len(counts := set(kv_heads) - {0}) == 1:
        file.settings["attention.head_count_kv"] = counts.pop()
        if 0 in kv_heads:
            file.settings.setdefault("attention.recurrent_layers", [not count for count in kv_heads])
    file.rename_tensors(".ssm_dt", ".ssm_dt.bias")
    _move_mtp_layer(file)


def _move_mtp_layer(file: _File) -> None:
    """Makes the MTP layer the last block. The model runs without one that is only partly there, or has more layers."""
    old_names = [name for name in file.tensors if name.startswith("mtp.")]
    stored = {name.removeprefix("mtp.").removesuffix(".weight"): file.tensors.pop(name) for name in old_names}
    is_one_layer = stored.keys() >= {"fc", "layers.0.attn_q"} and "layers.1.attn_q" not in stored
    if not is_one_layer or file.number("nextn_predict_layers"):
        return
    index = file.number("block_count")
    file.settings |= {"block_count": index + 1, "nextn_predict_layers": 1}
    for name, tensor in stored.items():
        if name in _MTP_PARTS or name.startswith("layers.0."):
            part = _MTP_PARTS.get(name) or _MTP_EXPERT.sub(r"ffn_\2.\1", name.removeprefix("layers.0."))
            # Every other norm of the file has had one added.
            moved = replace(tensor, name=f"blk.{index}.{part}.weight", addend=float(part.endswith("norm")))
            file.tensors[moved.name] = moved


_REPAIRS: dict[str, Callable[[_File], None]] = {
    "gemma3": _repair_gemma3,
    "gemma4": _repair_gemma4,
    "llama": _repair_llama,
    "mistral3": _repair_mistral3,
    "qwen35": _repair_qwen35,
    "qwen35moe": _repair_qwen35,
}


def in_llama_cpp_form(
    architecture: str | None, metadata: dict[str, Any], tensors: dict[str, GgufTensor]
) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """Returns the metadata and the tensors of the text model."""
    if architecture not in _REPAIRS:
        return metadata, tensors
    file = _File(f"{architecture}.", metadata, tensors)
    if file.settings.get("rope.scaling.type") in ("", "default"):
        file.settings["rope.scaling.type"] = "none"
    _REPAIRS[architecture](file)
    return file.metadata | {f"{architecture}.{key}": value for key, value in file.settings.items()}, file.tensors
