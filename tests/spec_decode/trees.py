"""Token trees as dictionaries from paths to nodes, which is the form that the array operations are held against."""

import numpy as np
from hypothesis import strategies as st

from paceline.backends.rounds.tree import Node, Source, TreeBatch
from paceline.backends.segments import NO_TOKEN, ROOT


def by_path(trees, row=0):
    """Maps each node's path to its source and confidence."""
    columns = trees.path_tokens(row), trees.sources[row].tolist(), trees.confidences[row].tolist()
    return {path: (source, value) for path, source, value in zip(*columns, strict=True) if path[-1] != NO_TOKEN}


def trees_of(*dictionaries):
    """The inverse of `by_path`. A path's prefixes must come before it."""
    return TreeBatch.of(
        [
            [Node(path[-1], list(tree).index(path[:-1]) if path[:-1] else ROOT, *tree[path]) for path in tree]
            for tree in dictionaries
        ]
    )


def chain(length, confidence=0.7):
    return [Node(1, index - 1, Source.MODEL, confidence) for index in range(length)]


def with_holes(trees):
    """The same trees, with an empty place before each node."""
    spread = TreeBatch.empty(len(trees), 2 * trees.width)
    for array, values in zip(spread.arrays, trees.arrays, strict=True):
        array[:, 1::2] = values
    spread.parents[:] = np.where(spread.parents == ROOT, ROOT, 2 * spread.parents + 1)
    return spread


@st.composite
def dictionaries(draw, sources=tuple(Source)):
    """Over three tokens, so that two trees often share paths."""
    paths = draw(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=5))
    prefixes = dict.fromkeys(tuple(path[: depth + 1]) for path in paths for depth in range(len(path)))
    return {path: (draw(st.sampled_from(sources)), draw(st.sampled_from([0.0, 0.25, 0.5, 1.0]))) for path in prefixes}
