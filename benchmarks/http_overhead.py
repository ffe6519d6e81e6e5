"""Compares the throughput of streams through `paceline serve` with that of `LLM.generate`.

The model is so small that its arithmetic is next to nothing, so this is the worst case for the server. The engine has
one thread. The front process and this client need a second core, and nothing else may run.

    python -m benchmarks.http_overhead
"""

import argparse
import json
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks.dummy_models import TINY, write_model
from paceline import LLM, SamplingParams

_END_OF_RESPONSE = b"\r\n0\r\n\r\n"


@contextmanager
def running_server(model: str, options: dict[str, Any]) -> Iterator[tuple[int, list[psutil.Process]]]:
    """Yields the port, and the front process followed by the engine's."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "paceline", "serve", model, "--port=0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as front:
        try:
            while not (found := re.search(r"Serving at \S+:(\d+)", text := Path(log.name).read_text())):
                if front.poll() is not None:
                    raise RuntimeError(text)
                time.sleep(0.1)
            yield int(found[1]), [psutil.Process(front.pid), *psutil.Process(front.pid).children()]
        finally:
            front.terminate()


def _stream_all(port: int, bodies: list[dict[str, Any]], pause: float) -> list[bytearray]:
    """Sends each body on a connection of its own, and returns the raw responses. Parsing them is left for later."""
    responses = [bytearray() for _ in bodies]
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for body, response in zip(bodies, responses, strict=True):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            data = json.dumps(body).encode()
            connection.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
            )
            selector.register(connection, selectors.EVENT_READ, (connection, response))
        while selector.get_map():
            for key, _ in selector.select():
                connection, response = key.data
                response += (part := connection.recv(2**16))
                if not part or not response.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(response.decode())
                if response.endswith(_END_OF_RESPONSE):
                    selector.unregister(connection)
            time.sleep(pause)
    return responses


def _cpu_seconds(processes: list[psutil.Process]) -> list[float]:
    """Ends with the time of all other programs, which should be about zero. The machine samples its total."""
    own, machine = [sum(process.cpu_times()[:2]) for process in processes], psutil.cpu_times()
    return [*own, machine.user + machine.nice + machine.system - sum(own)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256, help="of each answer")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--pause", type=float, default=0.01, help="the client's seconds between reading its sockets")
    parser.add_argument("--model", help="a model whose shape to use, with dummy weights. Default: a tiny one")
    arguments = parser.parse_args()
    options = {"load_format": "dummy", "threads": 1, "draft": "none", "max_num_seqs": arguments.streams}
    prompts = [[1, 2 + stream % 200] for stream in range(arguments.streams)]
    settings = {"max_tokens": arguments.tokens, "temperature": 1, "seed": 0, "ignore_eos": True}
    bodies = [settings | {"prompt": one, "stream": True, "stream_options": {"include_usage": True}} for one in prompts]
    num_tokens, ratios = arguments.streams * arguments.tokens, []
    with ExitStack() as stack:
        shape = TINY | {"max_position_embeddings": arguments.tokens + 16}
        model = arguments.model or write_model(Path(stack.enter_context(tempfile.TemporaryDirectory())), shape)
        port, processes = stack.enter_context(running_server(model, options))
        processes.append(psutil.Process())
        llm = stack.enter_context(LLM(model, quiet=True, **options))
        print("tokens/s: LLM     HTTP  ratio | CPU us a token: LLM  front engine client others | tokens a chunk")
        for repeat in range(-1, arguments.repeats):  # The first is a warm-up.
            started, cpu_before = time.perf_counter(), time.process_time()
            results = llm.generate(prompts, SamplingParams(**settings))
            llm_seconds, llm_cpu = time.perf_counter() - started, time.process_time() - cpu_before

            started, before = time.perf_counter(), _cpu_seconds(processes)
            responses = _stream_all(port, bodies, arguments.pause)
            seconds, after = time.perf_counter() - started, _cpu_seconds(processes)

            streams = [[json.loads(data) for data in re.findall(rb"data: ({.*})\n", one)] for one in responses]
            texts = ["".join(chunk["choices"][0]["text"] for chunk in chunks[:-1]) for chunks in streams]
            if texts != [result.text for result in results]:
                raise RuntimeError("the server's texts are not those of LLM.generate")
            if repeat >= 0:
                ratios.append(llm_seconds / seconds)
                cpu = [llm_cpu, *(end - start for start, end in zip(before, after, strict=True))]
                print(
                    f"{num_tokens / llm_seconds:13,.0f} {num_tokens / seconds:8,.0f} {ratios[-1]:6.2f} | {'':12}",
                    *(f"{1e6 * one / num_tokens:6.1f}" for one in cpu),
                    f"| {num_tokens / sum(len(chunks) - 1 for chunks in streams):.1f}",
                )
    print(f"HTTP over LLM: {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}")


if __name__ == "__main__":
    main()
