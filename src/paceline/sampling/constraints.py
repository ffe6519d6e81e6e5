"""What an output may be held to, and the Lark grammar that holds it there."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from paceline.errors import OptionError, first_line
from paceline.sampling.grammar import ByteVocabulary, Grammar, json_rule
from paceline.sampling.schema import MAX_SCHEMA_BYTES, checked_schema, relaxations


class Constraint(NamedTuple):
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any  # a JSON schema, a pattern, a list of texts, or a grammar in Lark or GBNF
    field: str  # of the request, for errors
    is_strict: bool = True  # Otherwise the keywords of a schema that cannot be enforced are passed over.


class Rules:
    """Collects the named rules of one grammar. Each method returns an expression that other rules can use."""

    def __init__(self, vocabulary: ByteVocabulary, *, checks_schemas: bool) -> None:
        self.literal = vocabulary.literal
        self.lines: list[str] = []
        self._vocabulary = vocabulary
        self._checks_schemas = checks_schemas

    def add(self, body: str, *, is_lazy: bool = False) -> str:
        name = f"rule{len(self.lines)}"
        self.lines.append(f"{name}{'[lazy]' * is_lazy}: {body}")
        return name

    def text_through(self, marker: str, pattern: str = "(?s:.*)") -> str:
        """Any text that fits `pattern`, up to and including the first `marker`."""
        if self._vocabulary.reserved_token(marker) is None:
            return self.add(f"/{pattern}/ {self.literal(marker)}", is_lazy=True)
        return f"/{pattern}/ {self.literal(marker)}"

    def json(self, schema: Mapping[str, Any], field: str, name: str, *, is_strict: bool, one_line: bool = False) -> str:
        """An error calls the schema `name`."""
        schema = checked_schema(field, schema)
        first_error = None
        for candidate in [schema] if is_strict else relaxations(schema):
            rule = json_rule(candidate, one_line=one_line, lenient=not is_strict)
            try:
                if self._checks_schemas:
                    self._vocabulary.compile(f"start: {rule}", field, name)
                return self.add(rule)
            except OptionError as error:
                first_error = first_error or error
        assert first_error is not None
        raise first_error

    def of(self, constraint: Constraint) -> str:
        from llguidance import regex_to_lark
        from llguidance.gbnf_to_lark import any_to_lark

        kind, value, field, is_strict = constraint
        if kind == "json":
            return self.json(value, field, field, is_strict=is_strict)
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

    def attempt(*, checks_schemas: bool) -> Grammar:
        rules = Rules(vocabulary, checks_schemas=checks_schemas)
        start = start_rule(rules)
        return vocabulary.compile("\n".join([f"start: {start}", *rules.lines]), field)

    try:
        return attempt(checks_schemas=False)
    except OptionError:
        return attempt(checks_schemas=True)
