"""What a relay drafter has beside DFlash's layers. docs/training.md describes the design.

Shapes: A anchors, B slots in a block, H the drafter's width, E the target's.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.backends.pytorch.linear import Linear
from blockdraft.drafters.config import DrafterConfig


class Relay(nn.Module):
    def __init__(self, config: DrafterConfig) -> None:
        super().__init__()
        hidden, wide = config.decoder.hidden_size, config.target_hidden_size
        self.eps = config.decoder.eps
        self.center = nn.Buffer(torch.zeros(wide))  # The mean of the target's embeddings.
        self.embed_proj = Linear(wide, hidden, bias=False)
        self.slots = nn.Parameter(torch.zeros(config.block_size * hidden))
        self.gate_proj = Linear(3 * hidden, config.relay_size, bias=False)
        self.up_proj = Linear(3 * hidden, config.relay_size, bias=False)
        self.down_proj = Linear(config.relay_size, hidden, bias=False)
        # The target's head times this is the drafter's.
        self.head_proj = nn.Buffer(torch.zeros(wide, hidden))

    def embed(self, embeddings: Tensor) -> Tensor:
        """From the target's embeddings, [..., E], to [..., H]."""
        x = functional.rms_norm(embeddings - self.center, self.center.shape, eps=1e-12)
        return self.embed_proj.forward(x)

    def block(self, newest: Tensor) -> Tensor:
        """[A, B, H]: every slot starts from the newest row of its context, [A, H]."""
        return newest[:, None] + self.slots.view(-1, newest.shape[-1])

    def forward(self, slot: Tensor, token: Tensor, previous: Tensor) -> Tensor:
        """A slot's state, given the embedded token before it and the state that guessed that."""
        x = torch.cat([self._normed(slot), token, self._normed(previous)], dim=-1)
        return slot + self.down_proj.forward(functional.silu(self.gate_proj(x)) * self.up_proj(x))

    def _normed(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.eps)
