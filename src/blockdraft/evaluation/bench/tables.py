"""A report's numbers as tables of text, for the terminal and the page alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from blockdraft.evaluation.bench.benchmark import MEAN
from blockdraft.evaluation.bench.comparison import BASELINE

Report = Mapping[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    sections: list[list[list[str]]]


def summaries(report: Report) -> dict[str, Any]:
    return {**report["sets"], **({MEAN: report[MEAN]} if len(report["sets"]) > 1 else {})}


def tables(report: Report) -> list[Table]:
    swept = {f"{x['setting']} {x['value']}": x for x in report["sweeps"]}
    modes, times = report[MEAN]["modes"], report["pass_milliseconds"]
    patterns = ("{first_token_seconds:.3f}", "{end_to_end_seconds:.2f}", "{different_outputs}")
    latency = [[name, *(each.format_map(x) for each in patterns)] for name, x in modes.items()]
    costs = [
        ["Milliseconds", *(f"{time:.1f}" for time in times.values())],
        ["Relative to 1", *(f"{time / times[1]:.2f}" for time in times.values())],
    ]
    drafting = {name: x for name, x in modes.items() if name != BASELINE and x["step_shares"]}
    acceptance = {name: dict(enumerate(x["acceptance"], 1)) for name, x in drafting.items()}
    every = [
        _speeds("Decoding speed", "Set", summaries(report)),
        _speeds("Sweeps, as means over the sets", "Setting", swept),
        Table(
            "Mean latency, and answers that differ from plain decoding",
            ["Mode", "First token, s", "End to end, s", "Different"],
            [latency],
        ),
        _shares(
            "Share of passes that accept at least this many draft tokens", acceptance, "{:.0%}"
        ),
        _shares(
            "Time in each part of a step, relative to a whole step of plain decoding",
            {name: x["step_shares"] for name, x in drafting.items()},
            "{:.1%}",
        ),
        Table(
            "Time of one forward pass, with 200 tokens of context",
            ["Tokens in the pass", *map(str, times)],
            [costs],
        ),
    ]
    return [table for table in every if any(table.sections)]


def _speeds(title: str, subject: str, by_name: Report) -> Table:
    def cells(result: Report) -> list[str]:
        patterns = {"tokens_per_second": "{:.1f}", "speedup": "{:.2f}×"}
        patterns |= {"interval": "{0[0]:.2f}–{0[1]:.2f}", "tau": "{:.2f}"}
        return [x.format(result[key]) if result[key] else "" for key, x in patterns.items()]

    sections = []
    for name, summary in by_name.items():
        rows = [["", "", mode, *cells(result)] for mode, result in summary["modes"].items()]
        rows[0][:2] = name, f"{summary['left_out']} of {summary['prompts']}"
        sections.append(rows)
    header = [subject, "Loops", "Mode", "Tokens/s", "Speed-up", "95%\ninterval", "Tokens\na pass"]
    return Table(title, header, sections)


def _shares(title: str, by_mode: Mapping[str, Mapping[Any, float]], pattern: str) -> Table:
    rows = [[mode, *map(pattern.format, shares.values())] for mode, shares in by_mode.items()]
    return Table(title, ["Mode", *map(str, next(iter(by_mode.values()), ()))], [rows])
