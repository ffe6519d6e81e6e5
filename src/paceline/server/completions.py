"""Prepares requests to /v1/completions, and formats their choices."""

from typing import cast

from paceline.engine.input_processor import InputProcessor
from paceline.engine.outputs import RequestOutput
from paceline.sampling.constraints import compile_constraint
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.params import SamplingParams
from paceline.server.choices import ChoicesWriter
from paceline.server.errors import bad_request
from paceline.server.generation import (
    ServedModel,
    check_logprob_volume,
    choice_fields,
    constraint_of,
    create_logprob_formatter,
    must_be_streamed,
    sampling_params,
)
from paceline.server.infill import Infill
from paceline.server.logprobs import TextOffsets
from paceline.server.protocol import CompletionRequest
from paceline.server.reply import Json, PreparedRequest


def prepare_completion(body: CompletionRequest, model: ServedModel) -> PreparedRequest:
    """Validates a body, tokenizes its prompts, and creates `n` engine requests for each of them."""
    if body.prompt == [] or not (body.prompt or body.suffix):
        raise bad_request("prompt", "the prompt is empty; give some text or token ids")
    if body.echo and body.suffix:
        raise bad_request("echo", "echo cannot go with suffix, since the model's prompt is then no text to continue")
    is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts = cast(list[str | list[int]], [body.prompt] if is_single else body.prompt)
    prompt_logprob_counts = [
        count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None
    ]
    input_processor, constraint = model.input_processor, constraint_of(body)
    with model.refusing():
        # The two fields are validated before they are merged, so that an error names the one that is wrong.
        SamplingParams(logprobs=body.logprobs, prompt_logprobs=body.prompt_logprobs)
        params = sampling_params(body, logprobs=body.logprobs, prompt_logprobs=max(prompt_logprob_counts, default=None))
        model.check_capacity(len(prompts) * params.n, "n" if is_single else "prompt")
        grammar = constraint and compile_constraint(input_processor.byte_vocabulary, constraint)
        adds_special_tokens = body.add_special_tokens is not False
        if body.suffix:
            infill = Infill(input_processor, body.suffix)
            encoded = infill.encode(prompts, add_special_tokens=adds_special_tokens)
            params = infill.with_end_tokens(params)
        else:
            encoded = [_encode(prompt, input_processor, add_special_tokens=adds_special_tokens) for prompt in prompts]
        specs = input_processor.create_specs(encoded, params, grammar or None, cuts_max_tokens=True)
        choice_writers = []
        for prompt, tokens in zip(prompts, encoded, strict=True):
            echo_text = _prompt_text(prompt, input_processor, params) if body.echo else ""
            choice_writers += [
                _ChoiceWriter(body, input_processor, params, prompt=tokens, echo_text=echo_text)
                for _ in range(params.n)
            ]
    check_logprob_volume(specs)
    writer = ChoicesWriter(
        body,
        specs,
        id_prefix="cmpl",
        object_name="text_completion",
        write_choice=lambda index, output: choice_writers[index].write(index, output),
    )
    return PreparedRequest(specs=specs, writer=writer, is_streamed=bool(body.stream))


def _encode(prompt: str | list[int], input_processor: InputProcessor, *, add_special_tokens: bool) -> list[int]:
    if isinstance(prompt, list):
        return prompt
    return input_processor.tokenizer.encode(
        prompt, add_special_tokens=add_special_tokens, limit=input_processor.max_model_len
    )


def _prompt_text(prompt: str | list[int], input_processor: InputProcessor, params: SamplingParams) -> str:
    if isinstance(prompt, str):
        return prompt
    return input_processor.tokenizer.decode(prompt, skip_special_tokens=params.skip_special_tokens)


class _ChoiceWriter:
    """Formats the outputs of one choice. Whatever concerns the prompt is sent with the first output."""

    def __init__(
        self,
        body: CompletionRequest,
        input_processor: InputProcessor,
        params: SamplingParams,
        prompt: list[int],
        echo_text: str,
    ) -> None:
        self._body = body
        self._logprob_formatter = create_logprob_formatter(input_processor, params)
        self._prompt = prompt
        self._echo_text = echo_text
        self._offsets = TextOffsets(len(echo_text))
        self._has_begun = False

    def write(self, index: int, output: RequestOutput) -> Json | None:
        """Returns the choice's JSON, or None if this output adds nothing to the stream."""
        body = self._body
        is_first = not self._has_begun
        if not (is_first or output.text or must_be_streamed(body, output)):
            return None
        self._has_begun = True
        choice = choice_fields(body, index, output) | {"text": (self._echo_text if is_first else "") + output.text}
        if body.logprobs is not None:
            choice["logprobs"] = self._write_logprobs(output, body.logprobs, echo=is_first and bool(body.echo))
        if is_first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprob_formatter.for_prompt(
                output.prompt_logprobs or [], body.prompt_logprobs
            )
        if is_first and body.return_token_ids:
            choice["prompt_token_ids"] = self._prompt
        return choice

    def _write_logprobs(self, output: RequestOutput, num_top_logprobs: int, *, echo: bool) -> Json:
        tokens = output.token_ids
        logprobs: list[TokenLogprob | None] = list(output.logprobs or ())
        offsets = [self._offsets.advance(piece) for piece in self._logprob_formatter.text_bytes(output)]
        if echo:
            tokens = self._prompt + tokens
            logprobs = [None, *(output.prompt_logprobs or ()), *logprobs]
            offsets = self._logprob_formatter.prompt_offsets(self._prompt, self._echo_text) + offsets
        return self._logprob_formatter.for_completion(tokens, logprobs, offsets, num_top_logprobs)
