"""A report as one HTML file, with its plots inside."""

import base64
import io
from collections.abc import Iterator
from importlib.resources import files

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from blockdraft.evaluation.bench.benchmark import MEAN
from blockdraft.evaluation.bench.comparison import BASELINE
from blockdraft.evaluation.bench.tables import Report, summaries, tables


def render(report: Report) -> str:
    source = (files("blockdraft.evaluation.bench") / "page.html").read_text("utf-8")
    plots = {axes.get_title(): _encoded(axes) for axes in _plots(report)}
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(report=report, tables=tables(report), plots=plots)


def _plots(report: Report) -> Iterator[Axes]:
    modes = [mode for mode in report[MEAN]["modes"] if mode != BASELINE]
    colours = {mode: f"C{index}" for index, mode in enumerate(modes)}
    yield _speedups("Speed-up by set", summaries(report), colours)
    for setting in dict.fromkeys(point["setting"] for point in report["sweeps"]):
        points = {str(x["value"]): x for x in report["sweeps"] if x["setting"] == setting}
        yield _speedups(f"Speed-up by {setting}", points, colours)

    axes = _axes("Acceptance by position", "Draft tokens accepted, at least", "Share of passes")
    for mode in modes:
        if shares := report[MEAN]["modes"][mode]["acceptance"]:
            axes.plot(range(1, len(shares) + 1), shares, "o-", color=colours[mode], label=mode)
    axes.set_ylim(0, 1)
    yield axes

    axes = _axes("Time of one forward pass", "Tokens in the batch", "Milliseconds")
    axes.plot(*zip(*report["pass_milliseconds"].items(), strict=True), "o-", color="0.3")
    axes.set_ylim(bottom=0)
    yield axes


def _speedups(title: str, by_name: Report, colours: dict[str, str]) -> Axes:
    axes, width = _axes(title, "", "Speed-up over plain decoding"), 0.8 / len(colours)
    places = np.arange(len(by_name))
    for index, (mode, colour) in enumerate(colours.items()):
        results = [summary["modes"][mode] for summary in by_name.values()]
        heights = [x["speedup"] or 0 for x in results]
        bounds = [x["interval"] or (x["speedup"] or 0,) * 2 for x in results]
        errors = np.abs(np.transpose(bounds) - heights)
        offset = (index + 0.5) * width - 0.4
        axes.bar(places + offset, heights, width, yerr=errors, color=colour, label=mode)
    axes.set_xticks(places, list(by_name), parse_math=False)
    axes.set_xlim(-0.9, len(places) - 0.1)  # A lone bar would fill the plot.
    axes.axhline(1, color="0.3", linewidth=1)
    return axes


def _axes(title: str, x: str, y: str) -> Axes:
    axes = Figure(figsize=(6.4, 3.4), layout="constrained").subplots()
    axes.set(title=title, xlabel=x, ylabel=y, axisbelow=True)
    axes.grid(axis="y", alpha=0.3)
    return axes


def _encoded(axes: Axes) -> str:
    figure, image = axes.get_figure(root=True), io.BytesIO()
    assert figure
    if labels := axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()
