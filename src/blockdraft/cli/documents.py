"""Text that goes before a question: named files, and what is piped in."""

import io
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

from blockdraft.cli.terminal import note
from blockdraft.errors import BlockdraftError
from blockdraft.text.encodings import decode, refuse_binary

STDIN = "-"
_SECONDS_BEFORE_NOTICE = 2
_MOST_BYTES = 16 << 20  # Several times the longest context.


def joined(*texts: str | None) -> str:
    """Join as paragraphs. The last is not stripped, since the model may have to continue it."""
    *earlier, last = [text for text in texts if text] or [""]
    return "".join(text.rstrip("\r\n") + "\n\n" for text in earlier) + last


def read_document(name: str) -> str:
    if name == STDIN:
        return _read_stdin() if sys.stdin else ""
    try:
        with Path(os.path.expanduser(name)).open("rb") as file:  # noqa: PTH111 (`Path`'s can raise)
            return _read(file, name).replace("\r\n", "\n")
    except OSError as error:
        raise BlockdraftError(f"cannot read {name} ({error.strerror}); check the path") from error


def _read(file: BinaryIO, name: str) -> str:
    if len(data := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
        refuse_binary(data, name)
        raise BlockdraftError(f"{name} is over {_MOST_BYTES >> 20} MB; give a part of it")
    return decode(data, name)


def piped_text(read_elsewhere: Sequence[str]) -> str:
    """`read_elsewhere` are the command's files, of which one may be standard input."""
    is_free = _is_redirected() and not any(map(_is_stdin, read_elsewhere))
    return read_document(STDIN) if is_free else ""


def _read_stdin() -> str:
    """It may be a pipe that was only inherited, and will never close."""
    notice = f"waiting for standard input to end; if there is none to read, add `< {os.devnull}`"
    (timer := threading.Timer(_SECONDS_BEFORE_NOTICE, note, [notice])).start()
    try:
        return _read(sys.stdin.buffer, "standard input").replace(os.linesep, "\n")
    finally:
        timer.cancel()


def _is_redirected() -> bool:
    try:
        return bool(sys.stdin) and not os.isatty(sys.stdin.fileno())
    except io.UnsupportedOperation:
        return False


def _is_stdin(name: str) -> bool:
    path = Path(name)
    return name == STDIN or (
        path.exists() and os.path.samestat(path.stat(), os.fstat(sys.stdin.fileno()))
    )
