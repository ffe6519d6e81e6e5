"""The Python API."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from numbers import Integral
from typing import Any, Self, cast

from paceline.build import Runtime, build
from paceline.config import EngineOptions
from paceline.engine.outputs import RequestOutput
from paceline.engine.results import Piece, Result, make_piece
from paceline.errors import OptionError, PacelineError
from paceline.loader.tokenizer import Message
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import refuse
from paceline.utils.progress import Reporter

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Threads may share one; their requests are batched together.

    `options` are the engine options of the command line, such as `quantization="int8"` or `draft="none"`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            refuse("model", model, "a Hugging Face name or a folder")
        checked = EngineOptions.from_keywords(options)
        if checked.tensor_parallel_size > 1:
            from paceline.distributed.worker import run_if_worker

            run_if_worker(checked.tensor_parallel_size)
        self._reporter = Reporter(checked.quiet)
        self._loaded: Runtime | None = build(os.fspath(model), checked)

    def generate(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> list[Result]:
        """Continues one prompt or several, each given as text or as token ids. One result for each, in order."""
        if not isinstance(prompts, str | list | tuple):
            refuse("prompts", prompts, "text, token ids, or a list of either")
        batch = [prompts] if isinstance(prompts, str) or _starts_with(prompts, Integral) else prompts
        each = sampling_params if isinstance(sampling_params, list | tuple) else [sampling_params] * len(batch)
        if len(each) != len(batch):
            raise OptionError(f"there are {len(batch)} prompts but {len(each)} sampling_params; give one, or one each")
        runtime = self._runtime
        requests = [
            runtime.input_processor.create_requests(_prompt(one), _params(params))
            for one, params in zip(batch, each, strict=True)
        ]
        reporter = self._reporter if len(requests) > 1 else Reporter(quiet=True)
        with reporter.task("Generating", len(requests)) as advance:
            return runtime.sync_engine.results(requests, lambda: advance(1))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        """Answers one conversation or several, through the model's chat template. One result for each."""
        conversations = cast(
            Sequence[Sequence[Message]], messages if _starts_with(messages, list | tuple) else [messages]
        )
        input_processor = self._runtime.input_processor
        return self.generate(
            [input_processor.encode_chat(one, chat_template_kwargs) for one in conversations], sampling_params
        )

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields the answer to a prompt or a conversation as it is made. Closing the generator ends the request."""
        runtime, params = self._runtime, _params(sampling_params)
        if params.n != 1:
            refuse("n", params.n, "1 when streaming")
        if _starts_with(prompt, Mapping):
            prompt = runtime.input_processor.encode_chat(cast(Sequence[Message], prompt), chat_template_kwargs)
        return _pieces(runtime.sync_engine.run(runtime.input_processor.create_requests(_prompt(prompt), params)))

    def close(self) -> None:
        """Lets go of the weights, the KV cache, the threads and any other ranks."""
        if self._loaded:
            self._loaded.close()
        self._loaded = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _runtime(self) -> Runtime:
        if self._loaded is None:
            raise PacelineError("this LLM is closed; make a new one")
        return self._loaded


def _pieces(updates: Generator[RequestOutput, None, None]) -> Generator[Piece, None, None]:
    with closing(updates):
        for update in updates:
            if update.error:
                raise PacelineError(update.error)
            yield make_piece(update)


def _starts_with(items: object, kind: Any) -> bool:
    return isinstance(items, list | tuple) and len(items) > 0 and isinstance(items[0], kind)


def _prompt(prompt: object) -> Prompt:
    if not isinstance(prompt, str | list | tuple):
        refuse("prompt", prompt, "text or a list of token ids")
    return prompt


def _params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        refuse("sampling_params", params, "a SamplingParams")
    return params or SamplingParams()
