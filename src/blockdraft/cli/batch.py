"""`generate --prompts`: rows in, and their answers out in the same order."""

import hashlib
import heapq
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import tee
from typing import IO, Any, NamedTuple

from blockdraft.api.generation import Completion
from blockdraft.api.llm import LLM
from blockdraft.api.options import Options
from blockdraft.api.source import model_digest
from blockdraft.cli.flags import ModelFlags
from blockdraft.cli.results import Results
from blockdraft.cli.terminal import counting, fields_of, note, speed_line, write
from blockdraft.errors import BlockdraftError
from blockdraft.text.messages import Conversation
from blockdraft.text.prompts.reader import read_rows
from blockdraft.text.templates.given import given_template

_CHECKED_ROWS = 100
_NAMED_FAILURES = 10


class _Row(NamedTuple):
    number: int
    prompt: dict[str, Any]  # As `LLM.stream_batch` takes it.
    columns: dict[str, Any]

    def record(self, completion: Completion, **more: str) -> dict[str, Any]:
        """A column whose name is taken, such as `text`, comes back as `input_text`."""
        ours = fields_of(completion) | more
        record: dict[str, Any] = {"row": self.number}
        columns = json.loads(json.dumps(self.columns), parse_constant=lambda _: None)  # No NaN.
        for name, value in columns.items():
            while name in ours or name in record:
                name = f"input_{name}"
            record[name] = value
        return record | ours

    def digest(self, settings: dict[str, Any]) -> str:
        given = {name: value for name, value in settings.items() if value is not None}
        request = json.dumps([given, self.prompt, self.columns], sort_keys=True)
        return hashlib.sha256(request.encode()).hexdigest()[:16]


class Rows:
    """The files' rows: checked first, then spooled to disk, and numbered from 1 across files."""

    def __init__(
        self, spool: IO[str], files: Sequence[str], frame: Callable[[Conversation], Conversation]
    ) -> None:
        self._spool, self._frame, self.count = spool, frame, 0
        for file in files:
            for conversation, columns in read_rows(file, skip_unusable=False):
                row = conversation.messages, conversation.tools, columns
                spool.write(json.dumps(row, default=str) + "\n")
                self.count += 1

    def __iter__(self) -> Iterator[_Row]:
        return (self._row(*line) for line in self._lines())

    def longest(self, count: int) -> list[_Row]:
        lines = heapq.nlargest(count, self._lines(), key=lambda line: len(line[1]))
        return [self._row(*line) for line in sorted(lines)]

    def _lines(self) -> Iterator[tuple[int, str]]:
        self._spool.seek(0)
        return enumerate(self._spool, 1)

    def _row(self, number: int, line: str) -> _Row:
        messages, tools, columns = json.loads(line)
        asked = self._frame(Conversation(messages, tools))
        return _Row(number, {"prompt": asked.messages, "tools": asked.tools}, columns)


@contextmanager
def open_rows(
    files: Sequence[str], frame: Callable[[Conversation], Conversation]
) -> Iterator[Rows]:
    """`frame` adds what every row shares."""
    with tempfile.TemporaryFile("w+") as spool:
        yield Rows(spool, files, frame)


def print_answers(rows: Rows, llm: LLM, options: Options, as_json: bool) -> None:
    """A row that fails ends the command, since a gap would shift every later answer."""
    for row in rows.longest(_CHECKED_ROWS):  # Fail early if one is too long.
        try:
            llm.stream(**row.prompt, **options)
        except BlockdraftError as error:
            raise BlockdraftError(f"row {row.number}: {error}") from error
    for row, result in _answered(rows, llm, options):
        if isinstance(result, BlockdraftError):
            raise BlockdraftError(f"row {row.number}: {result}") from result
        write((json.dumps(row.record(result)) if as_json else result.text) + "\n")
        note(f"row {row.number} of {rows.count}: {speed_line(result)}")


def save_answers(rows: Rows, source: ModelFlags, options: Options, results: Results) -> None:
    """Rows that `results` has are skipped. Those that fail stay out, to be tried next time."""
    source = replace(source, chat_template=given_template(source.chat_template))  # May be a pipe.
    settings = {"quantize": source.quantize, "chat_template": source.chat_template, **options}
    named = settings | {"model": source.model}  # Older files know their model only by its name.
    limited = named | {"model": model_digest(source.model)}
    unlimited = limited | {"max_tokens": None}  # An answer that ended is the same under any limit.
    done = results.requests
    matching = {
        row.number
        for row in (rows if done else ())
        if done.get(row.number, "") in map(row.digest, (unlimited, limited, named))
    }
    if others := done.keys() - matching:
        raise BlockdraftError(
            f"{results.path} has row {min(others)} from another prompt, model or setting; "
            "repeat the command as it was, or choose a new --out"
        )
    results.drop_cut_line()
    if done:
        note(f"{results.path} already has {len(done)} of the {rows.count} rows")
    if len(done) == rows.count:
        return

    llm, failed, cut = source.llm(), 0, 0
    with counting("answered", "rows", rows.count, len(done)) as advance:
        for row, result in _answered((x for x in rows if x.number not in done), llm, options):
            if isinstance(result, Completion):
                cut += (is_cut := result.finish_reason == "length")
                request = row.digest(limited if is_cut else unlimited)
                results.add(row.record(result, request=request))
            elif (failed := failed + 1) <= _NAMED_FAILURES:
                note(f"row {row.number}: {result}")
            advance(1)
    summary = f"wrote {rows.count - len(done) - failed} answers to {results.path}"
    note(summary + f", {cut} of them cut at the length limit" * bool(cut))
    if failed:
        raise BlockdraftError(f"{failed} rows have no answer; fix them and repeat the command")


def _answered(
    rows: Iterable[_Row], llm: LLM, options: Options
) -> Iterator[tuple[_Row, Completion | BlockdraftError]]:
    asked, answered = tee(rows)
    results = llm.stream_batch((row.prompt for row in asked), **options)
    for row, result in zip(answered, results, strict=True):
        fault = json_fault(result, options) if isinstance(result, Completion) else None
        yield row, fault or result


def json_fault(completion: Completion, options: Options) -> BlockdraftError | None:
    """A schema makes an answer whole only if nothing cuts it short."""
    is_cut = completion.finish_reason == "length" or completion.stop_string
    if options.get("json_schema") is None or not is_cut:
        return None
    with suppress(ValueError, RecursionError):
        if type(json.loads(completion.text)) not in (int, float):  # A number may have gone on.
            return None
    if completion.stop_string:
        return BlockdraftError("a stop string cut the JSON short; drop --stop")
    return BlockdraftError("the length limit cut the JSON short; raise --max-tokens")
