"""Answering a batch's rows, to the terminal or to a file. A row that fails holds up no other."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import tee

from blockdraft.amounts import counted
from blockdraft.api.generation import Completion
from blockdraft.api.llm import LLM
from blockdraft.api.options import Options
from blockdraft.cli.batch.ledger import Ledger
from blockdraft.cli.batch.results import Results
from blockdraft.cli.batch.rows import Row, Rows
from blockdraft.cli.flags import ModelFlags
from blockdraft.cli.terminal import counting, fields_of, note, speed_line, write
from blockdraft.errors import BlockdraftError, ContextLengthError
from blockdraft.text.templates.given import given_template

_CHECKED_ROWS = 100
_NAMED_FAILURES = 10


class _Failures:
    def __init__(self) -> None:
        self.count = 0

    def add(self, fault: str) -> None:
        self.count += 1
        if self.count <= _NAMED_FAILURES:
            note(fault)

    def raise_any(self) -> None:
        if self.count:
            rows = "1 row has" if self.count == 1 else f"{self.count} rows have"
            raise BlockdraftError(f"{rows} no answer; fix that and repeat the command")


def print_answers(rows: Rows, llm: LLM, options: Options, as_json: bool) -> None:
    """A row that fails still gets its line, since a gap would shift every later answer."""
    _fail_early(rows, llm, options)
    failures = _Failures()
    for row, result in _answered(rows, llm, options):
        if isinstance(result, str):
            record = row.record({"text": None, "error": result})
            write((json.dumps(record) if as_json else "") + "\n")
            failures.add(result)
        else:
            write((json.dumps(row.record(fields_of(result))) if as_json else result.text) + "\n")
            note(f"row {row.number} of {rows.count}: {speed_line(result)}")
    failures.raise_any()


def _fail_early(rows: Rows, llm: LLM, options: Options) -> None:
    """For a row that is too long, or flags that suit none. Printed answers cannot be resumed."""
    for row in (row for row in rows.longest(_CHECKED_ROWS) if not row.fault):
        try:
            llm.stream(row.prompt["prompt"], **row.options(options))
        except ContextLengthError as error:
            raise BlockdraftError(f"row {row.number}: {error}") from error
        except BlockdraftError:
            llm.stream("?", **options)  # Passes if the fault is the row's own.


def save_answers(rows: Rows, source: ModelFlags, options: Options, results: Results) -> None:
    """Rows that `results` has are skipped. Those that fail stay out, to be tried next time."""
    source = replace(source, chat_template=given_template(source.chat_template))  # May be a pipe.
    ledger = Ledger(rows, source, options, results)
    failures, written, cut = _Failures(), 0, 0
    if kept := len(ledger.kept):
        note(f"{results.path} already has {kept} of the {rows.count} rows")
    if ledger.redone:
        note(f"redoing {counted(ledger.redone, 'row')} that a lower limit cut short")
    for row in rows:
        if row.fault:
            failures.add(row.fault)
    if (settled := kept + failures.count) < rows.count:
        llm = source.llm()
        wanted = (row for row in rows if not (row.fault or row.number in ledger.kept))
        with counting("answered", "rows", rows.count, settled) as advance:
            for row, result in _answered(wanted, llm, options):
                if isinstance(result, str):
                    failures.add(result)
                else:
                    results.add(row, result, row.options(options), ledger.request(row, result))
                    written, cut = written + 1, cut + (result.finish_reason == "length")
                advance(1)
        results.tidy()
        remedy = f", {cut} of them cut short; to redo only those, raise the limit and repeat"
        note(f"wrote {counted(written, 'answer')} to {results.path}" + remedy * bool(cut))
    failures.raise_any()


def _answered(
    rows: Iterable[Row], llm: LLM, options: Options
) -> Iterator[tuple[Row, Completion | str]]:
    """Each row with its answer, or with why it has none."""
    asked, answered = tee(rows)
    results = llm.stream_batch((row.prompt for row in asked if not row.fault), **options)
    for row in answered:
        if row.fault:
            yield row, row.fault
            continue
        if isinstance(result := next(results), Completion):
            result = json_fault(result, row.options(options)) or result
        yield row, result if isinstance(result, Completion) else f"row {row.number}: {result}"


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
