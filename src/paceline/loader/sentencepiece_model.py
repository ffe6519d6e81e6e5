"""Converts a SentencePiece `tokenizer.model` into a pipeline of the tokenizers library that gives the same ids.

transformers has a converter too, but which of the model's settings it follows depends on its version.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from paceline.errors import ModelError

_SPACE = "▁"  # how a piece spells a space
_SCHEMA: Any = sentencepiece_model_pb2  # its classes are made at import, so mypy cannot see them
_Piece = _SCHEMA.ModelProto.SentencePiece
_TrainerSpec = _SCHEMA.TrainerSpec


class SentencePieceModel:
    """A parsed `tokenizer.model`, with the settings of tokenizer_config.json that change how it splits text."""

    def __init__(self, proto: Any, config: Mapping[str, Any]) -> None:
        self._proto = proto
        self._pieces = self._proto.pieces
        # Fine-tuned models give spare pieces new names, such as <|im_start|>.
        for token_id, token in config.get("added_tokens_decoder", {}).items():
            if int(token_id) < len(self._pieces):
                self._pieces[int(token_id)].piece = token["content"]
        has_prefix = self._proto.normalizer_spec.add_dummy_prefix and config.get("add_prefix_space") is not False
        # SentencePiece puts a space before each stretch of text between special tokens. With "legacy": false,
        # only the start of the prompt gets one.
        self._prefix_scheme = "first" if config.get("legacy") is False else "always"
        if not has_prefix:
            self._prefix_scheme = "never"

    @classmethod
    def read(cls, path: Path, config: Mapping[str, Any]) -> Self:
        return cls(_parse(path), config)

    @classmethod
    def from_pieces(
        cls,
        pieces: Sequence[tuple[str, float, int]],
        *,
        unknown_id: int,
        removes_extra_spaces: bool,
        config: Mapping[str, Any],
    ) -> Self:
        """Makes a BPE model from the text, the score and the type of each piece."""
        proto = _SCHEMA.ModelProto()
        for text, score, piece_type in pieces:
            proto.pieces.add(piece=text, score=score, type=piece_type)
        proto.trainer_spec.model_type = _TrainerSpec.BPE
        proto.trainer_spec.unk_id = unknown_id
        proto.trainer_spec.byte_fallback = any(piece.type == _Piece.BYTE for piece in proto.pieces)
        proto.normalizer_spec.remove_extra_whitespaces = removes_extra_spaces
        return cls(proto, config)

    @property
    def special_tokens(self) -> dict[str, str]:
        """The model's BOS, EOS and unknown tokens, under the keys that tokenizer_config.json has for them."""
        spec = self._proto.trainer_spec
        token_ids = {"bos_token": spec.bos_id, "eos_token": spec.eos_id, "unk_token": spec.unk_id}
        return {key: self._pieces[token_id].piece for key, token_id in token_ids.items() if token_id >= 0}

    def build_pipeline(self) -> Tokenizer:
        pipeline = Tokenizer(self._model())
        pipeline.normalizer = self._normalizer()
        pipeline.pre_tokenizer = self._pre_tokenizer()
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._prefix_scheme != "never":
            steps.append(decoders.Strip(content=" ", left=1))
        pipeline.decoder = decoders.Sequence(steps)
        pipeline.add_special_tokens(self._texts_of_type(_Piece.CONTROL, _Piece.UNKNOWN))
        return pipeline

    def _texts_of_type(self, *types: int) -> list[str]:
        return [piece.piece for piece in self._pieces if piece.type in types]

    def _model(self) -> models.Model:
        spec = self._proto.trainer_spec
        if spec.model_type == _TrainerSpec.UNIGRAM:
            scored_pieces = [(piece.piece, piece.score) for piece in self._pieces]
            return models.Unigram(scored_pieces, unk_id=spec.unk_id, byte_fallback=spec.byte_fallback)
        # SentencePiece stores no merges. It joins the two neighbours that make the piece with the highest score.
        scores = {piece.piece: piece.score for piece in self._pieces if piece.type == _Piece.NORMAL}
        merges = [
            (text[:cut], text[cut:])
            for text in sorted(scores, key=lambda text: -scores[text])
            for cut in range(1, len(text))
            if text[:cut] in scores and text[cut:] in scores
        ]
        return models.BPE(
            {piece.piece: token_id for token_id, piece in enumerate(self._pieces)},
            merges,
            unk_token=self._pieces[spec.unk_id].piece,
            fuse_unk=True,
            byte_fallback=spec.byte_fallback,
            ignore_merges=bool(self._texts_of_type(_Piece.USER_DEFINED)),  # no merge leads to such a piece
        )

    def _normalizer(self) -> normalizers.Normalizer:
        spec = self._proto.normalizer_spec
        steps: list[normalizers.Normalizer] = []
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r" +\z|(?<= ) +"), ""))
            if self._prefix_scheme != "first":  # in that scheme, a leading space stays and serves as the prefix
                steps.append(normalizers.Replace(Regex(r"\A "), ""))
        if self._prefix_scheme == "always":
            steps.append(normalizers.Prepend(_SPACE))
        return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])

    def _pre_tokenizer(self) -> pre_tokenizers.PreTokenizer:
        steps: list[pre_tokenizers.PreTokenizer] = []
        if self._prefix_scheme == "first":
            steps.append(pre_tokenizers.Metaspace(_SPACE, prepend_scheme="first", split=False))
        # A user-defined piece is always one token. As an added token, it would put a prefix on the text after it.
        if user_defined := sorted(self._texts_of_type(_Piece.USER_DEFINED), key=len, reverse=True):
            steps.append(pre_tokenizers.Split(Regex("|".join(map(re.escape, user_defined))), "isolated"))
        return pre_tokenizers.Sequence(steps)


def _parse(path: Path) -> Any:
    """Raises ValueError unless the file is a whole SentencePiece model of a kind that can be converted."""
    data = path.read_bytes()
    try:
        proto = _SCHEMA.ModelProto.FromString(data)
        SentencePieceProcessor().LoadFromSerializedProto(data)
    except (DecodeError, RuntimeError) as error:
        raise ValueError(f"{path.name} is not a SentencePiece model") from error
    # A file that is cut between two pieces still parses, but lacks the settings that follow the pieces.
    if not proto.HasField("normalizer_spec"):
        raise ValueError(f"{path.name} is cut short")
    spec = proto.trainer_spec
    if spec.model_type not in (_TrainerSpec.BPE, _TrainerSpec.UNIGRAM) or spec.treat_whitespace_as_suffix:
        raise ModelError(
            f"{path} is not a BPE or unigram model whose pieces begin with their space; put a tokenizer.json beside it"
        )
    return proto
