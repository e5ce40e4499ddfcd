"""Writing to the terminal. Control characters from a model or a file are escaped."""

import errno
import logging
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from blockdraft.amounts import counted
from blockdraft.api.generation import Chunk, Completion
from blockdraft.api.llm import LLM
from blockdraft.api.options import Options
from blockdraft.text.tokenizer import Prompt

if TYPE_CHECKING:
    from rich.progress import Progress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LOG_INTERVAL = 60.0  # Seconds.


def inert(text: str) -> str:
    """Spell out the control characters, with which text could move the cursor or worse."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def write(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        stream.write(inert(text) if stream.isatty() else text)
        stream.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:  # Its word for a closed pipe.
            raise BrokenPipeError(errno.EPIPE, "the pipe is closed") from error
        raise


def write_command(words: list[str]) -> None:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    write(join(words) + "\n")


def note(line: str) -> None:
    write(f"{line}\n", sys.stderr)


def fields_of(completion: Completion) -> dict[str, Any]:
    return {name: value for name, value in vars(completion).items() if value is not None}


def speed_line(completion: Completion) -> str:
    tokens = counted(len(completion.token_ids), "token")
    cut = ", cut at the length limit" if completion.finish_reason == "length" else ""
    return (
        f"{tokens}, {completion.tokens_per_second:.1f} tokens/s, "
        f"{completion.tokens_per_pass:.2f} tokens/pass ({completion.backend} back end{cut})"
    )


def progress_bars(*, shown: bool = True, transient: bool = False) -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=1,
        speed_estimate_period=300,
        redirect_stdout=False,
        transient=transient,
        disable=not (shown and sys.stderr.isatty()),
    )


@contextmanager
def counting(
    verb: str, things: str, total: int, done: int = 0, *, transient: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a progress bar. Without a terminal, it logs lines."""
    with progress_bars(transient=transient) as progress:
        task = progress.add_task("", total=total, completed=done, status="")
        logged = time.monotonic()

        def advance(more: int) -> None:
            nonlocal done, logged
            done += more
            status = f"{verb} {done:,} of {total:,} {things}"
            progress.update(task, completed=done, status=status)
            if progress.disable and time.monotonic() - logged >= _LOG_INTERVAL:
                note(status)
                logged = time.monotonic()

        advance(0)
        yield advance


def stream_with_progress(llm: LLM, prompt: Prompt, options: Options) -> Iterator[Chunk]:
    """`llm.stream`, with a bar for as long as a long prompt is being read."""
    bar, advance, shown = ExitStack(), None, 0

    def on_prefill(read: int, total: int) -> None:
        nonlocal advance, shown
        if advance:
            advance(read - shown)
        else:
            advance = bar.enter_context(counting("read", "tokens", total, read, transient=True))
        shown = read

    def chunks(stream: Iterator[Chunk]) -> Iterator[Chunk]:
        with bar:
            first = next(stream)
        yield first
        yield from stream

    return chunks(llm.stream(prompt, on_prefill=on_prefill, **options))


class NoteHandler(logging.Handler):
    has_times = False

    def emit(self, record: logging.LogRecord) -> None:
        when = time.strftime("%Y-%m-%d %H:%M:%S ") if self.has_times else ""
        note(when + "warning: " * (record.levelno >= logging.WARNING) + self.format(record))


def log_with_times() -> None:
    """For the rest of this command."""
    for handler in logging.getLogger("blockdraft").handlers:
        if isinstance(handler, NoteHandler):
            handler.has_times = True
