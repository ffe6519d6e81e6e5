"""What the formats share in holding a call's arguments to the function's schema."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from paceline.chat.conversation import Function
from paceline.chat.tool_schema import Option, Schemas, ToolSchema
from paceline.errors import OptionError
from paceline.sampling.constraints import Rules
from paceline.sampling.schema import BOOKKEEPING, Schema, keyword, walk
from paceline.sampling.string_terminals import ANY_TEXT, STRING_KEYWORDS, exact_text, string_terminals

PYTHON_WORDS = {"True": True, "False": False, "None": None}  # Templates print these, and so models write them.
# Some value always fits a schema that has none of these, and lists no values.
_LOWER_BOUNDS = {
    "required",
    "minProperties",
    "minItems",
    "minLength",
    "pattern",
    "format",
    "minimum",
    "exclusiveMinimum",
}
_NON_CONSTRAINING_KEYWORDS = {"type", "title", "description", *BOOKKEEPING}


def json_arguments_rule(rules: Rules, function: Function, *, one_line: bool = True) -> str:
    schema = _enforceable(rules, function, always_checks=False)
    return rules.json(schema, is_strict=function.is_strict, one_line=one_line)


def _enforceable(rules: Rules, function: Function, *, always_checks: bool) -> Schema:
    """A function that declares no parameters accepts none."""
    schema = {"type": "object", **(function.parameters or {})}
    if not ToolSchema({"type": schema["type"]}).shapes:
        raise OptionError(f"the parameters of {function.name!r} must have the type object", "tools")
    takes_none = all(key in _NON_CONSTRAINING_KEYWORDS or value in ({}, []) for key, value in schema.items())
    schema = ({"additionalProperties": False} if takes_none else {}) | schema | {"type": "object"}
    name = f"the tool {function.name!r}"
    return rules.enforceable(schema, "tools", name, is_strict=function.is_strict, always_checks=always_checks)


class MemberSyntax(NamedTuple):
    """How a format writes an object's members. The first three are Lark expressions."""

    separator: str
    closing: str
    further_key: str  # a terminal for the names of properties that are not declared
    key: Callable[[str], str]  # gives the expression for a declared name, and all up to its value
    before_key: str
    after_key: str
    sorts: bool = False


class _Member(NamedTuple):
    rule: str
    is_required: bool


