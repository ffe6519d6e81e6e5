"""Lets a draft model draft for a target that has another tokenizer."""

from collections.abc import Mapping, Sequence

from paceline.spec_decode.drafters.translated_text import TranslatedText
from paceline.spec_decode.policy.budget import Budget
from paceline.spec_decode.protocol import DraftBatch, Drafter
from paceline.spec_decode.translation import DRAFT_TOKENS_PER_TOKEN, Translation
from paceline.spec_decode.tree import Bools, TreeBatch, keep_best


class TranslatingDrafter(Drafter):
    """Gives `drafter` each text, hint and sampler in its own tokens, and translates its trees back."""

    def __init__(self, drafter: Drafter, translation: Translation) -> None:
        self._drafter = drafter
        self._translation = translation
        self._texts: dict[int, TranslatedText] = {}

    def warm_up(self, max_requests: int) -> None:
        self._drafter.warm_up(max_requests)

    def observe(self, new_tokens: Mapping[int, Sequence[int]]) -> None:
        prompts, added = {}, {}
        for request_id, token_ids in new_tokens.items():
            if text := self._texts.get(request_id):
                num_kept = text.extend(token_ids)
                self._drafter.truncate(request_id, num_kept)
            else:
                text = self._texts[request_id] = TranslatedText(self._translation, token_ids)
                num_kept = text.tail_start  # A drafter cannot take back its first tokens, so the tail comes apart.
                prompts[request_id] = text.tokens[:num_kept]
            added[request_id] = text.tokens[num_kept:]
        if prompts:
            self._drafter.observe(prompts)
        self._drafter.observe(added)

    def propose(self, batch: DraftBatch, budget: Budget, deadline: float) -> TreeBatch:
        if not budget.allows_drafts:
            return TreeBatch.empty(len(batch))
        translation, pairs = self._translation, zip(batch.request_ids, batch.samplers, strict=True)
        own_batch = DraftBatch(
            request_ids=batch.request_ids,
            samplers=[self._texts[request_id].sampler(sampler) for request_id, sampler in pairs],
            max_depths=batch.max_depths * DRAFT_TOKENS_PER_TOKEN,
            hints=translation.to_draft.trees(batch.hints, _worth_translating(batch.hints, batch, budget)),
            salts=batch.salts,
        )
        own_trees = self._drafter.propose(own_batch, budget, deadline)
        trees = translation.to_target.trees(own_trees, _worth_translating(own_trees, batch, budget))
        return trees.pruned(trees.is_node & (trees.depths <= batch.max_depths[:, None]))

    def truncate(self, request_id: int, num_tokens: int) -> None:
        if (text := self._texts.get(request_id)) and num_tokens < len(text.target_tokens):
            num_kept = text.truncate(num_tokens)
            self._drafter.truncate(request_id, num_kept)
            self._drafter.observe({request_id: text.tokens[num_kept:]})

    def release(self, request_id: int) -> None:
        self._texts.pop(request_id, None)
        self._drafter.release(request_id)


def _worth_translating(trees: TreeBatch, batch: DraftBatch, budget: Budget) -> Bools:
    """Marks the nodes that have a chance of being verified. Each takes a call of the tokenizer."""
    gains = keep_best(budget.expected_gains(batch.request_ids, trees), 2 * budget.max_tokens_per_request)
    return gains > budget.min_row_cost / 2
