"""Runs a remote drafter as a server process on separate cores, and sends it ordinary user requests."""

import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from paceline.bench.prompts import BUILTIN_PROMPTS
from paceline.errors import OptionError, PacelineError

_USER_ANSWER_TOKENS = 64
_SATURATING_USERS = 8
_MAX_USERS = 256


@contextmanager
def split_cores(num_drafter_cores: int | None) -> Iterator[list[int]]:
    """Yields the cores reserved for the drafter. Inside the block, this thread and its children use the other cores."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    count = num_drafter_cores or max(1, len(cores) // 4)
    if len(cores) <= count:
        raise OptionError(f"this benchmark needs Linux and more than {count} core(s), to keep the two models apart")
    os.sched_setaffinity(0, cores[:-count])
    try:
        yield cores[-count:]
    finally:
        os.sched_setaffinity(0, cores)


@dataclass
class UserTraffic:
    """The completion requests that the drafter's server answered for its own users during a trial."""

    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0  # from the start of the trial until the last request was answered

    @property
    def tokens(self) -> int:
        return _USER_ANSWER_TOKENS * len(self.latencies)


class DrafterProcess:
    """A running drafter server. Targets connect to `address`, and `client` speaks to its HTTP API."""

    def __init__(self, address: str, client: httpx.Client, cores: Sequence[int]) -> None:
        self.address = address
        self._client = client
        self.cores = cores
        self._num_sent = 0

    def metrics(self) -> dict[str, float]:
        """Returns the server's metrics. A key is the name without the draft service's prefix, plus any outcome."""
        return {
            sample.name.removeprefix("paceline:draft_service_") + sample.labels.get("outcome", ""): sample.value
            for family in text_string_to_metric_families(self._client.get("/metrics").text)
            for sample in family.samples
        }

    @cached_property
    def capacity(self) -> float:
        """User requests per second when the server is saturated and drafts for no target. Measured on first use."""
        count = 2 * _SATURATING_USERS
        started = time.perf_counter()
        with self._user_pool(_SATURATING_USERS) as pool:
            list(pool.map(lambda _: self._send_request(), range(count)))
        return count / (time.perf_counter() - started)

    @contextmanager
    def traffic(self, load: float, seed: int) -> Iterator[UserTraffic]:
        """Sends Poisson arrivals at the fraction `load` of the capacity. The result is filled in after the block."""
        traffic = UserTraffic()
        done = threading.Event()
        rng = random.Random(seed)
        rate = load * self.capacity if load else 0.0
        futures: list[Future[float]] = []
        started = time.perf_counter()
        with self._user_pool(_MAX_USERS) as pool:

            def arrive() -> None:
                while rate and not done.wait(rng.expovariate(rate)):
                    futures.append(pool.submit(self._send_request))

            arrivals = pool.submit(arrive)
            try:
                yield traffic
            finally:
                done.set()
                arrivals.result()
        traffic.latencies = [future.result() for future in futures]
        traffic.seconds = time.perf_counter() - started

    def _user_pool(self, count: int) -> ThreadPoolExecutor:
        """The threads run on the drafter's cores, so that they take no time from the target."""
        return ThreadPoolExecutor(count, initializer=os.sched_setaffinity, initargs=(0, self.cores))

    def _send_request(self) -> float:
        """Sends one completion request, and returns its latency in seconds."""
        self._num_sent += 1
        # The number at the start keeps the prompt from hitting the prefix cache.
        prompt = f"{self._num_sent}. {BUILTIN_PROMPTS[self._num_sent % len(BUILTIN_PROMPTS)].text}"
        body = {"prompt": prompt, "max_tokens": _USER_ANSWER_TOKENS, "ignore_eos": True, "temperature": 0.7}
        started = time.perf_counter()
        try:
            self._client.post("/v1/completions", json=body).raise_for_status()
        except httpx.HTTPError as error:
            raise PacelineError(f"the drafter's server failed one of its own requests ({error})") from error
        return time.perf_counter() - started


@contextmanager
def start_drafter(model: str, flags: Sequence[str], cores: Sequence[int]) -> Iterator[DrafterProcess]:
    """Starts `paceline serve` on loopback and on `cores`, waits until it listens, and kills it after the block."""
    command = [sys.executable, "-m", "paceline", "serve", model, *flags, "--port", "0"]
    command += ["--draft-listen", "tcp://127.0.0.1:0", "--threads", str(len(cores)), "--shutdown-timeout", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "PACELINE_API_KEY"}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as log_file:
        target_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)  # the child inherits this
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log_file, env=environment)
        finally:
            os.sched_setaffinity(0, target_cores)
        try:
            while not (match := re.search(r"others at (\S+)\nServing at (\S+)/v1\n", log.read_text())):
                if process.poll() is not None:
                    raise PacelineError(f"the drafter's server did not start: {log.read_text().strip()[-300:]}")
                time.sleep(0.1)
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=match[2], timeout=600, limits=limits, trust_env=False) as client:
                yield DrafterProcess(match[1], client, cores)
        finally:
            process.kill()
            process.wait()
