"""Paceline: LLM inference built around lossless speculative decoding. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING

from paceline.errors import ModelError, OptionError, PacelineError
from paceline.sampling.params import SamplingParams

if TYPE_CHECKING:
    from paceline.engine.outputs import SpeculationMetrics
    from paceline.engine.results import Completion, Piece, Result
    from paceline.kv_cache.partial.drift import PartialMetrics
    from paceline.llm import LLM
    from paceline.sampling.logprobs import TokenLogprob

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Completion",
    "ModelError",
    "OptionError",
    "PacelineError",
    "PartialMetrics",
    "Piece",
    "Result",
    "SamplingParams",
    "SpeculationMetrics",
    "TokenLogprob",
]

# Imported on first use, so that `paceline --help` does not wait for torch.
_MODULES = {
    "LLM": "llm",
    "Completion": "engine.results",
    "PartialMetrics": "kv_cache.partial.drift",
    "Piece": "engine.results",
    "Result": "engine.results",
    "SpeculationMetrics": "engine.outputs",
    "TokenLogprob": "sampling.logprobs",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'paceline' has no attribute {name!r}")
    return getattr(import_module(f"paceline.{_MODULES[name]}"), name)
