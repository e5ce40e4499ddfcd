"""Finding a table's header under its titles, and reading the rows below it."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from blockdraft.errors import BlockdraftError
from blockdraft.text.prompts.layouts import MAX_ROW_CHARACTERS, PROMPT_FIELDS, field_name

logger = logging.getLogger(__name__)

_MAX_TITLE_ROWS = 10
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # A single column shows no delimiter, so its commas are text.
_ONE_WORD = re.compile(r"[^\W\d][\w.-]*")


def table_rows(path: Path, file: TextIO) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    filled = ((n, text) for n, text in enumerate(file, 1) if text.strip(f'{_DELIMITERS}" \n'))
    top, delimiter = _header(path, list(islice(filled, _MAX_TITLE_ROWS + 2)))
    file.seek(0)
    lines, is_wide = islice(file, top - 1, None), delimiter != _NO_DELIMITER
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_wide, strict=True)
    line, empty = top, []
    try:
        header, line = next(reader), top + reader.line_num
        # A repeated name gains spaces, so that no cell hides another.
        names = [name + " " * header[:n].count(name) for n, name in enumerate(header)]
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under {len(header)} headings")
            row = dict(zip(names, map(str.strip, cells + [""] * len(header)), strict=False))
            if cells == [""] and not is_wide:  # An empty prompt, unless the file ends so.
                empty.append((line, row))
            elif any(row.values()) and cells != header:
                yield from (*empty, (line, {k: v for k, v in row.items() if v or k.strip()}))
                empty.clear()
            line = top + reader.line_num
    except csv.Error as error:
        cause = str(error).replace(f"'{_NO_DELIMITER}'", "the line's end")
        remedy = "quote each cell that holds a quote or a separator"
        raise BlockdraftError(f"{path}, line {line}: {cause}; {remedy}") from error


def _header(path: Path, lines: list[tuple[int, str]]) -> tuple[int, str]:
    """The line and delimiter of the first row that names a prompt field and is no title."""
    top, delimiter, names = -1, _NO_DELIMITER, list[str]()
    for n, (_, text) in enumerate(lines[: _MAX_TITLE_ROWS + 1]):
        splits = {x: _cells(text, x) for x in _NO_DELIMITER + _DELIMITERS}
        fits = [x for x, cells in splits.items() if not {*cells}.isdisjoint(PROMPT_FIELDS)]
        if not (widest := max(fits, key=lambda x: len(splits[x]), default="")):
            continue
        own, below = [*filter(None, splits[widest])], lines[n + 1][1] if lines[n + 1 :] else "\n"
        # A cell of several lines leaves a quote open, and hides the cells after it.
        heads_table = len(_cells(below, widest)) == len(splits[widest]) or below.count('"') % 2
        # A lone name, such as "Prompts", is a title if a second one follows it, or a table does.
        if not (title := names) or (heads_table if len(own) > 1 else n == top + 1):
            top, delimiter, names = n, widest, own
            if title or len(own) > 1:
                break
    if not names:
        if not lines or not _ONE_WORD.fullmatch(name := field_name(lines[0][1])):
            raise BlockdraftError(f"{path} has no header for the prompts; name their column prompt")
        logger.info("%s, line %d: taking %r as the header", path, lines[0][0], name)
        return lines[0][0], delimiter
    for number, text in lines[:top] if not all(map(_ONE_WORD.fullmatch, names)) else ():
        if sum(map(bool, _cells(text, delimiter))) >= len(names) > 1:
            raise BlockdraftError(
                f"{path}, line {number}: this may be the header, or line {lines[top][0]}; "
                "name the prompts' column prompt, or remove the lines above the header"
            )
    return lines[top][0], delimiter


def _cells(line: str, delimiter: str) -> list[str]:
    return [*map(field_name, next(csv.reader([line[:4096]], delimiter=delimiter)))]
