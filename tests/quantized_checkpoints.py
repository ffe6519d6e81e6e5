"""Quantized copies of tiny checkpoints. Each function returns the weights that its copy stands for."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.checkpoints import edited_copy

PROJECTION = re.compile(r".*(_proj|in_proj_qkv|in_proj_z)\.weight")


def compress(folder, target, weights_scheme, activations=None):
    """The `compressed-tensors` package quantizes, packs and saves the model, and says what the weights become."""
    from compressed_tensors import ModelCompressor, QuantizationConfig
    from compressed_tensors.quantization import apply_quantization_config, fake_quantize

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    expected = load_file(folder / "model.safetensors")
    group = {"targets": ["Linear"], "weights": weights_scheme, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    generator = torch.Generator().manual_seed(0)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            levels = 448 if scheme.weights.type == "float" else 2 ** (scheme.weights.num_bits - 1)
            scales = torch.empty_like(module.weight_scale).uniform_(0.5 / levels, 1 / levels, generator=generator)
            module.weight_scale.copy_(scales.bfloat16())
            zeros = getattr(module, "weight_zero_point", None)
            if not scheme.weights.symmetric:
                zeros.random_(-2, 2, generator=generator)
            expected[f"{name}.weight"] = fake_quantize(module.weight, module.weight_scale, zeros, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del stored["lm_head.weight"]
    save_file(stored, _copy(folder, target))
    compressor.update_config(target)
    return expected


def pack_words(values, bits):
    """Packs the last axis into int32 words, with the first value in the lowest bits."""
    stream = np.unpackbits(values.astype(np.uint8)[..., None], axis=-1, count=bits, bitorder="little")
    packed = np.packbits(stream.reshape(len(values), -1), axis=-1, bitorder="little")
    return torch.from_numpy(np.ascontiguousarray(packed).view(np.int32))


def quantize(folder, target, method, *, bits=4, group_size=32, desc_act=False, sym=False, less=None, **config):
    """Writes AWQ or GPTQ tensors, which are [inputs, outputs] before they are packed.

    GPTQ's zero points are stored `less` than they are, by default as the format says.
    """
    less = config.get("checkpoint_format") != "gptq_v2" if less is None else less
    expected = load_file(folder / "model.safetensors")
    stored, random = dict(expected), np.random.default_rng(0)
    for name in [name.removesuffix(".weight") for name in expected if PROJECTION.fullmatch(name)]:
        weight = stored.pop(f"{name}.weight").numpy().T
        groups = np.arange(len(weight)) // (group_size if group_size > 0 else len(weight))
        groups = random.permutation(groups) if desc_act else groups
        shape = groups.max() + 1, weight.shape[1]
        scales = (random.uniform(1, 2, shape) / 2**bits).astype(np.float16)
        zeros = 2 ** (bits - 1) + (np.zeros(shape, int) if sym else random.integers(-1, 2, shape))
        codes = (weight / scales[groups] + zeros[groups]).round().clip(0, 2**bits - 1)
        expected[f"{name}.weight"] = torch.from_numpy((codes - zeros[groups]) * scales[groups]).T.float().contiguous()
        stored[f"{name}.scales"] = torch.from_numpy(scales)
        if method == "awq":
            order = np.arange(weight.shape[1]).reshape(-1, 4, 2).transpose(0, 2, 1).flatten()  # 0 2 4 6 1 3 5 7
            stored[f"{name}.qweight"] = pack_words(codes[:, order], bits)
            stored[f"{name}.qzeros"] = pack_words(zeros[:, order], bits)
        else:
            stored[f"{name}.qweight"] = pack_words(codes.T, bits).T.contiguous()
            stored[f"{name}.qzeros"] = pack_words(zeros - less, bits)
            stored[f"{name}.g_idx"] = torch.from_numpy(groups.astype(np.int32))
    config |= {"quant_method": method, "bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    save_file(stored, _copy(folder, target, quantization_config=config))
    return expected


def to_fp8_blocks(folder, target, side):
    """Writes the `fp8` method, which has a scale for each square of the matrix."""
    expected = load_file(folder / "model.safetensors")
    stored, generator = dict(expected), torch.Generator().manual_seed(0)
    for name, weight in list(expected.items()):
        if PROJECTION.fullmatch(name):
            scales = (1 + torch.rand([-(-size // side) for size in weight.shape], generator=generator)) / 256
            spread = torch.kron(scales, torch.ones(side, side))[: weight.shape[0], : weight.shape[1]]
            stored[name], stored[f"{name}_scale_inv"] = (weight / spread).to(torch.float8_e4m3fn), scales
            expected[name] = stored[name].float() * spread
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [side, side]}
    save_file(stored, _copy(folder, target, quantization_config=config))
    return expected


def to_mxfp4(folder, target):
    """Gives gpt-oss's experts random codes and scales. transformers says what they stand for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    expected = load_file(folder / "model.safetensors")
    stored, generator = dict(expected), torch.Generator().manual_seed(0)
    for name in [name for name in stored if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        shape = experts, outputs, inputs // 32
        stored[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=generator)
        stored[f"{name}_scales"] = scales = torch.randint(121, 124, shape, dtype=torch.uint8, generator=generator)
        expected[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edited_copy(folder, target, quantization_config={"quant_method": "mxfp4"})
    save_file(stored, target / "model.safetensors")
    return expected


def to_static_fp8(folder, target):
    """Writes the `fp8` method as Ministral 3 has it: a scalar for each matrix, and one for its inputs."""
    expected = load_file(folder / "model.safetensors")
    stored = dict(expected)
    for name, weight in list(expected.items()):
        if PROJECTION.fullmatch(name):
            scale = (weight.abs().max() / 400).bfloat16()
            stored[name], stored[f"{name}_scale_inv"] = (weight / scale).to(torch.float8_e4m3fn), scale
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.03, dtype=torch.bfloat16)
            expected[name] = stored[name].float() * scale.float()
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    save_file(stored, _copy(folder, target, quantization_config=config))
    return expected


def stored_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def _copy(folder, target, **changes):
    return edited_copy(folder, target, **changes) / "model.safetensors"
