"""The step. Plain decoding is a step with empty drafts, and prefill is a step with more rows."""

from collections.abc import Callable
from typing import NamedTuple

from paceline.engine.aux_workload import AuxBatch, AuxWorkload
from paceline.engine.batch import Accepted
from paceline.engine.emit import emit
from paceline.engine.executor import Executor
from paceline.engine.request import Request
from paceline.engine.scheduler import Scheduler
from paceline.engine.speculator import Proposal, Speculator
from paceline.engine.step_output import StepOutput
from paceline.engine.verifier import Verifier
from paceline.runner.model_runner import ModelRunner


class StepTimes(NamedTuple):
    """The seconds that a step spent drafting, and in the target's forward pass and sampling."""

    drafting: float
    verifying: float


class _RunningPass(NamedTuple):
    proposal: Proposal
    commit: Callable[[], Accepted]


class _Committed(NamedTuple):
    proposal: Proposal
    accepted: Accepted


class Engine:
    """Runs requests on one target model, a step at a time. It is not thread-safe: see SyncEngine and EngineHost."""

    def __init__(
        self,
        *,
        scheduler: Scheduler,
        speculator: Speculator,
        runner: ModelRunner,
        executor: Executor,
        aux_workload: AuxWorkload,
    ) -> None:
        self.scheduler = scheduler
        self.speculator = speculator
        self.runner = runner
        self.executor = executor
        self.verifier = Verifier(runner)
        self.aux_workload = aux_workload
        self.last_step = StepTimes(0.0, 0.0)  # of the pass whose outputs `step` returned last
        self._running_pass: _RunningPass | None = None

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def remove(self, request: Request) -> None:
        """Ends a request at any stage, finished or not, and frees all that it holds."""
        request.is_removed = True
        request.sampler.release()
        self.scheduler.remove(request)
        self.speculator.release(request.request_id)

    def step(self) -> StepOutput:
        """Starts a forward pass of the target, and returns the tokens of each request that has advanced or failed.

        If the back end is asynchronous, the pass is still running on return, and the outputs are those of the pass
        before it. Only committing the tokens then lies between two passes. Learning, and whatever the caller does
        with the tokens, take place while the device works.
        """
        failures: dict[Request, str] = {}
        committed = self._commit(failures)
        self._start_pass(failures)
        if not self.runner.backend.traits.is_asynchronous:
            committed = self._commit(failures)
        if committed:
            self.last_step = StepTimes(committed.proposal.seconds, committed.accepted.seconds)
            self.speculator.learn(*committed)
        return emit(committed.accepted if committed else None, failures)

    def _start_pass(self, failures: dict[Request, str]) -> None:
        workload = self.aux_workload
        batch = self.scheduler.schedule(workload.begin(self.scheduler.demand) if workload.shares_steps else AuxBatch())
        for request in batch.preempted:
            self.speculator.release(request.request_id)
        for request in batch.failed:
            self.remove(request)
        failures |= batch.failed
        if batch.is_empty:
            return
        proposal = self.speculator.propose(batch)
        result = self.executor.execute(batch, proposal)
        verification, commit = self.verifier.start(result)
        self._running_pass = _RunningPass(proposal, commit)
        self.speculator.overlap(proposal, result, verification)
        if workload.shares_steps:
            workload.finish(result.logits, result.segments)

    def _commit(self, failures: dict[Request, str]) -> _Committed | None:
        """Waits for the running pass, if there is one, and does all that the next pass depends on."""
        running, self._running_pass = self._running_pass, None
        if running is None:
            return None
        accepted = running.commit()
        requests, errors = accepted.result.batch.requests, accepted.result.errors
        for request in requests if errors else ():
            if request.request_id in errors and not request.is_removed:
                failures[request] = errors[request.request_id]
                self.remove(request)
        self.speculator.observe(accepted)
        self.scheduler.finish_step([request for request in requests if not request.is_removed])
        for index in accepted.new_tokens:
            if not requests[index].remaining or index in accepted.failed:
                self.remove(requests[index])
        return _Committed(running.proposal, accepted)
