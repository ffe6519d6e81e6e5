"""The frequencies of rotary position embeddings, with each kind of scaling.

They are computed in float32, as in training. At a far position, a more exact frequency would give a different angle.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

from paceline.backends.shapes import Rope
from paceline.utils.checks import check_number

# The numbers that each rope type needs. Each must be positive, or the angles would be NaN.
_REQUIRED_PARAMETERS = {
    "default": ("rope_theta",),
    "linear": ("rope_theta", "factor"),
    "llama3": ("rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("rope_theta", "factor", "original_max_position_embeddings"),
    "longrope": ("rope_theta", "factor", "original_max_position_embeddings"),
    "proportional": ("rope_theta",),
}
_OPTIONAL_YARN_PARAMETERS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
ROPE_TYPES = tuple(_REQUIRED_PARAMETERS)


def check_rope_parameters(settings: Mapping[str, Any]) -> None:
    """Raises an error that names a parameter from which no valid frequencies follow."""
    for key in _REQUIRED_PARAMETERS[settings["rope_type"]]:
        check_number(key, settings.get(key), 0, 1e30, above=True)
    check_number("partial_rotary_factor", settings.get("partial_rotary_factor") or 1, 0, 1, above=True)
    if settings["rope_type"] in ("yarn", "longrope"):
        for key in _OPTIONAL_YARN_PARAMETERS:
            check_number(key, settings.get(key) or 0, 0, 1e30)
    if settings["rope_type"] == "llama3" and settings["high_freq_factor"] < settings["low_freq_factor"]:
        raise ValueError("high_freq_factor must not be below low_freq_factor")


def make_rope(head_dim: int, settings: Mapping[str, Any]) -> Rope:
    """`settings` is a transformers config's `rope_parameters`."""
    kind, rotary_dim = settings["rope_type"], int(head_dim * (settings.get("partial_rotary_factor") or 1))
    if kind == "proportional":  # The pairs are those of a whole head, but the slower ones stand still.
        frequencies = _frequencies(head_dim, settings) / check_number(
            "factor", settings.get("factor", 1), 0, 1e30, above=True
        )
        frequencies[rotary_dim // 2 :] = 0
        return Rope(tuple(frequencies.tolist()))
    if rotary_dim % 2 or not rotary_dim:
        raise ValueError("partial_rotary_factor must leave an even number of a head's dimensions")
    if kind == "longrope":
        return _long_rope(rotary_dim, settings, "long_factor")
    frequencies = _frequencies(rotary_dim, settings)
    if kind == "default":
        return Rope(tuple(frequencies.tolist()))
    # How far each frequency moves from its trained value (0) to the fully slowed one (1).
    if kind == "llama3":
        turns = settings["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        fast, slow = settings["high_freq_factor"], settings["low_freq_factor"]
        stretch = ((fast - turns) / (fast - slow)).clamp(0, 1)
    elif kind == "yarn":
        stretch = _yarn_ramp(rotary_dim, settings)
    else:
        stretch = torch.ones_like(frequencies)
    stretched = frequencies * (1 - stretch) + frequencies / settings["factor"] * stretch
    return Rope(tuple(stretched.tolist()), _yarn_scale(settings) if kind == "yarn" else 1.0)


def make_short_rope(head_dim: int, settings: Mapping[str, Any]) -> tuple[int, Rope] | None:
    """Returns `AttentionSpec.short_rope`."""
    if settings["rope_type"] != "longrope":
        return None
    rotary_dim = 2 * len(make_rope(head_dim, settings).frequencies)
    return settings["original_max_position_embeddings"], _long_rope(rotary_dim, settings, "short_factor")


def _frequencies(rotary_dim: int, settings: Mapping[str, Any]) -> torch.Tensor:
    powers: torch.Tensor = settings["rope_theta"] ** (torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim)
    return 1.0 / powers


def _long_rope(rotary_dim: int, settings: Mapping[str, Any], key: str) -> Rope:
    factors = torch.tensor(settings.get(key) or [], dtype=torch.float32)
    if factors.shape != (rotary_dim // 2,) or not factors.min() > 0:
        raise ValueError(f"{key} must be {rotary_dim // 2} positive numbers")
    growth = math.log(max(settings["factor"], 1), settings["original_max_position_embeddings"])
    scale = settings.get("attention_factor") or math.sqrt(1 + growth)
    return Rope(tuple((_frequencies(rotary_dim, settings) / factors).tolist()), float(scale))


def _yarn_ramp(rotary_dim: int, settings: Mapping[str, Any]) -> torch.Tensor:
    """Rises from 0 for the pairs that turn often within the trained context to 1 for those that hardly turn."""

    def pair_that_turns(times: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / times
        return rotary_dim / 2 * math.log(wavelength / (2 * math.pi), settings["rope_theta"])

    first, last = pair_that_turns(settings.get("beta_fast") or 32), pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotary_dim - 1)
    return ((torch.arange(rotary_dim // 2) - first) / ((last - first) or 1e-3)).clamp(0, 1)


def _yarn_scale(settings: Mapping[str, Any]) -> float:
    """YaRN's attention factor, which multiplies the cosines and sines."""
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth
