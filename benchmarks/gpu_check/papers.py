"""The two papers' tables. Times are real and tokens are made up, so each is a speed at a stated acceptance."""

import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.decoding import Load, decoding
from benchmarks.dummy_models import Shape, build_on, write_head, write_model
from benchmarks.gpu_check.scale import Rows, Scale
from benchmarks.made_up_tokens import ACCEPTANCE, MadeUpBackend
from paceline.build import Runtime, assemble
from paceline.config import EngineOptions
from paceline.sampling.params import SamplingParams

_MEMORY_FOR_16_BITS = 120e9  # With less, the 32B in bfloat16 would leave no room for 128 requests.
_DRIFT = 0.05
_FEW_REQUESTS = 6
_OFFLOADING_KV_BYTES = 2 * 2**30  # Only a context that does not fit is offloaded.
_PLAIN = {"speculative": False, "verify": "full"}


def head(scale: Scale, quantization: str) -> Rows:
    """The 8B with an EAGLE-3 head, by batch size."""
    with _with_head(scale, quantization=quantization) as runtime:
        for requests in scale.head_batches:
            yield from _compare(scale.load._replace(requests=requests), runtime, {"head": (runtime, {})})


def long_context(scale: Scale) -> Rows:
    """SpecPV's table: the 8B with a head, for one request at each long context and for several at the longest."""
    with _with_head(scale, verify="partial") as runtime:
        runtime.engine.runner.backend.drift = _DRIFT
        for requests, context in *((1, context) for context in scale.contexts), (scale.long_batch, scale.contexts[-1]):
            yield from _compare(
                scale.load._replace(requests=requests, prompt_tokens=context), runtime, _verifiers(runtime)
            )


def offloaded(scale: Scale) -> Rows:
    """The same for one request whose KV is in the host's memory, with no drift."""
    with _with_head(scale, kv_offload="cpu", kv_cache_memory_bytes=_OFFLOADING_KV_BYTES, verify="partial") as runtime:
        load = scale.load._replace(
            prompt_tokens=scale.contexts[-1], warm_up_tokens=scale.repeats, measured_tokens=scale.repeats
        )
        yield from _compare(load, runtime, _verifiers(runtime))


def local_drafter(scale: Scale) -> Rows:
    """The 32B with the 0.6B on its own GPU."""
    with tempfile.TemporaryDirectory() as folder:
        draft = write_model(Path(folder), scale.small)
        with _large_target(scale, ("lookup", draft)) as runtime:
            for requests in scale.large_batches:
                yield from _compare(scale.load._replace(requests=requests), runtime, {"local": (runtime, {})})


def remote_drafter(scale: Scale) -> Rows:
    """SPECTRE's table. Two processes on one GPU would take turns, so the drafter's GPU is modelled."""
    with _modelled_drafter(scale.small) as address, _large_target(scale, ("none",)) as runtime:
        contenders = {}
        for mode in "ordinary", "parallel", "hybrid":
            options = EngineOptions(**scale.options, draft=("lookup", address), draft_mode=mode)
            contenders[mode] = assemble(runtime.loaded, options), {}
        for requests in scale.large_batches:
            yield from _compare(scale.load._replace(requests=requests), runtime, contenders)
        for contender, _ in contenders.values():
            contender.close()


def server(scale: Scale) -> Rows:
    """Streams the largest batch from `paceline serve` with no drafter, which shows what HTTP costs."""
    from paceline.bench.peer import connect_peers
    from paceline.bench.timing import Decoded

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    requests, load = scale.large_batches[-1], scale.load
    num_tokens = load.warm_up_tokens + load.measured_tokens
    params = SamplingParams(max_tokens=num_tokens, min_tokens=num_tokens, temperature=1, seed=0)
    prompts = [[1 + index] * load.prompt_tokens for index in range(requests)]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--load-format=dummy", "--draft=none", "--device=cuda", "--host=127.0.0.1", f"--port={port}"]
        command = [sys.executable, "-m", "paceline", "serve", write_model(Path(folder), scale.medium), *flags]
        with subprocess.Popen(command) as process:
            try:
                _wait_until_healthy(process, f"http://127.0.0.1:{port}")
                with connect_peers([f"http://127.0.0.1:{port}"]) as (peer,), ThreadPoolExecutor(requests) as pool:
                    arrivals = list(pool.map(lambda prompt: peer.continue_text(prompt, params), prompts))
            finally:
                process.terminate()
    yield {"streams": requests, "tokens_per_second": Decoded.from_arrivals(arrivals).rate}


