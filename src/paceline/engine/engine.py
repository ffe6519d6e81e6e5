"""The step. Plain decoding is a step with empty drafts, and prefill is a step with more rows."""

import time
from typing import NamedTuple

from paceline.engine.aux_workload import AuxWorkload
from paceline.engine.model_runner import ModelRunner
from paceline.engine.output_processor import OutputProcessor, engine_error
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request
from paceline.engine.scheduler import Scheduler
from paceline.engine.verifier import Verifier
from paceline.spec_decode.speculator import Speculator


class StepTimes(NamedTuple):
    """The seconds that a step spent drafting, and in the target's forward pass and sampling."""

    drafting: float
    verifying: float


class Engine:
    """Runs requests on one target model, a step at a time. It is not thread-safe: see SyncEngine and EngineThread."""

    def __init__(
        self, *, scheduler: Scheduler, speculator: Speculator, runner: ModelRunner, aux_workload: AuxWorkload
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.runner = runner
        self.verifier = Verifier(runner)
        self.output_processor = OutputProcessor(runner.backend)
        self.aux_workload = aux_workload
        self.last_step = StepTimes(0.0, 0.0)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        """Ends a request at any stage, finished or not, and frees all that it holds."""
        self.scheduler.remove(request)
        self.speculator.release(request.request_id)

    def step(self) -> list[RequestOutput]:
        """Runs one forward pass of the target, and returns an output for each request that it advanced or failed."""
        batch = self.scheduler.schedule(self.aux_workload.begin(self.scheduler.demand))
        for request in (*batch.preempted, *batch.failed):
            self.speculator.release(request.request_id)
        failures = [engine_error(request, reason) for request, reason in batch.failed.items()]
        if batch.is_empty:
            return failures

        started = time.perf_counter()
        drafts = self.speculator.propose(batch)
        drafted = time.perf_counter()
        result = self.runner.execute(batch, drafts)
        accepted = self.verifier.verify(result)
        self.last_step = StepTimes(drafted - started, time.perf_counter() - drafted)
        self.aux_workload.finish(result.logits, result.segments)
        outputs = self.output_processor.emit(result, accepted)

        # The stages that plan ahead learn what came of their plans.
        self.speculator.update(drafts, result, self.last_step.verifying)
        for scheduled in batch.requests:
            request_id = scheduled.request.request_id
            if request_id not in result.errors:
                self.scheduler.finish_step(scheduled.request)
            if request_id in outputs and outputs[request_id].is_last:
                self.remove(scheduled.request)
        return [*failures, *outputs.values()]
