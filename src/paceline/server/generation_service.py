"""The handlers of a loaded model that generates text."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from paceline.errors import OptionError
from paceline.hosting.channel import AsyncChannel
from paceline.hosting.client import EngineClient
from paceline.hosting.messages import Failed, Reading, Ready
from paceline.server.chat import prepare_chat
from paceline.server.completions import prepare_completion
from paceline.server.dispatch import Dispatcher
from paceline.server.generation import ServedModel, ServedModels
from paceline.server.messages import MessagesRequest, count_tokens, prepare_message
from paceline.server.metrics import Metrics
from paceline.server.middleware import key_digest
from paceline.server.protocol import (
    AnyBody,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Sampled,
    TokenizeRequest,
)
from paceline.server.reply import GenerationResponse, Json, PreparedRequest
from paceline.server.responses import ResponsesRequest, prepare_response
from paceline.server.service import Front
from paceline.server.tokenizing import detokenize, tokenize

_Result = TypeVar("_Result")

logger = logging.getLogger("paceline")


class GenerationService:
    def __init__(self, channel: AsyncChannel, ready: Ready, front: Front, metrics: Metrics) -> None:
        input_processor, options = ready.input_processor, front.options
        self.max_model_len = input_processor.context_length
        self.draft_address = ready.draft_address
        self.engine = EngineClient(channel)
        self.dispatcher = Dispatcher(self.engine, input_processor.tokenizer, metrics, options.max_num_queued_reqs)
        self._description = ready.description
        self._front = front
        self._metrics = metrics
        parsers = options.tool_call_parser, options.reasoning_parser
        self._models = ServedModels(input_processor, self.dispatcher.check_capacity, *parsers)
        self.engine.listen(self.dispatcher)

    @property
    def handlers(self) -> Mapping[str, Callable[[Request], Awaitable[Response]]]:
        return {
            "/v1/completions": partial(self._generate, CompletionRequest, prepare_completion),
            "/v1/chat/completions": partial(self._generate, ChatRequest, prepare_chat),
            "/v1/responses": self._create_response,
            "/v1/messages": partial(self._generate, MessagesRequest, prepare_message),
            "/v1/messages/count_tokens": partial(self._answer, MessagesRequest, count_tokens),
            "/tokenize": partial(self._answer, TokenizeRequest, tokenize),
            "/detokenize": partial(self._answer, DetokenizeRequest, detokenize),
        }

    def warm_up(self) -> None:
        """Does now what the first request for structured output or logprobs would wait for."""
        try:
            self._models.base.input_processor.byte_vocabulary.warm_up()
        except OptionError as error:
            logger.warning("structured output and logprobs will be refused: %s", error)

    async def readings(self) -> list[Reading]:
        return list((await self.engine.stats()).readings)

    async def page_state(self, name: str) -> Json:
        stats, progress = await self.engine.stats(), self._metrics.progress
        model = self._models.adapters.get(name) or self._models.base.input_processor
        return {
            "generates": True,
            "engine": self._description,
            "has_chat_template": bool(model.tokenizer.chat_template),
            "seconds": time.monotonic(),
            "tokens": progress.generation_tokens,
            "drafts": progress.drafts,
            "accepted": progress.accepted_tokens,
            "kv_usage": stats.kv_usage,
            "speedup": stats.speedup,
            "drafters": stats.drafters,
            "rounds": stats.rounds,
        }

    async def wait_for_failure(self) -> Failed:
        return await self.engine.wait_for_failure()

    def fail_all(self, reason: str) -> None:
        self.dispatcher.fail_all(reason)

    async def _create_response(self, http_request: Request) -> Response:
        prepare = partial(prepare_response, store=self._front.responses, owner=key_digest(http_request.scope))
        return await self._generate(ResponsesRequest, prepare, http_request)

    async def _answer(
        self, body_type: type[AnyBody], answer: Callable[[AnyBody, ServedModel], Json], http_request: Request
    ) -> Response:
        return await self._prepare(http_request, body_type, lambda *given: JSONResponse(answer(*given)))

    async def _generate(
        self,
        body_type: type[AnyBody],
        prepare: Callable[[AnyBody, ServedModel], PreparedRequest],
        http_request: Request,
    ) -> Response:
        prepared = await self._prepare(http_request, body_type, prepare)
        return GenerationResponse(prepared, self.dispatcher, http_request.state.arrival_time)

    async def _prepare(
        self, http_request: Request, body_type: type[AnyBody], handle: Callable[[AnyBody, ServedModel], _Result]
    ) -> _Result:
        def handle_with_its_model(body: AnyBody) -> _Result:
            if isinstance(body, Sampled):
                body.keep_apart(key_digest(http_request.scope))
            return handle(body, self._models.named(body.model if body.model in self._models.adapters else None))

        return await self._front.prepare(http_request, body_type, handle_with_its_model)
