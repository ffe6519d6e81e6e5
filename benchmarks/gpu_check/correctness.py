"""The checks that need real sizes, which the tests do not have."""

import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.dummy_models import Shape, build_on, write_model
from benchmarks.gpu_check.scale import Rows, Scale
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.kernels.common import INTERPRETED
from paceline.backends.program import ProgramRunner
from paceline.backends.segments import Segment, SegmentBatch, pages_for, shared_table
from paceline.backends.shapes import KvShape
from paceline.build import build
from paceline.config import EngineOptions
from paceline.loader.discovery import open_target
from paceline.sampling.params import SamplingParams

_TOLERANCE = 0.02  # of a row's norm, which is a few roundings to bfloat16
_LAYERS = 4
_COMPARED_LAYERS, _COMPARED_VOCAB = 6, 8192


def attention(scale: Scale) -> Rows:
    """Compares attention in bfloat16 with torch's, for a prefill and for trees on contexts that get split."""
    ops = CudaBackend()
    for shape in scale.medium, scale.large, scale.small:
        for tree_rows in 0, 4, min(60, scale.contexts[0] // 8):
            error = _attention_error(ops, shape, pages_for(scale.contexts[0]), scale.contexts[0], tree_rows)
            yield _checked(error, heads=shape["num_attention_heads"], tree_rows=tree_rows)


def last_pages(scale: Scale) -> Rows:
    """Attends in the last layer and pages of a pool that fills the GPU, where a 32-bit offset would overflow."""
    ops = CudaBackend()
    num_pages = int(scale.pool_share * ops.free_bytes(1)) // ops.page_bytes(_kv_shape(scale.medium))
    error = _attention_error(ops, scale.medium, max(num_pages, 8), min(scale.contexts[0], 128), 4)
    yield _checked(error, pool_gb=num_pages * ops.page_bytes(_kv_shape(scale.medium)) / 1e9)


def replay(scale: Scale) -> Rows:
    """Compares replayed passes with eager ones. A size's second batch has other tokens and segments than its first."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder), scale.small)
        with closing(build_on(CudaBackend(), model, {**scale.options, "draft": "none"})) as runtime:
            runner = runtime.engine.runner
            recorded = runner._program_runner
            for num_rows in np.repeat(scale.pass_rows, 2).tolist():
                cuts = np.unique([0, *rng.integers(num_rows, size=num_rows // 4), num_rows])
                segments, first_page = [], 0
                for length in np.diff(cuts).tolist():
                    table = shared_table(range(first_page, first_page := first_page + pages_for(length)))
                    tokens = rng.integers(runner.vocab_size, size=length).tolist()
                    segments.append(Segment(tokens, range(length), length, table, logit_rows=length))
                results = []
                for runner._program_runner in recorded, ProgramRunner():
                    results.append(runner.forward(segments))
                yield _checked(_error(*results), tolerance=0.1, rows=num_rows)  # The roundings add up over the layers.


def logprobs(scale: Scale, model: str) -> Rows:
    """Compares bfloat16 with transformers in float32, at a model's real widths with a few random layers.

    The prompt takes two chunks, and the answer is decoded with graphs. We must be about as close as transformers is.
    """
    shape, device = getattr(scale, model), CudaBackend().device
    vocab_size = min(shape["vocab_size"], _COMPARED_VOCAB)
    shape = {**shape, "num_hidden_layers": min(shape["num_hidden_layers"], _COMPARED_LAYERS), "vocab_size": vocab_size}
    shape |= {"tie_word_embeddings": False}  # A random model with tied embeddings is sure to repeat its token.
    shape |= {"vocab_size_per_layer_input": vocab_size} if model == "edge" else {}
    torch.manual_seed(0)
    with device:
        oracle = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).eval().requires_grad_(False)
    prompt = torch.randint(vocab_size, (3 * scale.prefills[0] // 2,)).tolist()
    params = SamplingParams(max_tokens=scale.repeats, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    options = EngineOptions(device="cuda", draft=("none",), kv_cache_memory_bytes=2**30, **scale.options)
    with tempfile.TemporaryDirectory() as folder:
        oracle.save_pretrained(write_model(Path(folder), shape))
        with closing(build(folder, options)) as runtime:
            (result,) = runtime.sync_engine.results([runtime.input_processor.create_requests(prompt, params)])
    tokens = torch.tensor(prompt + result.token_ids, device=device)
    ours = torch.tensor([entry.logprob for entry in (*result.prompt_logprobs[1:], *result.logprobs)], device=device)

    def oracle_logprobs() -> Tensor:
        return oracle(tokens[None, :-1]).logits[0].float().log_softmax(1).gather(1, tokens[1:, None])[:, 0]

    theirs = oracle_logprobs()
    oracle.float()
    exact = oracle_logprobs()
    for part, places in ("prompt", slice(len(prompt) - 1)), ("answer", slice(len(prompt) - 1, None)):
        error, their_error = (float((values - exact)[places].square().mean().sqrt()) for values in (ours, theirs))
        yield {"part": part, "rms_error": error, "that_of_transformers": their_error}
        if not error < 2 * their_error + 0.005:
            raise AssertionError("Paceline is further from float32 than transformers' bfloat16 is")


def library_trials(scale: Scale) -> Rows:
    """Runs the check with which an engine starts, for every model's matrices in int4. None may be turned down."""
    warnings: list[str] = []
    ops = CudaBackend(notify=warnings.append)
    with tempfile.TemporaryDirectory() as folder:
        for model in "medium", "large", "small", "mixture", "hybrid", "windowed", "edge":
            path = write_model(Path(folder, model), getattr(scale, model))
            ops.prepare_linears(open_target(path, EngineOptions(quantization="int4")).inventory.shapes())
            yield {"model": getattr(scale, model)["model_type"], "warnings": len(warnings)}
    if warnings and not INTERPRETED:  # A rehearsal has no libraries.
        raise AssertionError("\n".join(warnings))


def _attention_error(ops: CudaBackend, shape: Shape, num_pages: int, length: int, tree_rows: int) -> float:
    """Prefills `length` rows into the pool's last pages. The last `tree_rows` are a tree, in a second pass."""
    heads, kv_heads, dim = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    cache = ops.new_cache(_kv_shape(shape), num_pages)
    table = shared_table(range(num_pages - 1, num_pages - 1 - pages_for(length), -1))
    settings = ops.new_attention(scale=dim**-0.5, rope=None, query_norm=None, key_norm=None)
    qkv = torch.randn(length, (heads + 2 * kv_heads) * dim, generator=torch.Generator().manual_seed(0))
    qkv = qkv.bfloat16().float().to(ops.device)
    start, parents = length - tree_rows, [(node - 1) // 2 for node in range(tree_rows)]
    for first, end in [(0, start), (start, length)][: 1 + bool(tree_rows)]:
        segment = Segment([0] * (end - first), range(first, end), end, table, parents if first else [])
        plan = ops.plan(cache, SegmentBatch.of([segment]), num_heads=heads)
        actual = ops.attend(qkv[first:end], plan, _LAYERS - 1, settings)

    num_checked = tree_rows or min(length, 256)
    is_visible = torch.arange(length) <= torch.arange(length - num_checked, length)[:, None]
    for node, parent in enumerate(parents):
        is_visible[node, start:] = is_visible[parent, start:] if parent >= 0 else False
        is_visible[node, start + node] = True
    queries, keys, values = qkv.view(length, -1, dim).transpose(0, 1).split([heads, kv_heads, kv_heads])
    expected = functional.scaled_dot_product_attention(
        queries[:, -num_checked:], keys, values, is_visible.to(ops.device), enable_gqa=True
    )
    return _error(actual[-num_checked:], expected.transpose(0, 1).flatten(1))


def _kv_shape(shape: Shape) -> KvShape:
    return KvShape(_LAYERS, shape["num_key_value_heads"], shape["head_dim"], "bfloat16")


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _checked(error: float, tolerance: float = _TOLERANCE, **case: float) -> dict[str, float]:
    if not error < tolerance:
        raise AssertionError(f"the relative error is {error:.3g} for {case}")
    return case | {"relative_error": error}
