"""Reading JSON with useful errors, and writing files so that a crash leaves the old one."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from blockdraft.errors import BlockdraftError
from blockdraft.system import change_time

_PAUSES = (0.01, 0.1, 0.2, 0.5, 1, 2) if sys.platform == "win32" else ()  # Seconds.


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise BlockdraftError(f"cannot read {path} ({error.strerror}); check the folder") from error
    except (ValueError, RecursionError) as error:
        raise BlockdraftError(f"{path} is not valid JSON ({error}); restore the file") from error
    if not isinstance(value, dict):
        raise BlockdraftError(f"{path} does not hold a JSON object; restore the file")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` once the block has written it."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        with temporary.open("r+b") as file:  # Windows flushes only what is open for writing.
            os.fsync(file.fileno())
        _move(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(lock: Path, busy: str = "") -> Iterator[None]:
    """Hold a lock, which is a file for as long. `busy` is the error if another process has it."""
    import filelock

    try:
        held = filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout as error:
        raise BlockdraftError(busy) from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):  # On Windows, releasing it does this.
                lock.unlink()


def stamp(paths: Iterable[Path]) -> tuple[tuple[int, ...], ...]:
    """Changes whenever one of the files does, and reads none of them."""
    files = ((path.stat(), change_time(path)) for path in sorted(paths))
    return tuple((x.st_ino, x.st_size, x.st_mtime_ns, changed) for x, changed in files)


def require_unused(path: Path, option: str, *, for_file: bool = False) -> None:
    """A new folder may replace an empty one, but not the one that the user stands in."""
    if path.exists() and (
        for_file or not path.is_dir() or any(path.iterdir()) or path.samefile(".")
    ):
        raise BlockdraftError(f"{path} already exists; choose a new {option}")


def nearest_folder(path: Path) -> Path:
    """The folder itself if it exists, or else the closest above it that does."""
    return next(filter(Path.is_dir, (path, *path.absolute().parents)))


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a new file or folder, which appears whole or not at all."""
    beside = nearest_folder(path.parent)
    with tempfile.TemporaryDirectory(dir=beside, prefix=f".{path.name}.") as scratch:
        yield (temporary := Path(scratch) / "new")
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            path.rmdir()
        _move(temporary, path)


def _move(source: Path, target: Path) -> None:
    """Windows refuses while any program has either open, as a virus scanner has each new file."""
    for seconds in _PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, value: dict[str, Any]) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")
