"""The bodies of /v1/embeddings and /v1/rerank, the checks that need no tokenizer, and their responses."""

import base64
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, cast

import msgspec
import numpy as np
from pydantic import Field

from paceline.encoders.messages import BadLength, Encoded, EncoderReady, Input
from paceline.server.errors import CONTEXT_LENGTH_EXCEEDED, ApiError, bad_request
from paceline.server.fields import Integer, Items
from paceline.server.protocol import Body

MAX_INPUTS = 2048  # as at OpenAI
# Far more than any real text has. It bounds the time for which one text can occupy the tokenizer.
_MAX_CHARACTERS_PER_TOKEN = 64
_NUMBERS_PER_CHUNK = 2**14
_HOW_TO_SHORTEN = "split it, or set truncate_prompt_tokens to -1 to cut it"
_SEND_TEXT = "send text instead, which LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"


class EncoderRequest(Body):
    """What both routes have in common."""

    input_field: ClassVar[str]
    no_op_values = Body.no_op_values | {
        **dict.fromkeys(("messages", "normalize", "activation", "instruction", "input_type", "chat_template_kwargs")),
        **dict.fromkeys(("max_tokens_per_query", "max_tokens_per_doc"), 0),
        **dict.fromkeys(("add_special_tokens", "use_activation"), True),
        "truncation_side": "right",
        "embed_dtype": "float32",
        "endianness": "native",
    }

    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None

    def checked_inputs(self, model: EncoderReady) -> Sequence[Input]:
        raise NotImplementedError

    def response(self, encoded: Encoded, model: EncoderReady) -> Iterator[bytes]:
        """Yields the JSON in chunks, each of which is quick to write."""
        raise NotImplementedError

    def truncate_to(self, model: EncoderReady) -> int | None:
        if (limit := self.truncate_prompt_tokens) is None:
            return None
        if limit == -1:
            return model.max_model_len
        # Each text of a pair keeps a token.
        if not (least := model.num_added_tokens + 1 + (model.kind == "reranking")) <= limit <= model.max_model_len:
            message = f"truncate_prompt_tokens must be -1, or from {least} to {model.max_model_len:,}, not {limit:,}"
            raise bad_request("truncate_prompt_tokens", message)
        return limit

    def length_error(self, bad: BadLength, model: EncoderReady) -> ApiError:
        name = f"{self.input_field}[{bad.input_index}]"
        if not bad.num_tokens:
            return bad_request(name, f"{name} has no tokens; leave it out")
        subject = f"{name} and the query have" if model.kind == "reranking" else f"{name} has"
        message = f"{subject} {bad.num_tokens:,} tokens, and the model's limit is {model.max_model_len:,}"
        return bad_request(name, f"{message}; {_HOW_TO_SHORTEN}", CONTEXT_LENGTH_EXCEEDED)

    def _check_count(self, num_inputs: int) -> None:
        if not 0 < num_inputs <= MAX_INPUTS:
            message = f"{self.input_field} must have from 1 to {MAX_INPUTS:,} items, not {num_inputs:,}"
            raise bad_request(self.input_field, message)

    def _checked_text(self, name: str, text: str, model: EncoderReady) -> str:
        limit = _MAX_CHARACTERS_PER_TOKEN * model.max_model_len
        if len(text) > limit and self.truncate_prompt_tokens is None:
            message = f"{name} has {len(text):,} characters, and the model's limit is {model.max_model_len:,} tokens"
            message += f" or {limit:,} characters; {_HOW_TO_SHORTEN}"
            raise bad_request(name, message, CONTEXT_LENGTH_EXCEEDED)
        return text[:limit]

    def _head(self, prefix: str, encoded: Encoded) -> dict[str, Any]:
        usage = {"prompt_tokens": encoded.num_tokens, "total_tokens": encoded.num_tokens}
        return {"id": f"{prefix}-{uuid.uuid4().hex}", "model": self.model, "usage": usage}


class EmbeddingRequest(EncoderRequest):
    input_field = "input"

    input: str | Items[int] | Items[str] | Items[Items[int]]
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: Annotated[Integer, Field(ge=1)] | None = None

    def checked_inputs(self, model: EncoderReady) -> Sequence[Input]:
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        inputs = cast(list[str | list[int]], [self.input] if is_one else self.input)
        self._check_count(len(inputs))
        if (self.dimensions or 0) > model.dimensions:
            raise bad_request("dimensions", f"dimensions must be at most the model's {model.dimensions:,}")
        return [
            self._checked_text(f"input[{index}]", one, model)
            if isinstance(one, str)
            else self._checked_ids(f"input[{index}]", one, model)
            for index, one in enumerate(inputs)
        ]

    def _checked_ids(self, name: str, ids: list[int], model: EncoderReady) -> list[int]:
        """LangChain sends tiktoken's ids by default. Only the special tokens tell the model's own from those."""
        first, last = model.first_ids, model.last_ids
        if not (first or last):
            raise bad_request(name, f"this model's token ids cannot be told from another tokenizer's; {_SEND_TEXT}")
        if ids[: len(first)] != first or ids[len(ids) - len(last) :] != last or len(ids) < len(first + last):
            form = ", ".join(map(str, [*first, "...", *last]))
            raise bad_request(name, f"{name} is not from this model's tokenizer, which gives [{form}]; {_SEND_TEXT}")
        if len(ids) > (limit := self.truncate_to(model) or len(ids)):
            ids = ids[: limit - len(last)] + last
        if min(ids) < 0 or max(ids) >= model.vocab_size:
            raise bad_request(name, f"{name} must have token ids from 0 to {model.vocab_size - 1:,}; {_SEND_TEXT}")
        return ids

    def response(self, encoded: Encoded, model: EncoderReady) -> Iterator[bytes]:
        vectors = encoded.outputs[:, : self.dimensions]
        if model.normalizes and vectors.shape[1] < model.dimensions:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

        def item(index: int) -> dict[str, Any]:
            vector = vectors[index].astype("<f4")
            embedding = base64.b64encode(vector).decode() if self.encoding_format == "base64" else vector.tolist()
            return {"object": "embedding", "index": index, "embedding": embedding}

        head = self._head("embd", encoded) | {"object": "list", "created": int(time.time()), "data": []}
        opening, step = msgspec.json.encode(head).removesuffix(b"]}"), max(1, _NUMBERS_PER_CHUNK // vectors.shape[1])
        for start in range(0, len(vectors), step):
            items = msgspec.json.encode([item(index) for index in range(start, min(start + step, len(vectors)))])
            yield (b"," if start else opening) + items[1:-1] + b"]}" * (start + step >= len(vectors))


class RerankRequest(EncoderRequest):
    input_field = "documents"

    query: str
    documents: str | Items[str]
    top_n: Annotated[Integer, Field(ge=0)] | None = None

    @property
    def _texts(self) -> list[str]:
        return [self.documents] if isinstance(self.documents, str) else self.documents

    def checked_inputs(self, model: EncoderReady) -> Sequence[Input]:
        self._check_count(len(self._texts))
        query = self._checked_text("query", self.query, model)
        return [(query, self._checked_text(f"documents[{index}]", one, model)) for index, one in enumerate(self._texts)]

    def response(self, encoded: Encoded, model: EncoderReady) -> Iterator[bytes]:
        scores = encoded.outputs[:, 0].tolist()
        best = sorted(range(len(scores)), key=lambda index: -scores[index])[: self.top_n or None]
        results = [
            {"index": index, "document": {"text": self._texts[index]}, "relevance_score": scores[index]}
            for index in best
        ]
        yield msgspec.json.encode(self._head("score", encoded) | {"results": results})
