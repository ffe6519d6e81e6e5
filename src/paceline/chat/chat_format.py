"""Turns a conversation into the engine's requests, and into the format by which their text is parsed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from paceline.chat.calls import choose_call_format
from paceline.chat.calls.json_calls import json_call_rule, to_json
from paceline.chat.conversation import Conversation, Function, Turn
from paceline.chat.reply import Reply
from paceline.chat.reply_parser import ReplyFormat
from paceline.chat.template import ChatTemplate
from paceline.engine.input_processor import InputProcessor
from paceline.engine.request_spec import RequestSpec
from paceline.errors import ContextLengthError, OptionError
from paceline.loader.thinking import Thinking, ThinkingState, choose_thinking_format
from paceline.sampling.constraints import Rules, compile_rules
from paceline.sampling.params import SamplingParams
from paceline.sampling.schema import checked_schema

_ANY_TEXT = "/(?s:.+)/"
_NOT_JSON = r"[^{\s](?s:.*)"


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
        self._template = ChatTemplate(tokenizer, self._calls, self._thinking)
        special_tokens = {tokenizer.vocabulary[token] for token in tokenizer.special_token_ids}
        self._has_special_markers = not special_tokens.isdisjoint([self._calls.opener, *(self._thinking or ())])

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

        def start_rule(rules: Rules) -> str:
            options = []
            if functions:
                options.append((self._calls_rule if is_forced else self._free_rule)(rules, functions, allows_several))
            if conversation.constraint and not conversation.requires_call:
                options.append(rules.of(conversation.constraint))
            return f"{self._thinking_rule(rules, mode)} ({' | '.join(options)})"

        grammar = None
        is_strict = any(function.is_strict for function in functions)
        if is_forced or (is_strict and not (conversation.continues_last_turn or params.ignore_eos)):
            field = "tools" if functions or not conversation.constraint else conversation.constraint.field
            grammar = compile_rules(self._input_processor.byte_vocabulary, start_rule, field)
        params = self.keeping_markers(params)
        reply_format = ReplyFormat(
            calls=self._calls,
            functions={function.name: function for function in conversation.functions},
            max_calls=None if allows_several else 1,
            thinking=self._thinking,
            thinking_mode=mode,
            has_thinking_budget=params.thinking_token_budget not in (None, -1),
            continues_text=conversation.continues_last_turn,
            has_grammar=grammar is not None,
            allows_text_before_calls=not is_forced,
        )
        thinking = ThinkingState(self._thinking, mode) if self._thinking else None
        specs = self._input_processor.create_specs([prompt], params, grammar, cuts_max_tokens=True, thinking=thinking)
        return PreparedChat(prompt, specs, reply_format)

    def keeping_markers(self, params: SamplingParams) -> SamplingParams:
        """Markers that are special tokens must stay in the decoded text, or no parser could find a call in it."""
        return replace(params, skip_special_tokens=False) if self._has_special_markers else params

    def from_whole_output(self, turn: Turn, functions: Sequence[Function]) -> Turn:
        """Finds the thinking and the calls in a model's whole output, which would otherwise go back as mere text."""
        thinking, answer = "", turn.text
        if (markers := self._thinking) and markers.closer in answer:
            if answer.lstrip().startswith(markers.opener):
                thinking, _, answer = answer.partition(markers.closer)
            elif self._input_processor.tokenizer.template_opens_thinking:
                thinking, _, answer = (markers.opener + answer).partition(markers.closer)
            thinking += markers.closer * bool(thinking)
        by_name = {function.name: function for function in functions}
        reply = Reply(ReplyFormat(calls=self._calls, functions=by_name, holds_calls=True))
        reply.add(answer, is_last=True)
        return replace(turn, text=thinking + reply.turn.text, calls=reply.turn.calls)

    def _thinking_mode(self, conversation: Conversation, prompt: Sequence[int]) -> Thinking:
        if self._thinking is None:
            return Thinking.OFF
        if conversation.continues_last_turn and (text := conversation.turns[-1].text):
            state, _ = ThinkingState(self._thinking, Thinking.OPTIONAL).after(text)
            return Thinking.OPEN if state.mode is Thinking.OPEN else Thinking.OFF
        return self._input_processor.tokenizer.thinking_after(prompt, self._thinking).mode

    def _thinking_rule(self, rules: Rules, mode: Thinking) -> str:
        if self._thinking is None or mode is Thinking.OFF:
            return ""
        thought = rf"{rules.text_through(self._thinking.closer)} /\n{{1,2}}/?"
        return thought if mode is Thinking.OPEN else f"({rules.literal(self._thinking.opener)} {thought})?"

    @property
    def _lead_rule(self) -> str:
        return self._calls.lead and to_json("\n" + self._calls.lead)

    def _call_bodies(self, rules: Rules, functions: Sequence[Function], allows_several: bool) -> str:
        call = rules.add(" | ".join(self._calls.rule(rules, function) for function in functions))
        return self._calls.group_rule(rules, call, allows_several=allows_several)

    def _calls_rule(self, rules: Rules, functions: Sequence[Function], allows_several: bool) -> str:
        calls = self._calls
        opener = rules.literal(calls.opener) if calls.opener else ""
        call = f"{opener} {self._lead_rule} {self._call_bodies(rules, functions, allows_several)}"
        separator = to_json(calls.separator) if calls.separator else ""
        return f"{call} ({separator} {call})*" if allows_several else call

    def _free_rule(self, rules: Rules, functions: Sequence[Function], allows_several: bool) -> str:
        """Allows any text, and holds each call to its schema from the moment that the call opens."""
        calls = self._calls
        first_text = _NOT_JSON if calls.accepts_bare_json else "(?s:.+)"
        options = [f"/{first_text}/"]
        if not calls.opener:
            return " | ".join([*options, self._calls_rule(rules, functions, allows_several)])
        if calls.accepts_bare_json:
            options += [json_call_rule(rules, function) for function in functions]
        bodies = self._call_bodies(rules, functions, allows_several)

        def through_opening(text: str) -> str:
            openings = [f"{rules.text_through(calls.opener, f'({text})?')} {self._lead_rule}"]
            openings += [rules.text_through(one, rf"(({text})?\n)?[ \t\r]*") for one in calls.other_openers]
            return rules.add(" | ".join(openings))

        later_calls = f"({through_opening('(?s:.+)')} {bodies})* {_ANY_TEXT}?" * allows_several
        options.append(f"{through_opening(first_text)} {bodies} {later_calls}")
        return " | ".join(options)
