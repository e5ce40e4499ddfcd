"""How each family of models marks its thoughts and writes its tool calls.

A format is data. Both the grammar that constrains a call and the parser that reads it follow it.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

GAP = r"[ \t\r\n]{0,32}"  # Bounded, so that a weak model cannot pad for ever.
GEMMA_QUOTE = '<|"|>'
_ARGUMENTS_START = {"json": rf"{GAP}\{{", "gemma": rf"{GAP}\{{", "python": r"\(", "tags": f"{GAP}<"}
_NAME_AGAIN = "\0"  # Stands for the function's name, where a call repeats it.


@dataclass(frozen=True)
class Piece:
    """Fixed text: as the model was taught it, and a pattern for what is also accepted."""

    usual: str = ""
    pattern: str = ""  # In the syntax that Python's and Rust's regular expressions share.

    def __add__(self, other: "Piece") -> "Piece":
        return Piece(self.usual + other.usual, self.pattern + other.pattern)


def escaped(text: str) -> str:
    return re.sub(r"[^\w\x80-\U0010ffff]", lambda match: rf"\x{ord(match[0]):02x}", text)


def exact(usual: str, *others: str) -> Piece:
    return Piece(usual, f"(?:{'|'.join(map(escaped, (usual, *others)))})")


def spaced(usual: str) -> Piece:
    """With any white space before each word or punctuation mark, and after a final space."""
    words = re.findall(r"[{}\[\],:]|[^\s{}\[\],:]+|\s$", usual)
    return Piece(usual, "".join(GAP + escaped(word.strip()) for word in words))


def optional(pattern: str) -> Piece:
    return Piece("", f"(?:{pattern})?")


class Thoughts(NamedTuple):
    opener: str
    closer: str


class Tags(NamedTuple):
    """Arguments as tags. A string is not quoted, so only the schema tells a value's type."""

    before_key: Piece
    after_key: Piece
    after_value: str  # A value cannot hold this.
    end: Piece
    start: Piece = Piece()
    padding: str = ""  # On both sides of a value, and no part of it.

    @property
    def key(self) -> str:
        """A pattern for any key that can be written."""
        return f"[^{escaped(self.after_key.usual[0])}]*"


# A value's end takes the next tag's "<" with it, so that a value can hold "</parameter>".
_QWEN_PARAMETERS = Tags(
    exact("parameter="), exact(">"), "</parameter>\n<", exact("/function>"), spaced("\n<"), "\n"
)


class CallFormat(NamedTuple):
    openers: tuple[str, ...]  # Every call begins with one of these,
    before_name: Piece  # which is part of this.
    after_name: Piece
    after_arguments: Piece
    between: Piece | None = None  # From one call's arguments to the next name, if they are a list.
    arguments: Literal["json", "tags", "gemma", "python"] = "json"
    tags: Tags = _QWEN_PARAMETERS  # If the arguments are such.
    first_openers: tuple[str, ...] = ()  # These count only at the very start of an answer,
    after_bare_name: tuple[str, ...] = ()  # as does a function's name with one of these.
    parallel: bool = True
    compact: bool = False  # Whether its JSON usually has no spaces.
    ignored: tuple[str, ...] = ()  # Markup around content.
    before_content: str = ""
    before_part: Piece = Piece()  # What may come between a thought or a call and the next part.

    def head(self, names: str, before: Piece | None = None) -> str:
        """A pattern for a call up to its arguments. Its group is one of the pattern `names`."""
        start = (before or self.before_name).pattern
        after = self.after_name.pattern.replace(_NAME_AGAIN, r"\1")
        return f"{start}({names}){after}(?={_ARGUMENTS_START[self.arguments]})"

    def naming(self, name: str) -> Piece:
        """From a function's name to its arguments."""
        usual = self.after_name.usual.replace(_NAME_AGAIN, name)
        pattern = self.after_name.pattern.replace(_NAME_AGAIN, escaped(name))
        return exact(name) + Piece(usual, pattern)


_NAME = spaced('{"name": ') + exact('"')
_ARGUMENTS = exact('"') + spaced(", ") + exact('"arguments"', '"parameters"') + spaced(": ")
_ID = "[a-zA-Z0-9]{1,32}"


def _json_list(opener: str) -> CallFormat:
    end = optional(spaced(', "id": ').pattern + f'"{_ID}"') + spaced("}")
    first = exact(opener) + spaced("[") + _NAME
    return CallFormat((opener,), first, _ARGUMENTS, end + spaced("]"), end + spaced(", ") + _NAME)


def _glm_tags(space: str) -> CallFormat:
    gap = Piece(space, GAP)
    after_key = exact("</arg_key>") + gap + exact("<arg_value>")
    tags = Tags(gap + exact("<arg_key>"), after_key, "</arg_value>", gap + exact("</tool_call>"))
    return CallFormat(
        ("<tool_call>",), exact("<tool_call>"), Piece(), Piece(), arguments="tags", tags=tags
    )


