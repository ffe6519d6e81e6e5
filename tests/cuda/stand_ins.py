"""Strict stand-ins for the kernel libraries, which need a GPU. Each computes what its library defines.

They take only the calls that `make gpu-check` has run on the real ones, and check every shape, dtype and argument.
"""

import json
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from paceline.backends.cuda.device import InterpretedDevice

MULTIPROCESSORS = 4


def install(monkeypatch):
    """Returns the calls that the libraries get, as lists by the library's name."""
    calls = SimpleNamespace(humming=[], compiled=[], cublas=[], cudnn=[])
    contents = {
        "humming": {"ops": SimpleNamespace(pack_weight=pack_weight)},
        "humming.layer": {"HummingLayer": lambda **settings: HummingLayer(calls, **settings)},
        "humming.tune": {"get_heuristics_config": get_heuristics_config},
        "humming.kernel": {},
        "humming.kernel.humming": {"HummingKernel": SimpleNamespace(prepare_kernels=_noting(calls.compiled, prepare))},
    }
    for name, attributes in contents.items():
        module = ModuleType(name)
        vars(module).update(attributes, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(InterpretedDevice, "has_libraries", True)
    monkeypatch.setattr(torch, "_scaled_mm", _noting(calls.cublas, scaled_mm))
    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", _noting(calls.cudnn, cudnn_attention))
    return calls


def _noting(calls, function):
    def noted(*arguments, **keywords):
        calls.append(arguments)
        return function(*arguments, **keywords)

    return noted


def pack_weight(codes, bits):
    """A row is one little-endian stream of bits."""
    assert codes.dtype == torch.uint8
    assert codes.is_contiguous()
    assert codes.shape[-1] % 32 == 0
    assert int(codes.max()) < 2**bits
    stream = np.unpackbits(codes.numpy()[..., None], axis=-1, count=bits, bitorder="little").reshape(len(codes), -1)
    return torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little").view(np.int32))


def prepare(layer_config, *, compute_config, tuning_config):
    assert all(isinstance(config, str) for config in (layer_config, compute_config, tuning_config))


def get_heuristics_config(layer_config, *, shape_m, gemm_type):
    assert type(shape_m) is int
    assert gemm_type == ("indexed" if layer_config.num_experts else "dense")
    rows = shape_m // max(layer_config.num_experts, 1)
    tile_rows = 8 if rows <= 8 else 24 if layer_config.num_experts else min(rows, 128)
    tile_outputs = 512 if layer_config.num_experts and rows > 8 else 128
    return {"block_shape": (tile_rows, tile_outputs, 64), "use_stream_k": True, "use_tma": True}


class HummingLayer:
    def __init__(
        self, calls, *, shape_n, shape_k, weight_config, num_experts, pad_n_to_multiple, pad_k_to_multiple, torch_dtype
    ):
        self._is_mxfp4 = weight_config == {"quant_method": "mxfp4"}
        if self._is_mxfp4:
            assert torch_dtype == torch.bfloat16
            weight_config = {"dtype": "uint4", "group_size": 32, "has_zero_point": False, "is_fp_zero_point": False}
        assert weight_config.keys() == {"dtype", "group_size", "has_zero_point", "is_fp_zero_point"}
        assert weight_config["has_zero_point"] == weight_config["is_fp_zero_point"]
        assert torch_dtype in (torch.float16, torch.bfloat16)
        assert pad_n_to_multiple % 256 == pad_k_to_multiple % 128 == shape_k % 32 == 0
        self._calls, self._dtype, self._num_inputs = calls, torch_dtype, shape_k
        self._is_fp8, self._group_size = weight_config["dtype"] == "float8e4m3", weight_config["group_size"]
        self._bits = 8 if self._is_fp8 else int(weight_config["dtype"].removeprefix("uint"))
        assert self._bits in (4, 5, 6, 8)
        assert self._group_size in (16, 32, 64, 128, 256)
        rows = (num_experts, shape_n) if num_experts else (shape_n,)
        self.weight = torch.empty(*rows, shape_k * self._bits // 32, dtype=torch.int32)
        self.weight_scale = torch.full((*rows, -(-shape_k // self._group_size)), torch.nan, dtype=torch_dtype)
        if self._is_mxfp4:
            self.weight = self.weight.view(torch.uint8)
            self.weight_scale = torch.full_like(self.weight_scale, 255, dtype=torch.uint8)
        self._has_zeros = weight_config["has_zero_point"]
        if self._has_zeros:
            assert not self._is_fp8
            self.zero_point = self.weight_scale.clone()
        self._config = SimpleNamespace(
            shape_n=shape_n + -shape_n % pad_n_to_multiple,
            shape_k=shape_k + -shape_k % pad_k_to_multiple,
            num_experts=num_experts or 0,
            to_str=lambda: json.dumps([shape_n, shape_k, weight_config]),
        )
        self.humming_config = None

    def transform(self):
        stream = np.unpackbits(self.weight.numpy().view(np.uint8), axis=-1, bitorder="little")
        stream = stream.reshape(*self.weight.shape[:-1], self._num_inputs, self._bits)
        codes = torch.from_numpy(np.packbits(stream, axis=-1, bitorder="little")[..., 0])

        def by_input(by_group):
            return by_group.float().repeat_interleave(self._group_size, -1)[..., : self._num_inputs]

        if self._is_mxfp4:
            self.weight_scale = self.weight_scale.view(torch.float8_e8m0fnu)
            levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8] * torch.where(codes < 8, 1, -1)
        elif self._is_fp8:
            levels = codes.view(torch.float8_e4m3fn).float()
        else:
            levels = codes - (by_input(self.zero_point) if hasattr(self, "zero_point") else 2.0 ** (self._bits - 1))
        self._weights = (levels.to(self._dtype) * by_input(self.weight_scale)).to(self._dtype).float()
        assert self._weights.isfinite().all()
        self.humming_config = self._config
        # The library pads the tensors, and puts them in an order of its own.
        tensors = [vars(self).pop(name) for name in ("weight", "weight_scale", "zero_point") if name in vars(self)]
        shapes = [(*one.shape[:-2], self._config.shape_n, one.shape[-1]) for one in tensors]
        self.parameters = lambda: map(torch.Tensor.new_empty, tensors, shapes)

    def __call__(
        self, x, *, tuning_config, compute_config, sorted_ids=None, expert_ids=None, num_tokens_padded=None, top_k=1
    ):
        self._calls.humming.append(len(x))
        assert (x.dtype, x.shape[1:], x.is_contiguous()) == (self._dtype, (self._num_inputs,), True)
        assert json.loads(compute_config) == {"gemm_type": "indexed" if self._config.num_experts else "dense"}
        buckets, num_rows = json.loads(tuning_config), len(x) * top_k
        assert len(buckets) <= 8
        (config,) = [config for low, high, config in buckets if low < num_rows <= high]
        if self._has_zeros and config.get("use_tma_bzp", config["use_tma"]):
            assert config["block_shape"][1] <= 256
        if not self._config.num_experts:
            assert sorted_ids is expert_ids is num_tokens_padded is None
            assert is_repeatable(config, num_rows, self._config)
            return (x.float() @ self._weights.T).to(self._dtype)

        assert not config["use_stream_k"]
        assert sorted_ids.dtype == expert_ids.dtype == num_tokens_padded.dtype == torch.int32
        blocks = sorted_ids[: int(num_tokens_padded)].view(-1, config["block_shape"][0])
        assert sorted(blocks[blocks != num_rows].tolist()) == list(range(num_rows))
        out = x.new_empty(num_rows, self._weights.shape[1])
        for block, expert in zip(blocks, expert_ids.tolist(), strict=False):
            entries = block[block < num_rows].long()
            out[entries] = (x[entries // top_k].float() @ self._weights[expert].T).to(self._dtype)
        return out


def is_repeatable(config, num_rows, shape):
    """Follows Humming's Stream-K scheduler. It adds up to three parts of a tile in turn, and more atomically."""
    if not config["use_stream_k"]:
        return True
    tile_rows, tile_outputs, tile_inputs = config["block_shape"]
    num_tiles, steps = -(-num_rows // tile_rows) * (shape.shape_n // tile_outputs), shape.shape_k // tile_inputs
    programs = config.get("num_sms", MULTIPROCESSORS) * config.get("num_ctas_per_sm", 1)
    if num_tiles > programs:
        num_tiles %= programs
        num_tiles += programs * (0 < 10 * num_tiles <= programs)
    share = max(-(-num_tiles * steps // programs), 2)
    return all(((tile + 1) * steps - 1) // share - tile * steps // share < 3 for tile in range(num_tiles))


def scaled_mm(x, weight, x_scales, weight_scales, *, out_dtype):
    assert x.dtype == weight.dtype == torch.float8_e4m3fn
    assert all(tensor.is_contiguous() for tensor in (x, weight.T, x_scales, weight_scales))
    assert weight.shape[0] % 16 == weight.shape[1] % 16 == 0
    assert (x_scales.shape, weight_scales.shape) == ((len(x), 1), (1, weight.shape[1]))
    assert (x_scales.dtype, weight_scales.dtype, out_dtype) == (torch.float32, torch.float32, torch.bfloat16)
    return (x.float() @ weight.float() * x_scales * weight_scales).to(out_dtype)


def cudnn_attention(query, key, value, bias, computes_log_sums, dropout, is_causal, returns_debug_mask, *, scale):
    assert (bias, computes_log_sums, dropout, returns_debug_mask) == (None, True, 0.0, False)
    assert query.dtype == key.dtype == value.dtype in (torch.float16, torch.bfloat16)
    assert query.stride(3) == key.stride(3) == value.stride(3) == 1
    assert key.shape == value.shape == (1, key.shape[1], key.shape[2], query.shape[3])
    assert query.shape[2] == key.shape[2] or not is_causal
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = query.float() @ key.mT * scale
    if is_causal:
        scores += torch.full(scores.shape[2:], -torch.inf).triu(1)
    return (scores.softmax(3) @ value).to(query.dtype), scores.logsumexp(3, keepdim=True), None
