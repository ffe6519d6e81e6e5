"""What a client asks of a chat model. Each API's adapter turns its request into a `Conversation`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from paceline.chat.tool_schema import ToolSchema
from paceline.sampling.constraints import Constraint

Role = Literal["system", "user", "assistant", "tool"]


class Call(NamedTuple):
    id: str
    name: str
    arguments: str  # JSON, unless a model or a client wrote it wrongly


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    call_id: str | None = None  # of the call whose result a tool's turn is
    name: str | None = None


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None  # a JSON schema
    is_strict: bool = False

    @cached_property
    def schema(self) -> ToolSchema:
        return ToolSchema(self.parameters or {})


@dataclass(frozen=True, kw_only=True)
class Conversation:
    turns: Sequence[Turn]
    functions: Sequence[Function] = ()
    requires_call: bool = False
    required_name: str | None = None  # of the one function that must be called, and called once
    allows_parallel_calls: bool = True
    constraint: Constraint | None = None  # on an answer that is not a call
    reasoning_effort: str | None = None  # OpenAI's values, of which "none" turns thinking off
    continues_last_turn: bool = False
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    @property
    def turns_thinking_off(self) -> bool:
        return self.template_arguments.get("enable_thinking", self.reasoning_effort != "none") is False
