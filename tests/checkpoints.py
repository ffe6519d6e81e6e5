"""Tiny random checkpoints, written by transformers."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EOS = 0
VOCAB = 258
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}{% endfor %}<|turn|>assistant:"
MOE = {"family": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
# The hybrid families. Their windows are far shorter than the tests' texts.
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3 = {"family": "gemma3_text", "num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "head_dim": 24}
GEMMA3 |= {"sliding_window": 21, "query_pre_attn_scalar": 40}
GEMMA4 = {"family": "gemma4_text", "num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "head_dim": 16}
GEMMA4 |= {"sliding_window": 21, "global_head_dim": 32, "hidden_size_per_layer_input": 0, "norms": 0.6}
GEMMA4_EDGE = GEMMA4 | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": VOCAB}
GEMMA4_EDGE |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
GEMMA4_MOE = GEMMA4 | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 24}
GEMMA4_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
QWEN35 = {
    "family": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", FULL, "linear_attention"],
}
QWEN35 |= {"head_dim": 32, "linear_key_head_dim": 12, "linear_value_head_dim": 40, "norms": 0.0}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN35_MOE = MOE | QWEN35 | {"family": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24}
GPT_OSS = {"family": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 96}
GPT_OSS |= {"head_dim": 16, "sliding_window": 21}
GPT_OSS["rope_scaling"] = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "truncate": False,
}


def byte_tokenizer():
    symbols = ["<|end|>", "<|turn|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(symbols[:2])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def tiny_config(family="llama", **changes):
    sizes = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    return AutoConfig.for_model(family, **sizes | {"eos_token_id": EOS, "bos_token_id": None} | changes)


def write_checkpoint(
    folder, family="llama", *, norms=1.0, noise=0.0, pad_to=None, dtype=torch.float32, shard="1GB", **changes
):
    config = tiny_config(family, **changes)
    model = AutoModelForCausalLM.from_config(config)
    weights, disturbance = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    with torch.no_grad():
        # Larger than the usual start, and in norms and biases too, so that every tensor shows in the logits.
        scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
        for name, parameter in *model.named_parameters(), *scalars:
            # With a low decay rate, a wrong recurrent state still shows many tokens later.
            means = {"A_log": -4.0, "linear_attn.norm": 1.0, "norm": norms, "scal": 1.0, "sinks": 3.0}
            mean = next((mean for part, mean in means.items() if part in name), 0.0)
            # A large bias takes an activation to where it is clamped.
            parameter.normal_(mean, 3.0 if name.endswith(("sinks", "gate_up_proj_bias")) else 0.2, generator=weights)
            parameter += noise * torch.randn(parameter.shape, generator=disturbance)
    if pad_to:
        model.resize_token_embeddings(pad_to, mean_resizing=False)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save_pretrained(folder)
    return folder


def edited_copy(source, target, filename="config.json", **changes):
    shutil.copytree(source, target)
    path = target / filename
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return target


def word_tokenizer(corpus, size):
    """Like Llama 2's: SentencePiece's BPE with a prefix space and a token for each byte. Its template differs too."""
    specials = ["</s>", "<s>", "<|user|>", "<|bot|>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=size, special_tokens=specials, show_progress=False)
    )
    state = json.loads(trained.to_str())["model"]
    tokenizer = Tokenizer(models.BPE(state["vocab"], list(map(tuple, state["merges"])), byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    tokenizer.decoder = decoders.Sequence(list(steps))
    tokenizer.add_special_tokens(specials[:4])
    template = (
        "<s>{% for m in messages %}{{ '<|bot|>' + m.content + '</s>' if m.role == 'assistant' else '<|user|>' + "
        "m.content }}{% endfor %}<|bot|>"
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", chat_template=template)


def write_relabelled(source, target):
    """Writes the same model with other token ids, so that it drafts perfectly if its tokens are translated."""
    shutil.copytree(source, target)
    old_ids = [0, 1, *range(VOCAB - 1, 1, -1)]  # It is its own inverse.
    state = json.loads((target / "tokenizer.json").read_text())
    state["model"]["vocab"] = {token: old_ids[index] for token, index in state["model"]["vocab"].items()}
    (target / "tokenizer.json").write_text(json.dumps(state))
    tensors = load_file(source / "model.safetensors")
    moved = {name: tensors[name][old_ids] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    save_file(tensors | moved, target / "model.safetensors")
    return target
