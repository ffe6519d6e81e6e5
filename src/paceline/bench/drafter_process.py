"""A drafting server on cores of its own, and users of its own."""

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

from paceline.bench.prompts import OWN_PROMPTS
from paceline.errors import OptionError, PacelineError

_OWN_ANSWER_TOKENS = 64
_SATURATING_USERS = 8
_MAX_USERS = 256


@contextmanager
def split_cores(for_drafter: int | None) -> Iterator[list[int]]:
    """The drafter's cores. Meanwhile this thread, and those it starts, are pinned to the others."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    count = for_drafter or max(1, len(cores) // 4)
    if len(cores) <= count:
        raise OptionError(f"this benchmark needs Linux and more than {count} core(s), to keep the two models apart")
    os.sched_setaffinity(0, cores[:-count])
    try:
        yield cores[-count:]
    finally:
        os.sched_setaffinity(0, cores)


@dataclass
class OwnTraffic:
    latencies: list[float] = field(default_factory=list)
    seconds: float = 0.0  # until the last was answered

    @property
    def tokens(self) -> int:
        return _OWN_ANSWER_TOKENS * len(self.latencies)


class DrafterProcess:
    def __init__(self, address: str, client: httpx.Client, cores: Sequence[int]) -> None:
        self.address = address
        self._client = client
        self.cores = cores
        self._sent = 0

    def metrics(self) -> dict[str, float]:
        """The draft service's series, by the rest of their names and any outcome."""
        return {
            sample.name.removeprefix("paceline:draft_service_") + sample.labels.get("outcome", ""): sample.value
            for family in text_string_to_metric_families(self._client.get("/metrics").text)
            for sample in family.samples
        }

    @cached_property
    def capacity(self) -> float:
        """Own requests a second, when it is kept full and drafts for no one."""
        started, count = time.perf_counter(), 2 * _SATURATING_USERS
        with self._users(_SATURATING_USERS) as pool:
            list(pool.map(lambda _: self._ask(), range(count)))
        return count / (time.perf_counter() - started)

    @contextmanager
    def traffic(self, share: float, seed: int) -> Iterator[OwnTraffic]:
        """Requests arrive at random, at this share of the capacity. The result is complete after the block."""
        outcome, done, dice = OwnTraffic(), threading.Event(), random.Random(seed)
        rate = share and share * self.capacity
        asked: list[Future[float]] = []
        started = time.perf_counter()
        with self._users(_MAX_USERS) as pool:

            def arrive() -> None:
                while rate and not done.wait(dice.expovariate(rate)):
                    asked.append(pool.submit(self._ask))

            arrivals = pool.submit(arrive)
            try:
                yield outcome
            finally:
                done.set()
                arrivals.result()
        outcome.latencies, outcome.seconds = [one.result() for one in asked], time.perf_counter() - started

    def _users(self, count: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(count, initializer=os.sched_setaffinity, initargs=(0, self.cores))

    def _ask(self) -> float:
        self._sent += 1
        # Numbered, so that the prefix cache does not have it.
        prompt = f"{self._sent}. {OWN_PROMPTS[self._sent % len(OWN_PROMPTS)].text}"
        body = {"prompt": prompt, "max_tokens": _OWN_ANSWER_TOKENS, "ignore_eos": True, "temperature": 0.7}
        started = time.perf_counter()
        try:
            self._client.post("/v1/completions", json=body).raise_for_status()
        except httpx.HTTPError as error:
            raise PacelineError(f"the drafter's server failed one of its own requests ({error})") from error
        return time.perf_counter() - started


@contextmanager
def start_drafter(model: str, flags: Sequence[str], cores: Sequence[int]) -> Iterator[DrafterProcess]:
    command = [sys.executable, "-m", "paceline", "serve", model, *flags, "--port", "0"]
    command += ["--draft-listen", "tcp://127.0.0.1:0", "--threads", str(len(cores)), "--shutdown-timeout", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "PACELINE_API_KEY"}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as errors:
        own_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)  # for the child to inherit
        try:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=errors, env=environment)
        finally:
            os.sched_setaffinity(0, own_cores)
        try:
            while not (found := re.search(r"others at (\S+)\nServing at (\S+)/v1\n", log.read_text())):
                if process.poll() is not None:
                    raise PacelineError(f"the drafter's server did not start: {log.read_text().strip()[-300:]}")
                time.sleep(0.1)
            limits = httpx.Limits(max_connections=None)
            with httpx.Client(base_url=found[2], timeout=600, limits=limits, trust_env=False) as client:
                yield DrafterProcess(found[1], client, cores)
        finally:
            process.kill()
            process.wait()
