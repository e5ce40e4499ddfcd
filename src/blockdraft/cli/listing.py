"""`blockdraft list`"""

import json
from typing import Any

from blockdraft.amounts import size_text
from blockdraft.api.details import abilities_of, details_of
from blockdraft.backends.memory import require_room
from blockdraft.cli.flags import JsonFlag
from blockdraft.cli.terminal import note, write
from blockdraft.errors import BlockdraftError
from blockdraft.formats.stores import Stored
from blockdraft.formats.stores.listing import stored_models
from blockdraft.formats.stores.ollama import closed_stores
from blockdraft.system import available_memory

_RUNS = {"native": "yes", "torch": "in PyTorch", None: "no"}


def list_models(as_json: JsonFlag = False) -> None:
    """Show the models that Ollama, LM Studio and the Hugging Face cache hold.

    --model takes each of these names.
    """
    reports = [_report(model) for model in stored_models()]
    for fault in closed_stores():
        note(fault)
    if as_json:
        write(json.dumps(reports, indent=2) + "\n")
    elif not reports:
        note("no models were found; if Ollama's are not in its usual folder, set OLLAMA_MODELS")
    else:
        rows = [("NAME", "FROM", "SIZE", "RUNS", "DRAFTS WITH"), *map(_row, reports)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            write("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
        for report in reports:
            if obstacle := report["obstacle"]:
                note(obstacle if report["name"] in obstacle else f"{report['name']}: {obstacle}")


def _report(model: Stored) -> dict[str, Any]:
    details, obstacle = details_of(model), _obstacle(model)
    return {
        "name": model.name,
        "store": model.store,
        "path": str(model.path),
        "bytes": model.size,
        "runs": not obstacle,
        "obstacle": obstacle or None,
        "backend": None if obstacle else details.backend,
        "drafters": [] if obstacle else [*details.drafters, "lookup"],
    }


def _obstacle(model: Stored) -> str:
    if not (details := details_of(model)).obstacle:
        try:
            abilities_of(model)  # Its tokenizer may be of a kind that is not known.
            require_room(model.name, details.memory, available_memory())
        except BlockdraftError as error:
            return str(error)
    return details.obstacle


def _row(report: dict[str, Any]) -> tuple[str, ...]:
    size, runs = size_text(report["bytes"]), _RUNS[report["backend"]]
    return report["name"], report["store"], size, runs, ", ".join(report["drafters"])
