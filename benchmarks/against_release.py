"""Times this checkout beside another Paceline, such as the last release, and checks that their answers are the same.

Each runs in a process of its own through the public API. They take turns on every prompt, since a machine's speed
drifts, and the figure is the median of the ratios. Both start afresh for each prompt: on a virtual machine, two
processes of the same code can differ by a tenth for as long as they live.

    python benchmarks/against_release.py MODEL --other-python ../release/.venv/bin/python --dataset spec_bench.jsonl
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any


def serve_jobs(model: str, options: dict[str, Any]) -> None:
    """Answers one job for each line of standard input. Only the public API is used, so any release can run this."""
    from paceline import LLM, SamplingParams

    with LLM(model, quiet=True, enable_prefix_caching=False, **options) as llm:
        for line in sys.stdin:
            job = json.loads(line)
            started = time.perf_counter()
            params = SamplingParams(temperature=0, ignore_eos=True, **job["params"])
            arrivals = [(time.perf_counter(), piece.token_ids) for piece in llm.stream(job["prompt"], params)]
            token_ids = [token for _, tokens in arrivals for token in tokens]
            first_time, first_tokens = arrivals[0]
            if len(arrivals) == 1:
                rate = len(job["prompt"]) / (first_time - started)
            else:
                rate = (len(token_ids) - len(first_tokens)) / (arrivals[-1][0] - first_time)
            print(json.dumps({"rate": rate, "token_ids": token_ids}), flush=True)


def run_job(worker: subprocess.Popen[str], job: dict[str, Any]) -> dict[str, Any]:
    print(json.dumps(job), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline() or sys.exit("a worker has ended"))


def make_jobs(arguments: argparse.Namespace) -> Iterator[dict[str, dict[str, Any]]]:
    """Yields the jobs for each prompt, by the name of what they measure."""
    rng = random.Random(0)
    questions = [json.loads(line)["turns"][0] for line in arguments.dataset.read_text("utf-8").splitlines()]
    short_questions = [question for question in questions if len(question) < 1000]
    for question in rng.sample(short_questions, arguments.num_prompts):
        chat = [{"role": "user", "content": question}]
        yield {
            "decode, default drafting": {"prompt": chat, "params": {"max_tokens": 96}},
            "decode, no drafts": {"prompt": chat, "params": {"max_tokens": 32, "speculative": False}},
            "prefill, 256 tokens": {"prompt": rng.choices(range(100, 10_000), k=256), "params": {"max_tokens": 1}},
        }


@contextmanager
def start_worker(python: str, arguments: argparse.Namespace) -> Iterator[subprocess.Popen[str]]:
    command = [python, __file__, "--worker", arguments.model, arguments.options]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        # The next worker starts only after this warm-up, since each times its passes while it loads.
        run_job(worker, {"prompt": "Count to twenty.", "params": {"max_tokens": 32}})
        yield worker


def compare(arguments: argparse.Namespace) -> None:
    pythons = {"this": sys.executable, "other": arguments.other_python}
    trials = defaultdict(list)
    for number, jobs in enumerate(make_jobs(arguments)):
        with ExitStack() as stack:
            sides = sorted(pythons, reverse=bool(number % 2))
            workers = {side: stack.enter_context(start_worker(pythons[side], arguments)) for side in sides}
            for name, job in jobs.items():
                trials[name].append({side: run_job(worker, job) for side, worker in workers.items()})
    for name, pairs in trials.items():
        ratios = [pair["this"]["rate"] / pair["other"]["rate"] for pair in pairs]
        this_rate, other_rate = (statistics.median(pair[side]["rate"] for pair in pairs) for side in pythons)
        num_same = sum(pair["this"]["token_ids"] == pair["other"]["token_ids"] for pair in pairs)
        print(
            f"{name}: {this_rate:.1f} against {other_rate:.1f} tokens/s, ratio {statistics.median(ratios):.3f} "
            f"({min(ratios):.2f} to {max(ratios):.2f}); the same tokens for {num_same} of {len(pairs)} prompts"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        serve_jobs(sys.argv[2], json.loads(sys.argv[3]))
    else:
        parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
        parser.add_argument("model")
        parser.add_argument("--other-python", required=True, help="the Python that has the other Paceline")
        parser.add_argument("--dataset", required=True, type=Path, help="prompts in Spec-Bench's format")
        parser.add_argument("--num-prompts", type=int, default=12)
        parser.add_argument("--options", default='{"quantization": "int8"}', help="engine options, as a JSON object")
        compare(parser.parse_args())
