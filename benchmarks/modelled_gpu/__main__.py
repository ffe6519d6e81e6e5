"""Prints the modelled speed of speculation over plain decoding, by batch size.

python -m benchmarks.modelled_gpu 32B-remote --requests 32 128
python -m benchmarks.modelled_gpu 8B-head --requests 1 32 --options '{"draft_tokens": 3}'
"""

import argparse
import json

from benchmarks.made_up_tokens import ACCEPTANCE
from benchmarks.modelled_gpu.cases import SETUPS, machine, steady_load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setup", choices=SETUPS)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 4, 16, 32, 64, 128, 256])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--acceptance", type=float, default=ACCEPTANCE, help="of the drafter's first choice")
    parser.add_argument(
        "--python-share", type=float, default=1.0, help="1 is the measured host, 0 a free one, and 2 one half as fast"
    )
    parser.add_argument("--options", type=json.loads, default={}, help="the target's engine options, as JSON")
    arguments = parser.parse_args()
    setup = SETUPS[arguments.setup]

    print(f"MODELLED: {arguments.setup} on an {setup.gpu.name}, with an acceptance of {arguments.acceptance}")
    print(
        "requests  plain tok/s    tok/s  over plain  tokens  round ms  idle ms  host ms  drafter's host ms  "
        "calls a round"
    )
    for num_requests in arguments.requests:
        load = steady_load(num_requests, arguments.prompt_tokens)
        figures = []
        for options in arguments.options | {"draft": "none"}, arguments.options:
            with machine(setup, arguments.python_share, arguments.acceptance, **options) as running:
                figures.append(running.measure(load))
        plain, drafted = figures[0].decoded, figures[1].decoded
        _, host, idle, drafter_host, calls = figures[1]
        print(
            f"{num_requests:8}  {plain.rate:11,.0f}  {drafted.rate:7,.0f}  {drafted.rate / plain.rate:10.2f}  "
            f"{drafted.tokens / drafted.rounds / num_requests:6.2f}  {1000 * drafted.seconds / drafted.rounds:8.1f}  "
            f"{1000 * idle:7.2f}  {1000 * host:7.2f}  {1000 * drafter_host:17.1f}  "
            + ", ".join(f"{count:.1f} {kind}" for kind, count in sorted(calls.items())),
            flush=True,
        )


if __name__ == "__main__":
    main()
