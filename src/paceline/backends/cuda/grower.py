"""Grows draft trees on the device. One graph holds a whole level, and the host never waits between its replays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.backends.cuda.device import Device, Work
from paceline.backends.cuda.graphs import finished, padded_count, padded_counts, recorded_rows
from paceline.backends.cuda.kernels import common, sampling
from paceline.backends.cuda.kernels import draws as draw_fields
from paceline.backends.cuda.kernels import growth as kernels
from paceline.backends.cuda.kernels.draws import Draws
from paceline.backends.cuda.layout import Layout, Size, tile_pairs
from paceline.backends.cuda.plan import Plan
from paceline.backends.cuda.sampler import request_records
from paceline.backends.cuda.verification import start_download
from paceline.backends.growth import (
    MAX_LEVEL_ROWS,
    MAX_LEVELS,
    MAX_NODES,
    SPREAD,
    WIDTHS,
    DraftProgram,
    DraftTexts,
    Growth,
    StopRule,
)
from paceline.backends.program import Program
from paceline.backends.segments import ROOT, Ints, SegmentBatch

_MIN_HIDDEN_ROWS = 1 + (1 + MAX_LEVELS) * MAX_LEVEL_ROWS  # enough for any plan for up to MAX_LEVEL_ROWS requests


class _Buffers:
    """The trees of one padded number of requests, in one buffer, so that one upload and one download move them."""

    def __init__(self, device: Device, num_requests: int) -> None:
        self.num_requests = num_requests
        # Each part has an even number of fields, which aligns the next.
        self.trees_start = (draw_fields.REQUEST_FIELDS.value + 1) // 2 * 2 * num_requests
        self.nodes_start = self.trees_start + (kernels.TREE_FIELDS.value + 1) // 2 * 2 * num_requests
        self.node_size = kernels.NODE_FIELDS.value * num_requests
        self.memory = device.empty(self.nodes_start + MAX_NODES * self.node_size, dtype=torch.int64)
        self.trees = kernels.Trees(
            self.memory[self.trees_start : self.nodes_start].view(-1, num_requests),
            self.memory[self.nodes_start :].view(MAX_NODES, -1, num_requests),
        )
        self.slot_parents = device.empty(num_requests, MAX_NODES, dtype=torch.int64)
        root_draws = np.zeros((num_requests, draw_fields.DRAW_FIELDS.value), np.int64)
        root_draws[:, draw_fields.ROW.value] = root_draws[:, draw_fields.REQUEST.value] = range(num_requests)
        root_draws[:, draw_fields.NODE.value] = ROOT
        self.root_draws = device.upload(root_draws)
        self._records = self.memory[: self.trees_start].view(torch.float64)
        self._tokens = self.trees.nodes[:, kernels.TOKEN.value].T
        self._parents = self.trees.nodes[:, kernels.PARENT.value].T

    def attach(
        self, logits: Tensor, draws: Tensor, vocab_size: int, branches: int, has_edits: bool, has_filters: bool
    ) -> None:
        batch = Draws(self._records, self._tokens, self._parents, draws, has_edits, has_filters)
        kernels.attach(self.trees, draws, *sampling.rank(logits, vocab_size, batch, branches, SPREAD))


class _Key(NamedTuple):
    """What a recording fixes."""

    num_requests: int
    width: int
    branches: int
    vocab_size: int


@dataclass
class _Recording:
    layouts: Sequence[Layout]
    work: Work
    replay: Work | None = None  # the work is recorded after its first run, which compiles its kernels


class CudaGrower:
    def __init__(self, device: Device, model: DraftProgram, program: Program[Any]) -> None:
        self._device = device
        self._model = model
        self._program = program
        self._buffers: dict[int, _Buffers] = {}
        self._recordings: dict[_Key, _Recording] = {}
        self._hidden_states = device.empty(0, model.hidden_size)  # that the expanded nodes have put out

    def grow(
        self,
        growth: Growth,
        texts: DraftTexts,
        root_outputs: Sequence[Any],
        levels: int,
        width: int,
        rule: StopRule | None,
    ) -> list[int]:
        """Implements `Grower.grow`."""
        self.start(growth, texts, root_outputs, levels, width)()
        return [len(growth.tokens) * width] * levels

    def warm_up_levels(self, max_requests: int) -> list[tuple[int, int]]:
        max_rows = self._device.max_warm_up_rows
        return [
            (num_requests, width)
            for num_requests in padded_counts(min(max_requests, max_rows))
            for width in WIDTHS
            if width == 1 or num_requests * width <= min(MAX_LEVEL_ROWS, max_rows)
        ]

    def start(
        self, growth: Growth, texts: DraftTexts, root_outputs: Sequence[Any], levels: int, width: int
    ) -> Callable[[], None]:
        """Implements `Grower.start`."""
        num_requests = len(growth.tokens)
        key = _Key(padded_count(num_requests), width, growth.branches, texts.vocab_size)
        if key.num_requests not in self._buffers:
            self._buffers[key.num_requests] = _Buffers(self._device, key.num_requests)
        buffers = self._buffers[key.num_requests]
        used = self._upload(buffers, growth, texts)
        if root_outputs:
            has_edits = any(sampler.has_edits for sampler in texts.samplers)
            has_filters = any(sampler.has_filters for sampler in texts.samplers)
            draws = buffers.root_draws[:num_requests]
            buffers.attach(root_outputs[0], draws, key.vocab_size, key.branches, has_edits, has_filters)
            if self._model.hidden_size:
                rows = buffers.trees.trees[kernels.FIRST_HIDDEN.value, :num_requests]
                self._hidden_states.index_copy_(0, rows, root_outputs[1])
        if levels:
            if key not in self._recordings:
                self._recordings[key] = self._new_recording(key, buffers)
            self._run(self._recordings[key], _widest_level(growth, texts, width), buffers, levels)
        wait = start_download(self._device, used, texts.following)
        return lambda: self._read_back(growth, buffers, wait())

    def _run(self, recording: _Recording, segments: SegmentBatch, buffers: _Buffers, levels: int) -> None:
        for layout, group in zip(recording.layouts, self._model.groups, strict=True):
            layout.fill(
                segments.windowed() if group.is_windowed else segments,
                np.arange(layout.size.rows),
                buffers.slot_parents,
            )
        if recording.replay is None:
            recording.work()
            recording.replay = self._device.record(recording.work)
            levels -= 1
        for _ in range(levels):
            recording.replay()

    def _upload(self, buffers: _Buffers, growth: Growth, texts: DraftTexts) -> Tensor:
        """Returns the part of the buffer that the trees take."""
        num_requests, places = growth.tokens.shape
        staged = np.zeros(buffers.nodes_start + places * buffers.node_size, np.int64)
        records = request_records(self._device, texts.samplers, texts.following).view(np.int64).ravel()
        staged[: len(records)] = records
        trees, nodes = _views(staged, buffers, num_requests)
        hidden_ends = 1 + (growth.max_slots + 1).cumsum()
        self._reserve_hidden_states(int(hidden_ends[-1]))
        trees[kernels.NUM_SLOTS.value] = growth.num_slots
        trees[kernels.MAX_SLOTS.value] = growth.max_slots
        trees[kernels.MAX_DEPTH.value] = growth.max_depths
        trees[kernels.PLACES.value] = places
        trees[kernels.NUM_SEEDS.value] = growth.num_seeds
        trees[kernels.SKIPPED.value] = texts.ends - texts.num_slots
        trees[kernels.FIRST_HIDDEN.value] = hidden_ends - growth.max_slots - 1
        trees[kernels.CALIBRATION.value : kernels.TREE_FIELDS.value] = (
            growth.calibration.reshape(num_requests, -1).view(np.int64).T
        )
        _views(staged, buffers, buffers.num_requests)[0][kernels.PADDING.value] = num_requests
        for field, values in enumerate(_node_arrays(growth)):
            nodes[field] = values
        return self._device.upload(staged, into=buffers.memory[: len(staged)])

    def _read_back(self, growth: Growth, buffers: _Buffers, downloaded: Ints) -> None:
        trees, nodes = _views(downloaded, buffers, len(growth.tokens))
        growth.num_slots[:] = trees[kernels.NUM_SLOTS.value]
        for field, values in enumerate(_node_arrays(growth)):
            values[:] = nodes[field]

    def _reserve_hidden_states(self, num_rows: int) -> None:
        if self._model.hidden_size and num_rows > len(self._hidden_states):
            self._recordings.clear()  # they hold the old buffer's address
            num_rows = max(2 * num_rows, _MIN_HIDDEN_ROWS)
            self._hidden_states = self._device.empty(num_rows, self._model.hidden_size).zero_()

    def _new_recording(self, key: _Key, buffers: _Buffers) -> _Recording:
        device, program, hidden_states = self._device, self._program, self._hidden_states
        num_rows = key.num_requests * key.width
        plans, layouts = [], []
        for cache, num_heads, window, _ in self._model.groups:
            size = Size(num_rows, num_rows, key.num_requests, tile_pairs(key.width, num_heads, cache))
            layouts.append(Layout(device, cache, num_heads, window, size))
            plans.append(Plan(device, cache, SegmentBatch.of([]), num_heads, window, layouts[-1]))
        draws = device.empty(num_rows, draw_fields.DRAW_FIELDS.value, dtype=torch.int64)
        level = kernels.Level(draws, device.empty(2, num_rows, dtype=torch.int64), buffers.slot_parents)

        def work() -> None:
            kernels.select(buffers.trees, level, layouts[0], key.width)
            for other in layouts[1:]:
                _copy_rows(layouts[0], other)
            inputs = [hidden_states.index_select(0, level.hidden_rows[0])] if hidden_states.numel() else []
            outputs = finished(program(recorded_rows(plans), *inputs)).of_logit_rows
            if inputs:
                hidden_states.index_copy_(0, level.hidden_rows[1], outputs[1])
            buffers.attach(outputs[0], draws, key.vocab_size, key.branches, has_edits=True, has_filters=True)

        return _Recording(layouts, work)


def _node_arrays(growth: Growth) -> list[Ints]:
    """Returns the arrays in the order of a node's fields, all viewed as integers."""
    floats = growth.confidences, growth.probs, growth.floors
    return [growth.tokens, growth.parents, growth.depths, growth.slots, *(values.view(np.int64) for values in floats)]


