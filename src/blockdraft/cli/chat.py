"""`blockdraft chat`"""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Option

from blockdraft.api.generation import Chunk
from blockdraft.api.llm import LLM
from blockdraft.api.options import DEFAULT_MAX_TOKENS, Options
from blockdraft.cli.documents import STDIN, joined, read_document
from blockdraft.cli.flags import ModelFlags, SamplingFlags, SystemFlag, grouped
from blockdraft.cli.terminal import inert, note, speed_line, write
from blockdraft.errors import BlockdraftError
from blockdraft.text.template import Message

_COLOURS = {
    "drafter": "green",
    "draft_model": "yellow",
    "lookup": "cyan",
    "grammar": "magenta",
    "target": None,
}
_PREFIX_CACHE_MB = 4096  # A cap: each turn replaces the one before.
_HELP = """\
/file PATH   send a text file with your next message
/clear       start over
/bye         exit (or Ctrl-D)
Ctrl-C       stop an answer
Alt-Enter    insert a line break; pasted lines are also sent as one message
Up, Ctrl-R   recall or search what you sent before"""


@grouped
def chat(
    sampling: SamplingFlags,
    source: ModelFlags,
    system: SystemFlag = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour accepted draft tokens by their source.")
    ] = False,
) -> None:
    """Talk with a model in the terminal."""
    options = sampling.options()
    talk = _Chat(source.llm(_PREFIX_CACHE_MB), options, system, show_drafts)
    note("/help lists the commands, and /bye exits.")
    if show_drafts:
        legend = ", ".join(typer.style(n, fg=c) for n, c in _COLOURS.items() if c)
        typer.echo(f"Draft tokens are coloured by source: {legend}.", err=True)
    for entry in _entries():
        try:
            match entry.strip().split(maxsplit=1):
                case []:
                    pass
                case ["/bye" | "/exit" | "/quit"]:
                    return
                case ["/help" | "/?"]:
                    note(_HELP)
                case ["/clear"]:
                    talk.clear()
                case ["/file", *name]:
                    talk.attach("".join(name).strip("'\""))
                case _:  # Models have commands of their own, such as /no_think.
                    talk.answer(entry)
        except BlockdraftError as error:
            note(f"error: {error}")
        except KeyboardInterrupt:
            note("\nstopped")


class _Chat:
    def __init__(self, llm: LLM, options: Options, system: str | None, coloured: bool) -> None:
        self._llm, self._options, self._coloured = llm, options, coloured
        self._opening = [{"role": "system", "content": system}] if system else []
        self._history: list[Message] = []  # Alternating questions and answers.
        self._attached: list[str] = []

    def clear(self) -> None:
        self._history, self._attached = [], []

    def attach(self, name: str) -> None:
        if name in ("", STDIN):
            raise BlockdraftError("/file needs a path; type one after it")
        self._attached.append(text := read_document(name))
        note(f"{name} ({len(text):,} characters) goes with your next message")

    def answer(self, text: str) -> None:
        question = {"role": "user", "content": joined(*self._attached, text)}
        self._attached = []
        kept = self._fitting([*self._history, question])
        stream = self._llm.stream([*self._opening, *kept], **self._options)
        if dropped := (len(self._history) + 1 - len(kept)) // 2:
            oldest = "oldest turn is" if dropped == 1 else f"{dropped} oldest turns are"
            note(f"the context is full, so the {oldest} forgotten")
        self._history = [*kept, {"role": "assistant", "content": self._show(stream)}]

    def _fitting(self, messages: list[Message]) -> list[Message]:
        """The newest messages that leave room for an answer.

        Dropping any forces a full prefill, so enough are dropped to last several turns.
        """
        context = self._llm.context_length
        limit = context - min(self._options.get("max_tokens") or DEFAULT_MAX_TOKENS, context // 4)
        while len(messages) > 1 and self._tokens(messages) > limit:
            messages, limit = messages[2:], min(limit, context * 2 // 3)
        return messages

    def _tokens(self, messages: list[Message]) -> int:
        return self._llm.count_tokens([*self._opening, *messages], **self._options)

    def _show(self, stream: Iterator[Chunk]) -> str:
        """Print an answer as it comes, and return it even if it was interrupted."""
        text = ""
        try:
            for chunk in stream:
                text += chunk.text
                if self._coloured:
                    for piece, origin in zip(chunk.pieces, chunk.sources, strict=True):
                        typer.secho(inert(piece), fg=_COLOURS[origin], nl=False, color=True)
                else:
                    write(chunk.text)
                if chunk.completion:
                    write("\n")
                    note(speed_line(chunk.completion))
        except KeyboardInterrupt:
            note("\nstopped")
        return text


def _entries() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
