"""The buffers that a pass works in, with one row for each token."""

from collections.abc import Sequence

import numpy as np

from blockdraft.arrays import Floats, aligned_zeros
from blockdraft.backends.native.runtime import MAX_ROWS
from blockdraft.models.rotary import Rotary

_FLOATS_PER_LINE = 16


def buffer(width: int) -> Floats:
    # Rows start on a cache line, an odd number of lines apart so that they share no cache set.
    stride = (-(-width // _FLOATS_PER_LINE) | 1) * _FLOATS_PER_LINE
    return aligned_zeros((MAX_ROWS, stride), np.float32)[:, :width]


def constant(value: float) -> Floats:
    return np.full((MAX_ROWS, 1), value, np.float32)


class Positions:
    """What one kind of rotation needs to know of each row's position."""

    def __init__(self, rotary: Rotary) -> None:
        self._rotary = rotary
        self._rows = buffer(2 * len(rotary.frequencies) + 1)
        self._table = self._rows[:0]
        self.angles = self._rows[:, :-1]
        self.query_scales = self._rows[:, -1:] if rotary.query_growth else None

    def set(self, positions: Sequence[int]) -> None:
        # A table computes each position once, so its values cannot vary between passes.
        while (known := len(self._table)) <= max(positions):
            new = np.arange(known, 2 * known + 512)
            more = np.column_stack([self._rotary.angles(new), self._rotary.query_scales(new)])
            self._table = np.concatenate([self._table, more])
        self._rows[: len(positions)] = self._table[positions]


class Activations:
    """Every layer reuses these."""

    def __init__(self, hidden_size: int) -> None:
        self.residual = buffer(hidden_size)
        self.normed = buffer(hidden_size)
        self.filtered = buffer(hidden_size)  # A branch's result, if more is done before the sum.
        self.layer_inputs = buffer(0)
        self._scratch: dict[tuple[str, int], Floats] = {}
        self._positions: dict[Rotary, Positions] = {}

    def scratch(self, name: str, width: int) -> Floats:
        if (name, width) not in self._scratch:
            self._scratch[name, width] = buffer(width)
        return self._scratch[name, width]

    def positions(self, rotary: Rotary) -> Positions:
        if rotary not in self._positions:
            self._positions[rotary] = Positions(rotary)
        return self._positions[rotary]

    def set_positions(self, positions: Sequence[int]) -> None:
        for each in self._positions.values():
            each.set(positions)
