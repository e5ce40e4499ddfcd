"""From a user's file to text."""

import io
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TextIO

from blockdraft.errors import BlockdraftError

logger = logging.getLogger(__name__)

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # The first that fits is taken.
_UNMARKED = ["utf_16_le", "utf_16_be"]  # Anything fits these, so it takes an early zero byte.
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


def _encoding(data: bytes, name: object) -> str:
    from charset_normalizer import from_bytes

    # Prompts may look like noise, so the library's measure of oddness is left out of the choice.
    allowed = _ENCODINGS + _UNMARKED * (b"\0" in data[:4])
    fits = from_bytes(data, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False)
    best = min(
        (fit for fit in fits if "\0" not in str(fit)),
        key=lambda fit: (min(allowed.index(fit.encoding), len(_ENCODINGS)), len(fit.output())),
        default=None,
    )
    if best is None:
        raise BlockdraftError(f"{name} is not text in a known encoding; save it as UTF-8 text")
    if best.encoding == "cp1252":
        logger.warning(
            "%s is not UTF-8, so it is read as Western European (Windows-1252); "
            "save other alphabets as UTF-8",
            name,
        )
    return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
