"""A training run's folder: what it is a run of, how far it has come, and who may write to it."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any

import filelock

from blockdraft.errors import BlockdraftError
from blockdraft.files import write_json
from blockdraft.formats.fields import Fields
from blockdraft.training.processes import Processes
from blockdraft.training.recipe import Recipe

FORMAT_VERSION = 1
_RECORD, _LOCK = "run.json", ".lock"
_EXTENDABLE = ("steps", "answers", "cache_gb", "precision")  # A continued run may change them.
_UNFINISHED = (".*.partial", ".tmp??????")  # Ours, and those of the safetensors library.


class RunFolder:
    def __init__(self, path: Path, processes: Processes) -> None:
        self.path, self.processes = path, processes
        self.answers = path / "answers"
        self.state = path / "state.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.record: dict[str, Any] = {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        if not self.processes.leads:
            self.processes.wait()
            yield
            return
        own = {_LOCK, f".{_RECORD}.partial"}
        names = {entry.name for entry in self.path.iterdir()} if self.path.is_dir() else set()
        if self.path.is_file() or (_RECORD not in names and names - own):
            raise BlockdraftError(f"{self.path} holds other files; choose a new --out folder")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with filelock.FileLock(self.path / _LOCK, timeout=0):
                self._remove_unfinished()
                self.processes.wait()
                yield
        except filelock.Timeout as error:
            raise BlockdraftError(
                f"another process is training in {self.path}; wait for it, or choose another --out"
            ) from error

    def open(self, inputs: Mapping[str, object], settings: Mapping[str, object]) -> Recipe:
        """Start a run, or continue the one here if it has these inputs and settings."""
        if not self._has_work():
            recipe = Recipe().updated(settings)
            self.record = {"format_version": FORMAT_VERSION, "inputs": dict(inputs)}
            self.record |= {"recipe": asdict(recipe), "answering_seconds": 0}
            return recipe

        record = Fields.read(self.path / _RECORD)
        stored = Recipe().updated(record.section("recipe"))
        recipe = stored.updated(settings)
        # An input that the run did not record is taken on trust.
        before = _comparable({**inputs, **record.section("inputs"), **asdict(stored)})
        for name, value in _comparable({**inputs, **asdict(recipe)}).items():
            if before[name] != value and name not in _EXTENDABLE:
                raise BlockdraftError(
                    f"{self.path} holds a run that differs in its {name}; "
                    "repeat that run's command, or choose another --out"
                )
        self.record = record.values | {"recipe": asdict(recipe)}
        return recipe

    def free_bytes(self) -> int:
        """A saved state counts as free, because the next one takes its place."""
        saved = self.state.stat().st_size if self.state.exists() else 0
        return shutil.disk_usage(self.path).free + saved

    def update(self, **values: object) -> None:
        self.record |= values
        if self.processes.leads:
            write_json(self.path / _RECORD, self.record)

    def _has_work(self) -> bool:
        """A run that ended before its first answer has no claim on the folder."""
        if not (self.path / _RECORD).exists():
            return False
        if Fields.read(self.path / _RECORD).integer("format_version") > FORMAT_VERSION:
            raise BlockdraftError(f"{self.path} is from a newer blockdraft; upgrade to continue it")
        return any(any(folder.glob("*.safetensors")) for folder in (self.path, self.answers))

    def _remove_unfinished(self) -> None:
        """What a killed process was in the middle of writing."""
        for folder, pattern in product((self.path, self.answers), _UNFINISHED):
            for path in filter(Path.is_file, folder.glob(pattern)):
                path.unlink()


def _comparable(values: dict[str, Any]) -> dict[str, Any]:
    return values | {"init": values["init"] and os.path.normpath(values["init"])}
