"""From a file, as people really save it, to numbered rows."""

import codecs
import json
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from blockdraft.errors import BlockdraftError, first_line, require_extra
from blockdraft.text.prompts.tables import column_name, is_tabbed_table, table_rows

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[int, Any]]  # Each with its line, or its place where lines mean nothing.

_WRAPPERS = {"data", "prompts", "rows", "examples", "items", "records"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def file_rows(path: Path, columns: Collection[str]) -> Rows:
    """`columns` are the names that mark a table's header."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            return _parquet_rows(path)
        text = _decode(path, path.read_bytes())
    except OSError as error:
        raise BlockdraftError(f"cannot read {path} ({error.strerror}); check the path") from error
    if suffix in (".csv", ".tsv"):
        return table_rows(path, text, columns)
    if suffix in (".json", ".jsonl", ".ndjson") or _is_json(text, suffix, columns):
        return _json_rows(path, text, columns)
    if is_tabbed_table(text, columns):
        return table_rows(path, text, columns)
    return ((n, line.strip()) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _is_json(text: str, suffix: str, columns: Collection[str]) -> bool:
    if suffix != ".txt":
        return text.lstrip()[:1] in "{["
    try:  # A prompt may well begin with a bracket, so it takes a whole row to tell.
        first = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and any(column_name(key) in columns for key in first)


def _decode(path: Path, data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:4]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        # Windows' code page, unless some line is UTF-8 after all, or the file is not text.
        text, line = data.decode("cp1252", "replace"), data.count(b"\n", 0, error.start) + 1
        as_utf8 = data.decode("utf-8", "replace").split("\n")
        if encoding or "\ufffd" in text or any(not (x.isascii() or "\ufffd" in x) for x in as_utf8):
            raise BlockdraftError(
                f"{path}, line {line}: the encoding is mixed or unknown; save the file as UTF-8"
            ) from error
        logger.warning(
            "%s, line %d: not UTF-8, so it is read as Western European (Windows-1252); "
            "save other alphabets as UTF-8",
            *(path, line),
        )
    if "\0" in text:
        raise BlockdraftError(f"{path} is not text; use JSONL, JSON, CSV, TSV, text or Parquet")
    return re.sub(r"\r+\n?", lambda m: "\n" if m[0][-1] == "\n" else "\n" * len(m[0]), text)


def _json_rows(path: Path, text: str, columns: Collection[str]) -> Rows:
    """JSONL and JSON alike are a series of values, and a lone list or wrapper holds the rows."""
    decoder, blank = json.JSONDecoder(), re.compile(r"[\s\ufeff\x1a]*")
    values, position, line = [], 0, 1
    while (start := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and path.suffix.lower() == ".json":
                line = error.lineno
            cause = getattr(error, "msg", "nested too deeply, or a number too long")
            raise BlockdraftError(f"{path}, line {line}: not JSON ({cause}); mend it") from error
        values.append((line, value))
        line += text.count("\n", start, position)

    only = values[0][1] if len(values) == 1 else None
    if isinstance(only, dict) and ({*columns} - _WRAPPERS).isdisjoint(map(column_name, only)):
        only = _unwrapped({column_name(key): value for key, value in only.items()})
    if isinstance(only, list) and not any(map(_is_message, only)):
        return enumerate(only, 1)
    return iter(values)


def _unwrapped(wrapper: dict[str, Any]) -> Any:
    """Its rows, each with the system prompt that stands beside them."""
    rows = next((value for key, value in wrapper.items() if key in _WRAPPERS), None)
    if not isinstance(rows, list) or "system" not in wrapper or any(map(_is_message, rows)):
        return rows
    shared = {"system": wrapper["system"]}
    return [shared | (row if isinstance(row, dict) else {"prompt": row}) for row in rows]


def _is_message(value: Any) -> bool:
    keys = set(map(column_name, value)) if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _parquet_rows(path: Path) -> Rows:
    require_extra("data", "reading Parquet", "pyarrow")
    import pyarrow.parquet

    try:
        return enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1)
    except (pyarrow.ArrowException, OSError) as error:
        raise BlockdraftError(
            f"cannot read {path} ({first_line(error)}); check the file"
        ) from error


def hub_rows(name: str, file: str | None = None) -> Rows:
    """`owner/name[:config][@split]`, or one JSONL `file` of that data set."""
    require_extra("data", "reading a hub data set", "datasets")
    import datasets
    from huggingface_hub import hf_hub_download

    name, _, split = name.partition("@")
    repo, _, config = name.partition(":")
    try:
        if file:
            with Path(hf_hub_download(repo, file, repo_type="dataset")).open("rb") as lines:
                yield from enumerate(map(json.loads, lines), 1)
            return
        yield from enumerate(datasets.load_dataset(repo, config or None, split=split or "train"), 1)
    except Exception as error:  # The hub, the network and the formats each have their own.
        raise BlockdraftError(
            f"cannot load the data set {repo} ({first_line(error)}); check its name and split"
        ) from error
