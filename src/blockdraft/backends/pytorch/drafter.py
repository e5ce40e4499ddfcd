"""The PyTorch drafter module behind the engine's Drafter protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from blockdraft.arrays import Floats, Ints
from blockdraft.backends.pytorch.model import Context, DrafterModel
from blockdraft.backends.pytorch.relay import Relay
from blockdraft.backends.pytorch.target import TorchTarget
from blockdraft.backends.pytorch.tensors import to_numpy, to_torch, upload
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.config import OWN_EMBEDDING, OWN_HEAD
from blockdraft.drafters.relay import RelayContext, RelayDrafter, Scored
from blockdraft.drafters.selector import PROJECTION, BlockDraft, Selector, Slot
from blockdraft.engine.protocols import Tokens


@dataclass
class Memory:
    """Each layer's keys and values for the context, which ends at position `length`."""

    length: int = 0
    layers: list[Context] = field(default_factory=list)

    def append(self, layers: list[Context], window: int | None) -> None:
        self.length += layers[0].keys.shape[1]
        kept = slice(-window if window else None, None)
        for index, old in enumerate(self.layers):
            pairs = zip(old, layers[index], strict=True)
            layers[index] = Context(*(torch.cat([a[:, kept], b], dim=1) for a, b in pairs))
        self.layers = layers


def _loader(checkpoint: DrafterCheckpoint, target: TorchTarget[Any]) -> Callable[[str], Tensor]:
    # Fusing features overflows float16, and then nothing would ever be accepted.
    dtype = torch.float32 if target.dtype == torch.float16 else target.dtype
    return lambda name: to_torch(checkpoint.tensors[name]).to(target.device, dtype)


class TorchDrafter:
    def __init__(self, checkpoint: DrafterCheckpoint, target: TorchTarget[Any]) -> None:
        config, tensors = checkpoint.config, checkpoint.tensors
        self.taps, self.window, self.config = config.taps, checkpoint.window, config
        self._device = target.device
        load = _loader(checkpoint, target)
        with torch.device("meta"):
            self.model = DrafterModel(replace(config, embedding_scale=1), checkpoint.windows)
        self.model.load_state_dict({n: load(n) for n in self.model.state_dict()}, assign=True)
        self._dtype = self.model.fc.weight.dtype
        self._embedding = load(OWN_EMBEDDING) if OWN_EMBEDDING in tensors else target.embedding
        self._projection = load(PROJECTION) if PROJECTION in tensors else None

        self._selector = Selector(checkpoint, target)
        vocabulary = self._selector.vocabulary
        if OWN_HEAD in tensors:
            self._head = load(OWN_HEAD)
        elif len(vocabulary) < target.vocab_size:
            self._head = to_torch(target.head_rows(vocabulary)).to(self._device)
        else:
            self._head = target.head_matrix

    def new_context(self) -> Memory:
        return Memory()

    @torch.no_grad()
    def extend(self, context: Memory, chunks: Sequence[Tensor]) -> None:
        features = torch.cat(list(chunks)).to(self._dtype)
        context.append(self.model.contexts(self.model.fuse(features), context.length), self.window)

    @torch.no_grad()
    def draft(
        self,
        contexts: Sequence[Memory],
        texts: Sequence[Tokens],
        depth: int | None = None,
        embedding_scale: float | None = None,
    ) -> list[BlockDraft]:
        """Always whole blocks, since a GPU's rows are free."""
        anchors = [text[-1] for text in texts]
        tokens = upload([*anchors, self.model.config.mask_token], self._device)
        *embeddings, mask = self.embed(tokens) * (embedding_scale or self.config.embedding_scale)
        states = [
            self.model(
                memory.layers, anchor[None], mask, torch.tensor([memory.length]), memory.length
            )
            for memory, anchor in zip(contexts, embeddings, strict=True)
        ]
        return self.read(self.shortlists(torch.cat(states)))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding[tokens].to(self._dtype)

    def shortlists(self, states: Tensor) -> Tensor:
        """All that the host needs, for one transfer. float32 holds any token id exactly."""
        logits = functional.linear(states.to(self._head), self._head).to(self._device)
        logits, places = logits.topk(self._selector.top_k)
        parts = [places, logits]
        if self._projection is not None:
            parts.append(functional.linear(states, self._projection))
        return torch.cat([part.float() for part in parts], dim=-1)

    def read(self, shortlists: Tensor) -> list[BlockDraft]:
        selector, blocks = self._selector, to_numpy(shortlists).copy()
        return [BlockDraft(selector, len(x), partial(_slot, x, selector.top_k)) for x in blocks]


def _slot(block: Floats, top_k: int, index: int, parent: int) -> Slot:
    return Slot(*_split(block[index], top_k))


def _split(row: Floats, top_k: int) -> tuple[Ints, Floats, Floats]:
    return row[:top_k].astype(np.int64), row[top_k : 2 * top_k], row[2 * top_k :]


class TorchRelay(RelayDrafter[Memory]):
    """Each guess waits for the device, so on a GPU the other designs draft faster."""

    def __init__(self, checkpoint: DrafterCheckpoint, target: TorchTarget[Any]) -> None:
        super().__init__(checkpoint, target)
        self._device, self._embedding = target.device, target.embedding
        load = _loader(checkpoint, target)
        with torch.device("meta"):
            self._model = DrafterModel(self._config, checkpoint.windows)
            self._relay = self._model.relay = Relay(self._config)
        self._model.load_state_dict({n: load(n) for n in self._model.state_dict()}, assign=True)
        self._head = to_torch(self._folded_head()).to(self._relay.head_proj)

    def _new_cache(self) -> Memory:
        return Memory()

    @torch.no_grad()
    def _read(self, cache: Memory, chunks: Sequence[Tensor], following: Ints) -> Tensor:
        fused = self._model.fuse(torch.cat(list(chunks)).to(self._head), self._embed(following))
        cache.append(self._model.contexts(fused, cache.length), self.window)
        return fused[-1]

    @torch.no_grad()
    def _blocks(self, contexts: Sequence[RelayContext[Memory]]) -> list[tuple[Tensor, ...]]:
        def slots(memory: Memory, newest: Tensor) -> tuple[Tensor, ...]:
            x, start = self._relay.block(newest[None]), torch.tensor([memory.length])
            return self._model.run_layers(memory.layers, x, start, memory.length)[0].unbind()

        return [slots(context.cache, context.newest) for context in contexts]

    @torch.no_grad()
    def _step(self, slot: Tensor, token: int, previous: Tensor | None) -> Scored:
        if previous is None:
            return self._fetch(slot, self._scored(slot))
        return self._fetch(*self._relayed(slot, torch.tensor([token]), previous))

    def _relayed(self, slot: Tensor, token: Tensor, previous: Tensor) -> tuple[Tensor, Tensor]:
        state = self._relay(slot, self._embed(token)[0], previous)
        return state, self._scored(state)

    def _scored(self, state: Tensor) -> Tensor:
        """All that the host needs, for one transfer."""
        normed = self._model.norm(state)
        logits, places = (self._head @ normed).topk(self._top_k)
        return torch.cat([x.float() for x in (places, logits, self._relay.head_proj @ normed)])

    def _fetch(self, state: Tensor, scores: Tensor) -> Scored:
        return Scored(state, *_split(to_numpy(scores).copy(), self._top_k))

    def _embed(self, tokens: Ints | Tensor) -> Tensor:
        return self._relay.embed(self._embedding[upload(tokens, self._device)].to(self._head))
