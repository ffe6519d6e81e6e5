"""Tells embedding and reranking models from those that generate, by their files."""

from typing import Literal

from paceline.errors import EncoderModelError, ModelError
from paceline.loader.gguf.source import GgufSource
from paceline.loader.source import ENCODER_CONFIG, ENCODER_MODULES, ModelSource

EncoderKind = Literal["embedding", "reranking"]
_KINDS: dict[str, EncoderKind] = {"SentenceTransformer": "embedding", "CrossEncoder": "reranking"}


def encoder_kind(source: ModelSource) -> EncoderKind | None:
    """The list of modules counts before the architecture, since Qwen3-Embedding has the config of a chat model."""
    if (source.folder / ENCODER_MODULES).exists():
        model_type = str((source.read_json(ENCODER_CONFIG) or {}).get("model_type", "SentenceTransformer"))
        if model_type not in _KINDS:
            raise ModelError(f"{source.name} is a {model_type}; Paceline serves a {' or a '.join(_KINDS)}")
        return _KINDS[model_type]
    architectures = (source.read_json("config.json") or {}).get("architectures")
    return "reranking" if "ForSequenceClassification" in str(architectures) else None


def refuse_encoder(source: ModelSource | GgufSource) -> None:
    """Raises an error for a model that was not trained to generate, even if its architecture could."""
    if isinstance(source, GgufSource):
        if source.get(f"{source.get('general.architecture', str)}.pooling_type", int):
            raise ModelError(
                f"{source.name} is an embedding or reranking model in GGUF; "
                "give `paceline serve` the name or folder of the checkpoint that it was converted from"
            )
    elif kind := encoder_kind(source):
        route = "/v1/embeddings" if kind == "embedding" else "/v1/rerank"
        raise EncoderModelError(
            f"{source.name} is for {kind}, and generates no text; run it with `paceline serve`, and post to {route}"
        )
