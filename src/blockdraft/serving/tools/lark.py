"""The grammar of a call to any of a request's tools, in llguidance's dialect of Lark."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from blockdraft.serving.tools import spelling
from blockdraft.serving.tools.functions import Function, Members, Value, members
from blockdraft.text.calls.formats import (
    GAP,
    GEMMA_QUOTE,
    CallFormat,
    Piece,
    escaped,
    exact,
)
from blockdraft.text.grammar import LOOSE_JSON, TIDY_JSON, json_rule
from blockdraft.text.schema import Node, refuse_schema

_MOST_TRACKED = 63  # A rule's parameter has a bit for each member that has been written.
_MOST_CHARACTERS = 2 << 20  # Each parameter repeats the definitions that it refers to.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}


def lead(form: CallFormat) -> str:
    """What may come before a part of an answer that is not its first."""
    return rf"/[ \n]{{0,4}}{form.before_part.pattern}/?"


def call_grammar(
    form: CallFormat, functions: Sequence[Function], *, parallel: bool, usual: bool
) -> str:
    """Rules that define `calls`: one call, or one list of them.

    With `usual`, they allow only the spacing and the words that the model was taught.
    """
    lark = _Lark(form, usual)
    arguments = [_Arguments(lark, function).rule() for function in functions]

    def any_call(before: Piece) -> str:
        heads = [before + form.naming(each.written_name) for each in functions]
        calls = (f"{lark.text(head)} {rule}" for head, rule in zip(heads, arguments, strict=True))
        return lark.rule(" | ".join(calls))

    more = f"{any_call(form.between)}*" if form.between and parallel else ""
    calls = f"{any_call(form.before_name)} {more} {lark.text(form.after_arguments)}"
    return "\n".join([f"calls: {calls}", *lark.lines])


class _Lark:
    def __init__(self, form: CallFormat, usual: bool) -> None:
        self.form, self.usual = form, usual
        self.lines: list[str] = []
        self._names = self._size = 0

    def name(self) -> str:
        self._names += 1
        return f"r{self._names}"

    def rule(self, body: str, options: str = "", name: str = "") -> str:
        name = name or self.name()
        self.lines.append(f"{name}{options}: {body}")
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            refuse_schema("the grammar for the tools is too large")
        return name

    def text(self, piece: Piece) -> str:
        pattern = escaped(piece.usual) if self.usual else piece.pattern
        return f"/{pattern}/" if pattern else ""

    def terminal(self, *parts: str) -> str:
        return self.rule(" ".join(parts), name=self.name().upper())

    def punctuation(self, mark: str) -> str:
        usual = mark + " " * (mark in ",:" and not self.form.compact)
        return self.text(
            Piece(usual, GAP * (mark not in "{[(") + escaped(mark) + GAP * (mark not in "}])"))
        )

    def until(self, end: str) -> str:
        return self.rule(f"/(?s:.*){escaped(end)}/", "[lazy]")

    def any_order(self, items: Sequence[str], required: int, further: str, separator: str) -> str:
        """Each item at most once, and the first `required` of them for sure.

        A fixed order would make a model that begins with a later member lose the earlier ones.
        """
        if not items:
            return f"({further} ({separator} {further})*)?" if further else ""
        if required > _MOST_TRACKED:
            refuse_schema(f"it has over {_MOST_TRACKED} required parameters")
        one, rest, tracked = self.name(), self.name(), items[:_MOST_TRACKED]
        options = [f"{x} {rest}::set_bit({n}) %if bit_clear({n})" for n, x in enumerate(tracked)]
        untracked = [f"{item} {rest}::_" for item in (*items[_MOST_TRACKED:], further) if item]
        done = f"%if is_ones([0:{required}])" if required else ""
        room = "" if untracked else f"%if not(is_ones([0:{len(tracked)}]))"
        self.rule(" | ".join(options + untracked), "::_", one)
        self.rule(f'"" {done} | {separator} {one}::_ {room}', "::_", rest)
        return self.rule(f"{one}::0x0" if required else f'{one}::0x0 | ""')


class _Arguments:
    """Writes the rules for one function's arguments."""

    def __init__(self, lark: _Lark, function: Function) -> None:
        self._lark, self._function = lark, function
        self._kind = lark.form.arguments
        self._values: dict[str, str] = {}  # By schema, which ends the recursion of recursive ones.

    def rule(self) -> str:
        if not (signatures := self._function.signatures):
            refuse_schema(f"the parameters of {self._function.name!r:.60} are not an object")
        if self._kind == "json":
            return self._value({"anyOf": [node | {"type": "object"} for node in signatures]})
        write = {"tags": self._tags, "gemma": self._object, "python": self._keywords}[self._kind]
        return self._lark.rule(" | ".join(map(write, signatures)))

    def _value(self, node: Node) -> str:
        if (key := json.dumps(node)) not in self._values:
            name = self._values[key] = self._lark.name()
            write = self._json_value if self._kind in ("json", "tags") else self._literal
            self._lark.rule(write(node), name=name)
        return self._values[key]

    def _json_value(self, node: Node) -> str:
        """Plain objects and arrays are spelt out here, so that members may come in any order."""
        branches = [*self._function.schema.branches(node)]
        others = [branch for branch in branches if branch != {"type": "null"}]
        only, null = others[0] if len(others) == 1 else {}, ' | "null"' * (others != branches)
        if _is_plain_array(only):
            return self._brackets(only["items"]) + null
        is_plain = only.get("type") == "object" and only.keys() <= _PLAIN_OBJECT
        if (
            is_plain
            and (listed := members(only)).further is None
            and len(listed.named) <= _MOST_TRACKED
        ):
            return self._braces(listed) + null
        return self._json(node)

    def _literal(self, node: Node) -> str:
        """Gemma 4's and Python's values are JSON with other quotes. JSON itself is read too."""
        value = self._function.value(node)
        options = (
            self._gemma_strings(value) if self._kind == "gemma" else spelling.python_words(value)
        )
        for branch in value.others:
            array: Node = {"items": {}} | branch
            if branch["type"] == "object" and "const" not in branch:
                options.append(self._object(branch))
            elif _is_plain_array(array, () if self._function.strict else array.keys()):
                options.append(self._brackets(array["items"]))
            else:
                options.append(self._json(branch))
        return " | ".join(options)

    def _gemma_strings(self, value: Value) -> list[str]:
        lark = self._lark
        if value.any_text:
            return [f"{lark.text(exact(GEMMA_QUOTE))} {lark.until(GEMMA_QUOTE)}"]
        return [lark.text(exact(GEMMA_QUOTE + word + GEMMA_QUOTE)) for word in value.words]

    def _object(self, node: Node) -> str:
        is_plain = node.keys() <= _PLAIN_OBJECT or not self._function.strict
        return self._braces(members(node)) if is_plain else self._json(node)

    def _tags(self, node: Node) -> str:
        lark, tags = self._lark, self._lark.form.tags
        padding = exact(tags.padding, "") if tags.padding else Piece()
        opened, closed = lark.text(padding), lark.text(padding + exact(tags.after_value))

        def item(key: str, node: Node) -> str:
            value = self._function.value(node)
            tag = lark.terminal(lark.text(tags.before_key), key, lark.text(tags.after_key))
            if value.any_text:
                return f"{tag} {lark.until(tags.after_value)}"
            spelt = spelling.python_constants(value)
            words = "|".join(map(escaped, value.words + spelt))
            options = [lark.terminal(opened, f"/{words}/", closed)] if value.words or spelt else []
            if value.others:
                options.append(f"{opened} {self._value({'anyOf': value.others})} {closed}")
            return f"{tag} {lark.rule(' | '.join(options))}"

        items = self._members(self._parameters(node), spelling.tag_names(tags), item, "")
        return f"{lark.text(tags.start)} {items} {lark.text(tags.end)}"

    def _keywords(self, node: Node) -> str:
        """Python's `(name=value)`."""
        start, equals, comma, end = map(self._lark.punctuation, "(=,)")

        def item(key: str, node: Node) -> str:
            return f"{self._lark.terminal(key, equals)} {self._value(node)}"

        keywords = self._members(self._parameters(node), spelling.KEYWORDS, item, comma)
        return f"{start} {keywords} {end}"

    def _parameters(self, node: Node) -> Members:
        """For a format in which they cannot be written as one JSON object."""
        if self._function.strict and (keys := node.keys() - _PLAIN_OBJECT):
            refuse_schema(f"this model's call format cannot enforce {min(keys)!r:.40}")
        return members(node)

    def _braces(self, listed: Members) -> str:
        lark = self._lark
        start, colon, comma, end = map(lark.punctuation, "{:,}")

        def item(key: str, node: Node) -> str:
            return f"{lark.terminal(key, colon)} {self._value(node)}"

        names = spelling.KEYS[self._kind]
        return f"{start} {self._members(listed, names, item, comma)} {end}"

    def _brackets(self, items: Node) -> str:
        (start, comma, end), item = map(self._lark.punctuation, "[,]"), self._value(items)
        return f"{start} ({item} ({comma} {item})*)? {end}"

    def _members(
        self,
        listed: Members,
        naming: spelling.Naming,
        item: Callable[[str, Node], str],
        separator: str,
    ) -> str:
        """`item` is given a member's name as a terminal, and its schema."""
        names = [*map(naming.listed, listed.named)]
        items = [*map(item, (f"/{name}/" for name in names), listed.named.values())]
        further = ""
        if listed.further is not None:
            taken = f" & ~/{'|'.join(names)}/" if names else ""
            further = item(f"(/{naming.further}/{taken})", listed.further)
        return self._lark.any_order(items, len(listed.required), further, separator)

    def _json(self, node: Node) -> str:
        lark = self._lark
        usual = {"whitespace_flexible": False} if lark.form.compact else TIDY_JSON
        style: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
        style |= (usual if lark.usual else LOOSE_JSON) | {"lenient": not self._function.strict}
        return lark.rule(json_rule(self._function.schema.standalone(node), style))


def _is_plain_array(node: Node, unenforced: Iterable[str] = ()) -> bool:
    is_array = node.get("type") == "array" and isinstance(node.get("items"), dict)
    return is_array and node.keys() <= {"type", "items", *unenforced}
