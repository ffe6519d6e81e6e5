"""Turns a conversation into the engine's requests, and into the format by which their text is parsed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.chat.calls import choose_call_format
from paceline.chat.conversation import Conversation, Function, Turn
from paceline.chat.reply import Reply
from paceline.chat.reply_parser import ReplyFormat
from paceline.chat.reply_rules import ReplyRules
from paceline.chat.template import ChatTemplate
from paceline.engine.input_processor import InputProcessor
from paceline.engine.request_spec import RequestSpec
from paceline.errors import ContextLengthError, OptionError
from paceline.loader.thinking import Thinking, ThinkingState, choose_thinking_format
from paceline.sampling.constraints import compile_rules
from paceline.sampling.params import SamplingParams
from paceline.sampling.schema import checked_schema


class PreparedChat(NamedTuple):
    prompt: list[int]
    specs: list[RequestSpec]
    reply_format: ReplyFormat


class ChatFormat:
    """Knows how one model is told about tools, and how it writes tool calls and thinking.

    The formats are inferred from the chat template, unless --tool-call-parser or --reasoning-parser names one.
    """

    def __init__(
        self, input_processor: InputProcessor, call_format: str = "auto", thinking_format: str = "auto"
    ) -> None:
        self._input_processor = input_processor
        tokenizer = input_processor.tokenizer
        self._calls = choose_call_format(call_format, tokenizer.chat_template)
        self._thinking = choose_thinking_format(thinking_format, tokenizer.chat_template)
        if self._calls.has_headers != bool(self._thinking and self._thinking.has_headers):
            raise OptionError(
                "--tool-call-parser openai and --reasoning-parser openai_gptoss are one format, Harmony, so neither "
                "goes with another parser; give both, or leave both to the chat template"
            )
        self._template = ChatTemplate(tokenizer, self._calls, self._thinking)
        special_tokens = {tokenizer.vocabulary[token] for token in tokenizer.special_token_ids}
        markers = [self._calls.opener, *(self._thinking or ())]
        self._has_special_markers = self._calls.has_headers or not special_tokens.isdisjoint(markers)

    def encode(self, conversation: Conversation) -> list[int]:
        """Returns the prompt's token ids."""
        limit = self._input_processor.max_model_len
        # Each takes a token or more. A template would take long to show that, since some have nested loops.
        if (num_pieces := sum(max(len(turn.calls), 1) for turn in conversation.turns)) > limit:
            message = f"the {num_pieces:,} messages and calls do not fit in the context of {limit:,} tokens; send fewer"
            raise ContextLengthError(message, "prompt")
        for function in conversation.functions:
            checked_schema("tools", function.parameters or {})
        arguments = self._template.effort_arguments(conversation.reasoning_effort)
        if conversation.continues_last_turn:
            arguments |= {"continue_final_message": True, "add_generation_prompt": False}
        arguments |= conversation.template_arguments
        return self._template.encode(conversation, arguments, limit)

    def prepare(self, conversation: Conversation, params: SamplingParams) -> PreparedChat:
        """`max_tokens` is cut to what the context and the KV cache have room for."""
        prompt = self.encode(conversation)
        mode = self._thinking_mode(conversation, prompt)
        functions = [one for one in conversation.functions if conversation.required_name in (None, one.name)]
        if conversation.requires_call and not functions:
            raise OptionError("tool_choice asks for a function that is not in tools", "tool_choice")
        allows_several = conversation.allows_parallel_calls and conversation.required_name is None
        is_forced = conversation.requires_call or conversation.constraint is not None
        if is_forced and conversation.continues_last_turn:
            raise OptionError("a grammar cannot begin in the middle of a message", "continue_final_message")

        is_strict = any(function.is_strict for function in functions)
        has_grammar = is_forced or (is_strict and not (conversation.continues_last_turn or params.ignore_eos))
        params = self.keeping_markers(params)
        if self._calls.has_headers and conversation.turns_thinking_off:  # Harmony has no switch for that.
            params = replace(params, thinking_token_budget=0)
        reply_format = ReplyFormat(
            calls=self._calls,
            functions={function.name: function for function in conversation.functions},
            max_calls=None if allows_several else 1,
            thinking=self._thinking,
            thinking_mode=mode,
            has_thinking_budget=params.thinking_token_budget not in (None, -1),
            continues_text=conversation.continues_last_turn,
            has_grammar=has_grammar,
            allows_text_before_calls=not is_forced,
        )
        grammar = None
        if has_grammar:
            rules = ReplyRules(reply_format, functions, None if conversation.requires_call else conversation.constraint)
            field = "tools" if functions or not conversation.constraint else conversation.constraint.field
            grammar = compile_rules(self._input_processor.byte_vocabulary, rules.start_rule, field)
        thinking = ThinkingState(self._thinking, mode) if self._thinking else None
        specs = self._input_processor.create_specs([prompt], params, grammar, cuts_max_tokens=True, thinking=thinking)
        return PreparedChat(prompt, specs, reply_format)

    def keeping_markers(self, params: SamplingParams) -> SamplingParams:
        """Markers that are special tokens must stay in the decoded text, or no parser could find a call in it."""
        return replace(params, skip_special_tokens=False) if self._has_special_markers else params

    def from_whole_output(self, turn: Turn, functions: Sequence[Function]) -> Turn:
        """Finds the thinking and the calls in a model's whole output, which would otherwise go back as mere text."""
        thinking, answer = "", turn.text
        if (markers := self._thinking) and not markers.has_headers and markers.closer in answer:
            if answer.lstrip().startswith(markers.opener):
                thinking, _, answer = answer.partition(markers.closer)
            elif self._input_processor.tokenizer.template_opens_thinking:
                thinking, _, answer = (markers.opener + answer).partition(markers.closer)
            thinking += markers.closer * bool(thinking)
        by_name = {function.name: function for function in functions}
        reply = Reply(ReplyFormat(calls=self._calls, functions=by_name, holds_calls=True))
        reply.add(answer, is_last=True)
        found = reply.turn
        return replace(turn, text=thinking + found.text, reasoning=turn.reasoning or found.reasoning, calls=found.calls)

    def _thinking_mode(self, conversation: Conversation, prompt: Sequence[int]) -> Thinking:
        if self._thinking is None:
            return Thinking.OFF
        if conversation.continues_last_turn and (text := conversation.turns[-1].text):
            if self._thinking.has_headers:  # The template has put the text in the answer's message.
                return Thinking.OFF
            state, _ = ThinkingState(self._thinking, Thinking.OPTIONAL).after(text)
            return Thinking.OPEN if state.mode is Thinking.OPEN else Thinking.OFF
        return self._input_processor.tokenizer.thinking_after(prompt, self._thinking).mode
