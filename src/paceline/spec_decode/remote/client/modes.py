"""Chooses in each round between SPECTRE's ordinary mode, which waits for repairs, and its parallel mode.

It reads no clock, so the simulator can run it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Mode = Literal["ordinary", "parallel"]

AUTO_FANOUT = 16  # The time of the target's pass usually stops pre-drafting before this limit does.
REPAIR_SHARE = 0.75  # A repair gets this fraction of the time that the target would wait, so that its reply has slack.
# A *lead* is the time that the host takes to queue a pass. To catch up, it also reads a round and counts its survivors.
CATCH_UP_LEADS = 3.0

_SMOOTHING = 0.12
_STEADY_BATCH = 16  # The mean over fewer requests is noisier, and is smoothed more.
_NUM_RECENT_CHOICES = 60
_MIN_TOKENS_PER_DRAFT = 1.02  # Below this L, drafting cannot speed anything up.
_PROBE_INTERVAL = 32
_NUM_PROBE_ROUNDS = 4
_MAX_REPAIR_INTERVAL = 512


def rollback_threshold(
    tokens_per_draft: float,
    *,
    verify_all: float,
    verify_survivors: float,
    repair: float,
    predraft: float,
    repair_shortfall: float = 0.0,
) -> float:
    """Returns the paper's r*: the rollback ratio at which both modes generate the same number of tokens per second.

    The first four keyword arguments are times. A valid pre-draft gains L tokens, and a repair `repair_shortfall` fewer.
    So an ordinary round gains L - r * `repair_shortfall` in `verify_all + repair`. A parallel round gains r + (1 - r) L
    in the longer of `verify_survivors` and `predraft`.

    This reduces to the paper's formula if verification takes T_T whatever its rows, a repair takes only the draft
    steps and is as good as a pre-draft, and pre-drafting always ends before verification does.
    """
    time_ratio = max(verify_survivors, predraft) / max(verify_all + repair, 1e-9)
    loss_per_rollback = tokens_per_draft - 1 - time_ratio * repair_shortfall
    return tokens_per_draft * (1 - time_ratio) / loss_per_rollback if loss_per_rollback > 0 else 1.0


@dataclass
class _MovingAverage:
    value: float
    count: int = 0

    def add(self, sample: float, num_requests: int = _STEADY_BATCH) -> None:
        """The first samples get the weights of a plain mean, so that the initial value is soon forgotten."""
        self.count += 1
        smoothing = _SMOOTHING * min(num_requests / _STEADY_BATCH, 1) ** 0.5
        self.value += max(smoothing, 1 / (self.count + 1)) * (sample - self.value)


@dataclass
class _BatchStats:
    """The measurements for batch sizes within one power of two. Both times include the round trip."""

    tokens_per_draft: _MovingAverage = field(default_factory=lambda: _MovingAverage(2.0))
    # The tokens that a request gains from a repair, which may come without a draft. It has no prior: L stands in.
    tokens_per_repair: _MovingAverage = field(default_factory=lambda: _MovingAverage(0.0, count=-1))
    rows_per_draft: _MovingAverage = field(default_factory=lambda: _MovingAverage(2.0))
    rollback_ratio: _MovingAverage = field(default_factory=lambda: _MovingAverage(0.5))
    repair_seconds: _MovingAverage = field(default_factory=lambda: _MovingAverage(0.0))
    predraft_seconds: _MovingAverage = field(default_factory=lambda: _MovingAverage(0.0))  # Until the first reply.
    rounds_since_repair: int = 0  # Only rounds with a rollback count.
    repair_interval: int = _PROBE_INTERVAL  # After as many, a repair is timed again. It grows while repairs do not pay.


class ModeChoice(NamedTuple):
    """One round's decision. The field names are keys in the status page's JSON."""

    number: int
    mode: Mode
    rollback_ratio: float
    threshold: float


class ModeController:
    """Measures the inputs of r*, and applies the `--draft-mode` setting: "ordinary", "parallel" or "hybrid"."""

    def __init__(self, setting: str) -> None:
        self.rounds: dict[Mode, int] = {"ordinary": 0, "parallel": 0}
        self.threshold = 0.0  # The last round's r*.
        self.recent: deque[ModeChoice] = deque(maxlen=_NUM_RECENT_CHOICES)
        self._setting = setting
        self._stats_by_size: dict[int, _BatchStats] = {}
        self._stats = _BatchStats()
        self._num_requests = 0
        self._num_unprofitable_rounds = 0
        self._is_adaptive = False
        self._step_seconds: Callable[[float], float] = lambda num_draft_tokens: 0.0

    @property
    def rollback_ratio(self) -> float:
        """The paper's r, smoothed: the fraction of the batch that rolls back."""
        return self._stats.rollback_ratio.value

    @property
    def tokens_per_draft(self) -> float:
        """The paper's L, smoothed: the tokens that a request with a valid draft gains, including the bonus token."""
        return self._stats.tokens_per_draft.value

    @property
    def is_drafting(self) -> bool:
        """Whether this round should use the drafter. While drafts gain nothing, only a few rounds probe it."""
        return self._num_unprofitable_rounds % _PROBE_INTERVAL < _NUM_PROBE_ROUNDS

    def begin_round(self, num_requests: int, step_seconds: Callable[[float], float], *, is_adaptive: bool) -> None:
        """`step_seconds` is `Budget.step_seconds`. `is_adaptive` says that the policy chooses the number of drafts."""
        self._num_requests = num_requests
        self._step_seconds = step_seconds
        self._is_adaptive = is_adaptive
        self._stats = self._stats_by_size.setdefault(num_requests.bit_length(), _BatchStats())
        is_unprofitable = is_adaptive and self.tokens_per_draft < _MIN_TOKENS_PER_DRAFT
        self._num_unprofitable_rounds = self._num_unprofitable_rounds + 1 if is_unprofitable else 0

    def awaits_late_predrafts(self, *, is_behind: bool = False) -> bool:
        """Whether to wait for late pre-drafts. If the round will probably be ordinary, it is faster to repair now."""
        stats = self._stats
        if is_behind:  # There can be no repair, so the other choice is a round without drafts.
            gain = self.tokens_per_draft - self.rollback_ratio * (self.tokens_per_draft - 1)
            return self._setting != "hybrid" or stats.predraft_seconds.value < gain * self._step_seconds(0)
        return self._mode(self.rollback_ratio, stats.repair_seconds.value, stats.predraft_seconds.value) == "parallel"

    def expects_parallel(self, catch_up_seconds: float) -> bool:
        """Whether to commit to a parallel round before its rollback ratio is known, which would leave a GPU idle."""
        stats, ratio = self._stats, self.rollback_ratio
        seconds = catch_up_seconds + (1 - (1 - ratio) ** self._num_requests) * stats.repair_seconds.value
        return self._mode(ratio, seconds, stats.predraft_seconds.value) == "parallel" and not self._is_repair_due

    def choose(self, rollback_ratio: float, *, may_wait: bool = True) -> Mode:
        """Chooses this round's mode. Call it after collecting the pre-drafts, whose time is then spent either way.

        Unless the target `may_wait`, the round has been parallel already, and is only counted.
        """
        stats = self._stats
        stats.rollback_ratio.add(rollback_ratio, self._num_requests)
        stats.rounds_since_repair += rollback_ratio > 0
        mode = self._mode(rollback_ratio, stats.repair_seconds.value, predraft_seconds=0.0)
        if not may_wait:
            mode = "parallel"
        elif mode == "ordinary":
            stats.repair_interval = _PROBE_INTERVAL
        elif self._is_repair_due and rollback_ratio:
            mode, stats.repair_interval = "ordinary", min(2 * stats.repair_interval, _MAX_REPAIR_INTERVAL)
        self.rounds[mode] += 1
        self.recent.append(ModeChoice(sum(self.rounds.values()), mode, rollback_ratio, self.threshold))
        return mode

    def observe_repair(self, seconds: float) -> None:
        self._stats.repair_seconds.add(seconds)
        self._stats.rounds_since_repair = 0

    def observe_predraft(self, seconds: float) -> None:
        self._stats.predraft_seconds.add(seconds)

    def observe_gain(self, tokens_per_draft: float, rows_per_draft: float) -> None:
        """Takes the tokens gained and the draft tokens verified, as means over last round's requests with a draft."""
        self._stats.tokens_per_draft.add(tokens_per_draft, self._num_requests)
        self._stats.rows_per_draft.add(rows_per_draft)

    def observe_repair_gain(self, tokens_per_repair: float) -> None:
        """Takes the mean tokens gained by the requests for which last round asked for a repair."""
        self._stats.tokens_per_repair.add(tokens_per_repair, self._num_requests)

    @property
    def _is_repair_due(self) -> bool:
        """Otherwise a repair that was slow once would never be timed again."""
        return self._setting == "hybrid" and self._stats.rounds_since_repair >= self._stats.repair_interval

    def _mode(self, rollback_ratio: float, repair_seconds: float, predraft_seconds: float) -> Mode:
        """Updates `threshold`, and returns the mode that the setting gives for this rollback ratio."""
        num_rows = self._num_requests * self._stats.rows_per_draft.value
        verify_all = self._step_seconds(num_rows)
        verify_survivors = self._step_seconds(num_rows * (1 - rollback_ratio))
        if self._is_adaptive:
            # The policy gives the rows that rollbacks free to the survivors, so each saves what the last row costs.
            last_row_seconds = verify_all - self._step_seconds(max(num_rows - 1, 0))
            with_rows_reused = verify_all - last_row_seconds * num_rows * rollback_ratio
            verify_survivors += (1 - rollback_ratio) * (min(with_rows_reused, verify_survivors) - verify_survivors)
        threshold = rollback_threshold(
            self.tokens_per_draft,
            verify_all=verify_all,
            verify_survivors=verify_survivors,
            repair=repair_seconds,
            predraft=predraft_seconds,
            repair_shortfall=max(
                self.tokens_per_draft - (self._stats.tokens_per_repair.value or self.tokens_per_draft), 0
            ),
        )
        self.threshold = min(max(threshold, 0.0), 1.0)
        if self._setting == "hybrid":
            return "parallel" if rollback_ratio <= self.threshold else "ordinary"
        return "parallel" if self._setting == "parallel" else "ordinary"
