"""Chooses the drafter of `--draft auto`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import huggingface_hub
import yaml

from paceline.backends.segments import PAGE_TOKENS
from paceline.errors import ModelError, OptionError
from paceline.loader.discovery import has_mtp_layer, open_drafter
from paceline.loader.fetching import Drafter, FetchedDrafter, FetchedTarget
from paceline.loader.gguf.beside import HeadBeside, heads_beside, open_head_beside
from paceline.loader.gguf.source import GgufSource
from paceline.loader.head_checkpoint import MtpCheckpoint, check_head_config
from paceline.loader.memory_plan import MemoryBudget
from paceline.loader.optional_downloads import OfflineError, OptionalDownloads
from paceline.loader.published_heads import published_heads
from paceline.loader.siblings import default_draft_models
from paceline.loader.source import ModelSource
from paceline.utils.progress import Reporter
from paceline.utils.resources import format_bytes

_Choices = Iterator[tuple[str, Callable[[], Drafter]]]


class DefaultDrafters:
    """Goes through the choices in order. One that cannot be used gives way to the next, with a notice."""

    def __init__(self, target: FetchedTarget, plan: Callable[[Drafter], MemoryBudget]) -> None:
        """`plan` gives the memory that is left with a drafter, or raises an error if it does not fit."""
        self._target = target.checkpoint
        self._options = target.options
        self._open = partial(open_drafter, target=self._target, options=self._options, backend=target.backend)
        self._fetch = target.fetch_drafter
        self._plan = plan
        self._min_pages = 0
        self._reporter = Reporter(self._options.quiet)
        self._downloads = OptionalDownloads()
        self._choices = chain(self._heads(), self._draft_models())
        self._name = ""  # of the latest choice

    def next(self, min_pages: int) -> FetchedDrafter | None:
        """Returns the next drafter that suits the target, and leaves it this many pages of KV."""
        self._min_pages = min_pages
        chosen, uncached = None, []
        for name, open_choice in self._choices:
            self._name = name
            try:
                fetched = self._fetch(open_choice())
                self._check_fits(fetched.drafter)
            except OfflineError:
                uncached.append(name)
            except (ModelError, OptionError) as error:
                self.give_way(error)
            else:
                chosen = fetched
                break
        if uncached:
            self._reporter.notice(
                f"Not drafting with {' or '.join(uncached)}: the hub cannot be reached, and the cache has no copy."
            )
        return chosen

    def give_way(self, error: Exception) -> None:
        """Says why the latest choice is not used."""
        self._reporter.notice(f"Not drafting with {self._name}: {error}")

    def _heads(self) -> _Choices:
        """Each kind is looked for only once the better ones have failed."""
        target = self._target
        if self._options.load_format != "dummy":
            if isinstance(target.source, GgufSource):
                for head in heads_beside(target.source):
                    yield head.name, partial(self._head_beside, target.source, head)
            for name in published_heads(target.spec, self._lineage()):
                yield name, partial(self._published_head, name)
        if has_mtp_layer(target, self._options):
            yield "its MTP layer", partial(MtpCheckpoint.of, target, self._options.draft_format())

    def _draft_models(self) -> _Choices:
        if self._options.load_format != "dummy":
            for name in default_draft_models(self._target.spec, self._target.vocabulary):
                yield name, partial(self._draft_model, name)

    def _head_beside(self, model: GgufSource, head: HeadBeside) -> Drafter:
        self._announce(head.name, head.download_bytes)
        return self._open(open_head_beside(model, head, quiet=self._options.quiet))

    def _published_head(self, name: str) -> Drafter:
        source, num_bytes = self._downloads.find(name, has_tokenizer=False)
        check_head_config(source, self._target)
        self._announce(name, num_bytes)
        return self._open(source)

    def _draft_model(self, name: str) -> Drafter:
        source, num_bytes = self._downloads.find(name, has_tokenizer=True)
        self._check_fits(drafter := self._open(source))
        self._announce(name, num_bytes)
        return drafter

    def _check_fits(self, drafter: Drafter) -> None:
        if (num_pages := self._plan(drafter).max_pages()) < self._min_pages:
            raise ModelError(f"it would leave memory for a KV cache of only {num_pages * PAGE_TOKENS:,} tokens")

    def _announce(self, name: str, num_bytes: int) -> None:
        if num_bytes:
            self._reporter.notice(
                f"Downloading {name} ({format_bytes(num_bytes)}) to draft with. "
                'To do without it, give --draft lookup, or draft="lookup" in Python.'
            )

    def _lineage(self) -> Iterator[str]:
        """Yields whatever may name the model that the target was made from, the most telling first."""
        source = self._target.source
        yield Path(source.name).name
        if isinstance(source, GgufSource):
            keys = (key for key in source.metadata if key.startswith("general.base_model."))
            yield from (str(source.metadata.get(key)) for key in ("general.name", *keys))
        else:
            yield str((source.read_json("config.json") or {}).get("_name_or_path"))
            yield from self._bases_in_card(source)
        # A file or a snapshot may lie in a folder that has the name.
        yield str((source.path if isinstance(source, GgufSource) else source.folder).absolute())

    def _bases_in_card(self, source: ModelSource) -> list[str]:
        """The card is no part of the model, so a missing or damaged one is no fault."""
        try:
            bases = (huggingface_hub.metadata_load(self._downloads.file(source, "README.md")) or {}).get("base_model")
        except (ModelError, OSError, ValueError, RecursionError, yaml.YAMLError):
            return []
        return [base for base in (bases if isinstance(bases, list) else [bases]) if isinstance(base, str)]
