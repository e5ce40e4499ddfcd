"""The PyTorch drafter module behind the engine's Drafter protocol."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from blockdraft.arrays import Floats
from blockdraft.backends.pytorch.model import Context, DrafterModel
from blockdraft.backends.pytorch.target import TorchTarget
from blockdraft.backends.pytorch.tensors import to_numpy, to_torch, upload
from blockdraft.drafters.checkpoint import OWN_EMBEDDING, OWN_HEAD, DrafterCheckpoint
from blockdraft.drafters.selector import PROJECTION, BlockDraft, Selector, Slot
from blockdraft.engine.protocols import Tokens


@dataclass
class Memory:
    """Each layer's keys and values for the context, which ends at position `length`."""

    length: int = 0
    layers: list[Context] = field(default_factory=list)


class TorchDrafter:
    def __init__(
        self, checkpoint: DrafterCheckpoint, target: TorchTarget[Any], *, paper: bool = False
    ) -> None:
        config, tensors = checkpoint.config, checkpoint.tensors
        self.taps = config.taps
        windows = config.windows(paper=paper)
        self.window = max(windows) if all(windows) else None
        self._device = target.device
        # Fusing features overflows float16, and then nothing would ever be accepted.
        self._dtype = torch.float32 if target.dtype == torch.float16 else target.dtype

        def load(name: str) -> Tensor:
            return to_torch(tensors[name]).to(self._device, self._dtype)

        with torch.device("meta"):
            self._model = DrafterModel(config, windows)
        self._model.load_state_dict({n: load(n) for n in self._model.state_dict()}, assign=True)
        self._embedding = load(OWN_EMBEDDING) if OWN_EMBEDDING in tensors else target.embedding
        self._projection = load(PROJECTION) if PROJECTION in tensors else None

        self._selector = Selector(checkpoint, target, paper=paper)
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
        layers = self._model.contexts(self._model.fuse(features), context.length)
        kept = slice(-self.window if self.window else None, None)
        for index, old in enumerate(context.layers):
            pairs = zip(old, layers[index], strict=True)
            layers[index] = Context(*(torch.cat([a[:, kept], b], dim=1) for a, b in pairs))
        context.layers = layers
        context.length += len(features)

    @torch.no_grad()
    def draft(self, contexts: Sequence[Memory], texts: Sequence[Tokens]) -> list[BlockDraft]:
        anchors = [text[-1] for text in texts]
        tokens = upload([*anchors, self._model.config.mask_token], self._device)
        *embeddings, mask = self._embedding[tokens].to(self._dtype)
        states = torch.cat(
            [
                self._model(
                    memory.layers, anchor[None], mask, torch.tensor([memory.length]), memory.length
                )
                for memory, anchor in zip(contexts, embeddings, strict=True)
            ]
        )
        logits = functional.linear(states.to(self._head), self._head).to(self._device)
        top_k = self._selector.top_k
        logits, places = logits.topk(top_k)
        # One transfer carries it all. float32 holds any token id exactly.
        parts = [places, logits]
        if self._projection is not None:
            parts.append(functional.linear(states, self._projection))
        blocks = to_numpy(torch.cat([part.float() for part in parts], dim=-1))
        return [BlockDraft(self._selector, len(x), partial(_slot, x, top_k)) for x in blocks]


def _slot(block: Floats, top_k: int, index: int) -> Slot:
    places, logits, projection = np.split(block[index], [top_k, 2 * top_k])
    return Slot(places.astype(np.int64), logits, projection)
