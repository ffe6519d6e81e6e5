"""Measures what is particular to a model with sliding-window or recurrent layers. Random weights will do.

python -m benchmarks.hybrid_model model-Q4_K_M.gguf
"""

import argparse
import statistics
import time
from collections.abc import Sequence

from paceline import SamplingParams
from paceline.backends.segments import PAGE_TOKENS, ROOT, Segment, pages_for, shared_table
from paceline.build import Runtime, build
from paceline.config import EngineOptions
from paceline.kv_cache.allocator import KvState
from paceline.loader.memory_plan import Pools
from paceline.runner.model_runner import ModelRunner
from paceline.utils.resources import format_bytes

_TREE = ROOT, ROOT, 0, 0, 2, 4  # the parents of six draft nodes, which come after the row of the last token
_DEPTHS = 1, 1, 2, 2, 3, 4
_CHUNK_TOKENS = 512


def _run_pass(runner: ModelRunner, kv: KvState, tokens: Sequence[int], num_nodes: int = 0) -> float:
    """Returns the seconds of a pass over the next tokens and a tree. It commits nothing."""
    end = kv.computed + len(tokens)
    runner.allocator.extend_window(kv, end + num_nodes)
    runner.allocator.plan_pass(kv, end)
    token_ids = [*tokens, *range(1000, 1000 + num_nodes)]
    positions = [*range(kv.computed, end), *(end - 1 + depth for depth in _DEPTHS[:num_nodes])]
    pages, parents = shared_table(kv.pages), _TREE[:num_nodes]
    segment = Segment(token_ids, positions, end + num_nodes, pages, parents, 1 + num_nodes, window=kv.table.window)
    started = time.perf_counter()
    runner.backend.to_host(runner.forward([segment]))
    return time.perf_counter() - started


def time_passes(runtime: Runtime, context: int) -> None:
    """Each place in a page is timed, since a recurrent layer replays the tokens since the page began."""
    runner, head, kv = runtime.engine.runner, runtime.loaded.draft_head, KvState()
    text = list(range(100, 100 + context + 2 * PAGE_TOKENS))
    runner.allocator.admit(kv, [*text, *_TREE])
    _run_pass(runner, kv, text[:context])
    seconds: dict[str, list[float]] = {"1 row": [], "a tree of 6 rows": [], "a tree of 7 rows": []}
    for position in range(context, len(text)):
        kv.computed = position
        runner.allocator.slide_window(kv, position)
        for name, num_nodes in ("a tree of 6 rows", 5), ("a tree of 7 rows", 6), ("1 row", 0):
            seconds[name].append(_run_pass(runner, kv, text[position : position + 1], num_nodes))
        if head:
            seconds.setdefault("the MTP layer", []).append(head.time_pass(1))
    runner.allocator.release(kv)
    for name, times in seconds.items():
        ratio = statistics.median(one / other for one, other in zip(times, seconds["1 row"], strict=True))
        print(f"A pass of {name}: {1000 * statistics.median(times):.1f} ms, {ratio:.3f} times 1 row")


def count_second_turn(runtime: Runtime) -> None:
    """The template may write the first answer differently in the second turn, so the worst case replaces it."""
    processor, params = runtime.input_processor, SamplingParams(max_tokens=24, ignore_eos=True)
    first = [{"role": "user", "content": " ".join(f"Line {number} is here." for number in range(50))}]
    second = [*first, {"role": "assistant", "content": "Noted."}, {"role": "user", "content": "And then?"}]
    prompts = [processor.encode_chat(turn) for turn in (first, second)]
    for prompt in prompts:
        (request,) = processor.create_requests(prompt, params)
        for _ in runtime.sync_engine.run([request]):
            pass
    num_again = max(len(prompts[0]) - (request.num_cached_tokens or 0), 0)
    print(f"The second turn prefills {num_again} of the first prompt's {len(prompts[0])} tokens again")


def count_kv_bytes(runtime: Runtime, options: EngineOptions, num_tokens: int) -> None:
    """Takes a new allocator through a prefill, with no arithmetic. What the prefix cache keeps is counted too."""
    backend, layout = runtime.engine.runner.backend, runtime.engine.runner.kv_cache.layout
    allocator = Pools(layout, options, backend).new_allocator(runtime.engine.runner.allocator.sizes.pages)
    kv, tokens = KvState(), range(num_tokens)
    allocator.admit(kv, tokens)
    while kv.computed < num_tokens:
        end = allocator.extend_window(kv, min(kv.computed + _CHUNK_TOKENS, num_tokens))
        allocator.plan_pass(kv, end)
        kv.computed = kv.exact = end
        allocator.publish(kv, tokens)
        allocator.slide_window(kv, end)
    used = layout.num_bytes(backend, allocator.touched)
    line = f"KV memory at {num_tokens:,} tokens: {format_bytes(used)}"
    if not layout.recurrent_layers:
        whole = pages_for(num_tokens) * (layout.page_bytes(backend) + layout.page_bytes(backend, is_windowed=True))
        line += f", {used / whole:.3f} of the {format_bytes(whole)} of keeping every layer whole"
    print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft", default="none", help="give mtp to time that layer too")
    parser.add_argument("--context", type=int, default=128, help="the tokens before the timed passes")
    parser.add_argument("--kv-tokens", type=int, default=32000)
    arguments = parser.parse_args()
    options = EngineOptions(draft=arguments.draft, quiet=True)
    runtime = build(arguments.model, options)
    time_passes(runtime, arguments.context)
    count_second_turn(runtime)
    count_kv_bytes(runtime, options, arguments.kv_tokens)
    runtime.close()


if __name__ == "__main__":
    main()
