"""Times one answer step by step, so that several engines can take turns through `alternate`."""

import time
from collections.abc import Iterator, Sequence

from paceline import SamplingParams
from paceline.bench.timing import Decoded
from paceline.build import Runtime


def timed_steps(runtime: Runtime, prompt: Sequence[int], params: SamplingParams, steps: list[Decoded]) -> Iterator[int]:
    """Adds to `steps` each step but the one that ends the target's prefill. So the drafter's prefill counts."""
    outputs = runtime.sync_engine.run(runtime.input_processor.create_requests(prompt, params))
    yield (num_tokens := len(next(outputs).token_ids))
    started = time.perf_counter()
    for output in outputs:
        steps.append(Decoded(len(output.token_ids), time.perf_counter() - started))
        yield (num_tokens := num_tokens + len(output.token_ids))
        started = time.perf_counter()