class ArgumentRules:
    """The grammar of a format that is not JSON. A subclass says how it writes a value."""

    def __init__(self, rules: Rules, function: Function) -> None:
        self.rules = rules
        self.schema = ToolSchema(_enforceable(rules, function, always_checks=True))
        self.is_strict = function.is_strict
        self._function = function
        self._json_rules: dict[object, str] = {}
        self._are_possible: dict[object, bool] = {}

    def value_rule(self, options: Sequence[Option]) -> str:
        """The expression for a value that fits one of the options, of which there is at least one."""
        raise NotImplementedError

    def arguments_rule(self, syntax: MemberSyntax) -> str:
        shapes = [shape for shape in self.schema.shapes if len(self.schema.shapes) == 1 or self.is_possible(shape)]
        if not shapes:
            raise self.refusal("no JSON value fits it")
        return self.rules.add(" | ".join(self.members_rule(shape, syntax) for shape in shapes))

    def check_complexity(self) -> None:
        """Call this once all of the rules are made."""
        if self.schema.is_too_complex:
            raise self.refusal("its references and unions multiply into too many cases; simplify it")

    def refusal(self, cause: str) -> OptionError:
        return OptionError(f"the tool {self._function.name!r} cannot be enforced: {cause}", "tools")

    def json_rule(self, options: Sequence[Option]) -> str:
        key = tuple(option.identity for option in options)
        if key not in self._json_rules:
            whole = self._standalone({"anyOf": [option.as_schema() for option in options]})
            self._json_rules[key] = self.rules.json(whole, is_strict=self.is_strict, one_line=True)
        return self._json_rules[key]

    def json_or_python_word(self, options: Sequence[Option]) -> str:
        words = []
        for word, value in PYTHON_WORDS.items():
            kind = "null" if value is None else "boolean"
            if self.schema.fits(value, [option for option in options if option.type == kind]):
                words.append(f'"{word}"')
        return " | ".join([self.json_rule(options), *words])

    def is_possible(self, option: Option) -> bool:
        """Whether any value fits. As in JSON, an optional property that none fits is never written."""
        if all(part.keys().isdisjoint(_LOWER_BOUNDS) for part in option.constraints) and option.values is None:
            return True
        if option.values and option.type == "string" and not any(map(option.each, STRING_KEYWORDS)):
            return True
        if option.identity not in self._are_possible:
            whole = self._standalone(option.as_schema())
            self._are_possible[option.identity] = not self.rules.schema_error(whole, is_strict=self.is_strict)
        return self._are_possible[option.identity]

    def possible_options(self, schemas: Schemas) -> list[Option]:
        return list(filter(self.is_possible, self.schema.options(schemas)))

    def possible_values(self, option: Option) -> list[Any]:
        """The listed strings that the option's other keywords allow too."""
        values = option.values or []
        if not any(option.each(name) for name in STRING_KEYWORDS):
            return values
        rest = [self.schema.keep({key: part[key] for key in STRING_KEYWORDS if key in part}) for part in option.parts]
        alone = (Option(option.type, (self.schema.keep({"const": value}), *rest)) for value in values)
        return [value for value, one in zip(values, alone, strict=True) if self.is_possible(one)]

    @staticmethod
    def one_of(texts: Iterable[str]) -> str:
        return f"({' | '.join(json.dumps(text, ensure_ascii=False) for text in texts)})"

    def raw_string_terminals(self, option: Option) -> list[str] | None:
        """The terminals that a string without quotes or escapes must match. It is None if there are no such."""
        terminals = [terminal for part in option.parts for terminal in string_terminals(part)]
        return None if any(self.rules.error_of(terminal) for terminal in terminals) else terminals

    def members_rule(self, option: Option, syntax: MemberSyntax) -> str:
        """The expression for an object's members, in order, and for its closing."""
        if option.values is not None:
            fixed = [{"properties": {key: {"const": one} for key, one in value.items()}} for value in option.values]
            shapes = [
                Option("object", (self.schema.keep(one | {"required": list(one["properties"])}),)) for one in fixed
            ]
            return self.rules.add(" | ".join(self.members_rule(shape, syntax) for shape in shapes))
        members = []
        for name in sorted(option.names, key=str.lower) if syntax.sorts else option.names:
            if options := self.possible_options(option.member(name)):
                rule = self.rules.add(f"{syntax.key(name)} {self.value_rule(options)}")
                members.append(_Member(rule, name in option.required))
        further = " | ".join(self._further_members(option, syntax))
        variants = _counted(option, members, further and self.rules.add(further), syntax.separator)
        return self.rules.add(" | ".join(self._chain(variant, syntax) for variant in variants))

    def _further_members(self, option: Option, syntax: MemberSyntax) -> Iterator[str]:
        """An object that declares properties gets no others, unless its schema says that it takes them."""
        patterns = list(dict.fromkeys(key for part in option.parts for key in keyword(part, "patternProperties", dict)))
        terminals = [terminal for pattern in patterns for terminal in string_terminals({"pattern": pattern})]
        if any(map(self.rules.error_of, terminals)):
            return
        kinds: list[tuple[list[str], str | None]] = [([one], key) for one, key in zip(terminals, patterns, strict=True)]
        if option.each("additionalProperties") or option.each("minProperties") or not (option.names or patterns):
            kinds.append(([f"~{terminal}" for terminal in terminals], None))
        undeclared = [f"~({' | '.join(map(exact_text, filter(None, option.names)))})"] if any(option.names) else []
        for conditions, pattern in kinds:
            schemas = tuple(
                keyword(part, "patternProperties", dict).get(pattern, part.get("additionalProperties", True))
                for part in option.parts
            )
            if options := self.possible_options(schemas):
                name = " & ".join([ANY_TEXT, syntax.further_key, *undeclared, *conditions])
                key = self.rules.add(f"{syntax.before_key} ({name}) {syntax.after_key}", is_lazy=True)
                yield f"{key} {self.value_rule(options)}"

    def _chain(self, members: Sequence[_Member], syntax: MemberSyntax) -> str:
        """Built from the end: the members that may come first, and those that may come after another."""
        first = later = syntax.closing
        for rule, is_required in reversed(members):
            first = self.rules.add(f"{rule} {later}" + f" | {first}" * (not is_required))
            later = self.rules.add(f"{syntax.separator} {rule} {later}" + f" | {later}" * (not is_required))
        return first

    def _standalone(self, schema: Schema) -> Schema:
        whole = self.schema.references.standalone(schema)
        self.schema.spend(sum(1 for _ in walk(whole)))
        self.check_complexity()
        return whole


def repeated(rule: str, separator: str, low: int, high: int | None) -> str:
    """The expression for `rule` at least once."""
    more = f" ({separator} {rule}){{{max(low - 1, 0)},{'' if high is None else high - 1}}}"
    return rule if high == 1 else rule + more


def _counted(option: Option, members: list[_Member], further: str, separator: str) -> list[list[_Member]]:
    """The lists of members that keep to minProperties and maxProperties, in the cases that llguidance has for JSON."""
    num_required = sum(member.is_required for member in members)
    low = int(max(option.each("minProperties"), default=0)) - num_required
    high = min((int(count) - num_required for count in option.each("maxProperties")), default=None)
    optional = [member for member in members if not member.is_required]
    if high == 0:
        return [[member for member in members if member.is_required]]
    if optional and not further and low <= 1 and high in (None, 1) and (low == 1 or high):
        return [
            [
                _Member(member.rule, member.is_required or (member is chosen and low == 1))
                for member in members
                if not high or member.is_required or member is chosen
            ]
            for chosen in optional
        ]
    if optional:
        low, high = 0, None
    return [[*members, _Member(f"({repeated(further, separator, low, high)})", low > 0)] if further else members]
