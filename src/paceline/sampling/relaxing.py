"""Takes out of a schema that is not strict just those keywords that cannot be enforced, where they stand."""

from collections.abc import Callable

from paceline.sampling.grammar import UNSATISFIABLE
from paceline.sampling.schema import (
    References,
    Schema,
    keyword,
    map_subschemas,
    required_names,
    stated_types,
    subschemas,
    walk,
)

# Of keywords that cannot be enforced together, the earlier stay. A root whose structure is wrong is an error.
_STRUCTURE = ("type", "properties", "required", "items", "prefixItems", "$ref", "anyOf", "const", "enum")
_DETAILS = ("allOf", "oneOf", "patternProperties", "additionalProperties", "additionalItems", "pattern", "format")
_MAX_SEARCH_DEPTH = 64
_MAX_SEARCHES = 16  # times the schema's size may be compiled in looking for keywords that fail only together


def relaxed(schema: Schema, find_error: Callable[[Schema], str]) -> Schema:
    """`find_error` says why a schema cannot be enforced, or is empty. The result may still have an error."""
    return _Relaxer(schema, find_error).run()


class _Relaxer:
    def __init__(self, schema: Schema, find_error: Callable[[Schema], str]) -> None:
        self._root = References(schema).standalone(schema)
        self._references = References(self._root)
        self._find_error = find_error
        self._nodes = list(walk(self._root))
        self._nodes_left = _MAX_SEARCHES * len(self._nodes) + 10_000
        self._searched: set[int] = set()

    def run(self) -> Schema:
        for node in self._nodes:
            if types := stated_types(node):
                node["type"] = types
            if self._references.target(node) is None and keyword(node, "$ref", str).startswith("#"):
                return self._root  # That is a mistake in the schema, which the client should hear of.
            self._keep_what_holds(node, self._holds_alone)
        self._search(self._root, may_be_empty=False, depth=0)
        return self._root

    def _holds_alone(self, node: Schema) -> bool:
        alone = map_subschemas(node, lambda _: True)
        alone.pop("$defs", None)
        if self._references.target(node) is not None:
            del alone["$ref"]
        error = self._find_error(alone)
        return not error or UNSATISFIABLE in error

    def _search(self, node: Schema, *, may_be_empty: bool, depth: int) -> None:
        """Goes down to where keywords fail together. An optional property that no value fits is merely left out."""

        def holds(candidate: Schema) -> bool:
            whole = self._references.standalone(candidate)
            self._nodes_left -= sum(1 for _ in walk(whole))
            error = self._find_error(whole)
            return not error or (may_be_empty and UNSATISFIABLE in error)

        if id(node) in self._searched or self._nodes_left < 0 or holds(node):
            return
        self._searched.add(id(node))
        properties = keyword(node, "properties", dict)
        needed = [self._references.target(node), *keyword(node, "allOf", list)]
        needed += [properties.get(name) for name in required_names(node)]
        needed_ids = set(map(id, needed))
        for child in [needed[0], *subschemas(node | {"$defs": {}})] if depth < _MAX_SEARCH_DEPTH else ():
            if isinstance(child, dict):
                self._search(child, may_be_empty=may_be_empty or id(child) not in needed_ids, depth=depth + 1)
        if self._nodes_left >= 0:
            self._keep_what_holds(node, holds)

    def _keep_what_holds(self, node: Schema, holds: Callable[[Schema], bool]) -> None:
        """Takes the keywords away, and puts back each one that the schema can bear."""
        if holds(node):
            return
        order = [name for name in dict.fromkeys((*_STRUCTURE, *_DETAILS, *node)) if name in node]
        kept = {"$defs", *(_STRUCTURE if node is self._root else ())}
        for name in order:
            # What the patterns allowed would now count as additional.
            if name in kept or (name == "additionalProperties" and "patternProperties" in node.keys() - kept):
                continue
            if holds({key: value for key, value in node.items() if key in kept or key == name}):
                kept.add(name)
        for name in node.keys() - kept:
            del node[name]
