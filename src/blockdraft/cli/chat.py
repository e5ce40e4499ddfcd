"""`blockdraft chat`"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from typer import Option

from blockdraft.api.generation import Chunk
from blockdraft.cli.flags import ModelFlags, SamplingFlags, grouped
from blockdraft.cli.terminal import inert, note, speed_line, write
from blockdraft.errors import BlockdraftError

_COLOURS = {"drafter": "green", "lookup": "cyan", "target": None}
_PREFIX_CACHE_MB = 4096  # A cap: each turn replaces the one before.


@grouped
def chat(
    sampling: SamplingFlags,
    source: ModelFlags,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    show_drafts: Annotated[
        bool, Option("--show-drafts", help="Colour each token by who first guessed it.")
    ] = False,
) -> None:
    """Talk with a model in the terminal."""
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)

    options = sampling.options()
    llm = source.llm(_PREFIX_CACHE_MB)
    opening = [{"role": "system", "content": system}] if system else []
    messages = list(opening)
    note("Ctrl-C stops an answer, /clear starts over, and Ctrl-D leaves.")
    if show_drafts:
        typer.echo("  ".join(typer.style(n, fg=c) for n, c in _COLOURS.items()), err=True)
    for line in _lines():
        if line.strip() == "/clear":
            messages = list(opening)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            answer = _show(llm.stream(asked, **options), show_drafts)
        except BlockdraftError as error:
            note(f"error: {error}" + ", or /clear" * (messages != opening))
        else:
            messages = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    while True:
        try:
            if (line := input("> " if sys.stdin.isatty() else "")).strip():
                yield line
        except KeyboardInterrupt:
            note("")
        except EOFError:
            return


def _show(stream: Iterator[Chunk], coloured: bool) -> str:
    """Print an answer as it comes, and return as much as there was."""
    text = ""
    try:
        for chunk in stream:
            text += chunk.text
            if coloured:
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
