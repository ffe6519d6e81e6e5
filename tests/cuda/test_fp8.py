"""The format fp8, against torch's own float8."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.protocol import LinearShape, Routing
from paceline.backends.reference import ReferenceBackend
from paceline.errors import OptionError
from tests.engines import complete, endless, random_prompt, runtime_with

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def ops():
    backend = CudaBackend()
    if not backend.traits.has_fp8:
        pytest.skip("this GPU has no fp8")
    return backend


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().float()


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
    assert ((actual - expected).norm(dim=1) < 2e-3 * expected.norm(dim=1)).all()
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


@pytest.mark.parametrize("option", ["quantization", "draft_quantization"])
def test_a_cpu_refuses_it(tiny, option):
    with pytest.raises(OptionError, match=f"{option} fp8 needs a GPU"):
        runtime_with(tiny, backend="reference", **{option: "fp8"})
