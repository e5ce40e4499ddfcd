"""A tool's schema, seen as a call's writer sees it: parameters, and how each may be written."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blockdraft.errors import BlockdraftError
from blockdraft.text.schema import MAX_PARTS, Node, Schema

MAX_TOOLS = 512
_NO_PARAMETERS: Node = {"type": "object", "properties": {}}
_NO_MORE: Node = {"additionalProperties": False}
_TYPES = ("string", "object", "array", "number", "boolean", "null")
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "allOf"}


def json_type(value: object) -> str:
    names = {str: "string", dict: "object", list: "array", bool: "boolean", int: "integer"}
    return "null" if value is None else names.get(type(value), "number")


class Value(NamedTuple):
    """What a value may be, for formats that write a string without JSON's quotes."""

    any_text: bool
    words: list[str]  # Particular strings.
    others: list[Node]  # Everything else, which is written as JSON. Each has one `type`.

    @property
    def other_types(self) -> set[str]:
        types = {str(branch["type"]) for branch in self.others}
        return types | ({"integer"} if "number" in types else set())


class Members(NamedTuple):
    required: dict[str, Node]
    optional: dict[str, Node]
    further: Node | None  # For names that are not listed, if any are allowed.

    @property
    def named(self) -> dict[str, Node]:
        return self.required | self.optional


class Function(NamedTuple):
    name: str
    schema: Schema
    strict: bool

    @property
    def written_name(self) -> str:
        return json.dumps(self.name, ensure_ascii=False)[1:-1]

    @property
    def signatures(self) -> list[Node]:
        """The kinds of object that the arguments may be. Nearly always there is one."""
        branches = self.schema.branches(self.schema.root)
        objects = [branch for branch in branches if branch.get("type", "object") == "object"]
        # An empty list of parameters means none. Further in, it means an object of any kind.
        return [_NO_MORE | each if each.get("properties") == {} else each for each in objects]

    def parameter(self, name: str) -> Value:
        options = [members(signature) for signature in self.signatures]
        listed = [each.named[name] for each in options if name in each.named]
        return self.value({"anyOf": listed or [each.further or {} for each in options]})

    def value(self, node: Node) -> Value:
        any_text, words, others = False, [], []
        for branch in self.schema.branches(node):
            if isinstance(word := branch.get("const"), str):
                words.append(word)
                continue
            for kind in _types(branch):
                # Limits need a JSON string, which is unusual here, so only strict tools get them.
                if kind == "string" and not (self.strict and branch.keys() & _STRING_LIMITS):
                    any_text = True
                else:
                    others.append(branch | {"type": kind})
        return Value(any_text, words, others)


@dataclass(frozen=True)
class Tools:
    """The tools that an answer may call, by name, with the schemas of their arguments."""

    schemas: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    strict: frozenset[str] = frozenset()  # These are refused unless every keyword can be enforced.
    required: bool = False
    parallel: bool = True

    def functions(self) -> list[Function]:
        functions, parts = [], 0
        for name, given in self.schemas.items():
            try:
                schema = Schema(given or _NO_PARAMETERS)
                if name in self.strict:
                    schema.require_enforceable()
            except BlockdraftError as error:
                raise BlockdraftError(f"tool {name!r:.80}: {error}") from error
            functions.append(Function(name, schema, name in self.strict))
            parts += schema.parts
            if len(functions) > MAX_TOOLS or parts > 2 * MAX_PARTS:
                raise BlockdraftError(
                    f"there are over {MAX_TOOLS} tools, or over {2 * MAX_PARTS:,} subschemas in "
                    "all; offer fewer"
                )
        return functions


def members(node: Node) -> Members:
    """An object that lists its members gets no others, unless its schema asks for them."""
    listed, names = node.get("properties", {}), [*map(str, node.get("required", ()))]
    further = node.get("additionalProperties", False if listed else {})
    further = further if isinstance(further, dict) else None
    possible = {name: value for name, value in listed.items() if value != {"enum": []}}
    return Members(
        {name: listed.get(name, further or {}) for name in names},
        {name: value for name, value in possible.items() if name not in names},
        further,
    )


def _types(branch: Node) -> tuple[str, ...]:
    if "const" in branch:
        return (json_type(branch["const"]),)
    if "type" in branch:
        return (branch["type"],)
    return ("object",) if "properties" in branch else ("array",) if "items" in branch else _TYPES
