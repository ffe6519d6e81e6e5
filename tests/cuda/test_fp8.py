"""The format fp8, against torch's own float8."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline.backends.coded_formats import FP8_FORMATS
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels.matmul import look_up
from paceline.backends.reference import ReferenceBackend
from paceline.backends.shapes import LinearShape, Routing
from paceline.errors import OptionError
from tests.checkpoints import write_checkpoint
from tests.engines import complete, endless, random_prompt, runtime_with
from tests.models.logits import runner_logits
from tests.quantized_checkpoints import to_fp8_blocks, to_static_fp8

pytestmark = pytest.mark.cuda
WIDER_THAN_A_BLOCK = {"hidden_size": 192, "head_dim": 64, "intermediate_size": 320}


@pytest.fixture(scope="module")
def ops():
    backend = CudaBackend()
    if not backend.traits.has_fp8:
        pytest.skip("this GPU has no fp8")
    return backend


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rounded(rows):
    scales = (rows.abs().amax(1, keepdim=True) / 448).clamp(min=1e-30)
    return (rows / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 40, 16), (5, 70, 700), (20, 33, 5000), (130, 130, 96)])
def test_a_product_is_that_of_the_rounded_inputs_and_weights(ops, rows, outputs, inputs):
    x, weight = random(rows, inputs), random(outputs, inputs)
    x[-1] *= 2**-20  # each row has its own scale
    weight[0] = 0
    linear = ops.new_linear(LinearShape(outputs, inputs, "fp8"), weight.split(16))
    actual = torch.from_numpy(ops.to_host(ops.linear(ops.from_host(x.numpy()), linear)))
    expected = rounded(x) @ rounded(weight).T
    # The result is bfloat16, and Hopper's tensor cores keep about 14 bits while they sum fp8 products.
    assert ((actual - expected).norm(dim=1) < 8e-3 * expected.norm(dim=1)).all()
    assert ops.linear_bytes(LinearShape(outputs, inputs, "fp8")) == outputs * (inputs + 4)


def test_a_table_gives_its_rounded_rows(ops):
    table = ops.new_linear(LinearShape(9, 48, "fp8"), [random(9, 48)])
    torch.testing.assert_close(ops.embed(table, [7, 0]).cpu(), rounded(random(9, 48))[[7, 0]])


def test_experts_stay_near_the_unrounded_ones(ops):
    def mixed(backend, weight_format):
        shapes = LinearShape(128, 64, weight_format, "silu"), LinearShape(64, 64, weight_format)
        experts = [backend.new_experts(s, [[rows] for rows in random(4, s.outputs, 64) / 8]) for s in shapes]
        x, router_logits = (
            backend.from_host(rows.numpy()) for rows in (random(6, 64) * 2.0 ** torch.arange(6)[:, None], random(6, 4))
        )
        return torch.from_numpy(backend.to_host(backend.mix_experts(x, router_logits, Routing(2, True), *experts)))

    expected = mixed(ReferenceBackend(), "float32")
    assert ((mixed(ops, "fp8") - expected).norm(dim=1) < 0.12 * expected.norm(dim=1)).all()


def test_a_model_scores_a_prompt_as_transformers_does_with_the_same_rounding(ops, tiny):
    prompt = random_prompt(24)
    runtime = runtime_with(tiny, draft="none", device="cuda", quantization="fp8")
    (result,) = complete(runtime, [prompt], [endless(1, prompt_logprobs=0)])
    actual = torch.tensor([entry.logprob for entry in result.prompt_logprobs if entry])
    assert ": fp8," in runtime.description

    def distance():
        return (actual - oracle(torch.tensor([prompt])).logits[0].log_softmax(1)[range(23), prompt[1:]]).abs().mean()

    oracle = AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    from_unrounded = distance()
    for module in oracle.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight.copy_(rounded(module.weight))
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda module, inputs: rounded(inputs[0][0])[None])
    # An activation that was held in 16 bits sometimes rounds the other way.
    assert distance() < 0.7 * from_unrounded


@pytest.mark.parametrize(
    ("write", "weight_format", "tolerance"),
    [(partial(to_fp8_blocks, side=128), "fp8_g128", 0.02), (to_static_fp8, "fp8_rows", 0.15)],
)
def test_an_fp8_checkpoint_stays_in_fp8(ops, tmp_path, capsys, write, weight_format, tolerance):
    """With a scale for each row, the activations are rounded to fp8 too."""
    original = write_checkpoint(tmp_path / "original", **WIDER_THAN_A_BLOCK, num_hidden_layers=1)
    weights, prompt = write(original, tmp_path / "model"), random_prompt(12)
    runtime = runtime_with(tmp_path / "model", draft="none", device="cuda", quiet=False)
    assert "int8" not in capsys.readouterr().err
    down = "model.layers.0.mlp.down_proj"
    assert runtime.loaded.checkpoints[0].formats.by_tensor[down] == weight_format
    if table := runtime.engine.runner.decoder._layers[0].mlp._down.table:  # Humming's layout cannot be read back.
        torch.testing.assert_close(
            look_up(table, 320, torch.arange(192, device=ops.device), 0).cpu(), weights[f"{down}.weight"]
        )
    oracle = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32).requires_grad_(False)
    oracle.load_state_dict(weights)
    expected = oracle(torch.tensor([prompt])).logits[0]
    assert (
        torch.from_numpy(runner_logits(runtime.engine.runner, prompt)) - expected
    ).norm() < tolerance * expected.norm()


def test_a_nan_among_fp8_codes_shows_that_a_file_is_damaged():
    rows = FP8_FORMATS["fp8_g128"].random_rows(2, 128, torch.Generator())
    assert FP8_FORMATS["fp8_g128"].is_finite(rows)
    rows[1, 77] = 255
    assert not FP8_FORMATS["fp8_g128"].is_finite(rows)


@pytest.mark.parametrize("option", ["quantization", "draft_quantization"])
def test_a_cpu_refuses_it(tiny, option):
    with pytest.raises(OptionError, match=f"{option} fp8 needs a GPU"):
        runtime_with(tiny, backend="reference", **{option: "fp8"})
