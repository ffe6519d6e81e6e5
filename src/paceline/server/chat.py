"""The adapter for /v1/chat/completions."""

from dataclasses import dataclass

from paceline.chat.calls.json_calls import to_json
from paceline.chat.conversation import Call, Conversation, Function, Turn
from paceline.chat.reply import Delta, Reply
from paceline.engine.outputs import RequestOutput
from paceline.server import protocol
from paceline.server.choices import ChoicesWriter
from paceline.server.client_tools import custom_arguments, custom_function, custom_input
from paceline.server.content import joined_text, refuse_media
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
from paceline.server.protocol import ChatCustomTool, ChatRequest, CustomToolCall, Message, Tool, ToolCall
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
        prompt, specs, reply_format = model.chat_format.prepare(chat_conversation(body), params)
    check_logprob_volume(specs)
    logprob_formatter = create_logprob_formatter(model.input_processor, specs[0].params)
    custom_names = _custom_names(body)
    choice_writers = [_ChoiceWriter(body, logprob_formatter, Reply(reply_format), custom_names) for _ in specs]

    def write_prompt_fields(first_output: RequestOutput) -> Json:
        fields: Json = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        if body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprob_formatter.for_prompt(
                first_output.prompt_logprobs or [], body.prompt_logprobs
            )
        return fields

    writer = ChoicesWriter(
        body,
        specs,
        id_prefix="chatcmpl",
        object_name="chat.completion.chunk" if body.stream else "chat.completion",
        write_choice=lambda index, output: choice_writers[index].write(index, output),
        write_prompt_fields=write_prompt_fields,
    )
    return PreparedRequest(specs=specs, writer=writer, is_streamed=bool(body.stream))


def chat_conversation(body: protocol.ChatFields) -> Conversation:
    choice = body.tool_choice
    last_user = max((index for index, message in enumerate(body.messages) if message.role == "user"), default=None)
    for index, message in enumerate(body.messages):
        if index == last_user or message.role in ("system", "developer"):
            refuse_media(message.content, f"messages[{index}].content")
    arguments = dict(body.chat_template_kwargs or {})
    if body.add_generation_prompt is not None:
        arguments["add_generation_prompt"] = body.add_generation_prompt
    return Conversation(
        turns=[_turn(message, index) for index, message in enumerate(body.messages)],
        functions=[_function(tool) for tool in body.tools or () if choice != "none"],
        requires_call=choice not in (None, "none", "auto"),
        required_name=None if isinstance(choice, str | None) else _function(choice).name,
        allows_parallel_calls=body.parallel_tool_calls is not False,
        constraint=constraint_of(body) if isinstance(body, ChatRequest) else None,
        reasoning_effort=body.reasoning_effort,
        continues_last_turn=bool(body.continue_final_message),
        template_arguments=arguments,
    )


def message_fields(turn: Turn, body: protocol.ChatFields) -> Json:
    """The fields of a whole message that the reply has something for."""
    custom_names = _custom_names(body)
    calls = [(_custom_call_fields if call.name in custom_names else _call_fields)(*call) for call in turn.calls]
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
    return Turn(
        role="system" if message.role == "developer" else message.role,
        text=joined_text(message.content),
        reasoning=message.reasoning or message.reasoning_content or "",
        calls=list(map(_call, message.tool_calls or ())),
        call_id=message.tool_call_id,
        name=message.name,
    )


def _function(tool: Tool | ChatCustomTool) -> Function:
    if isinstance(tool, Tool):
        return Function(
            tool.function.name, tool.function.description, tool.function.parameters, bool(tool.function.strict)
        )
    grammar = tool.custom.format and tool.custom.format.grammar
    return custom_function(tool.custom.name, tool.custom.description, (grammar or {}).get("definition"))


def _call(call: ToolCall | CustomToolCall) -> Call:
    if isinstance(call, CustomToolCall):
        return Call(call.id or "", call.custom.name, custom_arguments(call.custom.input))
    arguments = call.function.arguments or {}
    return Call(call.id or "", call.function.name, arguments if isinstance(arguments, str) else to_json(arguments))


def _custom_names(body: protocol.ChatFields) -> set[str]:
    return {tool.custom.name for tool in body.tools or () if isinstance(tool, ChatCustomTool)}


def _custom_call_fields(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}


def _call_fields(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


@dataclass
class _ChoiceWriter:
    """Formats the outputs of one choice as a whole message, or as the deltas of a stream."""

    body: ChatRequest
    logprob_formatter: LogprobFormatter
    reply: Reply
    custom_names: set[str]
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
            start = {} if self.has_begun else {"role": "assistant", "content": ""}
            choice["delta"] = start | self._delta(deltas, is_last=bool(output.finish_reason))
        else:
            fields = message_fields(self.reply.turn, body)
            choice["message"] = {"role": "assistant", "content": None if fields else "", "refusal": None, **fields}
        self.has_begun = True
        return choice

    def _delta(self, deltas: list[Delta], *, is_last: bool) -> Json:
        fields: Json = {}
        calls: dict[int, Json] = {}
        for part, text, is_first in deltas:
            if part.kind != "call":
                for name in ["content"] if part.kind == "text" else ["reasoning", "reasoning_content"]:
                    fields[name] = fields.get(name, "") + text
                continue
            if part.name in self.custom_names:
                continue
            self.num_calls += is_first
            start = _call_fields(part.call_id, part.name, "") if is_first else {"function": {"arguments": ""}}
            calls.setdefault(self.num_calls, {"index": self.num_calls - 1, **start})["function"]["arguments"] += text
        # A custom tool's input is known only once its arguments are whole, so these calls come at the end.
        for call in self.reply.turn.calls if is_last else ():
            if call.name in self.custom_names:
                self.num_calls += 1
                calls[self.num_calls] = {"index": self.num_calls - 1, **_custom_call_fields(*call)}
        return fields | ({"tool_calls": list(calls.values())} if calls else {})
