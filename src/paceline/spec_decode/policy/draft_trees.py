"""The trees that a draft model grows in one round. They hold no tensors, so the simulator can grow them too.

A *seed* is a node that is known before the round: a hint, or a node that the target is verifying. The first pass
expands the seeds together with ROOT.

While the target verifies, a remote drafter *pre-drafts* for the likely outcomes of that step. An *outcome* is a child
of ROOT or of a seed that is no seed itself. It comes true if the target accepts the path to its parent and then
samples it as the bonus token. The pre-draft for an outcome is its subtree.
"""

import numpy as np

from paceline.backends.growth import Expansion, Growth
from paceline.backends.rounds.hints import rescored
from paceline.backends.rounds.tree import TreeBatch, keep_best
from paceline.backends.sampling import Rankings
from paceline.backends.segments import NO_TOKEN, ROOT, Ints, ranges
from paceline.spec_decode.policy.budget import Budget

_MIN_EXPANDED_PROB = 0.01
_MIN_OUTCOME_SHARE = 0.005  # of the probability of the likeliest outcome


class DraftTrees:
    """A `Growth`, with its seats and its seeds. The seeds' nodes must come before their empty places."""

    def __init__(
        self,
        seats: Ints,
        seeds: TreeBatch,
        budget: Budget,
        *,
        branches: int,
        max_slots: Ints,
        max_depths: Ints,
    ) -> None:
        self.seats = seats
        self.seeds = seeds
        self.is_started = False  # whether the first pass has given its results
        self._budget = budget
        self.growth = growth = Growth.start(
            num_seeds=seeds.width,
            branches=branches,
            max_slots=max_slots,
            max_depths=max_depths,
            calibration=budget.acceptance.calibration(seats),
        )
        growth.probs[:, ROOT] = budget.weights[seats]
        growth.floors.fill(_MIN_EXPANDED_PROB)
        if seeds.width:
            places = slice(seeds.width)
            growth.tokens[:, places] = seeds.tokens
            growth.parents[:, places] = seeds.parents
            growth.depths[:, places] = seeds.depths
            growth.seed_sources = seeds.sources
            growth.assign_slots(Expansion(*seeds.is_node.nonzero()))

    @property
    def first_expansion(self) -> Expansion:
        counts = self.seeds.sizes + 1
        return Expansion(np.arange(len(counts)).repeat(counts), ranges(0 * counts + ROOT, counts))

    def attach(self, expansion: Expansion, rankings: Rankings) -> None:
        """Gives the nodes of a pass their children."""
        if self.seeds.width and not self.is_started:
            rankings = self._rescore_seeds(rankings)
        self.growth.attach(expansion, rankings)
        self.is_started = True

    def focus_on_outcomes(self, fanout: int, min_prob: float) -> None:
        """Lets only the likeliest `fanout` outcomes grow. Call it between the first pass and the next.

        A node under an outcome is expanded only if its probability, given that outcome, is above `min_prob`.
        """
        growth, seeds = self.growth, self.seeds
        places = slice(seeds.width, seeds.width + growth.branches * (1 + seeds.width))
        probs = growth.probs[:, places]
        if fanout == 1 and seeds.width:  # The SPECTRE paper's method assumes that the whole likeliest path is accepted.
            leaf_probs = growth.probs.copy()
            leaf_probs[np.arange(len(seeds))[:, None], seeds.parents] = 0
            leaves = np.where(seeds.sizes, leaf_probs[:, : seeds.width].argmax(1), ROOT)
            probs = probs * (growth.parents[:, places] == leaves[:, None])
        probs = keep_best(probs, fanout)
        is_likely = probs > _MIN_OUTCOME_SHARE * probs.max(1, keepdims=True)
        growth.floors[:, places] = np.where(is_likely, probs * min_prob, np.inf)

    def matched_slots(self, tokens: Ints) -> Ints:
        """Returns the slots of the expanded nodes that each request's tokens follow, and then ROOT.

        `tokens` is laid out as for `TreeBatch.matches`.
        """
        trees = self.growth.trees()
        slots = self.growth.slots[:, : trees.width]
        is_matched = trees.matches(tokens) & (slots >= 0) & (trees.depths <= (tokens >= 0).sum(1)[:, None])
        paths = np.full(tokens.shape, ROOT)
        paths[is_matched.nonzero()[0], trees.depths[is_matched] - 1] = slots[is_matched]
        return paths

    def _rescore_seeds(self, rankings: Rankings) -> Rankings:
        """Gives the seeds the model's opinion of them, and returns the rankings without the tokens that are seeds."""
        seeds, places = self.seeds, slice(self.seeds.width)
        counts = seeds.sizes + 1
        parent_rows = (counts.cumsum() - seeds.sizes)[:, None] + seeds.parents
        is_choice = (rankings.tokens[parent_rows] == seeds.tokens[:, :, None]) & seeds.is_node[:, :, None]
        model_confidences = (rankings.probs[parent_rows] * is_choice).sum(2, dtype=np.float64)
        self.seeds = rescored(seeds, model_confidences, is_choice[:, :, 0], seeds.is_node)
        self.growth.seed_sources = self.seeds.sources
        self.growth.confidences[:, places] = self.seeds.confidences
        self.growth.probs[:, places] = self._budget.expected_gains(self.seats, self.seeds)
        requests, nodes, ranks = is_choice.nonzero()
        tokens = rankings.tokens.copy()
        tokens[parent_rows[requests, nodes], ranks] = NO_TOKEN
        return Rankings(tokens, rankings.probs)
