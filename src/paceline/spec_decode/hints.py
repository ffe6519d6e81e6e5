"""Merges hints into a draft model's tree, and rescores them by the model's opinion.

A hint is a node that another drafter proposed, which in practice is prompt lookup.
"""

from collections.abc import Container

from paceline.backends.segments import ROOT
from paceline.spec_decode.tree import Node, Source, TokenTree

MODEL_SOURCES = (Source.MODEL, Source.RUNNER_UP)
LOOKUP_SOURCES = (Source.LOOKUP, Source.PREDICTION)

_DISPUTED_WEIGHT = 0.3  # Scales lookup's confidence in a token that is not the model's first choice.


def rescore(hint: Node, model_confidence: float, *, is_first_choice: bool) -> Node:
    """Combines lookup's confidence in a token with the draft model's."""
    if hint.source is Source.PREDICTION:  # The draft model has not seen the prediction, so its doubt says little.
        return hint._replace(confidence=max(model_confidence, hint.confidence))
    weight = 1 if is_first_choice else _DISPUTED_WEIGHT
    confidence = model_confidence + (1 - model_confidence) * hint.confidence * weight
    return hint._replace(source=Source.AGREED if is_first_choice else Source.DISPUTED, confidence=confidence)


def add_hints(tree: TokenTree, hints: TokenTree, expanded: Container[int]) -> list[int]:
    """Adds `hints` to `tree` in place, and returns the index that each has there.

    The model has already made its choices under the `expanded` nodes, so a hint under one of those is rescored here.
    """
    indices: list[int] = []
    for hint in hints.nodes:
        node = hint._replace(parent=ROOT if hint.parent == ROOT else indices[hint.parent])
        index = tree.child(node.parent, node.token)
        is_from_lookup = node.source in LOOKUP_SOURCES
        if index is None:
            if is_from_lookup and node.parent in expanded:
                node = rescore(node, 0.0, is_first_choice=False)
            index = tree.add(node)
        elif is_from_lookup and (choice := tree.nodes[index]).source in MODEL_SOURCES:
            tree.nodes[index] = rescore(node, choice.confidence, is_first_choice=choice.source is Source.MODEL)
        indices.append(index)
    return indices
