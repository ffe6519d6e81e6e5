"""The operations on batches of trees, against the same operations on dictionaries."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.backends.rounds.hints import with_hints
from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import NO_TOKEN, padded_rows
from tests.spec_decode.trees import by_path, chain, dictionaries, trees_of, with_holes

MODEL_SOURCES = Source.MODEL, Source.RUNNER_UP
LOOKUP_SOURCES = Source.LOOKUP, Source.PREDICTION


@given(st.lists(st.tuples(dictionaries(), st.lists(st.integers(0, 2), max_size=4)), min_size=1, max_size=4))
def test_the_subtree_after_some_tokens(cases):
    trees = with_holes(trees_of(*(tree for tree, _ in cases)))
    subtrees = trees.after(padded_rows([tokens for _, tokens in cases], NO_TOKEN))
    assert subtrees.is_valid(3)
    for row, (tree, tokens) in enumerate(cases):
        count = len(tokens)
        expected = {path[count:]: node for path, node in tree.items() if list(path[:count]) == tokens and path[count:]}
        assert by_path(subtrees, row) == expected
        assert subtrees.depths[row, : len(expected)].tolist() == list(map(len, expected))


def merged(tree, hints):
    expanded = {path[:-1] for path, (source, _) in tree.items() if source not in LOOKUP_SOURCES}
    result = dict(tree)
    for path, (source, confidence) in hints.items():
        model_source, model_confidence = tree.get(path, (Source.RUNNER_UP, 0.0))
        if path not in tree and path[:-1] not in expanded:
            result[path] = source, confidence
        elif model_source in MODEL_SOURCES and source == Source.PREDICTION:
            result[path] = source, max(confidence, model_confidence)
        elif model_source in MODEL_SOURCES:
            verdict, weight = (Source.AGREED, 1) if model_source == Source.MODEL else (Source.DISPUTED, 0.3)
            result[path] = verdict, pytest.approx(1 - (1 - model_confidence) * (1 - weight * confidence))
    return result


@given(st.lists(st.tuples(dictionaries(), dictionaries(LOOKUP_SOURCES)), min_size=1, max_size=3))
def test_hints_are_merged_and_rescored_once(cases):
    trees, hints = (trees_of(*side) for side in zip(*cases, strict=True))
    once = with_hints(with_holes(trees), hints)
    assert once.is_valid(3)
    for row, case in enumerate(cases):
        assert by_path(once, row) == merged(*case)
        assert once.sizes[row] == len(merged(*case))
        assert by_path(with_hints(once, hints), row) == by_path(once, row)


@pytest.mark.parametrize(
    "nodes",
    [
        [Node(3, -1, Source.MODEL, 0.5)],
        [Node(-2, -1, Source.MODEL, 0.5)],
        [Node(1, 0, Source.MODEL, 0.5)],
        [Node(1, -2, Source.MODEL, 0.5)],
        [Node(1, -1, 0, 0.5)],
        [Node(1, -1, 7, 0.5)],
        [Node(1, -1, Source.MODEL, 1.5)],
        [Node(1, -1, Source.MODEL, np.nan)],
        [Node(NO_TOKEN, -1, 0, 0.0), Node(1, 0, Source.MODEL, 0.5)],
        [Node(1, -1, Source.MODEL, 0.5), Node(NO_TOKEN, 0, 0, 0.0)],
    ],
    ids=str,
)
def test_one_bad_node_makes_the_batch_invalid(nodes):
    assert not TreeBatch.of([chain(3), nodes]).is_valid(3)


def test_arrays_of_another_shape_or_type_are_invalid():
    trees = TreeBatch.of([chain(3)])
    assert trees.is_valid(3)
    assert not replace(trees, sources=trees.sources[:, :2]).is_valid(3)
    assert not replace(trees, parents=trees.parents.astype(np.int32)).is_valid(3)
