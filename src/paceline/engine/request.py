"""A request inside the engine, and its part in one step."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from paceline.backends.protocol import PAGE_TOKENS, Ranking, SampleSpec, Segment
from paceline.engine.outputs import PartialMetrics, PredictionUse, RequestOutput, SpeculationMetrics, TokenOrigin
from paceline.kv_cache.manager import RequestKv
from paceline.kv_cache.partial.protocol import Blocks, KvSelection, KvView
from paceline.kv_cache.partial.tables import VisiblePages
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.output_state import OutputState
from paceline.sampling.sampler import RequestSampler
from paceline.spec_decode.tree import ROOT, Source, TokenTree


@dataclass(eq=False)
class Request:
    request_id: int
    tokens: list[int]  # the prompt, then what was committed
    sampler: RequestSampler
    output_state: OutputState
    view: KvView
    prediction: Sequence[int] = ()  # the prompt's last tokens, then the answer that the caller expects
    # Of the prompt's tokens after the first. The choices of a request share the list, and whichever is first fills it.
    prompt_logprobs: list[TokenLogprob] | None = None
    # How the token after each of these positions was drawn, from logits that a partial step gave. They end the text.
    unchecked: dict[int, SampleSpec] = field(default_factory=dict)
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

    def count_draft(self, draft: TokenTree, accepted: Sequence[int]) -> None:
        self.speculation += SpeculationMetrics(1, len(draft), len(accepted))
        if self.prediction:
            hits = [index in accepted for index, node in enumerate(draft.nodes) if node.source is Source.PREDICTION]
            self.prediction_use += PredictionUse(hits.count(True), hits.count(False))

    def commit(self, tokens: Sequence[int]) -> list[str]:
        """Takes tokens until the answer ends, and returns the text of each that it took."""
        texts = []
        for token in tokens:
            if self.output_state.finish_reason:
                break
            self.tokens.append(token)
            self.sampler.commit(token)
            texts.append(self.output_state.add(token))
        return texts

    def fault(self, reason: str) -> RequestOutput:
        return replace(self.update([], None, reason), is_engines_fault=True)

    def update(
        self, origins: list[TokenOrigin], logprobs: list[TokenLogprob] | None, error: str | None
    ) -> RequestOutput:
        """For the last tokens, which have these origins."""
        output_state, start = self.output_state, len(self.tokens) - len(origins)
        return RequestOutput(
            self.request_id,
            output_state.take_text(),
            self.tokens[start:],
            origins,
            logprobs,
            output_state.finish_reason,
            output_state.stop_reason,
            self.cached_tokens or 0,
            self.speculation,
            self.partial,
            self.prediction_use,
            self.prompt_logprobs if start == self.prompt_length else None,
            error,
        )


@dataclass(eq=False)
class ScheduledRequest:
    """Rows for tokens[start:end], then for the draft. Prefill, decoding and verifying differ only in these."""

    request: Request
    start: int
    end: int
    samples: bool  # the rows reach the last known token
    selection: KvSelection
    # Positions whose logits give prompt logprobs, or show drift. Either kind reaches up to the sampled rows.
    scored: range = range(0)
    checked: range = range(0)
    draft: TokenTree = field(default_factory=TokenTree)
    chosen: Blocks | None = None  # by a refresh

    @property
    def visible_slots(self) -> int:
        kept = self.selection.kept
        return self.end - (0 if kept is None else (self.selection.tail - kept.shape[-1]) * PAGE_TOKENS)

    @property
    def usual_slots(self) -> int:
        """What the steps after a refresh will see."""
        return self.request.view.footprint.kept_blocks * PAGE_TOKENS if self.selection.retrieval else self.visible_slots

    @property
    def sampled_rows(self) -> int:
        return 1 + len(self.draft) if self.samples else 0

    def committed_rows(self) -> list[int]:
        """After the step: its rows for the tokens from `start` on, as far as the token after each is known."""
        tokens, text_rows = self.request.tokens, self.end - self.start
        rows = [*range(text_rows), *(text_rows + node for node in self.draft.follow(tokens[self.end :]))]
        return rows[: len(tokens) - 1 - self.start]

    def origins(self, texts: Sequence[str], path: Sequence[int]) -> list[TokenOrigin]:
        sources = [*(self.draft.nodes[node].source for node in path), None]
        return [TokenOrigin(*pair, self.selection.kind == "partial") for pair in zip(texts, sources, strict=False)]

    def segment(self, visible: VisiblePages) -> Segment:
        return Segment(
            token_ids=self.request.tokens[self.start : self.end] + [node.token for node in self.draft.nodes],
            positions=[*range(self.start, self.end), *(self.end - 1 + depth for depth in self.draft.depths())],
            seq_len=self.visible_slots + len(self.draft),
            pages=visible.table,
            parents=[node.parent for node in self.draft.nodes],
            logit_rows=len(self.scored) + len(self.checked) + self.sampled_rows,
            source_layers=visible.source_layers,
            retrieval=self.selection.retrieval,
        )

    def checking_draws(self, end_row: int) -> list[SampleSpec]:
        unchecked, offset = self.request.unchecked, end_row - self.checked.stop
        return [replace(unchecked[position], row=offset + position) for position in self.checked]

    def keep_unchecked(self, sample_specs: Sequence[SampleSpec], nodes: Sequence[int]) -> None:
        """The draws after `nodes` gave a partial step's tokens. A later step repeats them on exact logits."""
        if self.selection.kind == "partial" and self.request.view.rectifies:
            for position, node in enumerate(nodes, self.end - 1):
                self.request.unchecked[position] = sample_specs[node - ROOT]

    def count_drift(self, exact_samples: Sequence[Ranking]) -> None:
        request, kind, drifted = self.request, self.selection.kind, 0
        for position, ranking in zip(self.checked, exact_samples, strict=True):
            del request.unchecked[position]
            drifted += not ranking or ranking[0][0] != request.tokens[position + 1]
        counts = PartialMetrics(int(kind == "partial"), int(kind == "refresh"), len(self.checked), drifted)
        request.count_partial(counts)

    def sample_specs(self, first_row: int, vocab_size: int) -> list[SampleSpec]:
        """One after the last known token, and one after each draft token."""
        sampler = self.request.sampler
        nodes = range(ROOT, ROOT + self.sampled_rows)
        return [
            sampler.sample_spec(first_row + row, self.draft.path_tokens(node), vocab_size)
            for row, node in enumerate(nodes)
        ]
