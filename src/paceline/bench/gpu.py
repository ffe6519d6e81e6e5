"""The timings of `make gpu-check`, on dummy weights. They need only torch, Triton and transformers, and no network."""

import gc
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from paceline.backends.segments import PAGE_TOKENS, PageArray, Segment, pages_for
from paceline.build import Runtime, build
from paceline.config import EngineOptions
from paceline.engine.model_runner import ModelRunner
from paceline.sampling.params import SamplingParams

_RATE_LABEL = "plain decoding, tokens/s"
_COMMON_CONFIG = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 131072, "dtype": "bfloat16"}
SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": _COMMON_CONFIG
    | {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "tie_word_embeddings": False},
    "Qwen3-0.6B": _COMMON_CONFIG
    | {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072}
    | {"num_hidden_layers": 28, "num_attention_heads": 16, "tie_word_embeddings": True},
}


@dataclass(frozen=True)
class Sizes:
    """The size of each measurement, in tokens apart from `repeats`. Tests use smaller ones."""

    prompt: int = 128
    answer: int = 128
    long_context: int = 60_000
    tree: int = 60  # the nodes of the draft tree that is verified at long context
    # The tokens that partial verification attends to.
    view: int = EngineOptions.kv_budget + EngineOptions.kv_sink + EngineOptions.kv_window
    repeats: int = 20


def measure(shape: Mapping[str, Any], sizes: Sizes, bytes_per_second: float) -> Iterator[tuple[str, float]]:
    """Yields labelled figures for a model with the config `shape`, on a GPU of this memory bandwidth."""
    with tempfile.TemporaryDirectory() as folder:
        _write_model(Path(folder), shape)
        for label, quantization in (shape["dtype"], "none"), ("int8", "int8"):
            figures = _measure_paceline(folder, quantization, sizes, bytes_per_second)
            gc.collect()  # each engine takes most of the GPU's memory
            if quantization == "none":
                figures["plain decoding over transformers"] = figures[_RATE_LABEL] / _transformers_rate(folder, sizes)
                gc.collect()
            yield from ((f"{label}: {name}", figure) for name, figure in figures.items())


def _measure_paceline(folder: str, quantization: str, sizes: Sizes, bytes_per_second: float) -> dict[str, float]:
    options = EngineOptions(device="cuda", load_format="dummy", draft=("none",), quantization=quantization, quiet=True)
    with closing(build(folder, options)) as runtime:
        rate, model = _decoding_rate(runtime, sizes), runtime.engine.runner
        time_rows = partial(model.time_pass, context=sizes.prompt)
        return {
            _RATE_LABEL: rate,
            "share of the memory's bandwidth": rate * model.bytes_per_pass(sizes.prompt) / bytes_per_second,
            "8 rows over 1": _median_ratio(lambda: time_rows(8), lambda: time_rows(1), sizes),
            f"partial over full at {sizes.long_context:,} tokens": _partial_over_full(model, sizes),
        }


def _write_model(folder: Path, shape: Mapping[str, Any]) -> None:
    """Writes a config and a one-token tokenizer, which is all that dummy weights need."""
    AutoConfig.for_model(**shape).save_pretrained(folder)
    tokenizer = Tokenizer(models.BPE({"a": 0}, []))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)  # type: ignore[no-untyped-call]


def _decoding_rate(runtime: Runtime, sizes: Sizes) -> float:
    params = SamplingParams(max_tokens=sizes.answer, temperature=0, ignore_eos=True)
    for _ in range(2):  # the first run compiles the sampler
        times = [
            time.perf_counter()
            for _ in runtime.sync_engine.run(runtime.input_processor.create_requests([0] * sizes.prompt, params))
        ]
    return (sizes.answer - 1) / (times[-1] - times[0])


def _partial_over_full(model: ModelRunner, sizes: Sizes) -> float:
    """Returns the time to verify a draft tree on a random selection of KV pages, over the time on all of them."""
    shape = model.kv_cache.layout.groups[0].shape
    parents = [(node - 1) // 2 for node in range(sizes.tree)]
    rows = sizes.tree + 1
    tail = pages_for(rows)  # the pages at the end of the table, which the tree's rows are written to

    def time_tree(table: PageArray) -> float:
        length = table.shape[-1] * PAGE_TOKENS
        started = time.perf_counter()
        model.forward([Segment([0] * rows, [sizes.long_context] * rows, length, table, parents, rows)])
        model.backend.synchronize()
        return time.perf_counter() - started

    with model.borrowed_pages(sizes.long_context + tail * PAGE_TOKENS) as full:
        rng = np.random.default_rng(0)
        context = full[0, 0, :-tail]
        heads = [
            [*np.sort(rng.choice(context, pages_for(sizes.view), replace=False)), *full[0, 0, -tail:]]
            for _ in range(shape.num_layers * shape.num_kv_heads)
        ]
        view = np.array(heads, np.int32).reshape(shape.num_layers, shape.num_kv_heads, -1)
        return _median_ratio(lambda: time_tree(view), lambda: time_tree(full), sizes)


def _median_ratio(first: Callable[[], float], second: Callable[[], float], sizes: Sizes) -> float:
    """Alternates two timings. The first pair is left out, since it captures the CUDA graphs."""
    return statistics.median([first() / second() for _ in range(1 + sizes.repeats)][1:])


def _transformers_rate(folder: str, sizes: Sizes) -> float:
    """Returns the decode rate of transformers' default `generate` (eager, with SDPA), without the first token."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))  # type: ignore[no-untyped-call]
    prompt = torch.zeros((1, sizes.prompt), dtype=torch.long, device=device)

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        model.generate(
            prompt, attention_mask=prompt + 1, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens
        ).cpu()
        return time.perf_counter() - started

    seconds(2)
    return (sizes.answer - 1) / (seconds(sizes.answer) - seconds(1))


def main() -> None:
    gpu = torch.cuda.get_device_properties(0)
    # The clock rate is in kHz, and the memory makes two transfers in each cycle.
    bytes_per_second = 2 * 1000 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    print(f"{gpu.name}, {bytes_per_second / 1e9:,.0f} GB/s, torch {torch.__version__}")
    for name, shape in SHAPES.items():
        for label, figure in measure(shape, Sizes(), bytes_per_second):
            print(f"{name}, {label}: {figure:.2f}", flush=True)


if __name__ == "__main__":
    main()
