"""Finding a table's header under its titles, and reading the rows below it."""

import csv
import io
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from blockdraft.errors import BlockdraftError

logger = logging.getLogger(__name__)

MAX_ROW_CHARACTERS = 1 << 20
_MAX_TITLE_ROWS = 10
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # A single column shows no delimiter, so its commas are text.
_ONE_WORD = re.compile(r"[^\W\d][\w.-]*")


class _Line(NamedTuple):
    number: int
    text: str
    delimiter: str = _NO_DELIMITER

    @property
    def cells(self) -> list[str]:
        return next(csv.reader([self.text[:4096]], delimiter=self.delimiter))

    @property
    def filled(self) -> list[str]:
        return [name for cell in self.cells if (name := column_name(cell))]

    def split_at(self, delimiter: str) -> "_Line":
        return self._replace(delimiter=delimiter)


def column_name(header: object) -> str:
    return str(header).strip().strip('"').lower()


def is_tabbed_table(text: str, columns: Collection[str]) -> bool:
    """Spreadsheets save those as .txt."""
    return any(line.delimiter == "\t" for line in _naming(_first_lines(text), columns))


def table_rows(
    path: Path, text: str, columns: Collection[str]
) -> Iterator[tuple[int, dict[str, str]]]:
    """`columns` are the names that mark the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = _header(path, _first_lines(text), columns)
    source = io.StringIO(text.split("\n", top.number - 1)[-1])
    reader = csv.reader(source, delimiter=top.delimiter, skipinitialspace=True, strict=True)
    line = top.number
    try:
        header = next(reader)
        while True:
            line = top.number + reader.line_num
            if (cells := next(reader, None)) is None:
                return
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
            if any(cell.strip() for cell in cells) and cells != header:
                cells += [""] * len(header)  # A short row must not pass for a single column.
                yield line, {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
    except csv.Error as error:
        cause = str(error).replace(f"'{_NO_DELIMITER}'", "the line's end")
        raise BlockdraftError(
            f"{path}, line {line}: {cause}; quote each cell that holds a quote or a separator"
        ) from error


def _first_lines(text: str) -> list[_Line]:
    lines = (_Line(*line) for line in enumerate(text.split("\n"), 1))
    return list(islice((x for x in lines if x.text.strip(_DELIMITERS + " ")), _MAX_TITLE_ROWS + 2))


def _naming(lines: list[_Line], columns: Collection[str]) -> Iterator[_Line]:
    """The lines with one of `columns` in a cell, each split into as many cells as allow that."""
    for line in lines[: _MAX_TITLE_ROWS + 1]:
        splits = (line.split_at(delimiter) for delimiter in _NO_DELIMITER + _DELIMITERS)
        if known := [split for split in splits if any(name in columns for name in split.filled)]:
            yield max(known, key=lambda split: len(split.cells))


def _header(path: Path, lines: list[_Line], columns: Collection[str]) -> _Line:
    if not (candidates := list(_naming(lines, columns))):
        if not lines or not _ONE_WORD.fullmatch(name := column_name(lines[0].text)):
            raise BlockdraftError(
                f"{path} has no header that marks the prompts; name their column prompt"
            )
        logger.info("%s, line %d: taking %r as the header", path, lines[0].number, name)
        return lines[0]

    header = candidates[0]
    if len(header.filled) == 1:  # It may be a title, such as "Prompts".
        header = next((x for x in candidates[1:] if _outranks(x, header, lines)), header)
    is_plain = all(map(_ONE_WORD.fullmatch, header.filled))
    for above in (x.split_at(header.delimiter) for x in lines if x.number < header.number):
        if not is_plain and len(above.filled) >= len(header.filled) > 1:
            raise BlockdraftError(
                f"{path}, line {above.number}: this may be the header, or line {header.number}; "
                "name the prompts' column prompt, or remove the lines above the header"
            )
    return header


def _outranks(line: _Line, title: _Line, lines: list[_Line]) -> bool:
    """Whether `line` is a header, and not one of the rows under `title`."""
    if len(line.filled) == 1:
        return not any(title.number < other.number < line.number for other in lines)
    below = next((x.split_at(line.delimiter) for x in lines if x.number > line.number), None)
    # A cell of several lines leaves a quote open, and hides the cells after it.
    return bool(below and (len(below.cells) == len(line.cells) or below.text.count('"') % 2))
