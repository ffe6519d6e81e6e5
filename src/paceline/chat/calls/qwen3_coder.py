"""The XML of Qwen3-Coder and Qwen3.5. Strings are not quoted, so only the schema tells "7" from 7."""

from collections.abc import Mapping
from typing import Any

from paceline.chat.calls.base import CallFormat, Functions, Parameter, arguments_rule, json_type, parameters
from paceline.chat.calls.json_calls import INVALID, from_json, to_json
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.errors import OptionError
from paceline.sampling.constraints import Rules

_FUNCTION, _PARAMETER = "<function=", "<parameter="
_VALUE_END = "\n</parameter>"
# A model sometimes leaves out a closing tag, or the line end before it.
_VALUE_ENDS = (_VALUE_END, "</parameter>", "\n" + _PARAMETER, "\n</function>")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # The templates print earlier calls with these.
_STRING_KEYWORDS = {"pattern", "format", "minLength", "maxLength"}


class XmlCalls(CallFormat):
    sign = _PARAMETER
    opener = "<tool_call>"
    other_openers = (_FUNCTION,)
    separator = "\n"

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        if not (yield from scanner.accept_after_spaces(_FUNCTION)):
            return False
        name, marker = yield from scanner.read_until([">", "\n"])
        if marker != ">" or not name:
            return False
        types = {parameter.name: parameter.types for parameter in parameters(functions.get(name))}
        scanner.emit("call", name)
        scanner.emit("arguments", "{")
        separator = ""
        while (yield from scanner.accept_after_spaces(_PARAMETER)):
            key, _ = yield from scanner.read_until([">", "\n"])
            yield from scanner.accept("\n")
            scanner.emit("arguments", f"{separator}{to_json(key)}: ")
            separator = ", "
            if not (yield from _read_value(scanner, types.get(key, set()))):
                return True
        if (yield from scanner.accept("</function>")) or not scanner.has_run_out:
            scanner.emit("arguments", "}")
        yield from scanner.accept_after_spaces("</tool_call>")
        return True

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        values = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
        lines = "".join(f"{_PARAMETER}{key}>\n{value}{_VALUE_END}\n" for key, value in values.items())
        return f"{self.opener}\n{_FUNCTION}{name}>\n{lines}</function>\n</tool_call>"

    def rule(self, rules: Rules, function: Function) -> str:
        parts = [to_json(f"\n{_FUNCTION}{function.name}>\n")]
        for parameter in parameters(function):
            opening = to_json(f"{_PARAMETER}{parameter.name}>\n")
            parts.append(f"({opening} {_value_rule(rules, function, parameter)}){'?' * (not parameter.is_required)}")
        return " ".join([*parts, to_json("</function>\n"), rules.literal("</tool_call>")])


def _read_value(scanner: Scanner, types: set[str]) -> Parse[bool]:
    """Returns False if the text ends first."""
    if types == {"string"}:
        scanner.emit("arguments", '"')
        marker = yield from scanner.stream_until(
            _VALUE_ENDS, lambda text: scanner.emit("arguments", to_json(text)[1:-1])
        )
        scanner.emit("arguments", '"' * bool(marker))
    else:
        pieces: list[str] = []
        marker = yield from scanner.stream_until(_VALUE_ENDS, pieces.append)
        text = "".join(pieces)
        value = _PYTHON_WORDS.get(text.strip(), from_json(text))
        is_text = value is INVALID or ("string" in types and json_type(value) not in types - {"string"})
        scanner.emit("arguments", to_json(text if is_text else value))
    yield from scanner.accept_after_spaces("</parameter>")
    return bool(marker)


def _value_rule(rules: Rules, function: Function, parameter: Parameter) -> str:
    ending = _VALUE_END + "\n"
    if "string" not in parameter.types:
        return f"{arguments_rule(rules, function, parameter.schema)} {to_json(ending)}"
    if (values := parameter.schema.get("enum")) and isinstance(values, list):
        return f"({' | '.join(to_json((one if isinstance(one, str) else to_json(one)) + ending) for one in values)})"
    if function.is_strict and (keywords := sorted(_STRING_KEYWORDS & parameter.schema.keys())):
        raise OptionError(
            f"the tool {function.name!r} cannot be enforced: this model's calls have no way to hold a string to "
            f"{keywords[0]}; leave out strict",
            "tools",
        )
    return rules.text_through(ending)
