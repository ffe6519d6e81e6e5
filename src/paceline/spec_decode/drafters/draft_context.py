"""A draft model's state for each request. The local drafter and the draft service both use it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.backends.outcome import Outcome
from paceline.backends.segments import NO_TOKEN, PAGE_TOKENS, Ints, Segment, TreeSlots, ints, padded_rows, shared_table
from paceline.config import MAX_DRAFT_TOKENS
from paceline.kv_cache.allocator import KvState
from paceline.runner.model_runner import ModelRunner
from paceline.spec_decode.drafters.tree_runner import Text
from paceline.spec_decode.policy.draft_trees import DraftTrees
from paceline.spec_decode.tree import Bools, TreeBatch

_DRAFT_SLOTS = 16  # The text leaves this many of the window's slots for the draft tree.
MAX_INLINE_TOKENS = 192  # No first pass takes more uncomputed tokens than this.
_REWIND_TOKENS = 8  # A hybrid model keeps what it needs to take back this many, as a translation may have it do.


class Grown(NamedTuple):
    """The tree whose KV lies after a context's text."""

    trees: DraftTrees
    row: int


class Continued(NamedTuple):
    """The outcome whose tokens have their KV after a context's text, since a tree was drafted ahead from them."""

    outcome: Outcome
    row: int


class Matched(NamedTuple):
    """A round's trees, and the tokens that were committed after it."""

    trees: DraftTrees
    tokens: Ints  # as for `TreeBatch.matches`
    num_left: int  # how many texts left the expanded nodes of their tree


