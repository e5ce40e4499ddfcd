"""A drafter's window of keys and values, at addresses that graphs can rely on."""

import torch
from torch import Tensor

from blockdraft.backends.pytorch.drafter import Memory
from blockdraft.backends.pytorch.model import Context, DrafterModel

ROWS = 16  # Of new features. More take the drafter's usual path.
_ALIGNMENT = 16  # cuBLAS takes several times as long over an odd number of slots.
_NOWHERE = 2**40  # The position of an empty slot: later than any block, so none sees it.


class Ring:
    """It holds one sequence at a time, with a position in slot `position % window`.

    The padding goes to one more slot. Only `write` and `run_layers` can be recorded.
    """

    def __init__(self, model: DrafterModel, window: int, max_positions: int) -> None:
        self._model, self._window = model, window
        config, weight = model.config, model.fc.weight
        heads = config.decoder.layers, 2, config.decoder.kv_heads
        slots = (window // _ALIGNMENT + 1) * _ALIGNMENT
        self._data = weight.new_zeros(*heads, slots, config.decoder.head_dim)
        self._seen = weight.new_full((slots,), _NOWHERE, dtype=torch.int64)
        self._angles = model.angles(torch.arange(max_positions + ROWS + config.block_size))
        self._resident: Memory | None = None

    def can_write(self, memory: Memory, rows: int) -> bool:
        return memory is self._resident and rows <= min(ROWS, self._window)

    def write(self, fused: Tensor, start: Tensor, rows: Tensor) -> None:
        """Keep the first `rows` of `fused`, [ROWS, H], from position `start` on."""
        positions = start + torch.arange(ROWS, device=start.device)
        is_padding = positions >= start + rows
        slots = (positions % self._window).masked_fill(is_padding, self._window)
        self._seen.index_copy_(0, slots, positions.masked_fill(is_padding, _NOWHERE))
        fused = fused.masked_fill(is_padding[:, None], 0)
        for data, layer in zip(self._data, self._model.blocks, strict=True):
            new = layer.self_attn.keys_and_values(fused, self._angles[positions])
            data.index_copy_(2, slots, torch.stack(new))

    def run_layers(self, block: Tensor, start: Tensor) -> Tensor:
        """[1, B, H] to the same, for a block at position `start`."""
        positions = start + torch.arange(block.shape[1], device=start.device)[None]
        contexts = [(Context(*data), self._seen) for data in self._data]
        return self._model.run_at(contexts, block, positions, self._angles[positions])

    def move_in(self, memory: Memory) -> None:
        if memory is self._resident:
            return
        self.move_out()
        positions, self._resident = self._positions(memory), memory
        self._data.zero_()
        self._seen.fill_(_NOWHERE).index_copy_(0, slots := positions % self._window, positions)
        for data, layer in zip(self._data, memory.layers, strict=True):
            data.index_copy_(2, slots, torch.stack(layer)[:, :, -len(slots) :])

    def move_out(self) -> None:
        if memory := self._resident:
            slots, self._resident = self._positions(memory) % self._window, None
            memory.layers = [Context(*data) for data in self._data.index_select(3, slots)]

    def _positions(self, memory: Memory) -> Tensor:
        first = max(0, memory.length - self._window)
        return torch.arange(first, memory.length, device=self._data.device)
