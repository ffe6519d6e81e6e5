"""Prints the modelled speed of each way to verify at long context, for SpecPV's case: an 8B model with a head.

python -m benchmarks.modelled_gpu.long --contexts 10000 30000 60000 --requests 1 6
"""

import argparse
from dataclasses import replace
from itertools import product

from benchmarks.decoding import Load
from benchmarks.modelled_gpu.cases import SETUPS, machine
from benchmarks.modelled_gpu.constants import H100, H200
from paceline.bench.long import CONTENDERS

_GPUS = {gpu.name: gpu for gpu in (H100, H200)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--contexts", type=int, nargs="+", default=[10000, 30000, 60000])
    parser.add_argument("--requests", type=int, nargs="+", default=[1])
    parser.add_argument("--drift", type=float, default=0.05, help="the share of partial steps' tokens that differ")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--gpu", choices=_GPUS, default="H100", help="an H100 has room for 6 requests at 60K")
    parser.add_argument("--tokens", type=int, default=2048, help="that are measured, in the whole batch")
    arguments = parser.parse_args()
    setup = replace(SETUPS["8B-head"], gpu=_GPUS[arguments.gpu])
    print(f"MODELLED tokens/s on an {arguments.gpu}, with a drift of {arguments.drift}")
    for num_requests, context in product(arguments.requests, arguments.contexts):
        load, rates = Load(num_requests, context, measured_tokens=arguments.tokens // num_requests), {}
        for name in arguments.contenders:
            with machine(setup, **CONTENDERS[name]) as running:
                running.runtime.engine.runner.backend.drift = arguments.drift
                rates[name] = running.measure(load).decoded.rate
        print(
            f"{num_requests} x {context:,}:",
            ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
