"""`blockdraft export`"""

import json
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from blockdraft.api.loading import DEFAULT_MODEL, Model, Placement
from blockdraft.cli.terminal import write
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.config import DrafterConfig
from blockdraft.drafters.export.expanded import check_exportable, expand
from blockdraft.drafters.export.folders import write_speculators, write_zlab
from blockdraft.drafters.registry import copy_drafter
from blockdraft.errors import BlockdraftError, require_extra
from blockdraft.files import creating, require_unused
from blockdraft.formats.hub import locate

Layout = Literal["zlab", "speculators", "gguf", "blockdraft"]


def export(
    drafter: Annotated[str, Argument(help="A hub id, a folder, or auto for the model's own.")],
    out: Annotated[Path, Option(help="A new folder, or for gguf a new file.")],
    layout: Annotated[Layout, Option("--format", help="blockdraft is for sharing.")] = "zlab",
    model: Annotated[str | None, Option(help="By default the one that it was trained for.")] = None,
) -> None:
    """Write a drafter for another engine or to share, and print the command that serves it."""
    if layout == "gguf":
        require_extra("train", "GGUF", "gguf")
    require_unused(out, "--out", for_file=layout == "gguf")
    if drafter in ("none", "lookup"):
        raise BlockdraftError(f"{drafter} has no weights to export; name a trained drafter")
    checkpoint = None if drafter == "auto" else DrafterCheckpoint(drafter)
    if checkpoint and layout == "blockdraft":
        return _share(checkpoint, out)
    if checkpoint:
        check_exportable(checkpoint)
    model = model or (_recorded_model(checkpoint) if checkpoint else DEFAULT_MODEL)
    loaded = Model.load(model, Placement(device="cpu"))
    if not (checkpoint := checkpoint or loaded.find_drafter("auto")):
        raise BlockdraftError(f"no drafter is known for {model}; name one")
    if layout == "blockdraft":
        return _share(checkpoint, out)
    check_exportable(checkpoint)
    checkpoint.check_shape(loaded.target.identity)

    expanded = expand(checkpoint, loaded.target)
    side = checkpoint.side.values
    with creating(out) as path:
        if layout == "zlab":
            write_zlab(expanded, side, path)
        elif layout == "speculators":
            write_speculators(expanded, side, loaded.target.identity, path)
        else:
            from blockdraft.drafters.export.llama_cpp import write_gguf

            has_mrope = b"mrope_section" in (locate(model) / "config.json").read_bytes()
            write_gguf(expanded, loaded, has_mrope, path)
    write(shlex.join(_serving_command(layout, checkpoint.config, model, str(out))) + "\n")
    return None


def _share(drafter: DrafterCheckpoint, out: Path) -> None:
    with creating(out) as folder:
        copy_drafter(drafter, folder)
    model = drafter.side.section("target").get("name", "MODEL")
    command = ["blockdraft", "generate", "--model", str(model), "--drafter", str(out), "Hello"]
    write(shlex.join(command) + "\n")


def _recorded_model(drafter: DrafterCheckpoint) -> str:
    if not (model := drafter.side.section("target").get("name")):
        raise BlockdraftError(f"{drafter.name} does not say which model it is for; give --model")
    try:
        locate(model)
    except BlockdraftError as error:
        raise BlockdraftError(
            f"{drafter.name} is for {model}, which cannot be found from here; give --model"
        ) from error
    return str(model)


def _serving_command(layout: str, config: DrafterConfig, model: str, out: str) -> list[str]:
    guesses = config.guesses
    if layout == "gguf":
        kind = f"draft-{config.arch if config.selector else 'dflash'}"
        files = ["-m", f"{Path(model).name}.gguf", "-md", out]
        return ["llama-server", *files, "--spec-type", kind, "--spec-draft-n-max", str(guesses)]
    method = "dspark" if config.arch == "dspark" else "dflash"
    settings = {"method": method, "model": out, "num_speculative_tokens": guesses}
    return ["vllm", "serve", model, "--speculative-config", json.dumps(settings)]
