"""JSON schemas, checked against our limits and put in a form that the grammar compiler takes.

The compiler recurses through references, and a long enough chain of them overflows its stack.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NoReturn
from urllib.parse import unquote

from blockdraft.errors import BlockdraftError, first_line

Node = dict[str, Any]

MAX_BYTES = 256 << 10
MAX_PARTS = 5000  # Schemas inside it, such as one for each property.
MAX_NESTING = 32  # Of schemas written inside each other.
MAX_DEPTH = 256  # The same, counted on through references.
MAX_MEMBERS = 1000  # Of an object, or of any list but an enum.
MAX_PATTERNS = 32  # In patternProperties.

_REFERENCE = "#/$defs/"
_MAPS = ("properties", "patternProperties")
_NESTED = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_NESTED |= {"additionalProperties", "additionalItems"}
_FORMATS = {"date-time", "time", "date", "duration"}
_FORMATS |= {"email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_KINDS: dict[str, Any] = {"$ref": str, "type": str | list} | dict.fromkeys(_MAPS, dict)
_KINDS |= dict.fromkeys(("anyOf", "oneOf", "allOf", "enum", "required"), list)
# These restrict nothing.
_DROPPED = {"$defs", "definitions", "$id", "$anchor", "$schema", "$comment", "x-guidance"}
_DROPPED |= {"title", "description", "default", "examples"}
_DROPPED |= {"uniqueItems"}  # This does, but no grammar can express it.
_SHAPE = {"type", "properties", "required", "items", "additionalProperties", "enum", "const"}
_SHAPE |= {"anyOf", "$ref"}
_COMBINING = ("allOf", "anyOf", "oneOf")
_OPENING = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}


class Schema:
    """A schema whose references all lead to numbered definitions. The root is number 0.

    An object that lists members gets no others, unless its schema asks for them.
    """

    def __init__(
        self, given: Mapping[str, Any] | bool, compiles: Callable[[Node], bool] | None = None
    ) -> None:
        objects: list[Node] = []

        def note(node: Node) -> Node:
            objects.append(node)
            return node

        try:
            text = json.dumps(given, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            too_large = len(text.encode()) > MAX_BYTES
            self._given: Any = None if too_large else json.loads(text, object_hook=note)
        except (TypeError, ValueError, RecursionError) as error:
            refuse_schema(first_line(error))
        if too_large:
            refuse_schema(f"it has over {MAX_BYTES:,} bytes")
        self._named = {name: node for node in objects for name in _names(node)}
        self._compiles, self.parts = compiles, 0
        self.forbids_repeats = False  # In some array. A grammar will allow them all the same.
        self._numbers, self._targets = {(id(self._given), True): 0}, [(self._given, True)]
        self._wholes: list[Node] = []  # Those that alone say what their value may be.
        self._tagged: list[tuple[Node, str]] = []
        self._definitions: list[Node] = []
        self._uses: list[dict[int, int]] = []  # For each, those it refers to, and how deep in it.
        for target, is_whole in self._targets:  # The list grows as references are met.
            self._uses.append({})
            self._definitions.append(self._prepared(target, 1, is_whole))
        if self._depth() > MAX_DEPTH:
            refuse_schema(f"it is over {MAX_DEPTH} levels deep, counting references")
        for variant, tag in self._tagged:  # A tag with a default may be left out, says Pydantic.
            if isinstance(required := self.resolved(variant).setdefault("required", []), list):
                required += [tag] * (tag not in required)
        for node in self._wholes:
            self._close(node)
        self.root = self._definitions[0]

    def relaxed(self, compiles: Callable[[Node], bool]) -> "Schema":
        """With its types and members, and only those patterns, bounds and the like that compile."""
        return Schema(self._given, compiles)

    def require_enforceable(self) -> None:
        """For a strict schema. The compiler refuses the other keywords that it cannot enforce."""
        if self.forbids_repeats:
            raise BlockdraftError("uniqueItems cannot be enforced; drop it, or turn strict off")

    def resolved(self, node: Node) -> Node:
        return self._definitions[_number(node["$ref"])] if "$ref" in node else node

    def standalone(self, node: Node) -> Node:
        """A part of this schema, with the definitions that it needs."""
        needed = [*dict.fromkeys(_references(node))]
        for number in needed:
            needed += self._uses[number].keys() - needed
        return node | {"$defs": {str(number): self._definitions[number] for number in needed}}

    def branches(self, node: Node, seen: set[str] | None = None) -> Iterator[Node]:
        """The alternatives that a value has, each with one `type` or `const` if it has any."""
        seen = set() if seen is None else seen
        key = next((key for key in ("$ref", "anyOf", "oneOf", "enum") if key in node), None)
        rest = {name: value for name, value in node.items() if name != key}
        if key == "$ref":
            options = [self.resolved(node)] * (node[key] not in seen)
            seen.add(node[key])
        elif key:
            options = [{"const": value} for value in node[key]] if key == "enum" else node[key]
        elif isinstance(node.get("type"), list) and "const" not in node:
            yield from (node | {"type": kind} for kind in node["type"])
            return
        elif len(node.get("allOf", ())) == 1:
            options = rest.pop("allOf")
        else:
            yield node
            return
        for option in options:
            yield from self.branches(_merged(rest, option), seen)

    def _count(self, parts: int) -> None:
        self.parts += parts
        if self.parts > MAX_PARTS:
            refuse_schema(f"it has over {MAX_PARTS:,} subschemas")

    def _prepared(self, given: Any, level: int, is_whole: bool) -> Node:
        """It is not whole if another schema describes the same value, and may list more members."""
        self._count(1)
        if isinstance(given, bool):
            return {} if given else {"enum": []}
        if not isinstance(given, dict):
            refuse_schema(f"{given!r:.40} is not a schema")
        if level > MAX_NESTING:
            refuse_schema(f"it is nested over {MAX_NESTING} levels deep")
        node = {key: value for key, value in _simplified(given).items() if key not in _DROPPED}
        for key, value in node.items():
            _check_member(key, value)
        if given.get("uniqueItems") and given.get("maxItems") not in (0, 1):
            self.forbids_repeats = True
        if self._compiles:
            node = _compilable(node, self._compiles)
        is_joint = _is_joint(node)
        if is_whole and (is_joint or "properties" in node):
            self._wholes.append(node)

        def prepared(key: str, part: Any) -> Node:
            is_joined = is_joint and key in _COMBINING
            return self._prepared(part, level + 1, is_whole and not is_joined)

        for key, value in node.items():
            if key in _MAPS:
                node[key] = {name: prepared(key, part) for name, part in value.items()}
            elif key in _NESTED and isinstance(value, list):
                node[key] = [prepared(key, part) for part in value]
            elif key in _NESTED and value is not False:
                node[key] = prepared(key, value)
            elif key == "$ref":
                node[key] = self._referred(value, level, is_whole and not is_joint)
        if (tag := _tag(given)) is not None:
            self._tagged += [(variant, tag) for variant in node.get("anyOf", ())]
        return node

    def _close(self, node: Node) -> None:
        """Allow only the members that it and the schemas joined with it list."""
        parts, seen = [node], set()
        for part in parts:  # The list grows.
            more = [each for key in _COMBINING for each in part.get(key, ())]
            if "$ref" in part and part["$ref"] not in seen:
                seen.add(part["$ref"])
                more.append(self.resolved(part))
            self._count(len(more))
            parts += more
        names = [name for part in parts for name in part.get("properties", ())]
        if names and not any(part.keys() & _OPENING for part in parts):
            names += [str(name) for part in parts for name in part.get("required", ())]
            own = node.get("properties", {})
            node["properties"] = {name: own.get(name, {}) for name in names}
            node["additionalProperties"] = False
            self._count(len(node["properties"]) - len(own))

    def _referred(self, reference: str, level: int, is_whole: bool) -> str:
        base, _, fragment = reference.partition("#")
        try:
            target: Any = self._named[base] if base else self._given
            if fragment and not fragment.startswith("/"):
                target = self._named[f"#{fragment}"]
            for step in unquote(fragment).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            refuse_schema(f"the reference {reference!r:.80} is not in it")
        number = self._numbers.setdefault((id(target), is_whole), len(self._targets))
        if number == len(self._targets):
            self._targets.append((target, is_whole))
        self._uses[-1][number] = max(level, self._uses[-1].get(number, 0))
        return f"{_REFERENCE}{number}"

    def _depth(self) -> int:
        """The longest chain of references. In a recursive schema, one may pass through them all."""
        depths: dict[int, int] = {}
        try:
            for number in TopologicalSorter(dict(enumerate(self._uses))).static_order():
                uses = self._uses[number].items()
                depths[number] = max((level + depths[other] for other, level in uses), default=0)
        except CycleError:
            return sum(max(uses.values(), default=0) for uses in self._uses)
        return depths[0]


def _is_joint(node: Node) -> bool:
    """Whether it joins several descriptions of one object."""
    own = "properties" in node or "required" in node
    return own + len(node.keys() & {"$ref", "anyOf", "oneOf"}) + len(node.get("allOf", ())) > 1


def _compilable(node: Node, compiles: Callable[[Node], bool]) -> Node:
    """Each keyword is tried beside those that were kept before it, without the schemas inside."""
    kept = {key: value for key, value in node.items() if key in _SHAPE}
    tried = {key: node[key] for key in ("type",) if key in node}
    for key in [key for key in node if key not in _SHAPE]:
        hollow = {name: {} for name in node[key]} if key in _MAPS else node[key]
        trial = tried if key in _NESTED else tried | {key: hollow}
        if compiles(trial):
            kept[key], tried = node[key], trial
        elif key == "patternProperties":
            kept["additionalProperties"] = True
    return kept


def _merged(outer: Node, inner: Node) -> Node:
    node = outer | inner
    if "required" in outer:
        node["required"] = outer["required"] + inner.get("required", [])
    if "properties" in outer:
        node["properties"] = outer["properties"] | inner.get("properties", {})
    return node


def _simplified(given: Node) -> Node:
    """Other words for what generators such as Pydantic and Zod write."""
    node = dict(given)
    if str(node.get("format")) not in _FORMATS:  # The standard lets others be ignored.
        node.pop("format", None)
    if node.get("propertyNames") == {"type": "string"}:
        del node["propertyNames"]
    if _tag(given) is not None and "oneOf" in node and "anyOf" not in node:
        del node["discriminator"]
        node["anyOf"] = node.pop("oneOf")
    return node


def _tag(node: Node) -> str | None:
    discriminator = node.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return tag if isinstance(tag, str) else None


def _check_member(key: str, value: Any) -> None:
    if not isinstance(value, _KINDS.get(key, object)):
        refuse_schema(f"{key} is {value!r:.40}")
    most = MAX_PATTERNS if key == "patternProperties" else MAX_MEMBERS
    if key != "enum" and isinstance(value, dict | list) and len(value) > most:
        refuse_schema(f"{key!r:.40} has over {most:,} members")


def _names(node: Node) -> Iterator[str]:
    for key, prefix in (("$id", ""), ("$anchor", "#")):
        if isinstance(node.get(key), str):
            yield prefix + node[key]


def _references(node: Node) -> Iterator[int]:
    if "$ref" in node:
        yield _number(node["$ref"])
    for key, value in node.items():
        if value and (key in _MAPS or key in _NESTED):
            parts = value.values() if key in _MAPS else value if type(value) is list else [value]
            for part in parts:
                yield from _references(part)


def _number(reference: str) -> int:
    return int(reference.removeprefix(_REFERENCE))


def refuse_schema(cause: str) -> NoReturn:
    raise BlockdraftError(f"the JSON schema is unusable ({cause}); fix or simplify it")