class DraftContext:
    """Holds the text that is in the draft model's window, and its KV.

    The last token never counts as computed, since each round needs its logits. When the text outgrows the window, its
    middle is dropped and the rest is prefilled again.
    """

    def __init__(self, model: ModelRunner, prompt: Sequence[int]) -> None:
        self.tokens: list[int] = []
        self.kv = KvState(spare_slots=_REWIND_TOKENS)
        self.grown: Grown | Continued | None = None
        self._model = model
        self._window = min(model.max_model_len, model.allocator.capacity)
        self._max_tokens = self._window - min(_DRAFT_SLOTS, self._window // 4)
        self._num_removable = 0  # How many tokens were appended since the middle was last dropped.
        self.extend(prompt)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.kv.computed

    def needs_prefill(self, max_inline_tokens: int) -> bool:
        """Whether the uncomputed tokens are too many for the first pass of a draft, or lack pages of the window."""
        window = self.kv.window
        has_pages = window is None or len(self.tokens) <= len(window.pages) * PAGE_TOKENS
        return not (self.grown or (has_pages and self.num_uncomputed <= max_inline_tokens))

    def extend(self, token_ids: Sequence[int], num_matched: int = 0) -> None:
        """Appends committed tokens. The first `num_matched` have their KV in place already, from the last tree."""
        if token_ids and max(token_ids) >= (vocab_size := self._model.vocab_size):
            # Ids past the draft model's embedding are padding in the target's, so any token will do in their place.
            token_ids = [token if token < vocab_size else 0 for token in token_ids]
        num_with_kv = len(self.tokens) + num_matched
        self.tokens += token_ids
        self._num_removable += len(token_ids)
        if self.grown:
            self.grown = None
            self._set_computed(min(num_with_kv, len(self.tokens) - 1), _REWIND_TOKENS)
        if len(self.tokens) > self._max_tokens:
            # Half of the window is left free, so the repeated prefills cost a constant time per token.
            num_kept = max(1, self._window // 4)
            self.tokens = self.tokens[:num_kept] + self.tokens[-num_kept:]
            self._num_removable = 0
            self.release()

    def remove_last(self, num_tokens: int) -> bool:
        """Takes back the last tokens, and keeps the KV before them.

        Returns False, and changes nothing, if those tokens have pushed others out of the window.
        """
        if num_tokens > self._num_removable:
            return False
        self.extend([])
        self._num_removable -= num_tokens
        del self.tokens[len(self.tokens) - num_tokens :]
        num_computed = min(self.kv.computed, len(self.tokens) - 1)
        if (num_full_pages := num_computed // PAGE_TOKENS) < len(self.kv.digests):
            # A page in the prefix cache must not be overwritten, so its tokens are computed again in a new page.
            del self.kv.digests[num_full_pages:]
            num_computed = num_full_pages * PAGE_TOKENS
        if self._model.allocator.can_rewind(self.kv, num_computed):
            self._model.allocator.resize(self.kv, num_computed)
            self._set_computed(num_computed)
        else:
            self.release()
        return True

    def reserve(self) -> bool:
        """Allocates pages for the text. Returns False if there are too few."""
        kv, allocator = self.kv, self._model.allocator
        if not kv.pages:
            has_pages = allocator.admit(kv, self.tokens)
        else:
            has_pages = len(self.tokens) <= len(kv.pages) * PAGE_TOKENS or allocator.resize(kv, len(self.tokens))
        if has_pages and kv.window and (has_pages := allocator.claim_window(kv, len(self.tokens))):
            self._extend_window()
        return has_pages

    def text(self, num_tree_slots: int, max_new_pages: int) -> Text:
        """Reserves slots for a tree as far as it can. The text must be reserved, and need no prefill.

        The pages stay for later rounds, which saves the work of taking and returning them in each.
        """
        if self.grown:
            self.extend([])
        kv, allocator = self.kv, self._model.allocator
        end = len(self.tokens)
        num_slots = min(end + num_tree_slots, self._window, (len(kv.pages) + max_new_pages) * PAGE_TOKENS)
        if kv.window:
            num_slots = allocator.extend_window(kv, num_slots)
            allocator.plan_pass(kv, end)
        if num_slots > len(kv.pages) * PAGE_TOKENS:
            allocator.resize(kv, num_slots)
        return Text(self.tokens[kv.computed :], end, end, kv.table.follow(kv.pages), num_slots - end)

    def prefill_segment(self, max_rows: int) -> Segment:
        """Returns the next chunk of uncomputed text."""
        kv, start = self.kv, self.kv.computed
        end = self._model.allocator.extend_window(kv, min(start + max_rows, len(self.tokens) - 1))
        self._model.allocator.plan_pass(kv, end)
        pages = shared_table(kv.pages)
        return Segment(self.tokens[start:end], range(start, end), end, pages, logit_rows=0, window=kv.table.window)

    def finish_prefill(self, segment: Segment) -> None:
        """Call after the forward pass over a segment from `prefill_segment`."""
        self._set_computed(segment.seq_len)
        self._extend_window()

    def release(self) -> None:
        """Frees the pages. The text stays, and is prefilled again if the context is used again."""
        if self.grown:
            self.extend([])
        self._model.allocator.release(self.kv)

    def _extend_window(self) -> None:
        if self.kv.window and self.num_uncomputed <= MAX_INLINE_TOKENS:
            self._model.allocator.extend_window(self.kv, len(self.tokens))

    def _set_computed(self, num_tokens: int, max_rewind: int = 0) -> None:
        """Also offers the full pages to the prefix cache."""
        kv = self.kv
        kv.computed = kv.exact = num_tokens
        if num_tokens // PAGE_TOKENS > len(kv.digests):
            self._model.allocator.publish(kv, self.tokens)
        if kv.window:
            self._model.allocator.slide_window(kv, num_tokens - max_rewind)


def mark_grown(contexts: Sequence[DraftContext], trees: DraftTrees) -> None:
    """Call once the first pass of `trees` has run."""
    for row, context in enumerate(contexts):
        context.grown = Grown(trees, row)


def extend_all(
    model: ModelRunner, contexts: Sequence[DraftContext], new_tokens: Sequence[Sequence[int]]
) -> list[Matched]:
    """Appends committed tokens to each context, and keeps the KV of the expanded nodes that they follow."""
    rounds: dict[DraftTrees, dict[int, int]] = {}  # for each row of the trees, the index of its context
    num_matched = np.zeros(len(contexts), np.int64)
    for index, context in enumerate(contexts):
        grown, token_ids = context.grown, new_tokens[index]
        if isinstance(grown, Grown) and token_ids:
            rounds.setdefault(grown.trees, {})[grown.row] = index
        elif isinstance(grown, Continued) and token_ids == grown.outcome.tokens[grown.row]:
            num_matched[index] = len(token_ids)
    matched = []
    for trees, indices in rounds.items():
        # No path is longer than the slots of its tree, and the token after it is the last that meets a node.
        max_tokens = int(trees.growth.num_slots.max()) + 1
        by_row = [new_tokens[indices[row]][:max_tokens] if row in indices else () for row in range(len(trees.seeds))]
        tokens = padded_rows(by_row, NO_TOKEN)
        paths = trees.matched_slots(tokens)[list(indices)]
        members = [contexts[index] for index in indices.values()]
        slots = TreeSlots([context.kv.table for context in members], ints([len(context.tokens) for context in members]))
        model.compact(slots, paths)
        counts = num_matched[list(indices.values())] = (paths >= 0).sum(1)
        matched.append(Matched(trees, tokens, int(np.count_nonzero(counts < (tokens >= 0).sum(1)[list(indices)]))))
    for context, token_ids, count in zip(contexts, new_tokens, num_matched.tolist(), strict=True):
        if token_ids:
            context.extend(token_ids, count)
    return matched


def usable_seeds(nodes: TreeBatch, is_wanted: Bools, num_tree_slots: Ints, vocab_size: int) -> TreeBatch:
    """Returns the wanted nodes that have a slot. A path is cut at a token that the draft model does not have."""
    is_usable = nodes.along_paths(is_wanted & nodes.is_node & (nodes.tokens < vocab_size), np.logical_and)
    return nodes.pruned(is_usable & (is_usable.cumsum(1) <= np.minimum(num_tree_slots, MAX_DRAFT_TOKENS)[:, None]))
