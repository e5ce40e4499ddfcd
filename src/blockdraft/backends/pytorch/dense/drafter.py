"""A lone sequence's drafting as CUDA graphs."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from blockdraft.arrays import Ints
from blockdraft.backends.pytorch.dense.graphs import Graph, Recorder
from blockdraft.backends.pytorch.dense.ring import ROWS, Ring
from blockdraft.backends.pytorch.dense.target import DenseTarget
from blockdraft.backends.pytorch.drafter import Memory, TorchDrafter, TorchRelay
from blockdraft.backends.pytorch.target import TorchTarget
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.relay import RelayContext, Scored
from blockdraft.drafters.selector import BlockDraft
from blockdraft.engine.protocols import Drafter, Tokens
from blockdraft.errors import first_line

logger = logging.getLogger(__name__)


@dataclass
class _Queued(Memory):
    unread: list[Tensor] = field(default_factory=list)


class GraphedDrafter:
    """One graph leads from new features to the shortlists."""

    def __init__(self, drafter: TorchDrafter, recorder: Recorder, max_positions: int) -> None:
        self.taps, self.window = drafter.taps, drafter.window
        assert drafter.window
        self._drafter, self._model = drafter, drafter.model
        self._ring, weight = Ring(self._model, drafter.window, max_positions), self._model.fc.weight
        features = weight.new_zeros(ROWS, weight.shape[1])
        numbers = weight.new_zeros(4, dtype=torch.int64)
        self._graph = Graph(recorder, self._run, features, numbers, weight.new_ones(1))
        self._no_features = features[:0]

    def new_context(self) -> _Queued:
        return _Queued()

    def extend(self, context: _Queued, chunks: Sequence[Tensor]) -> None:
        context.unread += chunks

    @torch.no_grad()
    def draft(
        self,
        contexts: Sequence[_Queued],
        texts: Sequence[Tokens],
        depth: int | None = None,
        embedding_scale: float | None = None,
    ) -> list[BlockDraft]:
        first, *others = contexts
        rows = sum(map(len, first.unread))
        if not others and self._ring.can_write(first, rows):
            numbers = torch.tensor(
                [first.length, rows, texts[0][-1], self._model.config.mask_token]
            )
            embedding_scale = embedding_scale or self._drafter.config.embedding_scale
            scale = torch.tensor([embedding_scale], dtype=self._no_features.dtype)
            shortlists = self._graph(torch.cat([self._no_features, *first.unread]), numbers, scale)
            first.length, first.unread = first.length + rows, []
            return self._drafter.read(shortlists)

        self._ring.move_out()
        for context in filter(lambda context: context.unread, contexts):
            self._drafter.extend(context, context.unread)
            context.unread = []
        if not others:
            self._ring.move_in(first)
        return self._drafter.draft(contexts, texts, depth, embedding_scale)

    def _run(self, features: Tensor, numbers: Tensor, scale: Tensor) -> Tensor:
        model, (start, rows, tokens) = self._model, numbers.split([1, 1, 2])
        self._ring.write(model.fuse(features), start, rows)
        anchor, mask = self._drafter.embed(tokens) * scale
        x = self._ring.run_layers(model.masked(anchor[None], mask), start + rows)
        return self._drafter.shortlists(model.for_head(x))


class GraphedRelay(TorchRelay):
    """A graph each reads new features, runs the block, and takes a step of the relay.

    What a later graph needs is cloned, since that graph's replay may overwrite it.
    """

    def __init__(self, checkpoint: DrafterCheckpoint, target: DenseTarget) -> None:
        super().__init__(checkpoint, target)
        assert self.window and target.recorder
        self._ring = Ring(self._model, self.window, target.max_positions)
        recorder, (width, wide) = target.recorder, self._model.fc.weight.shape
        floats = self._head.new_zeros

        def integers(count: int) -> Tensor:
            return floats(count, dtype=torch.int64)

        self._reading = Graph(
            recorder, self._read_into_ring, floats(ROWS, wide), integers(ROWS), integers(2)
        )
        self._block = Graph(recorder, self._block_on_ring, floats(width), integers(1))
        self._first_step = Graph(recorder, self._scored, floats(width))
        self._later_step = Graph(recorder, self._relayed, floats(width), integers(1), floats(width))

    def _read(self, cache: Memory, chunks: Sequence[Tensor], following: Ints) -> Tensor:
        if not self._ring.can_write(cache, len(following)):
            self._ring.move_out()
            return super()._read(cache, chunks, following)
        numbers = torch.tensor([cache.length, len(following)])
        cache.length += len(following)
        fused = self._reading(torch.cat(list(chunks)), torch.from_numpy(following), numbers)
        return fused[len(following) - 1].clone()

    def _blocks(self, contexts: Sequence[RelayContext[Memory]]) -> list[tuple[Tensor, ...]]:
        first, *others = contexts
        if others:
            self._ring.move_out()
            return super()._blocks(contexts)
        self._ring.move_in(first.cache)
        return [self._block(first.newest, torch.tensor([first.cache.length])).clone().unbind()]

    def _step(self, slot: Tensor, token: int, previous: Tensor | None) -> Scored:
        if previous is None:
            return self._fetch(slot, self._first_step(slot))
        state, scores = self._later_step(slot, torch.tensor([token]), previous)
        return self._fetch(state.clone(), scores)

    def _read_into_ring(self, features: Tensor, following: Tensor, numbers: Tensor) -> Tensor:
        fused = self._model.fuse(features, self._embed(following))
        self._ring.write(fused, numbers[:1], numbers[1:])
        return fused

    def _block_on_ring(self, newest: Tensor, start: Tensor) -> Tensor:
        return self._ring.run_layers(self._relay.block(newest[None]), start)[0]


def load_drafter(checkpoint: DrafterCheckpoint, target: TorchTarget[Any]) -> Drafter[Any]:
    """With graphs, if the target has them and a window gives the context a fixed size."""
    if not checkpoint.config.relay_size:
        return graphed(TorchDrafter(checkpoint, target), target)
    if isinstance(target, DenseTarget) and target.recorder and checkpoint.window:
        with _if_it_records():
            return GraphedRelay(checkpoint, target)
    return TorchRelay(checkpoint, target)


def graphed(drafter: TorchDrafter, target: TorchTarget[Any]) -> TorchDrafter | GraphedDrafter:
    if isinstance(target, DenseTarget) and target.recorder and drafter.window:
        with _if_it_records():
            return GraphedDrafter(drafter, target.recorder, target.max_positions)
    return drafter


@contextmanager
def _if_it_records() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        logger.warning("drafting without a CUDA graph, more slowly: %s", first_line(error))
