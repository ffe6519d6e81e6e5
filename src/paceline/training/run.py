"""`paceline train-draft`: records the target's features, then trains a head on them, within a budget of time."""

import hashlib
import math
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import count

import torch

from paceline.build import build
from paceline.config import EngineOptions
from paceline.errors import ModelError, OptionError, PacelineError
from paceline.loader.eagle3_checkpoint import Eagle3Checkpoint
from paceline.loader.loading import open_target
from paceline.loader.source import ModelSource
from paceline.models.config import is_head
from paceline.models.eagle3_config import default_aux_layers
from paceline.training.collection import collect
from paceline.training.dataset import Dataset
from paceline.training.draft import Draft, TargetTables
from paceline.training.examples import Example, Preamble
from paceline.training.folder import Progress, RunFolder, Saved, claim
from paceline.training.network import Network
from paceline.training.own_prompts import OwnPrompts
from paceline.training.recorder import Recorder
from paceline.training.settings import DEFAULT_CONTEXT, TrainSettings
from paceline.training.steps import run_steps
from paceline.training.store import FeatureStore
from paceline.training.trainer import Score, Trainer
from paceline.training.user_data import UserData
from paceline.utils.progress import Reporter
from paceline.utils.resources import format_bytes, usable_cores

_RECORDING_SHARE = 0.4  # of the time
_FINE_TUNING_RATE = 0.3


def train_draft(model: str, options: EngineOptions, settings: TrainSettings, started: float) -> Score:
    """`started` is the time.monotonic() from which --max-minutes counts."""
    run = _Run(model, options, settings, started)
    with claim(settings.output, run.identity()) as folder:
        store = FeatureStore(folder.work)
        run.earlier_seconds = folder.ledger.seconds
        run.record(folder, store)
        try:
            return run.train(folder, Dataset(store, settings.seed))
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise PacelineError("training ran out of memory; lower --steps, and run the command again") from error
            raise


