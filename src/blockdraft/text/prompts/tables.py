"""Finding a table's header under its titles, and reading the rows below it."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from blockdraft.errors import BlockdraftError
from blockdraft.text.prompts.layouts import MAX_ROW_CHARACTERS, PROMPT_FIELDS, field_name

logger = logging.getLogger(__name__)

_MAX_TITLE_ROWS = 10
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # A single column shows no delimiter, so its commas are text.
_ONE_WORD = re.compile(r"[^\W\d][\w.-]*")


class _Line(NamedTuple):
    number: int
    text: str
    delimiter: str = _NO_DELIMITER

    def cells(self, delimiter: str = "") -> list[str]:
        return next(csv.reader([self.text[:4096]], delimiter=delimiter or self.delimiter))

    def names(self, delimiter: str = "") -> list[str]:
        return [name for cell in self.cells(delimiter) if (name := field_name(cell))]


def table_rows(path: Path, file: TextIO) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    filled = (_Line(*x) for x in enumerate(file, 1) if x[1].strip(f'{_DELIMITERS}" \n'))
    top = _header(path, list(islice(filled, _MAX_TITLE_ROWS + 2)))
    file.seek(0)
    lines, is_wide = islice(file, top.number - 1, None), top.delimiter != _NO_DELIMITER
    reader = csv.reader(lines, delimiter=top.delimiter, skipinitialspace=is_wide, strict=True)
    line, empty = top.number, []
    try:
        names = _names(header := next(reader))
        line = top.number + reader.line_num
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
            row = dict(zip(names, map(str.strip, cells + [""] * len(header)), strict=False))
            if cells == [""] and not is_wide:  # A row of its own, unless only such follow.
                empty.append((line, row))
            elif any(row.values()) and cells != header:
                yield from (*empty, (line, {k: v for k, v in row.items() if v or k.strip()}))
                empty.clear()
            line = top.number + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(f"'{_NO_DELIMITER}'", "the line's end")
        raise BlockdraftError(
            f"{path}, line {line}: {cause}; quote each cell that holds a quote or a separator"
        ) from error


def _names(header: list[str]) -> list[str]:
    """A repeated name gains spaces, so that no cell hides another."""
    return [name + " " * header[:n].count(name) for n, name in enumerate(header)]


def _header(path: Path, lines: list[_Line]) -> _Line:
    candidates = []
    for line in lines[: _MAX_TITLE_ROWS + 1]:
        if fit := [x for x in _NO_DELIMITER + _DELIMITERS if {*line.names(x)} & {*PROMPT_FIELDS}]:
            splits = (line._replace(delimiter=delimiter) for delimiter in fit)
            candidates.append(max(splits, key=lambda split: len(split.cells())))
    if not candidates:
        if not lines or not _ONE_WORD.fullmatch(name := field_name(lines[0].text)):
            raise BlockdraftError(
                f"{path} has no header that marks the prompts; name their column prompt"
            )
        logger.info("%s, line %d: taking %r as the header", path, lines[0].number, name)
        return lines[0]

    header = candidates[0]
    if len(header.names()) == 1:  # It may be a title, such as "Prompts".
        header = next((x for x in candidates[1:] if _outranks(x, header, lines)), header)
    is_plain = all(map(_ONE_WORD.fullmatch, names := header.names()))
    for above in (line for line in lines if line.number < header.number):
        if not is_plain and len(above.names(header.delimiter)) >= len(names) > 1:
            raise BlockdraftError(
                f"{path}, line {above.number}: this may be the header, or line {header.number}; "
                "name the prompts' column prompt, or remove the lines above the header"
            )
    return header


def _outranks(line: _Line, title: _Line, lines: list[_Line]) -> bool:
    """Whether `line` is a header, and not one of the rows under `title`."""
    if len(line.names()) == 1:
        return not any(title.number < other.number < line.number for other in lines)
    below = next((x for x in lines if x.number > line.number), line._replace(text="\n"))
    # A cell of several lines leaves a quote open, and hides the cells after it.
    return len(below.cells(line.delimiter)) == len(line.cells()) or below.text.count('"') % 2 == 1
