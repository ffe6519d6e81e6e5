"""What every format of tool calls provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.sampling.constraints import Rules

Functions = Mapping[str, Function]  # by name
Invocation = tuple[str, Mapping[str, Any]]  # a function's name, and its arguments


class CallFormat(ABC):
    """How one family of models writes a call."""

    sign: ClassVar[str]  # Only the chat templates that teach this format have it in their source.
    opener: ClassVar[str]  # begins a call anywhere in the text; it is empty if a call can only begin a message
    lead: ClassVar[str] = ""  # follows the opener, on a new line, and begins a call even without it
    other_openers: ClassVar[tuple[str, ...]] = ()  # that `read` is called before, and not after
    separator: ClassVar[str] = ""  # between two calls that each have an opener
    has_headers: ClassVar[bool] = False  # whether a reply is a row of messages, as in Harmony, and not just one
    result_roles: ClassVar[tuple[str, ...]] = ("tool",)  # A tool's result gets the first that the template shows.

    def __init__(self, template: str) -> None:
        self.template = template

    @property
    def accepts_bare_json(self) -> bool:
        """Whether a reply that begins with a JSON object, which names one of the functions, is a call too."""
        return False

    def template_id(self, call_id: str) -> str:
        """A call's id as the chat template wants it."""
        return call_id

    @abstractmethod
    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        """Reads what follows the opener, and emits it. If that calls none of the functions, it emits nothing.

        Returns whether it emitted a call. The arguments are valid JSON only if they were whole and well formed.
        """

    @abstractmethod
    def write(self, calls: Sequence[Invocation]) -> str:
        """Returns one reply's calls as the model would write them, from the first opener on."""

    @abstractmethod
    def rule(self, rules: Rules, function: Function) -> str:
        """Returns the Lark expression for a call of `function`, without the opener and the lead."""

    def group_rule(self, rules: Rules, call: str, *, allows_several: bool) -> str:
        """Returns the expression for all that follows one opener and its lead. Some formats list their calls there."""
        return call
