"""The page and the picture that describe a trained drafter."""

import hashlib
import json
from itertools import count
from pathlib import Path

from matplotlib.figure import Figure

from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.registry import public_name
from blockdraft.files import replacing, write_text
from blockdraft.training.gain import Gain
from blockdraft.training.output.folder import CARD, RunFolder


def write_card(folder: RunFolder, drafter: DrafterCheckpoint, gain: Gain | None) -> None:
    """A card that someone may have edited is moved aside first."""
    path, text = folder.path / CARD, _card(drafter, gain)
    if path.exists() and _digest(path.read_bytes()) != folder.record.get("card"):
        names = (folder.path / f"README.{number}.md" for number in count(1))
        path.rename(next(name for name in names if not name.exists()))
    write_text(path, text)
    folder.update(card=_digest(text.encode()))


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:16]


def _card(drafter: DrafterCheckpoint, gain: Gain | None) -> str:
    config, decoder, side = drafter.config, drafter.config.decoder, drafter.side
    target, training = public_name(side.section("target")["name"]), side.section("training")
    rows = {
        "Design": f"{config.arch}, of width {decoder.hidden_size} and depth {decoder.layers}",
        "Prompts": ", ".join(training["prompts"]) or "written by the model itself",
        "Answers": f"{training['answer_tokens']:,} tokens, written by the model",
        "Training": f"{training['steps']:,} steps on {training['anchors']:,} anchors",
        "Minutes": f"{training['answering_minutes']} answering, {training['minutes']} training",
    }
    if validation := side.section("validation"):
        shares = ", ".join(f"{share:.0%}" for share in validation["acceptance"])
        rows["Held-out tau, one greedy chain"] = f"{validation['tau']} (by position: {shares})"
    table = "\n".join(f"| {name} | {_as_text(value)} |" for name, value in rows.items())
    result = gain.describe() if gain else "its speed was not measured"
    return (
        f"# A drafter for {_as_text(target)}\n\n{result[0].upper()}{result[1:]}.\n\n"
        "It leaves the model's text as it is. Give this folder to `blockdraft generate --drafter`."
        f"\n\n| | |\n|---|---|\n{table}\n\n![Learning curve](curve.png)\n"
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
