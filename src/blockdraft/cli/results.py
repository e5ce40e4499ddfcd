"""The file that `generate --out` writes, and that a later command continues."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from blockdraft.cli.terminal import note
from blockdraft.errors import BlockdraftError

_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet")
_OPENING = b'{"row": '


class Results:
    """A line for each answered row. Its `request` is a hash of the row, model and options."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self.requests: dict[int, str] = {}  # Of the rows that earlier commands answered.
        self._end: int | None = None  # Of the last whole line, if an interruption cut the next.
        file.seek(0)
        for number, line in enumerate(file, 1):
            begun = line.rstrip(b"\0")  # A power cut may leave zeros for what was not yet written.
            if not line.endswith(b"\n") and begun.startswith(_OPENING[: len(begun)]):
                self._end = file.tell() - len(line)
            elif line.strip():
                self._read(number, line)

    def _read(self, number: int, line: bytes) -> None:
        try:
            record = json.loads(line)
            self.requests[int(record["row"])] = record["request"]
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise BlockdraftError(
                f"{self.path}, line {number}: not a result of this command; choose a new --out"
            ) from error

    def drop_cut_line(self) -> None:
        if self._end is not None:
            self._file.truncate(self._end)

    def add(self, record: dict[str, Any]) -> None:
        text = json.dumps(record, ensure_ascii=False)
        self._file.write(text.encode(errors="backslashreplace") + b"\n")
        self._file.flush()


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    if path.suffix.lower() in _OTHER_FORMATS or (path.exists() and not path.is_file()):
        raise BlockdraftError(f"cannot write JSON lines to {path}; name a .jsonl file")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BlockdraftError(
                f"another command is writing {path}; wait for it, or choose a new --out"
            ) from error
        try:
            yield Results(path, file)
        except KeyboardInterrupt:
            note(f"stopped; repeat the command to continue {path}")
            raise
