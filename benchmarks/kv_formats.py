"""Times int8 KV beside the default KV format, in one process. The two engines take turns, in prefill too.

python -m benchmarks.kv_formats HuggingFaceTB/SmolLM3-3B frankenstein.txt --options '{"quantization": "int8"}'
"""

import argparse
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from paceline import SamplingParams
from paceline.build import Runtime, build
from paceline.config import EngineOptions

_FORMATS = "auto", "int8"


def run_in_turns(
    runtimes: Mapping[str, Runtime], prompt: Sequence[int], params: SamplingParams
) -> list[tuple[float, float]]:
    """Returns each engine's seconds before its first token, and after it. Whichever is behind takes the next step."""
    requests = {name: runtime.input_processor.create_requests(prompt, params)[0] for name, runtime in runtimes.items()}
    seconds = {name: [0.0, 0.0] for name in runtimes}
    for name, request in requests.items():
        runtimes[name].engine.add(request)
    while running := [name for name, request in requests.items() if not request.is_removed]:
        name = min(running, key=lambda name: requests[name].kv.computed)
        is_decoding, started = requests[name].is_decoding, time.perf_counter()
        runtimes[name].engine.step()
        seconds[name][is_decoding] += time.perf_counter() - started
    return [(prefill, decode) for prefill, decode in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--contexts", type=int, nargs="+", default=[8000, 16000], help="each goes on from the last")
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--options", type=json.loads, default={}, help="engine options, as JSON")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        options = {name: EngineOptions(kv_cache_dtype=name, quiet=True, **arguments.options) for name in _FORMATS}
        runtimes = {name: stack.enter_context(closing(build(arguments.model, options[name]))) for name in _FORMATS}
        tokens = runtimes["auto"].input_processor.tokenizer.encode(arguments.text.read_text())
        default = int8 = 0.0
        for context in sorted(arguments.contexts):
            (more_default, _), (more_int8, _) = run_in_turns(runtimes, tokens[:context], SamplingParams(max_tokens=1))
            default, int8 = default + more_default, int8 + more_int8
            print(f"Prefill of {context:,}: {default:.1f} s, and {int8:.1f} with int8: {default / int8:.2f} times")
        for is_drafted in False, True:
            for seed in range(arguments.repeats):
                limits = {"max_tokens": arguments.max_tokens, "min_tokens": arguments.max_tokens}
                params = SamplingParams(temperature=0.8, seed=seed, speculative=is_drafted, **limits)
                times = run_in_turns(runtimes, tokens[:context], params)
                default, int8 = ((arguments.max_tokens - 1) / decode for _, decode in times)
                kind = "Decode with drafts" if is_drafted else "Plain decode"
                print(f"{kind}: {default:.2f} tokens/s, and {int8:.2f} with int8: {int8 / default:.2f} times")


if __name__ == "__main__":
    main()
