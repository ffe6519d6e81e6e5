"""The first part of a run: fills the store with features, until the data, the time or the disk's share runs out."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from paceline.build import Runtime
from paceline.training.examples import Example, Preamble
from paceline.training.recorder import Recorder
from paceline.training.store import FeatureStore
from paceline.utils.progress import Pace, Reporter
from paceline.utils.resources import format_bytes


def collect(
    runtime: Runtime,
    recorder: Recorder,
    examples: Iterable[Example | Preamble | None],
    store: FeatureStore,
    *,
    deadline: float,
    most_tokens: float,
    at_once: int,
    folder: Path,
    reporter: Reporter,
    on_shard: Callable[[], None],
) -> None:
    """An example that is None was too long. Those that the store has are passed over, so a run can resume."""
    done, pace, too_long = {document.number for document in store.documents}, Pace(), 0
    most_bytes = (store.bytes + shutil.disk_usage(folder).free) // 2
    waiting: Iterator[tuple[int, Example | Preamble | None]] = (
        (number, example) for number, example in enumerate(examples) if number not in done
    )
    while time.monotonic() < deadline and store.tokens < most_tokens and store.bytes < most_bytes:
        fresh = list(islice(waiting, at_once - recorder.running))
        if not fresh and not recorder.running:
            break
        for number, example in fresh:
            if example:
                recorder.start(runtime, number, example)
            too_long += example is None
        for recording in recorder.step(runtime):
            if store.add(recording):
                on_shard()
        if pace.is_due():
            reporter.notice(f"Recording: {store.tokens:,} tokens, {format_bytes(store.bytes)}")
    for recording in recorder.stop(runtime):
        store.add(recording)
    store.flush()
    if store.bytes >= most_bytes:
        reporter.notice("The recording stops here, since it has taken half of the disk's free space.")
    if too_long:
        reporter.notice(f"Prompts left out, since they leave no room in --context: {too_long:,}")
