"""What an output may be held to, and the Lark grammar that holds it there."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from paceline.errors import OptionError, first_line
from paceline.sampling.grammar import ByteVocabulary, Grammar, grammar_error, json_rule
from paceline.sampling.relaxing import relaxed
from paceline.sampling.schema import (
    MAX_SCHEMA_BYTES,
    Schema,
    check_size,
    checked_schema,
    keyword,
    required_names,
    walk,
)
from paceline.sampling.string_terminals import exact_text, text_without

# llguidance counts optional properties by writing the object once for each, which takes cubic time.
_MAX_COUNTED_PROPERTIES = 32


class Constraint(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON schema, a pattern, a list of texts, or a grammar in Lark or GBNF
    field: str  # of the request, for errors
    is_strict: bool = True  # Otherwise the keywords of a schema that cannot be enforced are passed over.


class Rules:
    """Collects the named rules of one grammar. Most methods return an expression that other rules can use."""

    def __init__(self, vocabulary: ByteVocabulary, *, checks_schemas: bool) -> None:
        # llguidance is slow to compile many mentions of a token, so each literal has a rule.
        self.literal = cache(lambda text: self.add(vocabulary.literal(text)))
        self.error_of = cache(lambda body: grammar_error(f"start: {body}"))
        self.lines: list[str] = []
        self._is_reserved = cache(lambda marker: vocabulary.reserved_token(marker) is not None)
        self._checks_schemas = checks_schemas
        self._names: dict[str, str] = {}  # by what follows the name in a rule's line
        self._num_names = 0

    def new_name(self) -> str:
        """For a rule that is used before `define` gives its body."""
        self._num_names += 1
        return f"rule{self._num_names}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")

    def add(self, body: str, *, is_lazy: bool = False) -> str:
        line = f"{'[lazy]' * is_lazy}: {body}"
        if line not in self._names:
            self._names[line] = self.new_name()
            self.lines.append(self._names[line] + line)
        return self._names[line]

    def markup(self, text: str) -> str:
        """As `literal`, for a text in which tokens such as <|end|> stand among other words."""
        return " ".join(map(self.literal, filter(None, re.split(r"(<\|\w+\|>)", text))))

    def text_through(self, marker: str, pattern: str = "(?s:.*)") -> str:
        """Any text that fits `pattern`, up to and including the first `marker`.

        A model can also spell a special token's text with other tokens, and a parser cannot tell the two apart.
        """
        spelled = self.add(f"/{pattern}/ {exact_text(marker)}", is_lazy=True)
        return self.add(f"{spelled} | /{pattern}/ {self.literal(marker)}") if self._is_reserved(marker) else spelled

    def matching_through(self, marker: str, terminals: Iterable[str]) -> str:
        """Text that matches all of the terminals and does not hold `marker`, and then the marker."""
        return self.terminal_through(marker, " & ".join([text_without(marker.rstrip()), *terminals]))

    def terminal_through(self, marker: str, text: str) -> str:
        """Text that matches a terminal, and then the marker."""
        if not self._is_reserved(marker):
            return self.add(f"({text}) {exact_text(marker)}", is_lazy=True)
        name = self.new_name().upper()
        self.define(name, text)
        return f"{name} {self.literal(marker)}"

    def enforceable(
        self, schema: Mapping[str, Any], field: str, name: str, *, is_strict: bool, always_checks: bool = False
    ) -> Schema:
        """Returns the schema, less what cannot be enforced. If it is strict, that is an error, which calls it `name`.

        A caller that does not hand the whole result to `json` needs `always_checks`.
        """
        schema = checked_schema(field, schema)
        check_size(schema, field, name)
        if not (self._checks_schemas or always_checks or _counts_too_many(schema)):
            return schema
        find_error = partial(self.schema_error, is_strict=is_strict)
        if (error := find_error(schema)) and (is_strict or find_error(schema := relaxed(schema, find_error))):
            raise OptionError(f"{name} cannot be enforced: {error if is_strict else find_error(schema)}", field)
        return schema

    def schema_error(self, schema: Schema, *, is_strict: bool) -> str:
        if _counts_too_many(schema):
            return f"minProperties and maxProperties can count up to {_MAX_COUNTED_PROPERTIES} optional properties"
        return self.error_of(json_rule(schema, lenient=not is_strict))

    def json(self, schema: Schema, *, is_strict: bool, one_line: bool = False) -> str:
        return self.add(json_rule(schema, one_line=one_line, lenient=not is_strict))

    def of(self, constraint: Constraint) -> str:
        from llguidance import regex_to_lark
        from llguidance.gbnf_to_lark import any_to_lark

        kind, value, field, is_strict = constraint
        if kind == "json":
            return self.json(self.enforceable(value, field, field, is_strict=is_strict), is_strict=is_strict)
        if len(str(value)) > MAX_SCHEMA_BYTES:
            raise OptionError(f"{field} is larger than {MAX_SCHEMA_BYTES:,} bytes; shorten it", field)
        if kind == "choice":
            return self.add(" | ".join(json.dumps(text, ensure_ascii=False) for text in value))
        if kind == "regex":
            return self.add(f"/{regex_to_lark(value, '')}/")
        try:
            return self.add(f"%lark {{\n{any_to_lark(value)}\n}}")
        except Exception as error:  # the converter raises plain Exception
            raise OptionError(
                f"{field} has a grammar that is neither Lark nor GBNF: {first_line(error)}", field
            ) from error


def compile_rules(vocabulary: ByteVocabulary, start_rule: Callable[[Rules], str], field: str) -> Grammar:
    """Most grammars compile at once. Only one that does not is built again, with each schema tried by itself."""

    def lark(*, checks_schemas: bool) -> str:
        rules = Rules(vocabulary, checks_schemas=checks_schemas)
        start = start_rule(rules)
        return "\n".join([f"start: {start}", *rules.lines])

    unchecked = lark(checks_schemas=False)
    try:
        return vocabulary.compile(unchecked, field)
    except OptionError:
        return vocabulary.compile(lark(checks_schemas=True), field)


def compile_constraint(vocabulary: ByteVocabulary, constraint: Constraint) -> Grammar:
    return compile_rules(vocabulary, lambda rules: rules.of(constraint), constraint.field)


def _counts_too_many(schema: Schema) -> bool:
    return any(
        len(keyword(node, "properties", dict).keys() - required_names(node)) > _MAX_COUNTED_PROPERTIES
        for node in walk(schema)
        if node.get("minProperties") or "maxProperties" in node
    )
