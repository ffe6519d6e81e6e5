"""Reads adapter_config.json as peft does, and refuses every setting that goes beyond plain LoRA."""

import math
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from paceline.errors import ModelError, OptionError
from paceline.loader.lora.base import unsupported
from paceline.loader.source import ADAPTER_CONFIG, ModelSource
from paceline.models.lora import LM_HEAD
from paceline.utils.checks import check_flag, check_integer, check_list, check_number, refuse

# peft often gains a variant of LoRA, with a key that turns it on. So a key that is not here must be off.
_READ_KEYS = {
    *("base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "target_parameters", "ensure_weight_tying"),
}
# These bear only on training, or else show in the tensors.
_HARMLESS_KEYS = {
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out", "bias"),
    *("layers_pattern", "megatron_core", "qalora_group_size", "eva_config", "loftq_config", "corda_config"),
}
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM"),
    # The others, such as PiSSA, take the adapter's start out of the base's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal", "nora"),
}
_KNOWN_AS = {"use_dora": "DoRA", "trainable_token_indices": "trained or added tokens"}
_MAX_ALPHA = 1e9
_LAYER_INDEX = re.compile(r"\.(\d+)\.")


@dataclass(frozen=True, kw_only=True)
class PeftConfig:
    """Its methods take the name that a module has in transformers."""

    base_model: str | None
    revision: str | None
    ranks: Mapping[re.Pattern[str], int]  # In both, the first pattern that matches counts, and the last matches all.
    alphas: Mapping[re.Pattern[str], float]
    is_rank_stabilized: bool
    targets: re.Pattern[str] | None  # None if peft chooses them as it loads the adapter
    excluded: re.Pattern[str] | None
    layers: frozenset[int]  # Empty stands for all.
    listed_targets: frozenset[str]  # A module that is listed by its whole name is adapted in any layer.
    parameters: re.Pattern[str] | None  # such as a router's weight, which is in no linear layer
    ties_embeddings: bool  # whether a tied LM head gets the embedding's adapter, which is then saved for both

    @classmethod
    def read(cls, source: ModelSource) -> Self:
        if (config := source.read_json(ADAPTER_CONFIG)) is None:
            raise ModelError(
                f"{source.name} has no {ADAPTER_CONFIG}; give the folder or name of a peft adapter, or a GGUF LoRA file"
            )
        for key in *_SUPPORTED_VALUES, *sorted(config.keys() - _READ_KEYS - _HARMLESS_KEYS):
            value = config.get(key)
            if value not in _SUPPORTED_VALUES.get(key, (None, False, [], {})):
                known_as = f" ({_KNOWN_AS[key]})" if key in _KNOWN_AS else ""
                raise unsupported(source.name, f"{key} = {reprlib.repr(value)}{known_as}")
        try:
            return cls._parse({key: value for key, value in config.items() if value is not None}, source.adapter_base)
        except OptionError as error:
            raise ModelError(f"{ADAPTER_CONFIG} of {source.name} is not valid: {error}") from error

    @classmethod
    def _parse(cls, config: Mapping[str, Any], base_model: str | None) -> Self:
        if not isinstance(config.get("revision", ""), str):
            refuse("revision", config["revision"], "text")
        check_flag("use_rslora", config.get("use_rslora", False))
        targets, layers = config.get("target_modules"), config.get("layers_to_transform", [])
        layers = check_list("layers_to_transform", [layers] if isinstance(layers, int) else layers, "a list of numbers")
        ranks, alphas = _by_pattern(config, "rank_pattern", "r"), _by_pattern(config, "alpha_pattern", "lora_alpha")
        return cls(
            base_model=base_model,
            revision=config.get("revision"),
            ranks={pattern: check_integer(key, value, 1) for pattern, key, value in ranks},
            alphas={pattern: check_number(key, value, -_MAX_ALPHA, _MAX_ALPHA) for pattern, key, value in alphas},
            is_rank_stabilized=config.get("use_rslora", False),
            targets=None if targets == "all-linear" else _modules("target_modules", targets),
            excluded=_modules("exclude_modules", config.get("exclude_modules")),
            layers=frozenset(check_integer("layers_to_transform", layer, 0) for layer in layers),
            listed_targets=frozenset(map(str, targets) if isinstance(targets, list) else ()),
            parameters=_modules("target_parameters", config.get("target_parameters")),
            ties_embeddings=bool(config.get("ensure_weight_tying")),
        )

    def rank(self, module: str) -> int:
        return next(rank for pattern, rank in self.ranks.items() if pattern.match(self._key(module)))

    def scale(self, module: str) -> float:
        alpha = next(alpha for pattern, alpha in self.alphas.items() if pattern.match(self._key(module)))
        return alpha / (math.sqrt(self.rank(module)) if self.is_rank_stabilized else self.rank(module))

    def needs(self, module: str) -> bool:
        """Whether peft would surely give this module an adapter."""
        is_named = bool(self.targets and self.targets.fullmatch(module))
        return is_named and not self.leaves_out(module) and self._is_in_layers(module)

    def leaves_out(self, module: str) -> bool:
        """Whether it would surely not."""
        if self._key(module) != module:
            return False
        if self.excluded and self.excluded.fullmatch(module):
            return True
        if self.ties_embeddings and module.endswith(LM_HEAD):
            return False
        return bool(self.targets and not self.targets.fullmatch(module)) or not self._is_in_layers(module)

    def _is_in_layers(self, module: str) -> bool:
        if not self.layers or module in self.listed_targets:
            return True
        return bool((match := _LAYER_INDEX.search(module)) and int(match[1]) in self.layers)

    def _key(self, module: str) -> str:
        """What the patterns of ranks and alphas are matched with."""
        weight = f"{module}.weight"
        return weight if self.parameters and self.parameters.fullmatch(weight) else module


def _by_pattern(config: Mapping[str, Any], key: str, default_key: str) -> list[tuple[re.Pattern[str], str, object]]:
    """Returns each pattern with its key and value, and then the default. peft's own default is 8 for both keys."""
    if not isinstance(values := config.get(key, {}), dict):
        refuse(key, values, "a mapping from patterns to numbers")
    listed = [(_compiled(key, rf"(.*\.)?({pattern})$"), key, value) for pattern, value in values.items()]
    return [*listed, (re.compile(""), default_key, config.get(default_key, 8))]


def _modules(key: str, value: object) -> re.Pattern[str] | None:
    """A text is a regular expression for the whole name, and a list has the names' ends."""
    if not value:
        return None
    if isinstance(value, str):
        return _compiled(key, value)
    ends = "|".join(re.escape(str(name)) for name in check_list(key, value, "a list of names, or a pattern"))
    return re.compile(rf"(.*\.)?({ends})")


def _compiled(key: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        refuse(key, pattern, "made of regular expressions")
