"""Prepares requests to /v1/chat/completions, and formats their choices."""

import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

from paceline.engine.input_processor import InputProcessor
from paceline.engine.outputs import RequestOutput
from paceline.sampling.params import SamplingParams
from paceline.server.chat_format import ChatFormat
from paceline.server.errors import bad_request
from paceline.server.generation import (
    check_logprob_volume,
    choice_fields,
    create_logprob_formatter,
    must_be_streamed,
    option_errors_as_400,
    sampling_params,
)
from paceline.server.logprobs import LogprobFormatter
from paceline.server.parsers import CallParser, ThinkingParser
from paceline.server.protocol import ChatRequest, Function, Tool
from paceline.server.reply import Json, PreparedRequest


def prepare_chat(
    body: ChatRequest,
    input_processor: InputProcessor,
    chat_format: ChatFormat,
    check_capacity: Callable[[int, str], None],
) -> PreparedRequest:
    """Validates a body, applies the chat template, compiles any grammar, and creates the engine's requests."""
    offered_functions = [] if body.tool_choice == "none" else [tool.function for tool in body.tools or ()]
    required_functions = _required_functions(body, offered_functions)
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    with option_errors_as_400({"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": length_field}):
        params = _chat_sampling_params(body, getattr(body, length_field))
        check_capacity(params.n, "n")
        prompt = chat_format.encode(body, offered_functions)
        if chat_format.has_special_markers:
            params = replace(params, skip_special_tokens=False)
        grammar = None
        if required_functions or params.json_schema is not None:
            if body.continue_final_message:
                raise bad_request("continue_final_message", "a grammar cannot begin in the middle of a message")
            if offered_functions and not required_functions:
                # The schema is compiled by itself first, so that its errors are not blamed on the tools.
                input_processor.grammar(params)
            lark = chat_format.grammar(
                prompt,
                functions=required_functions or offered_functions,
                schema=None if required_functions else params.json_schema,
                parallel_calls=body.parallel_tool_calls is not False and not isinstance(body.tool_choice, Tool),
            )
            grammar = input_processor.byte_vocabulary.compile(lark, "tools" if offered_functions else "response_format")
        requests = input_processor.create_requests(prompt, params, grammar)
    check_logprob_volume(requests)
    logprob_formatter = create_logprob_formatter(input_processor, params)
    choice_writers = [
        _ChoiceWriter(
            body, logprob_formatter, chat_format.thinking_parser(prompt), chat_format.call_parser(offered_functions)
        )
        for _ in requests
    ]

    def write_prompt_fields(first_output: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprob_formatter.for_prompt(
                first_output.prompt_logprobs or [], body.prompt_logprobs
            )
        return fields

    return PreparedRequest(
        body=body,
        requests=requests,
        id_prefix="chatcmpl",
        object_name="chat.completion.chunk" if body.stream else "chat.completion",
        write_choice=lambda index, output: choice_writers[index].write(index, output),
        write_prompt_fields=write_prompt_fields,
    )


def _chat_sampling_params(body: ChatRequest, max_tokens: int | None) -> SamplingParams:
    if body.top_logprobs and not body.logprobs:
        raise bad_request("top_logprobs", "top_logprobs needs logprobs to be true")
    num_top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
    return sampling_params(body, max_tokens=max_tokens, logprobs=num_top_logprobs)


def _required_functions(body: ChatRequest, offered_functions: list[Function]) -> list[Function]:
    """Returns the functions of which the model must call one. The list is empty if no call is required."""
    choice = body.tool_choice
    if choice in (None, "none", "auto"):
        return []
    allowed = [
        function
        for function in offered_functions
        if not isinstance(choice, Tool) or function.name == choice.function.name
    ]
    if not allowed:
        raise bad_request("tool_choice", "tool_choice asks for a function that is not in tools")
    return allowed


@dataclass
class _ChoiceWriter:
    """Formats the outputs of one choice as a whole message, or as the deltas of a stream."""

    body: ChatRequest
    logprob_formatter: LogprobFormatter
    thinking_parser: ThinkingParser | None
    call_parser: CallParser | None
    num_calls: int = 0
    has_begun: bool = False

    def write(self, index: int, output: RequestOutput) -> Json | None:
        """Returns the choice's JSON, or None if this output adds nothing to the stream."""
        body = self.body
        message_fields = self._parse(output)
        if self.has_begun and not message_fields and not must_be_streamed(body, output):
            return None
        choice = choice_fields(body, index, output)
        if self.num_calls and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if body.logprobs:
            choice["logprobs"] = self.logprob_formatter.for_chat(output)
        if body.stream:
            choice["delta"] = (
                message_fields if self.has_begun else {"role": "assistant", "content": "", **message_fields}
            )
        else:
            choice["message"] = {
                "role": "assistant",
                "content": None if message_fields else "",
                "refusal": None,
                **message_fields,
            }
        self.has_begun = True
        return choice

    def _parse(self, output: RequestOutput) -> Json:
        """Splits an output's text into the reasoning, the tool calls and the content of a message."""
        message_fields: Json = {}
        text = output.text
        if self.thinking_parser:
            thinking, text = self.thinking_parser.feed(text, final=output.is_last)
            if thinking:  # vLLM calls it `reasoning`, and llama-server and DeepSeek `reasoning_content`.
                message_fields |= {"reasoning": thinking, "reasoning_content": thinking}
        if self.call_parser:
            text, calls = self.call_parser.feed(text, final=output.is_last)
            if self.body.parallel_tool_calls is False:
                calls = calls[: 1 - self.num_calls]
            for call in calls:
                entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": asdict(call)}
                message_fields.setdefault("tool_calls", []).append(
                    {"index": self.num_calls, **entry} if self.body.stream else entry
                )
                self.num_calls += 1
        return message_fields | ({"content": text} if text else {})
