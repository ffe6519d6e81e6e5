"""Finds a model's family by the `model_type` in its config.json."""

from pkgutil import resolve_name

from paceline.models.family import Family

FAMILIES = {
    "llama": "paceline.models.llama:Llama",
    "qwen2": "paceline.models.qwen2:Qwen2",
    "qwen3": "paceline.models.qwen3:Qwen3",
    "qwen3_moe": "paceline.models.qwen3_moe:Qwen3Moe",
    "smollm3": "paceline.models.smollm3:SmolLm3",
}


def find_family(model_type: str) -> type[Family] | None:
    return resolve_name(FAMILIES[model_type]) if model_type in FAMILIES else None


def supported_architectures() -> list[str]:
    return [resolve_name(path).architecture for path in FAMILIES.values()]
