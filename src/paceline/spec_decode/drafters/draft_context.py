"""A draft model's state for one request. The local drafter and the draft service both use it."""

from collections.abc import Sequence

from paceline.backends.segments import PAGE_TOKENS, ROOT, Segment, TreeSlots, ints, shared_table
from paceline.engine.model_runner import ModelRunner
from paceline.kv_cache.allocator import KvState
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.tree import TokenTree

_DRAFT_SLOTS = 16  # The text leaves this many of the window's slots for the draft tree.


class DraftContext:
    """Holds the text that is in the draft model's window, the draft tree, and the KV of both.

    When the text outgrows the window, its middle is dropped and the rest is prefilled again.
    """

    def __init__(self, model: ModelRunner, request_id: int, prompt: Sequence[int]) -> None:
        self.draft_tree = DraftTree(request_id, max_slots=min(model.max_model_len, model.allocator.capacity))
        self._model = model
        self._tokens: list[int] = []
        self._num_removable = 0  # How many tokens were appended since the middle was last dropped.
        self._kv = KvState()
        self.extend(prompt)

    @property
    def num_pages(self) -> int:
        return len(self._kv.pages)

    def extend(self, token_ids: Sequence[int]) -> None:
        """Appends committed tokens. Keeps the KV of the nodes that they match, and of the nodes below those."""
        # Ids past the draft model's embedding are padding in the target's, so any token will do in their place.
        tokens = [token if token < self._model.vocab_size else 0 for token in token_ids]
        self._tokens += tokens
        self._num_removable += len(tokens)
        slots = TreeSlots([self._kv.table.follow(self._kv.pages)], ints([self._kv.computed]))
        sources, targets = slots.moves(ints(self.draft_tree.advance(tokens))[None])
        if len(sources):
            self._model.copy_slots(sources, targets)
        self._publish_computed()
        window = self.draft_tree.max_slots
        if len(self._tokens) > window - min(_DRAFT_SLOTS, window // 4):
            # Half of the window is left free, so the repeated prefills cost a constant time per token.
            num_kept = max(1, window // 4)
            self._tokens = self._tokens[:num_kept] + self._tokens[-num_kept:]
            self._num_removable = 0
            self.release()

    def remove_last(self, num_tokens: int) -> bool:
        """Takes back the last tokens, and keeps the KV before them.

        Returns False, and changes nothing, if those tokens have pushed others out of the window.
        """
        if num_tokens > self._num_removable:
            return False
        self._num_removable -= num_tokens
        del self._tokens[len(self._tokens) - num_tokens :]
        num_computed = min(self._kv.computed, len(self._tokens) - 1)  # The new last token must give logits again.
        if (num_full_pages := num_computed // PAGE_TOKENS) < len(self._kv.digests):
            # A page in the prefix cache must not be overwritten, so its tokens are computed again in a new page.
            del self._kv.digests[num_full_pages:]
            num_computed = num_full_pages * PAGE_TOKENS
        self._model.allocator.resize(self._kv, num_computed)
        self.draft_tree.reset(len(self._tokens), len(self._tokens) - num_computed)
        self._publish_computed()
        return True

    def add_hints(self, hints: TokenTree) -> list[int]:
        """Adds hints to the tree, and returns their indices. A path is cut at a token that this model does not have."""
        usable: dict[int, None] = {ROOT: None}  # An ordered set.
        for index, node in enumerate(hints.nodes):
            if node.token < self._model.vocab_size and node.parent in usable:
                usable[index] = None
        return self.draft_tree.add_hints(hints if len(usable) > len(hints) else hints.select(list(usable)[1:]))

    def reserve(self, num_nodes: int = 0) -> bool:
        """Allocates pages for the text, the expanded nodes and `num_nodes` more. Returns False if there are too few."""
        allocator = self._model.allocator
        if not self._kv.pages:
            if not allocator.admit(self._kv, self._tokens):
                return False
            self.draft_tree.num_uncomputed = len(self._tokens) - self._kv.computed
        return allocator.resize(self._kv, len(self._tokens) + self.draft_tree.num_expanded + num_nodes)

    def prefill_segment(self, max_rows: int) -> Segment:
        """Returns the next chunk of uncomputed text. The last token is left for the pass that expands the root."""
        start = self._kv.computed
        end = min(start + max_rows, len(self._tokens) - 1)
        return Segment(self._tokens[start:end], range(start, end), end, shared_table(self._kv.pages), logit_rows=0)

    def finish_prefill(self, segment: Segment) -> None:
        """Call after the forward pass over a segment from `prefill_segment`."""
        self.draft_tree.num_uncomputed -= len(segment.token_ids)
        self._publish_computed()

    def expansion_segment(self, nodes: Sequence[int]) -> Segment:
        """Returns the rows of the uncomputed text and of `nodes`. Each node's parent is expanded or precedes it."""
        start = self._kv.computed
        end = len(self._tokens)
        tree = self.draft_tree.token_tree
        new_nodes = [node for node in nodes if node != ROOT]
        parents = self.draft_tree.slot_parents(new_nodes)
        return Segment(
            token_ids=self._tokens[start:] + [tree.nodes[node].token for node in new_nodes],
            positions=[*range(start, end), *(end - 1 + len(tree.path_tokens(node)) for node in new_nodes)],
            seq_len=end + len(parents),
            pages=shared_table(self._kv.pages),
            parents=parents,
            logit_rows=len(nodes),
        )

    def finish_expansion(self) -> None:
        self._publish_computed()

    def release(self) -> None:
        """Frees the pages. The text stays, and is prefilled again if the context is used again."""
        self._model.allocator.release(self._kv)
        self.draft_tree.reset(len(self._tokens), len(self._tokens))

    def _publish_computed(self) -> None:
        """Takes over the draft tree's count of computed tokens, and offers the full pages to the prefix cache."""
        self._kv.computed = self._kv.exact = len(self._tokens) - self.draft_tree.num_uncomputed
        self._model.allocator.publish(self._kv, self._tokens)
