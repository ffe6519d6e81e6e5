"""Choosing blocks, and reading pages from another layer's part of the cache."""

from contextlib import closing

import numpy as np
import pytest
import torch

from paceline.backends.host import HostBackend
from paceline.backends.segments import Retrieval, Segment, SegmentBatch, shared_table
from paceline.backends.shapes import KvShape

HEADS, KV_HEADS, DIM, LENGTH = 6, 2, 24, 340
SCALE = 0.5  # far from 1 / sqrt(DIM), so that scores which ignored it would choose other blocks
PAGES = list(range(29, 7, -1))
# Exact in every KV format.
QKV = np.random.default_rng(0).integers(-64, 64, (LENGTH, HEADS + 2 * KV_HEADS, DIM)).astype(np.float32) / 32


def attend(backend, cache, segments, rows, layer=1, sinks=None):
    plan = backend.plan(cache, SegmentBatch.of(segments), num_heads=HEADS)
    attention = backend.new_attention(scale=SCALE, rope=None, query_norm=None, key_norm=None, sinks=sinks)
    attended = backend.attend(backend.from_host(rows.reshape(len(rows), -1)), plan, layer, attention)
    return plan, backend.to_host(attended)


def rows(start, end, parents=(), **more):
    return Segment([0] * (end - start), range(start, end), end, more.pop("pages", shared_table(PAGES)), parents, **more)


def expected_blocks(asked, end, nodes, sinks=(-np.inf,) * HEADS):
    """The tree's nodes are all children of the last row before it."""
    chosen = []
    for kv_head in range(KV_HEADS):
        keys, scores = QKV[:, HEADS + kv_head].astype(np.float64), []
        for row in range(end - nodes - asked.chain_rows, end):
            queries = QKV[row, 3 * kv_head : 3 * kv_head + 3]
            if asked.summary_pages:
                blocks = keys[: 16 * asked.blocks.stop].reshape(-1, 16, DIM)
                scores.append(np.maximum(queries @ blocks.max(1).T, queries @ blocks.min(1).T))
            else:
                weights = np.exp(queries @ keys.T * SCALE)
                weights *= (np.arange(LENGTH) < min(row, end - nodes)) | (np.arange(LENGTH) == row)
                weights /= weights.sum(1, keepdims=True) + np.exp(sinks[3 * kv_head : 3 * kv_head + 3])[:, None]
                scores.append(weights[:, : 16 * asked.blocks.stop].reshape(3, -1, 16).sum(2))
        reduced = {"mean": np.mean(scores, 0), "max": np.max(scores, 0), "last": scores[asked.chain_rows - 1]}
        own, first = reduced[asked.reduction].mean(0), asked.blocks.start
        shared = {block: own[max(first, block - asked.lookahead) : block + 1].max() for block in asked.blocks}
        chosen += sorted(sorted(shared, key=shared.get)[-asked.count :])
    return chosen


FORMATS, REDUCTIONS = ["float32", "float16", "bfloat16"], ["mean", "max", "last"]


