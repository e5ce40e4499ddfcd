"""From a user's file to text."""

import io
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from blockdraft.errors import BlockdraftError
from blockdraft.formats.binary import kind_of

logger = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_UNMARKED = {0: ["utf_16_be"], 1: ["utf_16_le"]}  # No BOM, by the place of the first zero byte.
_SAMPLE_BYTES = 1 << 23


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file from its start, with every line ending read as a line feed."""
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            sample = file.read(_SAMPLE_BYTES) + file.readline()
            if file.read(1):  # In UTF-16, a line feed's byte may be half a character.
                sample = sample[: len(sample) // 2 * 2]
            file.seek(0)
            yield io.TextIOWrapper(file, _encoding(sample, path))
    except OSError as error:
        raise BlockdraftError(f"cannot read {path} ({error.strerror}); check the path") from error
    except UnicodeError as error:
        raise BlockdraftError(f"{path} changes its encoding; save it as UTF-8") from error


def decode(data: bytes, name: object) -> str:
    return data.decode(_encoding(data, name))


def refuse_binary(start: bytes, name: object) -> None:
    if kind := kind_of(start):
        raise BlockdraftError(f"{name} is {kind.name}; {kind.to_text}")


def _encoding(data: bytes, name: object) -> str:
    from charset_normalizer import from_bytes

    refuse_binary(data, name)
    # chunk_size=0 turns off the scoring, which misreads "£5": the first valid encoding wins.
    allowed = _UNMARKED.get(data.find(0, 0, 2), _ENCODINGS)
    best = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=allowed, preemptive_behaviour=False
    ).best()
    if best is None or "\0" in str(best):
        raise BlockdraftError(f"{name} is not text in a known encoding; save it as UTF-8 text")
    if best.encoding == "cp1252":
        logger.warning(
            "%s is not UTF-8, so it is read as Western European (Windows-1252); "
            "save other alphabets as UTF-8",
            name,
        )
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
