"""The kernels in a layer of a pass of one row, each of which costs a GPU over a microsecond however little it does."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from paceline.backends.cuda.device import InterpretedDevice
from paceline.backends.cuda.humming import HummingMatrix
from paceline.backends.cuda.kernels import sampling
from paceline.backends.program import ProgramRunner
from paceline.models.layers import DecoderLayer
from paceline.runner.profiling import time_pass
from tests.checkpoints import FULL, GEMMA3, MOE, write_checkpoint
from tests.cuda import stand_ins
from tests.engines import runtime_with

pytestmark = pytest.mark.cuda


class TorchLaunches(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self._launches = launches

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        if not (operation.is_view or "empty" in str(operation)):
            self._launches.append(str(operation))
        return operation(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("config", "quantization", "expected"),
    [
        ({}, "none", 10),
        ({}, "int4", 10),  # V has another format than Q and K.
        ({}, "fp8", 11),  # Attention's output is quantized by itself.
        (GEMMA3 | {"layer_types": [FULL] * 3}, "int8", 10),
        (MOE, "none", 14),
        (MOE, "int4", 14),
    ],
)
def test_a_layer_has_few_launches(tmp_path, monkeypatch, config, quantization, expected):
    stand_ins.install(monkeypatch)
    sizes = {"num_hidden_layers": 3, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
    model = write_checkpoint(tmp_path, dtype=torch.bfloat16, **config | sizes)
    runner = runtime_with(model, device="cuda", draft="none", quantization=quantization).engine.runner
    launches, layer_starts, forward = [], [], DecoderLayer.forward

    def humming(matrix, x, groups):
        launches.append("humming")
        return x.new_empty(groups.num_entries if groups else len(x), matrix.packing.outputs)

    def cublas(device, x, weight, dtype):
        launches.append("cublas")
        return x.new_empty(len(x), len(weight), dtype=dtype)

    monkeypatch.setattr(
        type(sampling._edit), "__getitem__", lambda kernel, grid: lambda *_, **__: launches.append(kernel)
    )
    monkeypatch.setattr(HummingMatrix, "multiply", humming)
    monkeypatch.setattr(InterpretedDevice, "multiply", cublas)
    monkeypatch.setattr(DecoderLayer, "forward", lambda *given: layer_starts.append(len(launches)) or forward(*given))
    monkeypatch.setattr(runner, "_program_runner", ProgramRunner())
    with TorchLaunches(launches):
        time_pass(runner, 1)
    middle_layer = launches[layer_starts[1] : layer_starts[2]]
    assert len(middle_layer) == expected, middle_layer
