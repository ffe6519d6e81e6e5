"""The recording phase of a run, which fills the store with the target's hidden states."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from paceline.build import Runtime
from paceline.training.examples import Example, PromptStub
from paceline.training.recorder import Recorder
from paceline.training.store import HiddenStateStore
from paceline.utils.progress import Reporter, ReportTimer
from paceline.utils.resources import format_bytes


def collect(
    runtime: Runtime,
    recorder: Recorder,
    examples: Iterable[Example | PromptStub | None],
    store: HiddenStateStore,
    *,
    deadline: float,
    max_tokens: float,
    max_num_seqs: int,
    folder: Path,
    reporter: Reporter,
    on_shard: Callable[[], None],
) -> None:
    """Records examples until they run out, or until the deadline, `max_tokens` or half of the free disk is reached.

    A None in `examples` is an example that did not fit in the context. Examples that are already in the store are
    skipped, so that a run can resume. `on_shard` is called each time that a full shard has been written.
    """
    recorded_ids = {document.example_id for document in store.documents}
    waiting: Iterator[tuple[int, Example | PromptStub | None]] = (
        (example_id, example) for example_id, example in enumerate(examples) if example_id not in recorded_ids
    )
    max_bytes = (store.num_bytes + shutil.disk_usage(folder).free) // 2
    pace = ReportTimer()
    num_too_long = 0
    while time.monotonic() < deadline and store.num_tokens < max_tokens and store.num_bytes < max_bytes:
        admitted = list(islice(waiting, max_num_seqs - recorder.num_running))
        if not admitted and not recorder.num_running:
            break
        for example_id, example in admitted:
            if example is None:
                num_too_long += 1
            else:
                recorder.start(runtime, example_id, example)
        for recording in recorder.step(runtime):
            if store.add(recording):
                on_shard()
        if pace.is_due():
            reporter.notice(f"Recording: {store.num_tokens:,} tokens, {format_bytes(store.num_bytes)}")
    for recording in recorder.stop(runtime):
        store.add(recording)
    store.flush()
    if store.num_bytes >= max_bytes:
        reporter.notice("The recording stops here, since it has taken half of the disk's free space.")
    if num_too_long:
        reporter.notice(f"Prompts skipped because no answer would fit in --context: {num_too_long:,}")