HERMES = CallFormat(  # Also Qwen 2.5 and 3, SmolLM3 and Granite 4.
    ("<tool_call>",),
    exact("<tool_call>") + spaced("\n") + _NAME,
    _ARGUMENTS,
    spaced("}\n</tool_call>"),
)
QWEN_TAGS = CallFormat(
    ("<tool_call>",),
    exact("<tool_call>") + spaced("\n<function="),
    exact(">"),
    spaced("\n</tool_call>"),
    arguments="tags",
)
GLM_4 = CallFormat(  # A call is a turn that has the function's name on its first line.
    ("<|assistant|>",),
    optional(escaped("<|assistant|>")),
    exact("\n", " \n"),
    Piece(),
    after_bare_name=("\n", " \n"),
    before_part=optional(escaped("<|assistant|>")),
)
GLM_4_5, GLM_4_7 = _glm_tags("\n"), _glm_tags("")
GRANITE_3, MISTRAL_LIST = _json_list("<|tool_call|>"), _json_list("[TOOL_CALLS]")
MISTRAL = CallFormat(
    ("[TOOL_CALLS]",),
    exact("[TOOL_CALLS]"),
    optional(escaped("[CALL_ID]") + _ID) + exact("[ARGS]"),
    Piece(),
)
_BARE = ('{"name"', '{"type": "function", "name"')
LLAMA_3 = CallFormat(
    ("<|python_tag|>",),
    optional(escaped("<|python_tag|>")) + exact(*_BARE) + spaced(": ") + exact('"'),
    exact('"') + spaced(", ") + exact('"parameters"', '"arguments"') + spaced(": "),
    spaced("}"),
    first_openers=_BARE,
    parallel=False,
)
GEMMA_4 = CallFormat(
    ("<|tool_call>",),
    exact("<|tool_call>call:"),
    Piece(),
    spaced("<tool_call|>"),
    arguments="gemma",
    compact=True,
)
LFM2 = CallFormat(
    ("<|tool_call_start|>",),
    exact("<|tool_call_start|>") + spaced("["),
    Piece(),
    spaced("]<|tool_call_end|>"),
    spaced(", "),
    arguments="python",
)
_R1 = "<\uff5ctool\u2581{}\uff5c>".format
_R1_NAME = exact(_R1("call\u2581begin") + "function" + _R1("sep"))
_R1_END = spaced("\n```" + _R1("call\u2581end"))
DEEPSEEK_R1 = CallFormat(  # Its distillations are Qwen and Llama models.
    (_R1("calls\u2581begin"),),
    exact(_R1("calls\u2581begin")) + _R1_NAME,
    exact("\n```json\n"),
    _R1_END + spaced(_R1("calls\u2581end")),
    _R1_END + spaced("\n") + _R1_NAME,
)
_CHANNELS, _TURN = ("<|channel|>commentary", "<|channel|>analysis"), "<|start|>assistant"
_RECIPIENTS = tuple(f"{header} to=functions." for header in (*_CHANNELS, _TURN, ""))
_FINAL = "<|channel|>final<|message|>"
HARMONY = CallFormat(  # gpt-oss. The recipient comes before or after the channel.
    _RECIPIENTS[:-1],
    exact(*_RECIPIENTS),
    optional(exact(*_CHANNELS).pattern)
    + exact(" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json", " code", "")
    + exact("<|message|>"),
    Piece(),
    first_openers=_RECIPIENTS[-1:],
    parallel=False,
    compact=True,
    ignored=(
        *(_TURN, "<|end|>", _FINAL, "<|channel|>commentary<|message|>"),
        "<|channel|>final <|constrain|>json<|message|>",
    ),
    before_content=_FINAL,
    before_part=optional(escaped(_TURN)),
)
_TO_USER = " to=user<|message|>"
MUSE = CallFormat(  # As in Harmony, each part of an answer is a message with a recipient.
    (f"{_TURN} to=",),
    exact(" to=", f"{_TURN} to="),
    exact('<|message|><atem:function_calls>\n<atem:invoke name="')
    + Piece(_NAME_AGAIN, _NAME_AGAIN)
    + exact('">'),
    spaced("\n</atem:function_calls>"),
    arguments="tags",
    tags=Tags(
        Piece("\n", GAP) + exact('<atem:parameter name="'),
        exact('">'),
        "</atem:parameter>",
        spaced("\n</atem:invoke>"),
    ),
    first_openers=(" to=",),
    ignored=(_TURN, "<|eom|>", _TO_USER, _TURN + _TO_USER),
    before_content=_TO_USER,
    before_part=optional(escaped("<|eom|>")) + optional(escaped(_TURN)),
)

# By what gives each away in a chat template's source. An earlier one goes first.
CALL_FORMATS = {
    "<|channel|>": HARMONY,
    "<|tool_call>": GEMMA_4,
    "<atem:invoke": MUSE,
    "<parameter=": QWEN_TAGS,
    "</arg_key><arg_value>": GLM_4_7,
    "<arg_key>": GLM_4_5,
    "在调用上述函数时": GLM_4,
    "<tool_call>": HERMES,
    "<|tool_call|>": GRANITE_3,
    "[ARGS]": MISTRAL,
    "[TOOL_CALLS]": MISTRAL_LIST,
    '"parameters": dictionary': LLAMA_3,
    "<|tool_call_start|>": LFM2,
    "List of tools: ": LFM2,
    _R1("sep"): DEEPSEEK_R1,
}
_THOUGHTS = {
    "<|channel|>": Thoughts("<|channel|>analysis<|message|>", "<|end|>"),
    "<|channel>": Thoughts("<|channel>thought", "<channel|>"),
    " to=self<|message|>": Thoughts(" to=self<|message|>", "<|eom|>"),
    "[THINK]": Thoughts("[THINK]", "[/THINK]"),
    "think>": Thoughts("<think>", "</think>"),
}


def thoughts_format(template_source: str) -> Thoughts | None:
    return next((form for sign, form in _THOUGHTS.items() if sign in template_source), None)