def _views(memory: Ints, buffers: _Buffers, num_requests: int) -> tuple[Ints, Ints]:
    """Views the first requests of a host's copy of the buffer as [fields, requests] and [fields, requests, places]."""
    trees = memory[buffers.trees_start : buffers.nodes_start].reshape(-1, buffers.num_requests)
    nodes = memory[buffers.nodes_start :].reshape(-1, kernels.NODE_FIELDS.value, buffers.num_requests)
    return trees[:, :num_requests], nodes.transpose(1, 2, 0)[:, :num_requests]


def _widest_level(growth: Growth, texts: DraftTexts, width: int) -> SegmentBatch:
    """Returns segments of `width` rows each. The device fills them in, and shortens those with fewer nodes."""
    counts = np.full(len(growth.tokens), width)
    unknown = np.zeros(counts.sum(), np.int64)
    return SegmentBatch(
        token_ids=unknown,
        positions=unknown,
        num_rows=counts,
        num_logit_rows=counts,
        seq_lens=texts.num_slots + counts,
        tree_sizes=counts,
        parents=unknown[:0],
        tables=texts.tables,
        following=texts.following,
    )


def _copy_rows(source: Layout, target: Layout) -> None:
    """Gives another KV cache group the rows that `select` wrote."""
    target.positions.copy_(source.positions)
    target.row_segments.copy_(source.row_segments)
    changing = slice(common.TREE_START.value)
    source_records, target_records = (layout.records.view(-1, common.FIELDS.value) for layout in (source, target))
    target_records[:, changing].copy_(source_records[:, changing])
