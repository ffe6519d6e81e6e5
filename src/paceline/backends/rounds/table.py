"""The table of request state by seat, which lies where the passes run.

Verifying commits tokens into the table, and the next round's drafts and passes are laid out from it. So the host can
queue a round before it has read the one before. It then knows only the most that each text can have grown, and the
tokens that it has not read are *pending*.

A round's drafters each add *candidates* to some seats. `choose` picks the nodes that the target verifies, and `verify`
commits what the target accepts. Only `candidates`, and the functions that some methods return, wait for the device.
"""

from collections.abc import Callable, Mapping, Sequence, Set
from typing import NamedTuple, Protocol

from paceline.backends.growth import Grower, Growth, StopRule
from paceline.backends.handles import ActivationsT, KvCacheT_contra
from paceline.backends.rounds.blocks import Block
from paceline.backends.rounds.choice import Choice, Chosen
from paceline.backends.rounds.tree import TreeBatch
from paceline.backends.sampling import Rankings, SamplerState
from paceline.backends.segments import Ints, PageTable, SegmentBatch, TreeSlots


class TextEnds(NamedTuple):
    """Where some seats' texts end in one model's KV cache, if each text is as long as it can be.

    If a text turns out shorter by some tokens, its last slot and position are earlier by as many.
    """

    seats: Ints
    max_lengths: Ints  # exact if no token is pending
    tables: Sequence[PageTable]
    num_slots: Ints  # that the row of the last token attends to, its own included
    ends: Ints  # the position after that row


class Verification(NamedTuple):
    """The seats that are due a token from the target's pass, and where that pass has their rows."""

    seats: Ints
    samplers: Sequence[SamplerState]  # which have committed all of their texts
    trees: TreeBatch  # as `choose` gave them, or with no nodes if it was not called for this pass
    root_rows: Ints  # the row of each text's last token, which the rows of its tree follow
    root_logit_rows: Ints  # the same among the logits
    slots: TreeSlots
    masks: Mapping[int, Sequence[bytes]]  # by index: a grammar's mask after ROOT, and then after each node


class Committed(NamedTuple):
    """What a verification has added to each text. The arrays are as wide as the deepest tree can make them."""

    # [requests, depth + 1]: the accepted tokens, the bonus token and then NO_TOKEN. They stop at the text's limit and
    # after an end token. Otherwise the bonus token is missing only if no token had a finite logit.
    tokens: Ints
    paths: Ints  # [requests, depth]: the nodes whose tokens were committed, and then ROOT
    remaining: Ints  # how many more tokens the text may get, which is none after an end token


class SeatTable(Protocol[ActivationsT, KvCacheT_contra]):
    """tests/backends/test_seat_table.py holds every back end to the results of `HostSeatTable`.

    A text that has ended may still be in the next round, which was queued before the host knew. It gets a row like any
    other, but no nodes and no tokens. A pending round may also have given a text no token at all.
    """

    def warm_up(self, logits: ActivationsT, caches: Sequence[KvCacheT_contra], max_nodes: int) -> None:
        """Compiles and records what would make the first rounds slow. No seat may be in use."""

    def seat(
        self, seat: int, tokens: Sequence[int], limit: int, end_tokens: Set[int], prediction: Sequence[int] = ()
    ) -> None:
        """Starts a text that may grow to `limit` tokens. `look_up` also searches its `prediction`."""

    def rewind(self, seat: int, length: int, limit: int) -> None:
        """Takes back the tokens from `length` on, and drops the seat's candidates."""

    def look_up(self, seats: Ints, depth: int) -> None:
        """Adds the candidates of prompt lookup, as lookup.py defines them."""

    def add_trees(self, seats: Ints, trees: TreeBatch, lengths: Ints) -> None:
        """Adds valid trees that continue the first `lengths` tokens of each text.

        If a text is longer, it gets the subtree under its further tokens. Here and in the other methods that add, the
        candidates that a seat has already are merged in as the hints of `with_hints`.
        """

    def grow(
        self,
        grower: Grower,
        growth: Growth,
        texts: TextEnds,
        samplers: Sequence[SamplerState],
        vocab_size: int,
        root_outputs: Sequence[ActivationsT],
        levels: int,
        width: int,
        rule: StopRule | None,
        *,
        reads_back: bool,
    ) -> Callable[[], list[int]]:
        """Queues `Grower.grow`, and adds its trees. A sampler counts the pending tokens as committed.

        If it `reads_back`, the function that it returns waits for `growth`, and gives the rows of each level.
        """

    def add_block(
        self, logits: ActivationsT, seats: Ints, samplers: Sequence[SamplerState], block: Block
    ) -> Callable[[], Rankings]:
        """Ranks the tokens at each position of a block, and adds the best trees of those, as blocks.py defines them.

        The function that it returns waits for the rankings.
        """

    def candidates(self, seats: Ints) -> TreeBatch:
        """Waits for the seats' candidates. Each tree's nodes come before its empty places."""

    def drop_candidates(self, seats: Ints) -> None: ...

    def choose(self, choice: Choice) -> Callable[[], Chosen]:
        """Chooses the trees that the next pass verifies. Returns a function that waits for them."""

    def tree_segments(self, texts: TextEnds, num_nodes: int) -> SegmentBatch:
        """Returns segments with a row for each text's last token, and then for each node of its chosen tree.

        The trees have no more than `num_nodes` in all. With none, `choose` need not have been called. All rows have
        logits. Rows lie one after another as in any batch, and a device may add padding after them. Other segments may
        be put before these, but not after.
        """

    def new_token_segments(self, texts: TextEnds, starts: Ints, vocab_size: int, *, has_logits: bool) -> SegmentBatch:
        """Returns segments with a row for each token from `starts` on, and at least for the last one.

        Only a text's last row can have logits. A token that is not below `vocab_size` is read as token 0.
        """

    def take_sampled_rows(self, x: ActivationsT, texts: TextEnds, starts: Ints) -> ActivationsT:
        """For each row of `new_token_segments`, takes the row of the target's pass that its token was sampled from.

        The tokens must be those that the seats' last verification committed.
        """

    def block_segments(self, texts: TextEnds, mask_token: int, num_rows: int, num_logit_rows: int) -> SegmentBatch:
        """Returns segments of `num_rows` rows: each text's last token, and then masks."""

    def verify(
        self,
        logits: ActivationsT,
        verification: Verification,
        caches: Sequence[KvCacheT_contra],
        window_caches: Sequence[KvCacheT_contra],
    ) -> Callable[[], Committed]:
        """Walks down each tree for as long as it holds the tokens that are sampled, and commits those.

        The KV of the accepted nodes is moved to the first slots of the tree, which in `window_caches` are those of
        `slots.windowed()`. The seats' candidates are dropped. Returns a function that waits for the result.
        """