@pytest.mark.parametrize("kv_format", FORMATS)
@pytest.mark.parametrize("summary_pages", [(), (3, 1)], ids=["mass", "summary"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_best_blocks_are_chosen_as_the_text_grows(backend, kv_format, summary_pages, reduction):
    if "interpreted" in backend.name and FORMATS.index(kv_format) != REDUCTIONS.index(reduction):
        pytest.skip("the interpreter is slow, so it gets each format and each reduction once")
    cache, start, summarized = backend.new_cache(KvShape(2, KV_HEADS, DIM, kv_format), 30), 0, 0
    for end, blocks, judges, nodes in (150, range(8), 1, 0), (300, range(2, 18), 20, 3), (340, range(1, 21), 11, 2):
        asked = Retrieval(blocks, 5, judges, reduction, summary_pages, summarized, lookahead=nodes % 3 + (nodes == 0))
        segments = [rows(0, 2, pages=shared_table([5])), rows(start, end, [-1] * nodes, retrieval=asked)]
        plan, _ = attend(backend, cache, segments, np.concatenate([QKV[:2], QKV[start:end]]))
        assert backend.chosen_blocks(plan, 1, 1).tolist() == expected_blocks(asked, end, nodes)
        start, summarized = end, blocks.stop


def test_a_head_whose_sink_takes_its_attention_has_little_say_in_the_blocks(backend):
    cache, asked = backend.new_cache(KvShape(2, KV_HEADS, DIM, "float32"), 30), Retrieval(range(9), 3, 2, "mean")
    sinks = [15.0, 0.0, 11.0, 0.0, 12.0, 15.0]
    plan, _ = attend(backend, cache, [rows(0, 150, retrieval=asked)], QKV[:150], sinks=torch.tensor(sinks))
    chosen = backend.chosen_blocks(plan, 0, 1).tolist()
    assert chosen == expected_blocks(asked, 150, 0, sinks) != expected_blocks(asked, 150, 0)


def test_summaries_that_are_there_are_not_made_again(backend):
    cache, asked = backend.new_cache(KvShape(2, KV_HEADS, DIM, "float32"), 30), Retrieval(range(9), 3, 1, "mean", [0])
    attend(backend, cache, [rows(0, 150, retrieval=asked)], QKV[:150])
    attend(backend, cache, [rows(0, 144)], 0 * QKV[:144])
    later = Retrieval(range(9), 3, 1, "mean", [0], summarized=9)
    plan, _ = attend(backend, cache, [rows(150, 151, retrieval=later)], QKV[150:151])
    assert backend.chosen_blocks(plan, 0, 1).tolist() == expected_blocks(later, 151, 0)


@pytest.mark.parametrize("layer", [0, 1])
def test_kv_that_was_stored_and_fetched_into_another_layers_part_reads_the_same(backend, layer, tmp_path):
    shape = KvShape(2, KV_HEADS, DIM, "float16")
    cache, size = backend.new_cache(shape, 30), backend.page_bytes(shape)
    _, expected = attend(backend, cache, [rows(0, 40)], QKV[:40], layer)
    with closing(backend.new_store(str(tmp_path) if isinstance(backend, HostBackend) else "cpu")) as store:
        store.grow(2 * size)
        mover = backend.new_mover(cache, store)
        for index in 0, 1:
            mover.store(PAGES[index], index * size)
        attend(backend, cache, [rows(0, 32)], 0 * QKV[:32], layer)
        mover.fetch([layer * size // 2, size + layer * size // 2], [0, 1], [2, 2])()
    table, source_layers = np.array([[[2, 2, PAGES[2]]]] * 2, np.int32), np.array([[[0, 1, 0]], [[0, 1, 1]]], np.int32)
    _, actual = attend(backend, cache, [rows(35, 40, pages=table, source_layers=source_layers)], QKV[35:40], layer)
    np.testing.assert_allclose(actual, expected[35:], atol=1e-5)


@pytest.mark.parametrize("summary_pages", [(), (3, 1)], ids=["mass", "summary"])
def test_int8_kv_changes_few_of_the_chosen_blocks(backend, summary_pages):
    asked = Retrieval(range(1, 21), 5, 11, "mean", summary_pages)
    cache = backend.new_cache(KvShape(2, KV_HEADS, DIM, "int8"), 30)
    plan, _ = attend(backend, cache, [rows(0, LENGTH, [-1] * 2, retrieval=asked)], QKV)
    chosen, expected = (
        backend.chosen_blocks(plan, 0, 1).reshape(2, 5),
        np.reshape(expected_blocks(asked, LENGTH, 2), (2, 5)),
    )
    assert all(len(set(ours) & set(theirs)) >= 4 for ours, theirs in zip(chosen, expected, strict=True))
