"""/v1/chat/completions"""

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
    has_news,
    logprob_writer,
    refusing,
    sampling_params,
)
from paceline.server.logprobs import LogprobWriter
from paceline.server.parsers import CallParser, ThinkingParser
from paceline.server.protocol import ChatRequest, Function, Tool
from paceline.server.reply import Json, Prepared


def prepare_chat(
    body: ChatRequest, input_processor: InputProcessor, chat_format: ChatFormat, check_room: Callable[[int, str], None]
) -> Prepared:
    offered = [] if body.tool_choice == "none" else [tool.function for tool in body.tools or ()]
    required = _required_functions(body, offered)
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    with refusing({"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": length_field}):
        params = _params(body, getattr(body, length_field))
        check_room(params.n, "n")
        prompt = chat_format.encode(body, offered)
        if chat_format.has_special_markers:
            params = replace(params, skip_special_tokens=False)
        grammar = None
        if required or params.json_schema is not None:
            if body.continue_final_message:
                raise bad_request("continue_final_message", "a grammar cannot begin in the middle of a message")
            if offered and not required:
                input_processor.grammar(params)  # alone first, so that its faults are not blamed on the tools
            several = body.parallel_tool_calls is not False and not isinstance(body.tool_choice, Tool)
            lark = chat_format.grammar(
                prompt, required or offered, None if required else params.json_schema, several=several
            )
            grammar = input_processor.byte_vocabulary.compile(lark, "tools" if offered else "response_format")
        sequences = input_processor.create_requests(prompt, params, grammar)
    check_logprob_volume(sequences)
    logprobs = logprob_writer(input_processor, params)
    choices = [
        _Choice(body, logprobs, chat_format.thinking_parser(prompt), chat_format.call_parser(offered))
        for _ in sequences
    ]

    def write_prompt(first: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(first.prompt_logprobs or [], body.prompt_logprobs)
        return fields

    name = "chat.completion.chunk" if body.stream else "chat.completion"
    return Prepared(body, sequences, "chatcmpl", name, lambda at, news: choices[at].write(at, news), write_prompt)


def _params(body: ChatRequest, max_tokens: int | None) -> SamplingParams:
    if body.top_logprobs and not body.logprobs:
        raise bad_request("top_logprobs", "top_logprobs needs logprobs to be true")
    return sampling_params(body, max_tokens=max_tokens, logprobs=body.top_logprobs or 0 if body.logprobs else None)


def _required_functions(body: ChatRequest, offered: list[Function]) -> list[Function]:
    """Those of which the answer must call one; empty if it need not."""
    choice = body.tool_choice
    if choice in (None, "none", "auto"):
        return []
    allowed = [one for one in offered if not isinstance(choice, Tool) or one.name == choice.function.name]
    if not allowed:
        raise bad_request("tool_choice", "tool_choice asks for a function that is not in tools")
    return allowed


@dataclass
class _Choice:
    body: ChatRequest
    logprobs: LogprobWriter
    thinking_parser: ThinkingParser | None
    call_parser: CallParser | None
    calls: int = 0
    begun: bool = False

    def write(self, index: int, update: RequestOutput) -> Json | None:
        body, parts = self.body, self._parse(update)
        if self.begun and not parts and not has_news(body, update):
            return None
        choice = choice_fields(body, index, update)
        if self.calls and update.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if body.logprobs:
            choice["logprobs"] = self.logprobs.for_chat(update)
        if body.stream:
            choice["delta"] = parts if self.begun else {"role": "assistant", "content": "", **parts}
        else:
            choice["message"] = {"role": "assistant", "content": None if parts else "", "refusal": None, **parts}
        self.begun = True
        return choice

    def _parse(self, update: RequestOutput) -> Json:
        parts: Json = {}
        text, final = update.text, update.is_last
        if self.thinking_parser:
            thinking, text = self.thinking_parser.feed(text, final=final)
            if thinking:  # vLLM's name, and that of llama-server and DeepSeek
                parts |= {"reasoning": thinking, "reasoning_content": thinking}
        if self.call_parser:
            text, calls = self.call_parser.feed(text, final=final)
            for call in calls[: 1 - self.calls] if self.body.parallel_tool_calls is False else calls:
                entry = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": asdict(call)}
                parts.setdefault("tool_calls", []).append({"index": self.calls, **entry} if self.body.stream else entry)
                self.calls += 1
        return parts | ({"content": text} if text else {})
