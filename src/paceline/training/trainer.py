"""Computes the loss of an EAGLE-3 head against its target's distribution, to train the head and to evaluate it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.errors import PacelineError
from paceline.training.dataset import Window
from paceline.training.network import Network
from paceline.training.optimizer import Optimizer
from paceline.training.store import HiddenStateStore

_DEPTH_DECAY = 0.8  # the loss at each depth weighs this much relative to the depth before it
_ROW_MULTIPLE = 32  # windows are padded to this, since oneDNN compiles a kernel for each new shape


@dataclass(frozen=True)
class Teacher:
    """The target's final norm and LM head, which turn the recorded output of its last layer into logits."""

    norm: Tensor
    epsilon: float
    lm_head: Tensor
    logit_cap: float | None = None

    def logits(self, output: Tensor, lm_head: Tensor) -> Tensor:
        """The caller passes the LM head, or only some of its rows, already cast to the compute dtype."""
        normed = functional.rms_norm(output.float(), self.norm.shape, self.norm, self.epsilon)
        logits = functional.linear(normed, lm_head)
        return self.logit_cap * torch.tanh(logits / self.logit_cap) if self.logit_cap else logits


class Score(NamedTuple):
    """The result of an evaluation."""

    loss: float
    acceptance: list[float]  # by depth: how often the top draft token is accepted, given that those before it were


class _WindowTensors(NamedTuple):
    """A window's data on the training device, padded so that every depth can run on the same rows."""

    aux_hidden_states: Tensor  # from the start of the document
    tokens: Tensor  # from the start of the document
    target_outputs: Tensor  # of the target's last layer, from the position after the window's first row
    num_labelled_rows: list[int]  # by depth: the rows whose label lies within the document


class Trainer:
    """Trains a network, unrolled to `depth` draft tokens, to match the teacher on the draft vocabulary `token_ids`."""

    def __init__(
        self, network: Network, teacher: Teacher, token_ids: Tensor, store: HiddenStateStore, *, depth: int
    ) -> None:
        self._device = network.feature_scale.device
        self._dtype = torch.bfloat16 if _has_bfloat16(self._device) else torch.float32
        self.precision = str(self._dtype).removeprefix("torch.")
        self.network = network
        self.token_ids = token_ids.to(self._device)
        parameters = {name: tensor.requires_grad_() for name, tensor in network.parameters.items()}
        self.optimizer = Optimizer(parameters, self._dtype)
        self._teacher = teacher
        self._teacher_draft_lm_head = teacher.lm_head[self.token_ids].to(self._dtype)
        self._store = store
        self._depth = depth
        self._loss_weights = [_DEPTH_DECAY**level for level in range(depth)]
        network.tensors["lm_head.weight"] = network.tensors["lm_head.weight"].to(self._dtype)

    def accumulate(self, windows: Sequence[Window]) -> Tensor:
        """Accumulates the gradient of the windows' mean loss, one window at a time, and returns that loss."""
        total_loss = torch.zeros((), device=self._device)
        scale = 1 / sum(self._loss_weights) / sum(window.num_rows for window in windows)
        for window in windows:
            with self._autocast():
                losses = [loss for loss, _ in self._losses_by_depth(window, self._load(window))]
            loss = torch.stack(losses).sum() * scale
            loss.backward()  # type: ignore[no-untyped-call]
            total_loss += loss.detach()
        return total_loss

    def step(self, windows: Sequence[Window], step_number: int, lr_scale: float) -> float:
        """Takes one optimizer step on the windows, and returns their loss."""
        loss = self.accumulate(windows)
        if not loss.isfinite():
            raise PacelineError("the loss is no longer finite; check that the model gives sound text, and start anew")
        self.optimizer.step(step_number, lr_scale)
        return float(loss)

    def evaluate(self, windows: Sequence[Window]) -> Score:
        """Scores the network as greedy decoding would: a draft must be the target's argmax over its full vocabulary."""
        total_loss = 0.0
        num_drafted = [0] * self._depth
        num_accepted = [0] * self._depth
        lm_head = self._teacher.lm_head.to(self._dtype)
        with torch.no_grad(), self._autocast():
            for window in windows:
                tensors = self._load(window)
                target_tokens = self._teacher.logits(tensors.target_outputs, lm_head).argmax(1)
                accepted_so_far = torch.ones(window.num_rows, dtype=torch.bool, device=self._device)
                for level, (loss, logits) in enumerate(self._losses_by_depth(window, tensors)):
                    accepted_so_far = accepted_so_far[: len(logits)]
                    num_drafted[level] += int(accepted_so_far.sum())
                    accepted_so_far &= self.token_ids[logits.argmax(1)] == target_tokens[level : level + len(logits)]
                    num_accepted[level] += int(accepted_so_far.sum())
                    total_loss += float(loss)
        acceptance = [accepted / max(drafted, 1) for accepted, drafted in zip(num_accepted, num_drafted, strict=True)]
        return Score(total_loss / sum(self._loss_weights) / sum(window.num_rows for window in windows), acceptance)

    def _losses_by_depth(self, window: Window, tensors: _WindowTensors) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields, for each depth, the weighted loss summed over the labelled rows, and those rows' logits."""
        with torch.no_grad():
            teacher_logits = self._teacher.logits(tensors.target_outputs, self._teacher_draft_lm_head)
            teacher_probs = teacher_logits.softmax(1, dtype=torch.float32)
        unrolled = self.network.unroll(tensors.aux_hidden_states, tensors.tokens, window.start, self._depth)
        for level, padded_logits in enumerate(unrolled):
            num_rows = tensors.num_labelled_rows[level]
            logits = padded_logits[:num_rows]
            yield self._loss_weights[level] * _cross_entropy(logits, teacher_probs[level : level + num_rows]), logits

    def _load(self, window: Window) -> _WindowTensors:
        document = window.document
        # Attention is causal, so the rows that pad the window do not affect the others.
        padded_end = window.end + -window.num_rows % _ROW_MULTIPLE
        num_needed = padded_end + self._depth
        tokens = self._store.read_tokens(document, num_needed).to(self._device).long()
        hidden_states = self._store.read_hidden_states(document, num_needed).to(self._device)
        num_missing = num_needed - len(tokens)
        hidden_states = functional.pad(hidden_states, (0, 0, 0, num_missing))
        aux_width = self.network.config.aux_width
        return _WindowTensors(
            aux_hidden_states=hidden_states[:padded_end, :aux_width],
            tokens=functional.pad(tokens, (0, num_missing)),
            target_outputs=hidden_states[window.start + 1 :, aux_width:],
            num_labelled_rows=[
                max(0, min(window.end, document.length - 1 - level) - window.start) for level in range(self._depth)
            ],
        )

    def _autocast(self) -> AbstractContextManager[Any]:
        is_mixed = self._dtype != torch.float32
        return torch.autocast(self._device.type if is_mixed else "cpu", torch.bfloat16, enabled=is_mixed)


def _cross_entropy(logits: Tensor, teacher_probs: Tensor) -> Tensor:
    """Returns the sum over the rows, not the mean."""
    return -torch.dot(logits.log_softmax(1, dtype=torch.float32).flatten(), teacher_probs.flatten())


def _has_bfloat16(device: torch.device) -> bool:
    """Returns whether the device computes bfloat16 in hardware."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # older torch lacks this function
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