class _Run:
    def __init__(self, model: str, options: EngineOptions, settings: TrainSettings, started: float) -> None:
        if options.load_format == "dummy" or options.draft not in (("auto",), ("none",)):
            raise OptionError("train-draft takes real weights and no --draft; to go on from a head, give --from")
        self.earlier_seconds = 0.0
        self._model, self._options, self._settings, self._started = model, options, settings, started
        self._device, self._reporter = _device(options.device), Reporter(options.quiet)
        self._data = UserData(settings.data) if settings.data else None
        self._target = open_target(model, options)
        if self._data:
            self._data.check(self._target.tokenizer)
        self._weights = self._target.weights(self._reporter)
        self._head = self._open_head(settings.start_from) if settings.start_from is not None else None
        limit = min(self._target.config.max_model_len, options.max_model_len or 2**31)
        own_length = self._head.config.layer.max_model_len if self._head else limit
        self._context = settings.context or min(DEFAULT_CONTEXT, own_length, limit)
        if self._context > limit:
            raise OptionError(
                f"--context {self._context:,} is past the model's {limit:,} tokens; "
                "lower it, or stretch the model with a YaRN rope_scaling in hf_overrides"
            )
        if self._head and self._context > own_length and not self._data:
            raise OptionError("stretching a head needs long text; give it with --data")
        if self._head and settings.draft_vocab_size:
            raise OptionError("a head keeps its vocabulary; leave out --draft-vocab-size or --from")
        if self._head and settings.context:
            change = "grows to --context" if self._context > own_length else "stays, with its rope as it is"
            self._reporter.notice(f"The head's length of {own_length:,} tokens {change}.")

    def identity(self) -> dict[str, object]:
        """By content, so that the files may move."""
        settings, last = self._settings, f"model.layers.{self._target.config.layers - 1}"
        # Those that even a LoRA fine-tune changes.
        telling = [f"{last}.{name}.weight" for name in ("self_attn.q_proj", "self_attn.v_proj", "mlp.down_proj")]
        return {
            "model": _digest(*(self._weights.whole(name) for name in telling if name in self._weights.shapes)),
            "--hf-overrides": self._options.hf_overrides,
            "--from": self._head and _digest(self._head.weights.whole("fc.weight")),
            "--data": self._data and self._data.digest,
            "--context": self._context,
            "--draft-vocab-size": settings.draft_vocab_size,
            "--seed": settings.seed,
        }

    def record(self, folder: RunFolder, store: FeatureStore) -> None:
        settings, ledger, began = self._settings, folder.ledger, time.monotonic()
        earlier, limits = ledger.recording_seconds, [settings.max_minutes, settings.data_tokens]
        seconds = min(_RECORDING_SHARE * 60 * settings.max_minutes - earlier, _RECORDING_SHARE * self._seconds_left)
        if (ledger.recorded_for == limits and store.documents) or seconds <= 0:
            return

        def note_time() -> None:
            ledger.recording_seconds = earlier + time.monotonic() - began
            self._save_ledger(folder)

        layers = self._target.config.layers
        recorder = Recorder(
            (*(self._head.config.aux_layers if self._head else default_aux_layers(layers)), layers), settings.seed
        )
        options = replace(self._options, enable_prefix_caching=False, verify="full")
        with closing(build(self._model, options, recorder)) as runtime:
            folder.save_ledger()
            collect(
                runtime,
                recorder,
                self._examples(),
                store,
                deadline=began + seconds,
                most_tokens=settings.data_tokens or math.inf,
                at_once=options.max_num_seqs,
                folder=folder.work,
                reporter=self._reporter,
                on_shard=note_time,
            )
        ledger.recorded_for = limits
        note_time()

    def train(self, folder: RunFolder, dataset: Dataset) -> Score:
        if not dataset.windows:
            folder.discard_if_untrained()
            raise PacelineError(
                "too little was recorded to train on and to hold out; "
                "raise --max-minutes, or give more --data or a lower --context"
            )
        torch.set_num_threads(self._options.threads or usable_cores())
        trainer, saved = self._begin(folder, dataset)
        self._reporter.notice(
            f"Training on {dataset.rows:,} tokens with a draft vocabulary of {len(saved.draft.token_ids):,}, "
            f"on {self._device.type} in {trainer.precision}"
        )

        def save() -> None:
            folder.save(saved)
            if saved.progress.steps:
                folder.publish(saved.draft, trainer.network.config)
            self._save_ledger(folder)

        score = run_steps(
            trainer,
            dataset,
            saved.progress,
            epochs=self._settings.epochs,
            peak_rate=_FINE_TUNING_RATE if self._head else 1.0,
            seconds_left=lambda: self._seconds_left,
            save=save,
            report=lambda news: self._reporter.notice(f"{self._seconds_spent / 60:.1f} min, {news}"),
        )
        if not saved.progress.steps:
            raise PacelineError("no time was left to train; run the command again with a higher --max-minutes")
        self._reporter.notice(
            f"The head is in {folder.output}; give that as --draft. "
            f"Only a longer run needs {folder.work} ({format_bytes(dataset.store.bytes)} of features)."
        )
        return score

    @property
    def _seconds_spent(self) -> float:
        return self.earlier_seconds + time.monotonic() - self._started

    @property
    def _seconds_left(self) -> float:
        return 60 * self._settings.max_minutes - self._seconds_spent

    def _save_ledger(self, folder: RunFolder) -> None:
        folder.ledger.seconds = self._seconds_spent
        folder.save_ledger()

    def _open_head(self, name: str) -> Eagle3Checkpoint:
        source = ModelSource.find(name)
        if not is_head(source.read_json("config.json") or {}):
            raise ModelError(f"{name} is not an EAGLE-3 head, which --from must be")
        return Eagle3Checkpoint.open(source, self._target, quantization="none", dtype="auto", quiet=self._options.quiet)

    def _examples(self) -> Iterable[Example | Preamble | None]:
        arguments = self._target.tokenizer, self._context, self._settings.seed
        return self._data.examples(*arguments) if self._data else map(OwnPrompts(*arguments), count())

    def _begin(self, folder: RunFolder, dataset: Dataset) -> tuple[Trainer, Saved]:
        target, settings, context = self._target, self._settings, self._context
        tables = TargetTables.read(target.config, self._weights, self._device)
        if saved := folder.load():
            draft = saved.draft
        elif self._head:
            draft = Draft.from_head(self._head, target, dataset, context)
        else:
            draft = Draft.new(target, tables.teacher, dataset, context, settings.draft_vocab_size, settings.seed)
        draft = draft.to(self._device)
        borrowed = {"embed_tokens.weight": tables.embedding, "lm_head.weight": tables.teacher.lm_head}
        network = Network(draft.config(target.config), borrowed | draft.tensors, draft.feature_scale)
        trainer = Trainer(network, tables.teacher, draft.token_ids, dataset.store, settings.depth)
        for name, tensor in saved.optimizer.items() if saved else ():
            trainer.optimizer.state[name].copy_(tensor)
        return trainer, Saved(draft, trainer.optimizer.state, saved.progress if saved else Progress())


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise OptionError("torch finds no CUDA device; install a CUDA build of it, or use device cpu", "device")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _digest(*tensors: torch.Tensor) -> str:
    return hashlib.sha256(b"".join(tensor.float().numpy().tobytes() for tensor in tensors)).hexdigest()
