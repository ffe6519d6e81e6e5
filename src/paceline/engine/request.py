"""A request inside the engine, and its part in one step."""

from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, field, replace

from paceline.backends.protocol import Draw, Ranking, Segment
from paceline.engine.outputs import PartialMetrics, PredictionUse, SpeculationMetrics, TokenOrigin, Update
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.protocol import Blocks, KvView, Sight
from paceline.kv_cache.partial.tables import VisiblePages
from paceline.kv_cache.pool import PAGE_TOKENS
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import Answer
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.tree import ROOT, Source, TokenTree


@dataclass(eq=False)
class Sequence:
    request_id: int
    tokens: list[int]  # the prompt, then what was committed
    sampler: RequestSampler
    answer: Answer
    view: KvView
    prediction: SequenceOf[int] = ()  # the prompt's last tokens, then the answer that the caller expects
    # Of the prompt's tokens after the first. The choices of a request share the list, and whichever is first fills it.
    prompt_logprobs: list[TokenLogprob] | None = None
    # How the token after each of these positions was drawn, from logits that a partial step gave. They end the text.
    unchecked: dict[int, Draw] = field(default_factory=dict)
    cached_tokens: int | None = None  # of the prompt, when first admitted
    speculation: SpeculationMetrics = field(default_factory=SpeculationMetrics)
    prediction_use: PredictionUse = field(default_factory=PredictionUse)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.kv = RequestKv(footprint=self.view.footprint)
        self.partial = None if self.view.is_exact else PartialMetrics()

    @property
    def first_needed(self) -> int:
        """The first position that must be computed, whatever is cached."""
        last_rows = max(len(self.tokens) - self.view.last_rows, 0)
        return min([last_rows, *self.unscored(len(self.tokens))[:1], *self.unchecked])

    def chunk_end(self, rows: int) -> int:
        end, last_rows = self.kv.computed + rows, len(self.tokens) - self.view.last_rows
        return last_rows if self.kv.computed < last_rows < end < len(self.tokens) else min(end, len(self.tokens))

    def checkable(self, end: int) -> range:
        """The positions before `end` whose exact logits would show drift."""
        return range(min(self.unchecked, default=end), min(end, len(self.tokens) - 1))

    def count_partial(self, counts: PartialMetrics) -> None:
        self.partial = self.partial and self.partial + counts

    def unscored(self, end: int) -> range:
        """The positions before `end` whose logits are still wanted for prompt logprobs."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), min(end, self.prompt_length - 1))

    def count_draft(self, draft: TokenTree, accepted: SequenceOf[int]) -> None:
        self.speculation += SpeculationMetrics(1, len(draft), len(accepted))
        if self.prediction:
            hits = [index in accepted for index, node in enumerate(draft.nodes) if node.source is Source.PREDICTION]
            self.prediction_use += PredictionUse(hits.count(True), hits.count(False))

    def commit(self, tokens: SequenceOf[int]) -> list[str]:
        """Takes tokens until the answer ends, and returns the text of each that it took."""
        texts = []
        for token in tokens:
            if self.answer.finish_reason:
                break
            self.tokens.append(token)
            self.sampler.commit(token)
            texts.append(self.answer.add(token))
        return texts

    def fault(self, reason: str) -> Update:
        return replace(self.update([], None, reason), is_engines_fault=True)

    def update(self, origins: list[TokenOrigin], logprobs: list[TokenLogprob] | None, error: str | None) -> Update:
        """For the last tokens, which have these origins."""
        answer, start = self.answer, len(self.tokens) - len(origins)
        return Update(
            self.request_id,
            answer.take_text(),
            self.tokens[start:],
            origins,
            logprobs,
            answer.finish_reason,
            answer.stop_reason,
            self.cached_tokens or 0,
            self.speculation,
            self.partial,
            self.prediction_use,
            self.prompt_logprobs if start == self.prompt_length else None,
            error,
        )


@dataclass(eq=False)
class Work:
    """Rows for tokens[start:end], then for the draft. Prefill, decoding and verifying differ only in these."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # the rows reach the last known token
    sight: Sight
    # Positions whose logits give prompt logprobs, or show drift. Either kind reaches up to the sampled rows.
    scored: range = range(0)
    checked: range = range(0)
    draft: TokenTree = field(default_factory=TokenTree)
    chosen: Blocks | None = None  # by a refresh

    @property
    def visible_slots(self) -> int:
        kept = self.sight.kept
        return self.end - (0 if kept is None else (self.sight.tail - kept.shape[-1]) * PAGE_TOKENS)

    @property
    def usual_slots(self) -> int:
        """What the steps after a refresh will see."""
        return self.sequence.view.footprint.kept_blocks * PAGE_TOKENS if self.sight.retrieval else self.visible_slots

    @property
    def sampled_rows(self) -> int:
        return 1 + len(self.draft) if self.samples else 0

    def committed_rows(self) -> list[int]:
        """After the step: its rows for the tokens from `start` on, as far as the token after each is known."""
        tokens, text_rows = self.sequence.tokens, self.end - self.start
        rows = [*range(text_rows), *(text_rows + node for node in self.draft.follow(tokens[self.end :]))]
        return rows[: len(tokens) - 1 - self.start]

    def origins(self, texts: SequenceOf[str], path: SequenceOf[int]) -> list[TokenOrigin]:
        sources = [*(self.draft.nodes[node].source for node in path), None]
        return [TokenOrigin(*pair, self.sight.kind == "partial") for pair in zip(texts, sources, strict=False)]

    def segment(self, visible: VisiblePages) -> Segment:
        return Segment(
            token_ids=self.sequence.tokens[self.start : self.end] + [node.token for node in self.draft.nodes],
            positions=[*range(self.start, self.end), *(self.end - 1 + depth for depth in self.draft.depths())],
            length=self.visible_slots + len(self.draft),
            pages=visible.table,
            parents=[node.parent for node in self.draft.nodes],
            logit_rows=len(self.scored) + len(self.checked) + self.sampled_rows,
            homes=visible.homes,
            retrieval=self.sight.retrieval,
        )

    def checking_draws(self, end_row: int) -> list[Draw]:
        unchecked, offset = self.sequence.unchecked, end_row - self.checked.stop
        return [replace(unchecked[position], row=offset + position) for position in self.checked]

    def keep_unchecked(self, draws: SequenceOf[Draw], nodes: SequenceOf[int]) -> None:
        """The draws after `nodes` gave a partial step's tokens. A later step repeats them on exact logits."""
        if self.sight.kind == "partial" and self.sequence.view.rectifies:
            for position, node in enumerate(nodes, self.end - 1):
                self.sequence.unchecked[position] = draws[node - ROOT]

    def count_drift(self, exact_samples: SequenceOf[Ranking]) -> None:
        sequence, kind, drifted = self.sequence, self.sight.kind, 0
        for position, ranking in zip(self.checked, exact_samples, strict=True):
            del sequence.unchecked[position]
            drifted += not ranking or ranking[0][0] != sequence.tokens[position + 1]
        counts = PartialMetrics(int(kind == "partial"), int(kind == "refresh"), len(self.checked), drifted)
        sequence.count_partial(counts)

    def draws(self, first_row: int, vocab: int) -> list[Draw]:
        """One after the last known token, and one after each draft token."""
        sampler = self.sequence.sampler
        nodes = range(ROOT, ROOT + self.sampled_rows)
        return [sampler.draw(first_row + row, self.draft.path_tokens(node), vocab) for row, node in enumerate(nodes)]
