"""Finds a model's family by the `model_type` in its config.json, or by the architecture in its GGUF file."""

from pkgutil import resolve_name

from paceline.errors import ModelError
from paceline.models.family import Family, GgufMapping

FAMILIES = {
    "gemma3_text": "paceline.models.gemma3:Gemma3",
    "gemma4_text": "paceline.models.gemma4:Gemma4",
    "gemma4_unified_text": "paceline.models.gemma4:Gemma4Unified",
    "gpt_oss": "paceline.models.gpt_oss:GptOss",
    "granite": "paceline.models.granite:Granite",
    "granitemoe": "paceline.models.granite:GraniteMoe",
    "granitemoehybrid": "paceline.models.granite:GraniteMoeHybrid",
    "llama": "paceline.models.llama:Llama",
    "ministral": "paceline.models.mistral:Ministral",
    "ministral3": "paceline.models.mistral:Ministral3",
    "mistral": "paceline.models.mistral:Mistral",
    "olmo2": "paceline.models.olmo:Olmo2",
    "olmo3": "paceline.models.olmo:Olmo3",
    "phi3": "paceline.models.phi3:Phi3",
    "qwen2": "paceline.models.qwen2:Qwen2",
    "qwen3": "paceline.models.qwen3:Qwen3",
    "qwen3_5_moe_text": "paceline.models.qwen3_5:Qwen35Moe",
    "qwen3_5_text": "paceline.models.qwen3_5:Qwen35",
    "qwen3_moe": "paceline.models.qwen3_moe:Qwen3Moe",
    "smollm3": "paceline.models.smollm3:SmolLm3",
}
# The multimodal checkpoints whose `text_config` runs as it is. In others, the wrapper may change the text model.
MULTIMODAL_TYPES = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")


def find_family(model_type: str) -> type[Family] | None:
    return resolve_name(FAMILIES[model_type]) if model_type in FAMILIES else None


def find_gguf_family(name: str, architecture: str | None) -> tuple[str, GgufMapping]:
    """Returns the family's `model_type` and mapping. `name` is the model's, for the error if there is no family."""
    supported = []
    for model_type, path in FAMILIES.items():
        if mapping := vars(resolve_name(path)).get("gguf"):
            if mapping.architecture == architecture:
                return model_type, mapping
            supported.append(mapping.architecture)
    raise ModelError(f"{name} has the GGUF architecture {architecture!r}; Paceline runs {', '.join(supported)}")


def supported_architectures() -> list[str]:
    return [resolve_name(path).architecture for path in FAMILIES.values()]
