"""One request as a draft model holds it: the text in its window, its guesses, and the KV of both."""

from collections.abc import Sequence

from paceline.backends.protocol import Segment, shared_table
from paceline.engine.model_runner import ModelRunner
from paceline.kv_cache.allocator import KvState
from paceline.spec_decode.draft_tree import DraftTree
from paceline.spec_decode.tree import ROOT, TokenTree

_DRAFT_SLOTS = 16


class DraftContext:
    def __init__(self, model: ModelRunner, request_id: int, prompt: Sequence[int]) -> None:
        self.draft_tree = DraftTree(request_id, window=min(model.max_model_len, model.allocator.capacity))
        self._model = model
        self._tokens: list[int] = []
        self._kv = KvState()
        self.extend(prompt)

    @property
    def pages(self) -> int:
        return len(self._kv.pages)

    def extend(self, token_ids: Sequence[int]) -> None:
        """Keeps the KV of the guesses that came true, and of those that still may."""
        # Ids past the drafter's embedding are padding in the target's; any token will do in their place.
        tokens = [token if token < self._model.vocab_size else 0 for token in token_ids]
        self._tokens += tokens
        self._model.compact(self._kv, self._kv.computed, self.draft_tree.advance(tokens))
        self.mark_read()
        if len(self._tokens) > self.draft_tree.window - min(_DRAFT_SLOTS, self.draft_tree.window // 4):
            # Half the window is left free, so reading the text again costs a constant time per token.
            kept = max(1, self.draft_tree.window // 4)
            self._tokens = self._tokens[:kept] + self._tokens[-kept:]
            self.release()

    def add_hints(self, hints: TokenTree) -> list[int]:
        known: dict[int, None] = {ROOT: None}
        for index, node in enumerate(hints.nodes):
            if node.token < self._model.vocab_size and node.parent in known:
                known[index] = None
        return self.draft_tree.add_hints(hints if len(known) > len(hints) else hints.select(list(known)[1:]))

    def reserve(self, nodes: int = 0) -> bool:
        """Finds pages for the text, the expanded guesses and `nodes` more. False if there are none."""
        allocator = self._model.allocator
        if not self._kv.pages:
            if not allocator.admit(self._kv, self._tokens):
                return False
            self.draft_tree.num_uncomputed = len(self._tokens) - self._kv.computed
        return allocator.resize(self._kv, len(self._tokens) + self.draft_tree.expanded_nodes + nodes)

    def read(self, most_rows: int) -> Segment:
        """The rows for a chunk of the unread text, short of its last token."""
        start, end = self._kv.computed, min(self._kv.computed + most_rows, len(self._tokens) - 1)
        return Segment(self._tokens[start:end], range(start, end), end, shared_table(self._kv.pages), logit_rows=0)

    def feed(self, nodes: Sequence[int]) -> Segment:
        """The rows that expand `nodes`, each of whose parents is expanded or comes before it."""
        draft_tree, start, text_length = self.draft_tree, self._kv.computed, len(self._tokens)
        tree, fed = draft_tree.tree, [node for node in nodes if node != ROOT]
        parents = draft_tree.slot_parents(fed)
        return Segment(
            token_ids=self._tokens[start:] + [tree.nodes[node].token for node in fed],
            positions=[*range(start, text_length), *(text_length - 1 + len(tree.path_tokens(node)) for node in fed)],
            seq_len=text_length + len(parents),
            pages=shared_table(self._kv.pages),
            parents=parents,
            logit_rows=len(nodes),
        )

    def mark_read(self, rows: int = 0) -> None:
        """Call after a pass, with the rows that `read` gave for it."""
        self.draft_tree.num_uncomputed -= rows
        self._kv.computed = self._kv.exact = len(self._tokens) - self.draft_tree.num_uncomputed
        self._model.allocator.publish(self._kv, self._tokens)

    def release(self) -> None:
        self._model.allocator.release(self._kv)
        self.draft_tree.restart(len(self._tokens), len(self._tokens))
