"""Picks a retrieval's blocks from their scores, for the back ends that hold the scores in torch."""

import math

from torch import Tensor
from torch.nn import functional

from paceline.backends.segments import Retrieval


def best_blocks(retrieval: Retrieval, scores: Tensor) -> Tensor:
    """Returns the `count` best candidates for each row of `scores`, ascending. Column i of `scores` is block i."""
    candidates = scores[:, retrieval.blocks.start :].nan_to_num(-math.inf)
    padded = functional.pad(candidates, (retrieval.lookahead, 0), value=-math.inf)
    latest_first = padded.unfold(1, retrieval.lookahead + 1, 1).amax(2).flip(1)
    best = latest_first.argsort(dim=1, descending=True, stable=True)[:, : retrieval.count]
    return (retrieval.blocks.stop - 1 - best).sort(dim=1).values
