"""The log of a run's losses and validations, as JSON lines and optionally for TensorBoard."""

import json
import math
from pathlib import Path
from statistics import fmean
from typing import Any

from blockdraft.files import write_text

_STEPS_PER_RECORD = 20


class Metrics:
    def __init__(self, path: Path, step: int, tensorboard: bool) -> None:
        """Records after `step` belong to work that was lost, and are dropped."""
        lines = path.read_text().splitlines() if path.exists() else []
        self._records = [record for record in map(json.loads, lines) if record["step"] <= step]
        self._path = path
        self._losses: list[float] = []
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(path.with_name("tensorboard")), purge_step=step + 1)

    def add_loss(self, step: int, loss: float) -> None:
        if math.isfinite(loss):
            self._losses.append(loss)
        if step % _STEPS_PER_RECORD == 0 and self._losses:
            self.add(step, loss=round(fmean(self._losses), 4))
            self._losses.clear()

    def add(self, step: int, **values: Any) -> None:
        self._records.append({"step": step} | values)
        for name, value in values.items() if self._board else ():
            numbered = enumerate(value, 1) if isinstance(value, list) else ()
            for tag, scalar in ({f"{name}/{n}": x for n, x in numbered} or {name: value}).items():
                self._board.add_scalar(tag, scalar, step)

    def save(self) -> None:
        write_text(self._path, "".join(json.dumps(record) + "\n" for record in self._records))
        if self._board:
            self._board.flush()
