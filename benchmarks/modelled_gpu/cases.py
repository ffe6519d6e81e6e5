"""Assembles engines over modelled GPUs, and measures them."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import dummy_models
from benchmarks.decoding import Decoded, Load, decoding
from benchmarks.dummy_models import LLAMA_8B, QWEN_06B, QWEN_32B, Shape
from benchmarks.made_up_tokens import ACCEPTANCE
from benchmarks.modelled_gpu.backend import ModelledBackend
from benchmarks.modelled_gpu.clock import Host, virtual_time
from benchmarks.modelled_gpu.device import H100, H200, Gpu, ModelledDevice, modelled_launches
from paceline import build
from paceline.config import EngineOptions


@dataclass(frozen=True, eq=False)
class Setup:
    """A target and its drafter. A remote drafter has a host and a GPU of its own."""

    gpu: Gpu
    target: Shape
    draft_model: Shape | None = None  # With None, an EAGLE-3 head drafts.
    is_remote: bool = False


SETUPS = {
    "32B-remote": Setup(H200, QWEN_32B, QWEN_06B, is_remote=True),
    "32B-local": Setup(H200, QWEN_32B, QWEN_06B),
    "8B-head": Setup(H100, LLAMA_8B),
}


class Figures(NamedTuple):
    """All but the first are means over the rounds."""

    decoded: Decoded
    host_seconds: float  # that the target's host was busy, whether or not its device was
    idle_seconds: float  # that the target's device was idle
    drafter_host_seconds: float
    calls: dict[str, float]  # into the target's driver


class Machine(NamedTuple):
    runtime: build.Runtime
    device: ModelledDevice
    drafter_device: ModelledDevice

    def measure(self, load: Load, **settings: Any) -> Figures:
        """`settings` are the requests' sampling parameters."""
        device, host, drafter_host = self.device, self.device.host, self.drafter_device.host
        with decoding(self.runtime, load, **settings) as decode:
            before = host.busy_seconds, device.busy_seconds, drafter_host.busy_seconds, Counter(device.counts)
            decoded = decode()
            return Figures(
                decoded=decoded,
                host_seconds=(host.busy_seconds - before[0]) / decoded.rounds,
                idle_seconds=(decoded.seconds - device.busy_seconds + before[1]) / decoded.rounds,
                drafter_host_seconds=(drafter_host.busy_seconds - before[2]) / decoded.rounds,
                calls={kind: count / decoded.rounds for kind, count in (device.counts - before[3]).items()},
            )


@contextmanager
def machine(
    setup: Setup, python_share: float = 1.0, acceptance: float = ACCEPTANCE, **options: Any
) -> Iterator[Machine]:
    """`options` are the target's engine options. With `draft="none"` it decodes plainly."""
    target, drafter = (ModelledDevice(setup.gpu, Host(python_share)) for _ in range(2))
    target_folder, draft_folder = folders(setup)
    with ExitStack() as stack:
        stack.enter_context(virtual_time())
        stack.enter_context(modelled_launches({device.host: device for device in (target, drafter)}))

        def start(device: ModelledDevice, folder: str, options: dict[str, Any], **parts: Any) -> build.Runtime:
            backend = ModelledBackend(device, acceptance, setup.target["vocab_size"])
            return stack.enter_context(closing(build_on(backend, folder, options, **parts)))

        connect = None
        if setup.is_remote and "draft" not in options:
            from benchmarks.modelled_gpu import network  # It needs ZeroMQ and msgspec, which the others do without.
            from paceline.spec_decode.remote.server.sessions import ServiceOptions

            stack.enter_context(network.modelled_waits())
            listener = network.Listener(target.host, drafter.host)
            with drafter.host.running():
                runtime = start(drafter, draft_folder, {"draft": "none"}, service=ServiceOptions(listener))
            target.host.wait_until(drafter.host.now())
            connect = partial(network.Pool, network.Connection(listener, target.host, drafter.host, runtime))
        stack.enter_context(target.host.running())
        draft = ("lookup",) if setup.is_remote else ("lookup", draft_folder)
        yield Machine(start(target, target_folder, {"draft": draft} | options, connect=connect), target, drafter)


def build_on(backend: Any, folder: str, options: dict[str, Any], **parts: Any) -> build.Runtime:
    with mock.patch.object(build, "new_backend", return_value=backend):
        return build.build(folder, EngineOptions(device="cuda", load_format="dummy", quiet=True, **options), **parts)


@cache
def folders(setup: Setup) -> tuple[str, str]:
    """Returns the target's folder and the drafter's, which last until the process ends."""
    root = Path(tempfile.mkdtemp(dir=_scratch().name))
    target = dummy_models.write_model(root / "target", setup.target)
    if setup.draft_model is None:
        return target, dummy_models.write_head(root / "head", setup.target)
    return target, dummy_models.write_model(root / "drafter", setup.draft_model)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()
