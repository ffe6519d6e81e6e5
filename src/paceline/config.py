"""Engine options: the keyword arguments of `LLM` and the flags of every command that loads a model."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any, Self

from paceline.errors import OptionError
from paceline.utils.addresses import check_address
from paceline.utils.checks import check_choice, check_flag, check_integer, check_known, check_list, check_number, refuse
from paceline.utils.foreign_names import as_keywords, refuse_foreign
from paceline.utils.paths import expand_home

_DRAFT_WORDS = ("auto", "none", "lookup", "history", "mtp")  # Any other value of `draft` is a model or an address.
MAX_DRAFT_TOKENS = 64
MAX_FANOUT = 64
MAX_LORA_MODULES = 1000  # A GPU sorts rows by adapter as it does by expert, of which a layer has at most 1,024.
MAX_HELD_TOKENS = 64  # by deferred verification
DEFAULT_KV_BUDGET = 2048
_DEFAULT_REFRESH_INTERVAL = 20
DRAFT_FAIRNESS = 10
DRAFT_MAX_REQUESTS = 256
KV_SCORES = ("mass", "summary")
KV_REDUCTIONS = ("mean", "max", "last")
REFRESHES = ("rectify", "reselect")
# What each option that takes a path expects.
PATH_OPTIONS = {
    "draft_key": "a file's path",
    "chat_template": "a file's path",
    "kv_offload": "a folder, or cpu",
    "prefix_cache_dir": "a folder",
}
_MAX_KV_TOKENS = 2**24
_DTYPES = ("auto", "float32", "bfloat16", "float16")
_QUANTIZATIONS = ("none", "int8", "int4", "fp8")


# An option's metadata holds its --help text and the values that it allows. cli/options.py makes the flags from it.


def _option(default: object, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def _choice(default: str, choices: tuple[str, ...], description: str) -> Any:
    return field(default=default, metadata={"help": description, "choices": choices})


def _integer(default: int | None, description: str, *, minimum: int, maximum: int | None = None) -> Any:
    return field(default=default, metadata={"help": description, "range": (minimum, maximum)})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The options of an engine. Making one validates it, and a bad value raises an OptionError that names it."""

    # Speculative decoding
    draft: tuple[str, ...] = _option(
        ("auto",),
        "The drafter for speculative decoding: auto (prompt lookup, plus the best draft head or small model that is "
        "known for the model, which may be downloaded), none, lookup (n-gram prompt lookup), mtp, the name, folder "
        "or GGUF file of a draft model or a head (EAGLE-3, DFlash, DFlash2, DSpark or Gemma 4's assistant), or the "
        "tcp:// or ipc:// address of a remote drafter. Repeat it to add lookup, or to give several addresses. history "
        "adds lookup in earlier requests to the other drafters.",
    )
    draft_tokens: int | str = _option(
        "auto",
        "Verify up to this many draft tokens per request in each step, whatever they cost, like vLLM's "
        "num_speculative_tokens. With auto, each step verifies as many as are expected to make it faster.",
    )
    draft_branches: int = _integer(
        4,
        "Number of candidate tokens that a local draft model or draft head proposes under each node of the draft "
        "tree. 1 drafts a chain.",
        minimum=1,
        maximum=16,
    )
    draft_mode: str = _choice(
        "hybrid",
        ("hybrid", "ordinary", "parallel"),
        "What happens when a remote drafter has no valid draft ready for a request: ordinary makes the batch wait "
        "for a new draft, parallel decodes that request without one for a step, and hybrid picks the faster of the "
        "two in each step.",
    )
    draft_fanout: int | str = _option(
        "auto",
        "Number of possible verification results for which a remote drafter prepares the next draft while the "
        "target verifies. 0 prepares none, and auto as many as time allows.",
    )
    draft_context_ratio: float | str = _option(
        "auto",
        "Fraction of the prompt that a draft model sees, half from the start and half from the end. With auto, a "
        "long prompt is cut only if it would slow drafting down.",
    )
    draft_key: str | None = _option(
        None,
        "Key file that encrypts and authenticates remote drafting: target.key on a target, and drafter.key on a "
        "drafter. `paceline draft-keys` makes both.",
    )
    draft_insecure: bool = _option(
        False, "Allow remote drafting with other hosts without a key. Prompts then cross the network unencrypted."
    )
    draft_quantization: str = _choice(
        "auto",
        ("auto", *_QUANTIZATIONS),
        "Quantization of the weights of a draft model or a draft head that is not already quantized. auto is 5 bits "
        "for a draft model on a CPU, and otherwise int8.",
    )

    # Long contexts
    verify: str = _choice(
        "full",
        ("full", "partial", "deferred"),
        "How much of the KV cache decoding attends to. full is exact. partial is faster at long context but can "
        "change the output: most steps attend only to selected 16-token blocks, and a periodic refresh step attends "
        "to everything and selects the blocks again. deferred takes the same steps, but holds their tokens back until "
        "a refresh has confirmed them, so it is exact. The options that say --verify partial apply to it too, apart "
        "from --refresh.",
    )
    kv_budget: int = _integer(
        DEFAULT_KV_BUDGET,
        "With --verify partial, the number of tokens in the blocks that are selected by score.",
        minimum=1,
        maximum=_MAX_KV_TOKENS,
    )
    kv_sink: int = _integer(
        32,
        "With --verify partial, the number of tokens at the start that are always attended to.",
        minimum=0,
        maximum=_MAX_KV_TOKENS,
    )
    kv_window: int = _integer(
        128,
        "With --verify partial, the number of tokens before the last refresh that are always attended to.",
        minimum=0,
        maximum=_MAX_KV_TOKENS,
    )
    kv_score: str = _choice(
        "mass",
        KV_SCORES,
        "With --verify partial, how a refresh scores a block: mass uses the attention that the block received, and "
        "summary compares the query with the minimum and maximum of the block's keys.",
    )
    kv_reduction: str = _choice(
        "mean",
        KV_REDUCTIONS,
        "With --verify partial, how a block's scores from the query tokens of a refresh are combined.",
    )
    kv_lookahead: int = _integer(
        1,
        "With --verify partial, the number of following blocks that share a block's score. This helps a model that "
        "quotes from its context.",
        minimum=0,
        maximum=64,
    )
    refresh: str = _choice(
        "rectify",
        REFRESHES,
        "With --verify partial, what a refresh does with the tokens since the last one: rectify recomputes their KV "
        "exactly and reports how many full attention would have sampled differently (drift), and reselect keeps "
        "their approximate KV, which is faster.",
    )
    refresh_interval: int | None = _integer(
        None,
        "With --verify partial, the number of tokens generated between two refreshes. Default: 20. With --verify "
        "deferred it is at most 64, and by default follows the measured drift and times. If it is given, partial "
        "steps are taken even where full ones are measured to be faster.",
        minimum=1,
        maximum=_MAX_KV_TOKENS,
    )
    kv_offload: str | None = _option(
        None,
        "Where to keep the KV of a request that does not fit in the KV cache: a folder if the model runs on a CPU, "
        "or cpu (host memory) if it runs on a GPU. Default: no offloading.",
    )

    # Number formats and hardware
    quantization: str = _choice(
        "none",
        _QUANTIZATIONS,
        "Quantize the model's weights as they are loaded, to 8 bits or to under 5. fp8 needs a GPU that has it. "
        "A GGUF, AWQ, GPTQ, FP8 or compressed-tensors model is already quantized, and needs no flag.",
    )
    dtype: str = _choice("auto", _DTYPES, "Data type of unquantized weights. auto keeps the checkpoint's.")
    kv_cache_dtype: str = _choice(
        "auto",
        (*_DTYPES, "int8", "fp8"),
        "Data type of the KV cache. auto follows --dtype, except that a CPU uses float16 in place of bfloat16. "
        "int8 takes half the memory, and is faster at long context. fp8 needs a GPU that has it.",
    )
    device: str = _choice(
        "auto", ("auto", "cpu", "cuda"), "Device to run the model on. auto uses a GPU if torch finds one."
    )
    tensor_parallel_size: int = _integer(
        1, "Number of processes to shard the model across. On cuda, each process uses one GPU.", minimum=1, maximum=256
    )
    backend: str = _choice(
        "auto",
        ("auto", "avx512", "avx512bw", "avx2", "neon", "portable", "reference"),
        "Kernels to use on a CPU. auto picks the fastest that the CPU supports. reference is plain torch, and is slow.",
    )
    threads: int | None = _integer(
        None,
        "Number of compute threads in each process. Default: the usable cores, divided among the processes.",
        minimum=1,
        maximum=1024,
    )

    # Scheduling and the KV cache
    max_model_len: int | None = _integer(
        None,
        "Maximum number of tokens in a request, prompt and output together. Default: the model's context length.",
        minimum=1,
    )
    max_num_seqs: int | None = _integer(
        None, "Maximum number of requests that run at once. Default: 64 on a CPU, and 256 on a GPU.", minimum=1
    )
    max_num_batched_tokens: int | None = _integer(
        None,
        "Maximum number of tokens in one step. A longer prompt is prefilled in chunks. Default: 256 on a CPU, and "
        "2,048 on a GPU.",
        minimum=1,
    )
    kv_cache_memory_bytes: int | None = _integer(
        None,
        "Size of the KV cache in each process, in bytes. Default: on a CPU, 4 GiB or one full context, whichever is "
        "more, if memory allows; on a GPU, up to 90% of the free memory.",
        minimum=1,
    )
    enable_prefix_caching: bool = _option(
        True, "Reuse the KV cache of prompt prefixes that were computed before. Default: on."
    )
    prefix_cache_dir: str | None = _option(
        None,
        "Folder in which to keep the prefix cache too, so that it outlives the process. Several servers of one user "
        "can share it. Default: none.",
    )
    prefix_cache_disk_bytes: int = _integer(
        16 * 2**30, "Size of the prefix cache in --prefix-cache-dir, in bytes.", minimum=1
    )

    # Loading
    lora_modules: Mapping[str, str] | None = _option(
        None,
        "A LoRA adapter that a request can choose by its NAME. PATH is a peft adapter's folder or name on the Hugging "
        "Face Hub, or a GGUF LoRA file. Repeat it to load several.",
    )
    revision: str | None = _option(None, "Branch, tag or commit of the model on the Hugging Face Hub.")
    tokenizer: str | None = _option(
        None, "Name or folder of a model whose tokenizer and chat template to use. Default: the model's."
    )
    chat_template: str | None = _option(None, "Jinja file or chat_template.json to use. Default: the model's.")
    allow_control_tokens: bool = _option(
        False,
        "Let the text of a control token, such as <|im_end|>, become that token in a chat's messages "
        "and in a completion with a suffix. Whoever writes it can then speak as the system or the assistant.",
    )
    hf_overrides: Mapping[str, Any] | None = _option(
        None, "JSON object of values that override the model's config.json."
    )
    load_format: str = _choice(
        "auto",
        ("auto", "safetensors", "dummy"),
        "Format of the weights to load. dummy uses random weights, for measuring speed.",
    )
    quiet: bool = _option(False, "Hide progress bars and notices.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Makes options from keyword arguments. It refuses unknown names, and takes None for an option's default."""
        known = [option.name for option in fields(cls)]
        refuse_foreign("option", keywords, known, as_keywords)
        check_known(keywords, known, "option")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    @property
    def buffer_tokens(self) -> int:
        return self.refresh_interval or _DEFAULT_REFRESH_INTERVAL

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if "choices" in option.metadata:
                check_choice(option.name, value, option.metadata["choices"])
            elif "range" in option.metadata and value is not None:
                check_integer(option.name, value, *option.metadata["range"])
            elif isinstance(option.default, bool):
                check_flag(option.name, value)
        for name, maximum in ("draft_tokens", MAX_DRAFT_TOKENS), ("draft_fanout", MAX_FANOUT):
            if (value := getattr(self, name)) != "auto":
                if isinstance(value, str):
                    refuse(name, value, f"auto or a whole number from 0 to {maximum}")
                check_integer(name, value, 0, maximum)
        if self.draft_context_ratio != "auto":
            if isinstance(self.draft_context_ratio, str):
                refuse("draft_context_ratio", self.draft_context_ratio, "auto or a number above 0 and at most 1")
            check_number("draft_context_ratio", self.draft_context_ratio, 0, 1, above=True)
        for name, expected in PATH_OPTIONS.items():
            if (path := getattr(self, name)) is not None:
                if not isinstance(path, str | os.PathLike) or path == "":
                    refuse(name, path, expected)
                object.__setattr__(self, name, expand_home(path))
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            raise OptionError("prefix_cache_dir needs prefix caching; leave one option out", "prefix_cache_dir")
        for name in "kv_offload", "prefix_cache_dir":
            if getattr(self, name) and self.tensor_parallel_size > 1:
                raise OptionError(f"{name} does not work with a tensor_parallel_size above 1; leave one out", name)
        if self.verify == "deferred" and self.buffer_tokens > MAX_HELD_TOKENS:
            refuse("refresh_interval", self.refresh_interval, f"at most {MAX_HELD_TOKENS} for deferred verification")
        if self.device == "cuda" and self.backend != "auto":
            raise OptionError(f"backend must be auto with device cuda, since {self.backend} is for a CPU", "backend")
        if not isinstance(self.revision, str | None):
            refuse("revision", self.revision, "a branch, tag or commit")
        if self.tokenizer is not None:
            if not isinstance(self.tokenizer, str | os.PathLike) or not self.tokenizer:
                refuse("tokenizer", self.tokenizer, "a Hugging Face name or a folder")
            object.__setattr__(self, "tokenizer", os.fspath(self.tokenizer))
        if not isinstance(self.hf_overrides, Mapping | None):
            refuse("hf_overrides", self.hf_overrides, "a JSON object")
        if self.lora_modules is not None:
            object.__setattr__(self, "lora_modules", _checked_lora_modules(self.lora_modules))
        object.__setattr__(self, "draft", _checked_drafts(self.draft))
        for address in self.draft_addresses:
            check_address("draft", address, listens=False, may_leave_host=self.may_draft_off_host)

    def draft_format(self, auto: str = "int8") -> str:
        """Returns `draft_quantization`, with this format in place of auto."""
        return auto if self.draft_quantization == "auto" else self.draft_quantization

    @property
    def draft_model(self) -> str | None:
        """The name or folder of the local draft model or draft head, if `draft` gives one."""
        return next((name for name in self.draft if name not in _DRAFT_WORDS and "://" not in name), None)

    @property
    def draft_addresses(self) -> list[str]:
        """The addresses of the remote drafters that `draft` gives."""
        return [name for name in self.draft if "://" in name]

    @property
    def may_draft_off_host(self) -> bool:
        """Whether remote drafting may use an address that is not loopback."""
        return self.draft_key is not None or self.draft_insecure


def _checked_lora_modules(value: object) -> dict[str, str]:
    """Takes a mapping, or a list of vLLM's entries: each is NAME=PATH, or an object with a name and a path."""
    expected = "a mapping from names to adapters, or a list of NAME=PATH"
    entries = (
        value.items() if isinstance(value, Mapping) else map(_lora_module, check_list("lora_modules", value, expected))
    )
    modules: dict[str, str] = {}
    for name, path in entries:
        if not (isinstance(name, str) and 0 < len(name) <= 200 and name.isprintable()):
            refuse("lora_modules", name, "under names of 1 to 200 printable characters")
        if not isinstance(path, str | os.PathLike) or path == "":
            refuse("lora_modules", path, f"a folder, a GGUF file or a Hugging Face name for {name!r}")
        if name in modules:
            raise OptionError(f"lora_modules has the name {name!r} twice; give each adapter its own", "lora_modules")
        modules[name] = expand_home(path)
    if len(modules) > MAX_LORA_MODULES:
        refuse("lora_modules", len(modules), f"at most {MAX_LORA_MODULES:,} adapters")
    return modules


def _lora_module(entry: object) -> tuple[object, object]:
    if isinstance(entry, str) and entry.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            entry = json.loads(entry)
    elif isinstance(entry, str) and "=" in entry:
        return entry.partition("=")[::2]
    if not isinstance(entry, Mapping) or entry.keys() - {"base_model_name"} != {"name", "path"}:
        refuse("lora_modules", entry, 'NAME=PATH, or a JSON object with a "name" and a "path"')
    return entry["name"], entry["path"]


def _checked_drafts(value: object) -> tuple[str, ...]:
    """Normalizes `draft` to a tuple, and refuses drafters that cannot be combined."""
    expected = "auto, none, lookup, history, mtp, a model's name or folder, or an address"
    names: list[str] = []
    for item in [value] if isinstance(value, str | os.PathLike) else check_list("draft", value, expected):
        if not isinstance(item, str | os.PathLike) or not item:
            refuse("draft", item, expected)
        names.append(expand_home(item))
    unique = tuple(dict.fromkeys(names)) or ("none",)
    if unique == ("history",):
        return "auto", "history"
    kinds = {"://" if "://" in name else name for name in unique if name != "history" or "none" in unique}
    if len(kinds) > 1 and (len(kinds) > 2 or "lookup" not in kinds or {"auto", "none"} & kinds):
        raise OptionError(
            f"draft can merge lookup with one model or with addresses, but not {' with '.join(unique)}", "draft"
        )
    return unique
