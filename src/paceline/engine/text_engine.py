"""An engine and its output processor in one thread."""

from paceline.engine.engine import Engine
from paceline.engine.output_processor import OutputProcessor
from paceline.engine.outputs import RequestOutput
from paceline.engine.request import Request
from paceline.loader.tokenizer import Tokenizer


class TextEngine:
    """Has the engine's methods, but a step gives each request's text. It is not thread-safe: see SyncEngine."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        self._engine = engine
        self._requests: dict[int, Request] = {}
        self._output_processor = OutputProcessor(tokenizer)

    def add(self, request: Request) -> None:
        self._requests[request.request_id] = request
        self._output_processor.add(request.spec)
        self._engine.add(request)

    def remove(self, request: Request) -> None:
        self._requests.pop(request.request_id, None)
        self._output_processor.remove(request.request_id)
        self._engine.remove(request)

    def step(self) -> list[RequestOutput]:
        outputs = self._output_processor.process(self._engine.step())
        for output in outputs:
            if output.finish_reason or output.error:
                request = self._requests.pop(output.request_id)
                if output.has_met_stop_string:
                    self._engine.remove(request)
        return outputs
