"""Runs examples through the engine in batches, and captures the hidden states of its forward passes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from paceline.backends.handles import Activations
from paceline.backends.protocol import Backend
from paceline.build import Runtime
from paceline.engine.request import Request
from paceline.errors import PacelineError
from paceline.sampling.params import SamplingParams
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, Drafter, PassRows
from paceline.training.examples import Example, PromptStub
from paceline.training.store import Recording

_MIN_TRAINED_TOKENS = 3


@dataclass
class _Job:
    """An example or a prompt stub that the engine is running, and what has been captured of it so far."""

    example_id: int
    example: Example | PromptStub
    request: Request
    text: str = ""
    hidden_states: dict[int, torch.Tensor] = field(default_factory=dict)  # chunks, keyed by their first position


class Recorder(Drafter):
    """A drafter that proposes nothing, and is a drafter only so that it receives the target's hidden states.

    Its engine must have the prefix cache off, since the tokens of a cache hit produce no hidden states.
    """

    def __init__(self, aux_layers: Sequence[int], seed: int) -> None:
        self.aux_layers = aux_layers
        self._seed = seed
        self._jobs: dict[int, _Job] = {}
        self._backend: Backend | None = None

    @property
    def num_running(self) -> int:
        return len(self._jobs)

    def start(self, runtime: Runtime, example_id: int, example: Example | PromptStub) -> None:
        """Adds a request to the engine. Its seed depends only on the run's seed and the example."""
        seed = (self._seed << 32) + 2 * example_id + isinstance(example, PromptStub)
        params = SamplingParams(max_tokens=example.new_tokens, temperature=example.temperature, seed=seed)
        (request,) = runtime.input_processor.create_requests(list(example.tokens), params)
        self._backend = runtime.engine.runner.backend
        self._jobs[request.request_id] = _Job(example_id, example, request)
        runtime.text_engine.add(request)

    def step(self, runtime: Runtime) -> Iterator[Recording]:
        """Runs one engine step, and yields the recordings that it finished. A finished stub starts its example."""
        for output in runtime.text_engine.step():
            if output.error:
                raise PacelineError(output.error)
            job = self._jobs[output.request_id]
            job.text += output.text
            if not output.is_last:
                continue
            del self._jobs[output.request_id]
            if isinstance(job.example, Example):
                if job.example.on_text:
                    job.example.on_text(job.text)
                yield from _recording(job)
            elif example := job.example.make_example(job.text):
                self.start(runtime, job.example_id, example)

    def stop(self, runtime: Runtime) -> Iterator[Recording]:
        """Aborts the running requests and yields what they recorded, since half an answer is as good as a short one."""
        for job in self._jobs.values():
            runtime.text_engine.remove(job.request)
        while self._jobs:
            _, job = self._jobs.popitem()
            yield from _recording(job)

    def draft(self, batch: DraftBatch, budget: Budget, deadline: float) -> None:
        pass

    def observe(self, hidden_states: Sequence[Activations], rows: PassRows) -> None:
        assert self._backend is not None
        joined = torch.from_numpy(self._backend.to_host(self._backend.join_columns(hidden_states)))
        for request, count, last_row in zip(rows.requests, rows.counts.tolist(), rows.last_rows.tolist(), strict=True):
            job = self._jobs[request.request_id] if request.is_live else None
            if job and isinstance(job.example, Example):
                # A preempted request is prefilled again, which may overwrite a chunk or overlap others.
                job.hidden_states[request.kv.computed - count] = joined[last_row + 1 - count : last_row + 1].bfloat16()


def _recording(job: _Job) -> Iterator[Recording]:
    """Joins a job's chunks into one recording. Yields nothing for a stub, or for an example that is too short."""
    length = 0
    chunks = []
    while length in job.hidden_states:
        chunks.append(job.hidden_states[length])
        length += len(chunks[-1])
    length = min(length, len(job.request.tokens) - 1)  # A row needs its next token.
    if isinstance(job.example, Example) and length >= job.example.first_trained + _MIN_TRAINED_TOKENS:
        tokens = torch.tensor(job.request.tokens[:length])
        yield Recording(job.example_id, job.example.first_trained, tokens, torch.cat(chunks)[:length])
