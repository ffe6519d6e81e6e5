"""Another drafter's guesses in a model's tree, weighed against what the model thinks."""

from collections.abc import Container

from paceline.spec_decode.tree import ROOT, Node, Source, TokenTree

MODEL_SOURCES = (Source.MODEL, Source.RUNNER_UP)
UNWEIGHED_SOURCES = (Source.LOOKUP, Source.PREDICTION)


def weighed(hint: Node, share: float, *, agreed: bool) -> Node:
    """`share` is the model's confidence in the hint's token, and `agreed` says that it is its first choice."""
    if hint.source is Source.PREDICTION:  # a small model has not seen it, so its doubt says little
        return hint._replace(confidence=max(share, hint.confidence))
    confidence = share + (1 - share) * hint.confidence * (1 if agreed else 0.3)
    return hint._replace(source=Source.AGREED if agreed else Source.DISPUTED, confidence=confidence)


def add_hints(tree: TokenTree, hints: TokenTree, expanded: Container[int]) -> list[int]:
    """Returns the hints' places in `tree`. The model has given its choices under the `expanded` nodes."""
    places: list[int] = []
    for hint in hints.nodes:
        node = hint._replace(parent=ROOT if hint.parent == ROOT else places[hint.parent])
        place = tree.child(node.parent, node.token)
        is_unweighed = node.source in UNWEIGHED_SOURCES
        if place is None:
            place = tree.add(weighed(node, 0.0, agreed=False) if is_unweighed and node.parent in expanded else node)
        elif is_unweighed and (twin := tree.nodes[place]).source in MODEL_SOURCES:
            tree.nodes[place] = weighed(node, twin.confidence, agreed=twin.source is Source.MODEL)
        places.append(place)
    return places
