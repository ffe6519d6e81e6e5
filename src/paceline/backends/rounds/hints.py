"""Merges hints into a draft model's trees, and rescores them by the model's opinion.

A hint is a node that another drafter proposed, which in practice is prompt lookup.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from paceline.backends.rounds.tree import Bools, Source, TreeBatch
from paceline.backends.segments import NO_TOKEN, ROOT, Floats, Ints

# These two are indexed by source.
_IS_FROM_LOOKUP = np.isin(range(max(Source) + 1), [Source.LOOKUP, Source.PREDICTION])
_IS_FROM_MODEL = np.isin(range(max(Source) + 1), [Source.MODEL, Source.RUNNER_UP])

DISPUTED_WEIGHT = 0.3  # Scales lookup's confidence in a token that is not the model's first choice.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def rescored(hints: TreeBatch, model_confidences: Floats, is_first_choice: Bools, is_judged: Bools) -> TreeBatch:
    """Combines lookup's confidence in each token with the draft model's, where the model has judged the token."""
    weights = np.where(is_first_choice, 1, DISPUTED_WEIGHT)
    combined = model_confidences + (1 - model_confidences) * hints.confidences * weights
    is_rescored = is_judged & (hints.sources == Source.LOOKUP.value)
    verdicts = np.where(is_first_choice, Source.AGREED.value, Source.DISPUTED.value)
    # The draft model has not seen a prediction, so its doubt about one says little.
    others = np.maximum(hints.confidences, model_confidences * (hints.sources == Source.PREDICTION.value))
    sources, confidences = np.where(is_rescored, verdicts, hints.sources), np.where(is_rescored, combined, others)
    return TreeBatch(hints.tokens, hints.parents, sources, np.minimum(confidences, 1))


def with_hints(trees: TreeBatch, hints: TreeBatch) -> TreeBatch:
    """Returns trees with the paths of both. A hint that is there already, rescored or not, stays as it is."""
    if not (trees.width and hints.width):
        return trees if trees.width else hints
    rows = np.arange(len(trees))[:, None]
    is_same = _path_hashes(hints)[:, :, None] == _path_hashes(trees)[:, None, :]
    twins = is_same.argmax(2)
    has_twin = is_same[rows, np.arange(hints.width), twins] & hints.is_node
    twin_sources = trees.sources[rows, twins]
    is_choice = has_twin & _IS_FROM_MODEL[twin_sources]

    # The hints get places after the trees' own. Index -1 of both arrays below stands for ROOT.
    places = np.full((len(trees), hints.width + 1), ROOT)
    places[:, :-1] = np.where(has_twin, twins, trees.width + np.arange(hints.width))
    is_expanded = np.zeros((len(trees), trees.width + hints.width + 1), bool)
    requests, nodes = (trees.is_node & ~_IS_FROM_LOOKUP[trees.sources]).nonzero()
    is_expanded[requests, trees.parents[requests, nodes]] = True
    parents = places[rows, hints.parents]

    is_first_choice = is_choice & (twin_sources == Source.MODEL.value)
    scored = rescored(hints, trees.confidences[rows, twins] * is_choice, is_first_choice, is_expanded[rows, parents])
    added = np.where(has_twin, NO_TOKEN, hints.tokens), np.where(has_twin, ROOT, parents), *scored.arrays[2:]
    joined: list[Any] = [np.concatenate(pair, axis=1) for pair in zip(trees.arrays, added, strict=True)]
    merged = TreeBatch(*joined)
    replaced = is_choice.nonzero()[0], twins[is_choice]
    merged.sources[replaced] = scored.sources[is_choice]
    merged.confidences[replaced] = scored.confidences[is_choice]
    return merged


def _path_hashes(trees: TreeBatch) -> NDArray[np.uint64]:
    """Two nodes have the same hash if their paths have the same tokens. A collision would cost one draft token."""
    keys: Ints = (trees.depths << 32) + trees.tokens
    mixed: NDArray[np.uint64] = keys.view(np.uint64) * _HASH_MULTIPLIER
    mixed ^= mixed >> np.uint64(29)
    mixed *= _HASH_MULTIPLIER
    mixed ^= mixed >> np.uint64(32)
    return trees.along_paths(mixed, np.add)
