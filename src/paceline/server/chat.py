"""The adapter for /v1/chat/completions."""

from dataclasses import dataclass

from paceline.chat.calls.json_calls import to_json
from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.chat.reply import Delta, Reply
from paceline.engine.outputs import RequestOutput
from paceline.server import protocol
from paceline.server.choices import ChoicesWriter
from paceline.server.errors import bad_request
from paceline.server.generation import (
    ServedModel,
    add_output,
    check_logprob_volume,
    choice_fields,
    constraint_of,
    create_logprob_formatter,
    must_be_streamed,
    sampling_params,
)
from paceline.server.logprobs import LogprobFormatter
from paceline.server.protocol import ChatRequest, Message, Tool, joined_text
from paceline.server.reply import Json, PreparedRequest


def prepare_chat(body: ChatRequest, model: ServedModel) -> PreparedRequest:
    """Validates a body, applies the chat template, compiles any grammar, and creates the engine's requests."""
    length_field = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
    if body.top_logprobs and not body.logprobs:
        raise bad_request("top_logprobs", "top_logprobs needs logprobs to be true")
    with model.refusing(prompt="messages", logprobs="top_logprobs", max_tokens=length_field):
        num_top_logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = sampling_params(body, max_tokens=getattr(body, length_field), logprobs=num_top_logprobs)
        model.check_capacity(params.n, "n")
        prompt, requests, reply_format = model.chat_format.prepare(chat_conversation(body), params)
    check_logprob_volume(requests)
    logprob_formatter = create_logprob_formatter(model.input_processor, requests[0].sampler.params)
    choice_writers = [_ChoiceWriter(body, logprob_formatter, Reply(reply_format)) for _ in requests]

    def write_prompt_fields(first_output: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprob_formatter.for_prompt(
                first_output.prompt_logprobs or [], body.prompt_logprobs
            )
        return fields

    writer = ChoicesWriter(
        body,
        requests,
        id_prefix="chatcmpl",
        object_name="chat.completion.chunk" if body.stream else "chat.completion",
        write_choice=lambda index, output: choice_writers[index].write(index, output),
        write_prompt_fields=write_prompt_fields,
    )
    return PreparedRequest(requests=requests, writer=writer, is_streamed=bool(body.stream))


def chat_conversation(body: protocol.ChatFields) -> Conversation:
    choice = body.tool_choice
    functions = [tool.function for tool in body.tools or () if choice != "none"]
    arguments = dict(body.chat_template_kwargs or {})
    if body.add_generation_prompt is not None:
        arguments["add_generation_prompt"] = body.add_generation_prompt
    return Conversation(
        turns=[_turn(message, index) for index, message in enumerate(body.messages)],
        functions=[Function(one.name, one.description, one.parameters, bool(one.strict)) for one in functions],
        requires_call=choice not in (None, "none", "auto"),
        required_name=choice.function.name if isinstance(choice, Tool) else None,
        allows_parallel_calls=body.parallel_tool_calls is not False,
        constraint=constraint_of(body) if isinstance(body, ChatRequest) else None,
        reasoning_effort=body.reasoning_effort,
        continues_last_turn=bool(body.continue_final_message),
        template_arguments=arguments,
    )


def message_fields(turn: Turn) -> Json:
    """The fields of a whole message that the reply has something for."""
    calls = [_call_fields(call.id, call.name, call.arguments) for call in turn.calls]
    # vLLM calls the thinking `reasoning`, and llama-server and DeepSeek `reasoning_content`.
    fields = {
        "content": turn.text,
        "reasoning": turn.reasoning,
        "reasoning_content": turn.reasoning,
        "tool_calls": calls,
    }
    return {name: value for name, value in fields.items() if value}


def _turn(message: Message, index: int) -> Turn:
    if message.content is None and message.role != "assistant":
        raise bad_request(f"messages[{index}].content", f"messages[{index}].content is missing")
    calls = []
    for call in message.tool_calls or ():
        arguments = call.function.arguments or {}
        calls.append(
            Call(call.id or "", call.function.name, arguments if isinstance(arguments, str) else to_json(arguments))
        )
    return Turn(
        role="system" if message.role == "developer" else message.role,
        text=joined_text(message.content),
        reasoning=message.reasoning or message.reasoning_content or "",
        calls=calls,
        call_id=message.tool_call_id,
        name=message.name,
    )


def _call_fields(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass
class _ChoiceWriter:
    """Formats the outputs of one choice as a whole message, or as the deltas of a stream."""

    body: ChatRequest
    logprob_formatter: LogprobFormatter
    reply: Reply
    num_calls: int = 0
    has_begun: bool = False

    def write(self, index: int, output: RequestOutput) -> Json | None:
        body, deltas = self.body, add_output(self.reply, output)
        if self.has_begun and not deltas and not must_be_streamed(body, output):
            return None
        choice = choice_fields(body, index, output)
        if output.finish_reason == "stop" and self.reply.has_calls:
            choice["finish_reason"] = "tool_calls"
        if body.logprobs:
            choice["logprobs"] = self.logprob_formatter.for_chat(output)
        if body.stream:
            choice["delta"] = ({} if self.has_begun else {"role": "assistant", "content": ""}) | self._delta(deltas)
        else:
            fields = message_fields(self.reply.turn)
            choice["message"] = {"role": "assistant", "content": None if fields else "", "refusal": None, **fields}
        self.has_begun = True
        return choice

    def _delta(self, deltas: list[Delta]) -> Json:
        fields: Json = {}
        calls: dict[int, Json] = {}
        for part, text, is_first in deltas:
            if part.kind != "call":
                for name in ["content"] if part.kind == "text" else ["reasoning", "reasoning_content"]:
                    fields[name] = fields.get(name, "") + text
                continue
            self.num_calls += is_first
            start = _call_fields(part.call_id, part.name, "") if is_first else {"function": {"arguments": ""}}
            calls.setdefault(self.num_calls, {"index": self.num_calls - 1, **start})["function"]["arguments"] += text
        return fields | ({"tool_calls": list(calls.values())} if calls else {})
