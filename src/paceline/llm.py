"""The Python API."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any, Self, cast

from paceline.build import Runtime, build
from paceline.chat.chat_format import ChatFormat
from paceline.chat.openai_form import encode_with_tools
from paceline.config import EngineOptions
from paceline.engine.outputs import RequestOutput
from paceline.engine.results import Piece, Result, make_piece
from paceline.errors import OptionError, PacelineError
from paceline.loader.tokenizer import Message
from paceline.sampling.params import SamplingParams
from paceline.utils.checks import refuse
from paceline.utils.foreign_names import refusing_foreign
from paceline.utils.progress import Reporter

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model for offline inference. Threads may share one, and their requests are batched together.

    `options` are the engine options of the command line, such as `quantization="int8"` or `draft="none"`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if not isinstance(model, str | os.PathLike):
            refuse("model", model, "a Hugging Face name or a folder")
        engine_options = EngineOptions.from_keywords(options)
        if engine_options.tensor_parallel_size > 1:
            from paceline.worker.run import run_if_worker

            run_if_worker(engine_options.tensor_parallel_size)
        self._reporter = Reporter(engine_options.quiet)
        self._chat_formats: dict[str | None, ChatFormat] = {}  # by adapter
        self._loaded: Runtime | None = build(os.fspath(model), engine_options)

    @refusing_foreign("argument")
    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[Result]:
        """Continues one prompt or a list of prompts, and returns a result for each, in order.

        A prompt is text or token ids, and no chat template is applied. `sampling_params` is one object for all the
        prompts, or a list with one for each. `use_tqdm` is vLLM's name for showing a progress bar.
        """
        if not isinstance(prompts, str | list | tuple):
            refuse("prompts", prompts, "text, token ids, or a list of either")
        batch = [prompts] if isinstance(prompts, str) or _starts_with(prompts, Integral) else prompts
        params_per_prompt = _one_for_each(sampling_params, len(batch))
        runtime = self._runtime
        requests = [
            runtime.input_processor.create_requests(_checked_prompt(prompt), _checked_params(params))
            for prompt, params in zip(batch, params_per_prompt, strict=True)
        ]
        reporter = self._reporter if len(requests) > 1 and use_tqdm else Reporter(quiet=True)
        with reporter.task("Generating", len(requests)) as advance:
            results = runtime.sync_engine.results(requests, lambda: advance(1))
        return [
            replace(result, prompt=prompt) if isinstance(prompt, str) else result
            for result, prompt in zip(results, batch, strict=True)
        ]

    @refusing_foreign("argument")
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        use_tqdm: bool = True,
    ) -> list[Result]:
        """Applies the chat template to one conversation or a list of them, and returns a result for each, in order.

        `tools` are in OpenAI's form. As in vLLM, a call comes back as the text that the model wrote.
        """
        conversations = cast(
            Sequence[Sequence[Message]], messages if _starts_with(messages, list | tuple) else [messages]
        )
        input_processor = self._runtime.input_processor
        all_params = list(map(_checked_params, _one_for_each(sampling_params, len(conversations))))
        prompts = []
        for index, (conversation, params) in enumerate(zip(conversations, all_params, strict=True)):
            if tools:
                chat_format = self._chat_format(params.lora)
                prompts.append(encode_with_tools(chat_format, tools, conversation, chat_template_kwargs))
                all_params[index] = chat_format.keeping_markers(params)
            else:
                prompts.append(input_processor.for_adapter(params.lora).encode_chat(conversation, chat_template_kwargs))
        return [
            replace(result, prompt=input_processor.tokenizer.decode(result.prompt_token_ids, skip_special_tokens=False))
            for result in self.generate(prompts, all_params, use_tqdm=use_tqdm)
        ]

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer, as an object of transformers. Do not change it."""
        return self._runtime.input_processor.tokenizer.transformers_tokenizer

    def stream(
        self,
        prompt: Prompt | Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[Piece, None, None]:
        """Yields the response to a prompt or a conversation as it is generated.

        Closing the generator aborts the request.
        """
        runtime = self._runtime
        params = _checked_params(sampling_params)
        if params.n != 1:
            refuse("n", params.n, "1 when streaming")
        if _starts_with(prompt, Mapping):
            input_processor = runtime.input_processor.for_adapter(params.lora)
            prompt = input_processor.encode_chat(cast(Sequence[Message], prompt), chat_template_kwargs)
        return _stream_pieces(
            runtime.sync_engine.run(runtime.input_processor.create_requests(_checked_prompt(prompt), params))
        )

    def close(self) -> None:
        """Releases the weights, the KV cache, the threads and any tensor-parallel workers."""
        if self._loaded:
            self._loaded.close()
        self._loaded = None
        self._chat_formats.clear()  # they refer to the KV cache

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chat_format(self, lora: str | None) -> ChatFormat:
        """It is made on first use and kept, since it renders the chat template many times to learn its formats."""
        if lora not in self._chat_formats:
            self._chat_formats[lora] = ChatFormat(self._runtime.input_processor.for_adapter(lora))
        return self._chat_formats[lora]

    @property
    def _runtime(self) -> Runtime:
        if self._loaded is None:
            raise PacelineError("this LLM is closed; make a new one")
        return self._loaded


def _stream_pieces(outputs: Generator[RequestOutput, None, None]) -> Generator[Piece, None, None]:
    with closing(outputs):
        for output in outputs:
            if output.error:
                raise PacelineError(output.error)
            yield make_piece(output)


def _starts_with(items: object, item_type: Any) -> bool:
    """Whether `items` is a list or tuple whose first item has this type. That tells one input from a batch."""
    return isinstance(items, list | tuple) and len(items) > 0 and isinstance(items[0], item_type)


def _checked_prompt(prompt: object) -> Prompt:
    if not isinstance(prompt, str | list | tuple):
        refuse("prompt", prompt, "text or a list of token ids")
    return prompt


def _one_for_each(params: object, num_prompts: int) -> Sequence[object]:
    listed = params if isinstance(params, list | tuple) else [params] * num_prompts
    if len(listed) != num_prompts:
        raise OptionError(f"there are {num_prompts} prompts but {len(listed)} sampling_params; give one, or one each")
    return listed


def _checked_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        refuse("sampling_params", params, "a SamplingParams")
    return params or SamplingParams()
