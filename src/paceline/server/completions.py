"""/v1/completions"""

from collections.abc import Callable
from typing import cast

from paceline.engine.input_processor import InputProcessor
from paceline.engine.outputs import RequestOutput
from paceline.sampling.logprobs import TokenLogprob
from paceline.sampling.params import SamplingParams
from paceline.server.errors import bad_request
from paceline.server.generation import (
    check_logprob_volume,
    choice_fields,
    has_news,
    logprob_writer,
    refusing,
    sampling_params,
)
from paceline.server.logprobs import Offsets
from paceline.server.protocol import CompletionRequest
from paceline.server.reply import Json, Prepared


def prepare_completion(
    body: CompletionRequest, input_processor: InputProcessor, check_room: Callable[[int, str], None]
) -> Prepared:
    if not body.prompt:
        raise bad_request("prompt", "the prompt is empty; give some text or token ids")
    is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    prompts = cast(list[str | list[int]], [body.prompt] if is_single else body.prompt)
    scored = [count for count in (body.prompt_logprobs, body.logprobs if body.echo else None) if count is not None]
    with refusing({}):
        SamplingParams(
            logprobs=body.logprobs, prompt_logprobs=body.prompt_logprobs
        )  # so that errors name the right one
        params = sampling_params(body, logprobs=body.logprobs, prompt_logprobs=max(scored, default=None))
        check_room(len(prompts) * params.n, "n" if is_single else "prompt")
        grammar = input_processor.grammar(params)
        sequences, choices = [], []
        for prompt in prompts:
            tokens = _encode(prompt, input_processor, add_special_tokens=body.add_special_tokens is not False)
            sequences += input_processor.create_requests(tokens, params, grammar)
            echoed = _prompt_text(prompt, input_processor, params) if body.echo else ""
            choices += [_Choice(body, input_processor, params, tokens, echoed) for _ in range(params.n)]
    check_logprob_volume(sequences)
    return Prepared(body, sequences, "cmpl", "text_completion", lambda index, news: choices[index].write(index, news))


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


class _Choice:
    def __init__(
        self,
        body: CompletionRequest,
        input_processor: InputProcessor,
        params: SamplingParams,
        prompt: list[int],
        echoed: str,
    ) -> None:
        self._body = body
        self._logprobs = logprob_writer(input_processor, params)
        self._prompt = prompt
        self._echoed = echoed
        self._offsets = Offsets(len(echoed))
        self._begun = False

    def write(self, index: int, update: RequestOutput) -> Json | None:
        body, is_first = self._body, not self._begun
        if not (is_first or update.text or has_news(body, update)):
            return None
        self._begun = True
        choice = choice_fields(body, index, update) | {"text": (self._echoed if is_first else "") + update.text}
        if body.logprobs is not None:
            choice["logprobs"] = self._write_logprobs(update, body.logprobs, echo=is_first and bool(body.echo))
        if is_first and body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(update.prompt_logprobs or [], body.prompt_logprobs)
        if is_first and body.return_token_ids:
            choice["prompt_token_ids"] = self._prompt
        return choice

    def _write_logprobs(self, update: RequestOutput, alternatives: int, *, echo: bool) -> Json:
        tokens = update.token_ids
        scores: list[TokenLogprob | None] = list(update.logprobs or ())
        offsets = [self._offsets.advance(piece) for piece in self._logprobs.text_bytes(update)]
        if echo:
            tokens = self._prompt + tokens
            scores = [None, *(update.prompt_logprobs or ()), *scores]
            offsets = self._logprobs.prompt_offsets(self._prompt, self._echoed) + offsets
        return self._logprobs.for_completion(tokens, scores, offsets, alternatives)
