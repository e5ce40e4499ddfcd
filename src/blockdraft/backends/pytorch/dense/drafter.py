"""A lone sequence's drafting, from new features to the shortlists, as one CUDA graph."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from blockdraft.backends.pytorch.dense.graphs import Graph, Recorder
from blockdraft.backends.pytorch.dense.target import DenseTarget
from blockdraft.backends.pytorch.drafter import Memory, TorchDrafter
from blockdraft.backends.pytorch.model import Context
from blockdraft.backends.pytorch.target import TorchTarget
from blockdraft.drafters.selector import BlockDraft
from blockdraft.engine.protocols import Tokens
from blockdraft.errors import first_line

logger = logging.getLogger(__name__)

_ROWS = 16  # Of new features. More take the drafter's usual path.
_NOWHERE = 2**40  # The position of an empty slot: later than any block, so none sees it.


@dataclass
class _Queued(Memory):
    unread: list[Tensor] = field(default_factory=list)


class GraphedDrafter:
    """The graph reads one ring of keys and values, which the lone sequence moves into.

    A position lies in slot `position % window`. The padding goes to one more slot.
    """

    def __init__(self, drafter: TorchDrafter, recorder: Recorder, max_positions: int) -> None:
        self.taps, self.window = drafter.taps, drafter.window
        assert drafter.window
        self._drafter, self._model, self._window = drafter, drafter.model, drafter.window
        self.embedding_scale = drafter.embedding_scale
        config, weight = self._model.config, self._model.fc.weight
        heads = config.decoder.layers, 2, config.decoder.kv_heads
        self._ring = weight.new_zeros(*heads, self._window + 1, config.decoder.head_dim)
        self._seen = weight.new_full((self._window + 1,), _NOWHERE, dtype=torch.int64)
        self._angles = self._model.angles(torch.arange(max_positions + _ROWS + config.block_size))
        self._resident: _Queued | None = None
        features, numbers = weight.new_zeros(_ROWS, weight.shape[1]), self._seen.new_zeros(4)
        self._graph = Graph(recorder, self._run, features, numbers, weight.new_ones(1))
        self._no_features = features[:0]

    def new_context(self) -> _Queued:
        return _Queued()

    def extend(self, context: _Queued, chunks: Sequence[Tensor]) -> None:
        context.unread += chunks

    @torch.no_grad()
    def draft(
        self, contexts: Sequence[_Queued], texts: Sequence[Tokens], depth: int | None = None
    ) -> list[BlockDraft]:
        first, *others = contexts
        rows = sum(map(len, first.unread))
        if not others and first is self._resident and rows <= min(_ROWS, self._window):
            numbers = torch.tensor(
                [first.length, rows, texts[0][-1], self._model.config.mask_token]
            )
            scale = torch.tensor([self.embedding_scale], dtype=self._ring.dtype)
            shortlists = self._graph(torch.cat([self._no_features, *first.unread]), numbers, scale)
            first.length, first.unread = first.length + rows, []
            return self._drafter.read(shortlists)

        self._move_out()
        for context in filter(lambda context: context.unread, contexts):
            self._drafter.extend(context, context.unread)
            context.unread = []
        if not others:
            self._move_in(first)
        self._drafter.embedding_scale = self.embedding_scale
        return self._drafter.draft(contexts, texts, depth)

    def _run(self, features: Tensor, numbers: Tensor, scale: Tensor) -> Tensor:
        model, (start, rows, tokens) = self._model, numbers.split([1, 1, 2])
        is_new = (offsets := torch.arange(_ROWS, device=numbers.device)) < rows
        slots = ((start + offsets) % self._window).masked_fill(~is_new, self._window)
        self._seen.index_copy_(0, slots, (start + offsets).masked_fill(~is_new, _NOWHERE))
        fused = model.fuse(features.masked_fill(~is_new[:, None], 0))
        for ring, layer in zip(self._ring, model.blocks, strict=True):
            new = layer.self_attn.keys_and_values(fused, self._angles[start + offsets])
            ring.index_copy_(2, slots, torch.stack(new))

        size = model.config.block_size
        positions = start + rows + torch.arange(size, device=numbers.device)[None]
        anchor, mask = self._drafter.embed(tokens) * scale
        contexts = [(Context(*ring), self._seen) for ring in self._ring]
        x = model.run_at(
            contexts, model.masked(anchor[None], mask), positions, self._angles[positions]
        )
        return self._drafter.shortlists(model.for_head(x))

    def _positions(self, context: Memory) -> Tensor:
        first = max(0, context.length - self._window)
        return torch.arange(first, context.length, device=self._ring.device)

    def _move_in(self, context: _Queued) -> None:
        positions, self._resident = self._positions(context), context
        self._ring.zero_()
        self._seen.fill_(_NOWHERE).index_copy_(0, slots := positions % self._window, positions)
        for ring, layer in zip(self._ring, context.layers, strict=True):
            ring.index_copy_(2, slots, torch.stack(layer)[:, :, -len(slots) :])

    def _move_out(self) -> None:
        if context := self._resident:
            slots, self._resident = self._positions(context) % self._window, None
            context.layers = [Context(*ring) for ring in self._ring.index_select(3, slots)]


def graphed(drafter: TorchDrafter, target: TorchTarget[Any]) -> TorchDrafter | GraphedDrafter:
    """If its target replays as graphs, and a window gives its context a fixed size."""
    if isinstance(target, DenseTarget) and target.recorder and drafter.window:
        try:
            return GraphedDrafter(drafter, target.recorder, target.max_positions)
        except RuntimeError as error:
            logger.warning("drafting without a CUDA graph, more slowly: %s", first_line(error))
    return drafter
