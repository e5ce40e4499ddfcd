"""The page and the picture that describe a trained drafter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from blockdraft.files import replacing, write_text


def write_card(folder: Path, config: Mapping[str, Any], side: Mapping[str, Any]) -> None:
    target, training = side["target"]["name"], side["training"]
    rows = {
        "Design": f"{config['architectures'][0]} of depth {config['num_hidden_layers']}",
        "Prompts": ", ".join(training["prompts"]) or "written by the model itself",
        "Answers": f"{training['answer_tokens']:,} tokens, written by the model",
        "Training": f"{training['steps']:,} steps on {training['anchors']:,} anchors",
        "Minutes": f"{training['answering_minutes']} answering, {training['minutes']} training",
    }
    if validation := side.get("validation"):
        shares = ", ".join(f"{share:.0%}" for share in validation["acceptance"])
        rows["Held-out tau, one greedy chain"] = f"{validation['tau']} (by position: {shares})"
    if speedup := side.get("speedup"):
        rows["Held-out speed-up, default mode"] = f"{speedup}×"
    table = "\n".join(f"| {name} | {_as_text(value)} |" for name, value in rows.items())
    write_text(
        folder / "README.md",
        f"# A DFlash drafter for {_as_text(target)}\n\n"
        "It makes that model generate faster, and leaves the text as it is. Give this folder to\n"
        f"`blockdraft generate --drafter`.\n\n| | |\n|---|---|\n{table}\n\n"
        "![Learning curve](curve.png)\n",
    )


def _as_text(value: str) -> str:
    return "".join(f"\\{c}" if c in "\\`*<>[]|" else c for c in " ".join(value.split()))


def draw_curve(metrics: Path, path: Path) -> None:
    records = [json.loads(line) for line in metrics.read_text().splitlines()]
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    labels = {"loss": "Training loss", "tau": "Held-out tokens per pass"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        points = [record for record in records if key in record]
        axes.plot([x["step"] for x in points], [x[key] for x in points], marker=".")
        axes.set(xlabel="Step", title=label)
        axes.grid(alpha=0.3)
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)
