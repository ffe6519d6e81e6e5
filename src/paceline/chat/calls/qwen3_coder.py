"""The XML of Qwen3-Coder and Qwen3.5. Strings are not quoted, so only the schema tells "7" from 7."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

from paceline.chat.calls.argument_rules import PYTHON_WORDS, ArgumentRules, MemberSyntax
from paceline.chat.calls.base import CallFormat, Functions, Invocation
from paceline.chat.calls.json_calls import INVALID, from_json, to_json
from paceline.chat.calls.xml_values import VALUE_CLOSER, read_rest
from paceline.chat.conversation import Function
from paceline.chat.scanner import Parse, Scanner
from paceline.chat.tool_schema import Option, ToolSchema
from paceline.sampling.constraints import Rules

_FUNCTION, _FUNCTION_CLOSER, _PARAMETER, _CLOSER = "<function=", "</function>", "<parameter=", "</tool_call>"
_VALUE_END = f"\n{VALUE_CLOSER}\n"
_TAGS = [line_end + tag for tag in (VALUE_CLOSER, _PARAMETER, _FUNCTION, _FUNCTION_CLOSER) for line_end in ("\n", "")]


class XmlCalls(CallFormat):
    sign = _PARAMETER
    opener = "<tool_call>"
    lead = _FUNCTION
    other_openers = (_FUNCTION,)
    separator = "\n"

    def read(self, scanner: Scanner, functions: Functions) -> Parse[bool]:
        if not (yield from scanner.accept_after_spaces(_FUNCTION)):
            return False
        if (name := (yield from scanner.accept_one(functions, ">"))) is None:
            return False
        yield from scanner.skip()
        key = yield from _read_key(scanner)
        if key is None and not (yield from scanner.accept_one([_FUNCTION_CLOSER, _CLOSER])):
            return False
        scanner.emit("call", name)
        arguments = _Arguments(scanner, functions[name].schema)
        if key is None or (yield from self._read_parameters(scanner, functions, arguments, key)):
            arguments.close()
        yield from scanner.accept_after_spaces(_CLOSER)
        return True

    def write(self, calls: Sequence[Invocation]) -> str:
        return self.separator.join(starmap(self._written, calls))

    def _written(self, name: str, arguments: Mapping[str, Any]) -> str:
        values = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
        lines = "".join(f"{_PARAMETER}{key}>\n{value}{_VALUE_END}" for key, value in values.items())
        return f"{self.opener}\n{_FUNCTION}{name}>\n{lines}{_FUNCTION_CLOSER}\n{_CLOSER}"

    def rule(self, rules: Rules, function: Function) -> str:
        syntax = MemberSyntax(
            separator="",
            closing=to_json(_FUNCTION_CLOSER + "\n"),
            further_key=r"/[^<>\n]{1,256}/",
            key=lambda name: to_json(f"{_PARAMETER}{name}>\n"),
            before_key=to_json(_PARAMETER),
            after_key=to_json(">\n"),
        )
        builder = _XmlRules(rules, function)
        arguments = builder.arguments_rule(syntax)
        builder.check_complexity()
        return " ".join([to_json(function.name + ">\n"), arguments, rules.literal(_CLOSER)])

    def _read_parameters(
        self, scanner: Scanner, functions: Functions, arguments: "_Arguments", key: str
    ) -> Parse[bool]:
        """Streams the values for as long as the call is written exactly, with no tag inside a value.

        Returns False if the text ends first.
        """
        while True:
            arguments.begin(key)
            is_multiline = yield from scanner.accept("\n")
            yield from scanner.stream_until(_TAGS, arguments.write)
            value_end = scanner.position
            if not (yield from scanner.accept(_VALUE_END)):
                break
            if (yield from scanner.accept(_FUNCTION_CLOSER)):
                if (yield from self._nothing_but_a_call_follows(scanner)):
                    return True
                break
            next_key = yield from _read_key(scanner)
            # A key that comes again is likelier a part of a string than the model repeating itself.
            is_text = next_key in arguments.keys and arguments.is_string
            if next_key is None or is_text or (yield from scanner.peek()) != "\n":
                break
            key = next_key
        yield from scanner.run_out()
        rest = read_rest(
            scanner.text,
            value_end,
            arguments.schema,
            arguments.keys,
            functions,
            is_multiline=is_multiline,
            is_cut=scanner.is_cut,
        )
        if rest is None:
            return False
        arguments.write(rest.value)
        for key, value in rest.arguments:
            arguments.begin(key)
            arguments.write(value)
        scanner.position, scanner.has_run_out = rest.end, False
        return True

    def _nothing_but_a_call_follows(self, scanner: Scanner) -> Parse[bool]:
        start, scanner.has_run_out = scanner.position, False
        yield from scanner.accept("\n" + _CLOSER)
        follows = yield from scanner.accept_one([f"\n{self.opener}\n{_FUNCTION}", f"\n{_FUNCTION}"])
        is_cut_off = scanner.has_run_out and scanner.is_cut
        yield from scanner.skip()
        is_last = not (yield from scanner.peek())
        scanner.position = start
        return bool(follows) or is_cut_off or is_last


def _read_key(scanner: Scanner) -> Parse[str | None]:
    if not (yield from scanner.accept(_PARAMETER)):
        return None
    key, marker = yield from scanner.read_until([">", "\n"])
    return key if marker == ">" else None


class _Arguments:
    """Emits the arguments as JSON, each as soon as its type is known. Under a union that takes all of them."""

    def __init__(self, scanner: Scanner, schema: ToolSchema) -> None:
        self.schema = schema
        self.keys: dict[str, list[str]] = {}  # with the pieces of each one's text
        self._emit = partial(scanner.emit, "arguments")
        self._waits = len(schema.shapes) > 1
        self._key: str | None = None
        self.is_string = False
        self._emit("{")

    def begin(self, key: str) -> None:
        self._end_value()
        separator = "" if self._key is None else ", "
        self._key, self.keys[key] = key, []
        if not self._waits:
            options = self._options(key, self.schema.shapes)
            self.is_string = all(one.type == "string" and not one.each("nullable") for one in options)
            self._emit(f"{separator}{to_json(key)}: " + '"' * self.is_string)

    def write(self, text: str) -> None:
        if self.is_string:
            self._emit(to_json(text)[1:-1])
        elif self._key is not None:
            self.keys[self._key].append(text)

    def close(self) -> None:
        self._end_value()
        if self._waits:
            self._emit(to_json(self._best_reading())[1:-1])
        self._emit("}")

    def _end_value(self) -> None:
        if self._key is not None and not self._waits:
            self._emit('"' if self.is_string else to_json(self._typed(self._key, self.schema.shapes)))

    def _best_reading(self) -> dict[str, Any]:
        for shape in sorted(self.schema.shapes, key=lambda shape: len(self.keys.keys() - shape.names.keys())):
            if self.schema.fits(arguments := {key: self._typed(key, [shape]) for key in self.keys}, [shape]):
                return arguments
        declaring = {key: [shape for shape in self.schema.shapes if key in shape.names] for key in self.keys}
        return {key: self._typed(key, shapes or self.schema.shapes) for key, shapes in declaring.items()}

    def _options(self, key: str, shapes: Sequence[Option]) -> list[Option]:
        return [option for shape in shapes for option in self.schema.options(shape.member(key))] or [Option()]

    def _typed(self, key: str, shapes: Sequence[Option]) -> object:
        """Where a string is allowed, the text is one, unless it is the JSON of another value that is allowed."""
        text, options = "".join(self.keys[key]), self._options(key, shapes)
        value = PYTHON_WORDS.get(text.strip(), from_json(text))
        if value is INVALID:
            return text
        if not any(option.type in ("string", None) for option in options):
            return value
        is_other = not isinstance(value, str) and (text == text.strip() or isinstance(value, list | dict))
        return value if is_other and self.schema.fits(value, options) else text


class _XmlRules(ArgumentRules):
    def value_rule(self, options: Sequence[Option]) -> str:
        strings = [rule for option in options if option.type in ("string", None) for rule in self._string_rules(option)]
        if (any_text := self.rules.text_through(_VALUE_END)) in strings:
            return any_text  # The parser reads it as another type only if it fits that.
        if others := [option for option in options if option.type != "string"]:
            strings.append(f"({self.json_or_python_word(others)}) {to_json(_VALUE_END)}")
        return self.rules.add(" | ".join(strings))

    def _string_rules(self, option: Option) -> Iterator[str]:
        if option.values is not None:
            yield self.rules.terminal_through(_VALUE_END, self.one_of(self.possible_values(option)))
        elif terminals := self.raw_string_terminals(option):
            yield self.rules.matching_through(_VALUE_END, terminals)
        elif terminals is None and self.is_strict:
            raise self.refusal("this model's calls cannot hold a string to a pattern that has ^ or $ inside a group")
        else:
            yield self.rules.text_through(_VALUE_END)
