import numpy as np

from paceline.backends.sampling import SampleBatch
from paceline.backends.segments import ROOT, ints


def chain_batch(state, tokens):
    """Returns the batch whose rows follow ROOT and then each of `tokens`."""
    depths = np.arange(len(tokens) + 1)
    nodes = depths + ROOT
    return SampleBatch([state], ints(tokens)[None], nodes[None, :-1], depths, 0 * depths, nodes, depths, {})
