"""Runs examples through the batched engine, and keeps the features that its passes leave."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from paceline.backends.protocol import Activations, Backend
from paceline.build import Runtime
from paceline.engine.request import Request
from paceline.errors import PacelineError
from paceline.sampling.params import SamplingParams
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import Drafter, DraftRequest, HiddenStateSpan
from paceline.spec_decode.tree import TokenTree
from paceline.training.examples import Example, Preamble
from paceline.training.store import Recording

_MIN_TRAINED_TOKENS = 3


@dataclass
class _Job:
    number: int
    asked: Example | Preamble
    request: Request
    text: str = ""
    features: dict[int, torch.Tensor] = field(default_factory=dict)  # by the position of their first row


class Recorder(Drafter):
    """A drafter that never drafts. Its engine must have no prefix cache, since a hit gives no features."""

    def __init__(self, aux_layers: Sequence[int], seed: int) -> None:
        self.aux_layers = aux_layers
        self._seed = seed
        self._jobs: dict[int, _Job] = {}
        self._backend: Backend | None = None

    @property
    def running(self) -> int:
        return len(self._jobs)

    def start(self, runtime: Runtime, number: int, asked: Example | Preamble) -> None:
        seed = (self._seed << 32) + 2 * number + isinstance(asked, Preamble)
        params = SamplingParams(max_tokens=asked.new_tokens, temperature=asked.temperature, seed=seed)
        (request,) = runtime.input_processor.create_requests(list(asked.tokens), params)
        self._backend = runtime.engine.model.backend
        self._jobs[request.request_id] = _Job(number, asked, request)
        runtime.engine.add(request)

    def step(self, runtime: Runtime) -> Iterator[Recording]:
        for update in runtime.engine.step():
            if update.error:
                raise PacelineError(update.error)
            job = self._jobs[update.request_id]
            job.text += update.text
            if not update.is_last:
                continue
            del self._jobs[update.request_id]
            if isinstance(job.asked, Example):
                if job.asked.on_text:
                    job.asked.on_text(job.text)
                yield from _recording(job)
            elif example := job.asked.then(job.text):
                self.start(runtime, job.number, example)

    def stop(self, runtime: Runtime) -> Iterator[Recording]:
        """Half an answer is as good as a short one."""
        while self._jobs:
            _, job = self._jobs.popitem()
            runtime.engine.remove(job.request)
            yield from _recording(job)

    def observe_hidden_states(self, features: Sequence[Activations], spans: Sequence[HiddenStateSpan]) -> None:
        assert self._backend is not None
        rows = torch.from_numpy(self._backend.to_host(self._backend.join_columns(features)))
        for span, own in zip(spans, torch.split(rows, [span.rows for span in spans]), strict=True):
            if isinstance((job := self._jobs[span.request_id]).asked, Example):
                job.features[span.start] = own.bfloat16()  # perhaps again, after a preemption

    def observe(self, request_id: int, token_ids: Sequence[int]) -> None:
        """The job has them."""

    def submit(self, orders: Sequence[DraftRequest], budget: Budget) -> None:
        """It has no guesses."""

    def collect(self, deadline: float) -> dict[int, TokenTree]:
        return {}

    def release(self, request_id: int) -> None:
        """A job outlives its request."""


def _recording(job: _Job) -> Iterator[Recording]:
    length, parts = 0, []
    while length in job.features:
        parts.append(job.features[length])
        length += len(parts[-1])
    if isinstance(job.asked, Example) and length >= job.asked.first_trained + _MIN_TRAINED_TOKENS:
        tokens = torch.tensor(job.request.tokens[:length])
        yield Recording(job.number, job.asked.first_trained, tokens, torch.cat(parts))