def _compare(load: Load, plain: Runtime, contenders: Mapping[str, tuple[Runtime, dict[str, Any]]]) -> Rows:
    """A contender is an engine and its requests' settings. The plain one comes last, with its prompts cached."""
    results = {}
    # A small batch must meet enough easy and hard stretches of text. With no drafts, every round is alike.
    longer = load._replace(measured_tokens=load.measured_tokens * max(_FEW_REQUESTS // load.requests, 1))
    shorter = load._replace(warm_up_tokens=-(-load.warm_up_tokens // 4), measured_tokens=-(-load.measured_tokens // 4))
    for name, (runtime, settings) in {**contenders, "plain": (plain, _PLAIN)}.items():
        with decoding(runtime, shorter if name == "plain" else longer, **settings) as decode:
            results[name] = decode()
    for name, decoded in results.items():
        yield {
            "contender": name,
            "weights": plain.loaded.checkpoints[0].inventory.main_format,
            "requests": load.requests,
            "prompt_tokens": load.prompt_tokens,
            "acceptance": ACCEPTANCE,
            "tokens_a_round": decoded.tokens / decoded.rounds / load.requests,
            "round_ms": 1000 * decoded.seconds / decoded.rounds,
            "tokens_per_second": decoded.rate,
            "over_plain": decoded.rate / results["plain"].rate,
        }


def _verifiers(runtime: Runtime) -> dict[str, tuple[Runtime, dict[str, Any]]]:
    """Only an engine can ask for partial verification, so that is this one's own setting."""
    return {
        "full": (runtime, {"verify": "full"}),
        "partial": (runtime, {}),
        "deferred": (runtime, {"verify": "deferred"}),
    }


@contextmanager
def _with_head(scale: Scale, **options: Any) -> Iterator[Runtime]:
    with tempfile.TemporaryDirectory() as folder:
        model, draft = write_model(Path(folder, "model"), scale.medium), write_head(Path(folder, "head"), scale.medium)
        options |= {**scale.options, "draft": ("lookup", draft)}
        with closing(build_on(MadeUpBackend(), model, options)) as runtime:
            yield runtime


@contextmanager
def _large_target(scale: Scale, draft: tuple[str, ...]) -> Iterator[Runtime]:
    backend = MadeUpBackend()
    quantization = (
        "none" if backend.free_bytes(1) > _MEMORY_FOR_16_BITS else "fp8" if backend.traits.has_fp8 else "int8"
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {**scale.options, "draft": draft, "quantization": quantization}
        with closing(build_on(backend, write_model(Path(folder), scale.large), options)) as runtime:
            yield runtime


@contextmanager
def _modelled_drafter(shape: Shape) -> Iterator[str]:
    """Yields the address of a drafter in another process."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve_drafts, args=(shape, sender), daemon=True)
    process.start()
    sender.close()
    try:
        yield receiver.recv()
    finally:
        process.terminate()


def _serve_drafts(shape: Shape, address_pipe: Connection) -> None:
    from benchmarks.modelled_gpu.backend import ModelledBackend
    from benchmarks.modelled_gpu.clock import RealTimeHost
    from benchmarks.modelled_gpu.constants import H200
    from benchmarks.modelled_gpu.device import ModelledDevice, modelled_launches
    from paceline.draft_service.sessions import ServiceOptions
    from paceline.spec_decode.remote.sockets import Listener

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    device, listener = ModelledDevice(H200, RealTimeHost()), Listener("tcp://127.0.0.1:0", None)
    with device.host.running(), modelled_launches({device.host: device}):
        with tempfile.TemporaryDirectory() as folder:
            backend, model = ModelledBackend(device, ACCEPTANCE, shape["vocab_size"]), write_model(Path(folder), shape)
            runtime = build_on(backend, model, {"draft": "none"}, service=ServiceOptions(listener))
        address_pipe.send(listener.address)
        while runtime.service.wait():
            runtime.engine.step()


def _wait_until_healthy(process: subprocess.Popen[bytes], url: str) -> None:
    import httpx

    while process.poll() is None:
        try:
            if httpx.get(f"{url}/health", trust_env=False).is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.2)
    raise RuntimeError(f"the server ended with status {process.returncode}")
