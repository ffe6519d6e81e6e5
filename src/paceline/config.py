"""Engine options: the keyword arguments of `LLM` and the flags of every command that loads a model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from paceline.errors import OptionError
from paceline.utils.addresses import check_address
from paceline.utils.checks import check_choice, check_flag, check_integer, check_known, check_list, check_number, refuse

MAX_DRAFT_TOKENS = 64
MAX_FANOUT = 64
DRAFT_FAIRNESS = 10
DRAFT_MAX_REQUESTS = 256
KV_SCORES = ("mass", "summary")
KV_REDUCTIONS = ("mean", "max", "last")
REFRESHES = ("rectify", "reselect")
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_QUANTIZATIONS = ("none", "int8")


def _choice(default: str, choices: tuple[str, ...], description: str) -> Any:
    return field(default=default, metadata={"help": description, "choices": choices})


def _count(default: int | None, description: str, most: int | None = None) -> Any:
    return field(default=default, metadata={"help": description, "range": (1, most)})


def _size(default: int, description: str, least: int = 0, most: int = 2**24) -> Any:
    return field(default=default, metadata={"help": description, "range": (least, most)})


def _other(default: object, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    draft: tuple[str, ...] = _other(
        ("auto",),
        "auto, none, lookup, the name or folder of a draft model or an EAGLE-3 head, or a drafter's tcp:// or ipc:// "
        "address. Repeat it for several addresses, or to add lookup.",
    )
    draft_tokens: int | str = _other(
        "auto", "Verify up to this many draft tokens a round, whatever they cost; auto verifies as many as pay."
    )
    draft_branches: int = _size(4, "A local drafter's guesses under each node of its tree; 1 drafts a chain.", 1, 16)
    draft_mode: str = _choice(
        "hybrid", ("hybrid", "ordinary", "parallel"), "Whether a round waits for a remote drafter's repairs."
    )
    draft_fanout: int | str = _other(
        "auto", "The outcomes of a round that a remote drafter drafts ahead for; auto is as many as time allows."
    )
    draft_context_ratio: float | str = _other(
        "auto", "The share of the prompt that a draft model reads, half from each end; auto cuts it only if that pays."
    )
    draft_key: str | None = _other(None, "This side's file from `paceline draft-keys`, for remote drafting.")
    draft_insecure: bool = _other(False, "Allow remote drafting beyond this host with no key.")
    draft_quantization: str = _choice("int8", _QUANTIZATIONS, "Quantization of a draft model's or head's weights.")
    verify: str = _choice(
        "full", ("full", "partial"), "partial is faster at long context, and lossy: most steps see only part of the KV."
    )
    kv_budget: int = _size(2048, "Retrieved tokens in the partial view.", 1)
    kv_sink: int = _size(32, "The first tokens, which the partial view always has.")
    kv_window: int = _size(128, "The last tokens at a refresh, which the partial view always has.")
    kv_score: str = _choice("mass", KV_SCORES, "Retrieve blocks by the attention they get, or by summaries of keys.")
    kv_reduction: str = _choice("mean", KV_REDUCTIONS, "How the scores of a refresh's rows are combined.")
    kv_lookahead: int = _size(1, "Blocks after a retrieved one that share its score.", most=64)
    refresh: str = _choice(
        "rectify", REFRESHES, "rectify computes the buffer again exactly and reports drift; reselect is faster."
    )
    refresh_interval: int = _size(20, "Tokens that the buffer takes before the next refresh.", 1)
    kv_offload: str | None = _other(None, "Where KV goes that does not fit in the cache: a folder, or cpu on a GPU.")
    quantization: str = _choice("none", _QUANTIZATIONS, "Quantization of the weights.")
    dtype: str = _choice("auto", _DTYPES, "Type of unquantized weights; auto keeps the checkpoint's.")
    kv_cache_dtype: str = _choice("auto", _DTYPES, "Type of the KV cache; auto follows dtype, with float16 on a CPU.")
    device: str = _choice("auto", ("auto", "cpu", "cuda"), "Where the model runs; auto is a GPU if torch finds one.")
    tensor_parallel_size: int = _size(1, "Split the model among this many processes, each with its own GPU.", 1, 256)
    backend: str = _choice(
        "auto",
        ("auto", "avx512", "avx512bw", "avx2", "neon", "portable", "reference"),
        "A CPU's kernels: auto takes the fastest that it runs; reference is plain torch, and slow.",
    )
    threads: int | None = _count(None, "Compute threads of each process. Default: its share of the cores.", 1024)
    max_model_len: int | None = _count(None, "The most tokens in a prompt plus its answer. Default: the model's limit.")
    max_num_seqs: int = _count(64, "The most requests that run at once.")
    max_num_batched_tokens: int | None = _count(
        None, "The most rows in one step; longer prompts are read in chunks. Default: 256, or 2,048 on a GPU."
    )
    kv_cache_memory_bytes: int | None = _count(
        None,
        "The KV cache's limit in each process. Default: a GPU's free memory; on a CPU, 4 GiB or one full context, "
        "whichever is more, if memory allows.",
    )
    enable_prefix_caching: bool = _other(True, "Reuse the KV of prompt prefixes seen before.")
    revision: str | None = _other(None, "The model's branch, tag or commit on the hub.")
    hf_overrides: Mapping[str, Any] | None = _other(None, "A JSON object of changes to the model's config.")
    load_format: str = _choice("auto", ("auto", "safetensors", "dummy"), "dummy makes random weights, for timing.")
    quiet: bool = _other(False, "Show no progress or notices.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """None stands for an option's default."""
        check_known(keywords, [option.name for option in fields(cls)], "option")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if "choices" in option.metadata:
                check_choice(option.name, value, option.metadata["choices"])
            elif "range" in option.metadata and value is not None:
                check_integer(option.name, value, *option.metadata["range"])
            elif isinstance(option.default, bool):
                check_flag(option.name, value)
        for name, most in ("draft_tokens", MAX_DRAFT_TOKENS), ("draft_fanout", MAX_FANOUT):
            if (value := getattr(self, name)) != "auto":
                if isinstance(value, str):
                    refuse(name, value, f"auto or a whole number from 0 to {most}")
                check_integer(name, value, 0, most)
        if self.draft_context_ratio != "auto":
            if isinstance(self.draft_context_ratio, str):
                refuse("draft_context_ratio", self.draft_context_ratio, "auto or a number above 0 and at most 1")
            check_number("draft_context_ratio", self.draft_context_ratio, 0, 1, above=True)
        if not isinstance(self.draft_key, str | os.PathLike | None) or self.draft_key == "":
            refuse("draft_key", self.draft_key, "a file's path")
        if not isinstance(self.kv_offload, str | os.PathLike | None) or self.kv_offload == "":
            refuse("kv_offload", self.kv_offload, "a folder, or cpu")
        if self.kv_offload and self.tensor_parallel_size > 1:
            raise OptionError(
                "kv_offload does not work with a tensor_parallel_size above 1; leave one out", "kv_offload"
            )
        if self.device == "cuda" and self.backend != "auto":
            raise OptionError(f"backend must be auto with device cuda, since {self.backend} is for a CPU", "backend")
        if not isinstance(self.revision, str | None):
            refuse("revision", self.revision, "a branch, tag or commit")
        if not isinstance(self.hf_overrides, Mapping | None):
            refuse("hf_overrides", self.hf_overrides, "a JSON object")
        object.__setattr__(self, "draft", _checked_drafts(self.draft))
        for address in self.draft_addresses:
            check_address("draft", address, listens=False, may_leave_host=self.may_draft_off_host)

    @property
    def draft_model(self) -> str | None:
        return next((name for name in self.draft if name not in ("auto", "none", "lookup") and "://" not in name), None)

    @property
    def draft_addresses(self) -> list[str]:
        return [name for name in self.draft if "://" in name]

    @property
    def may_draft_off_host(self) -> bool:
        return self.draft_key is not None or self.draft_insecure


def _checked_drafts(value: object) -> tuple[str, ...]:
    expected = "auto, none, lookup, a model's name or folder, or an address"
    names: list[str] = []
    for item in [value] if isinstance(value, str | os.PathLike) else check_list("draft", value, expected):
        if not isinstance(item, str | os.PathLike) or not item:
            refuse("draft", item, expected)
        names.append(os.fspath(item))
    unique = tuple(dict.fromkeys(names)) or ("none",)
    kinds = {"://" if "://" in name else name for name in unique}
    if len(kinds) > 1 and (len(kinds) > 2 or "lookup" not in kinds or {"auto", "none"} & kinds):
        raise OptionError(
            f"draft can merge lookup with one model or with addresses, but not {' with '.join(unique)}", "draft"
        )
    return unique
