"""DFlash 2's selector in training, where the true previous token is given for every slot.

Each kind extends the states and the head so that one product gives the rescored logits.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.backends.pytorch.linear import Linear
from blockdraft.drafters.checkpoint import DFlash2Config
from blockdraft.training.hardware import bucketed


class DerivedSelector(nn.Module):
    """Its codebooks are functions of the target's frozen tables, so little data can train them.

    The successor codebook is linear in the head's rows, so its term folds into the state.
    """

    def __init__(self, config: DFlash2Config, embedding: Tensor) -> None:
        super().__init__()
        hidden = embedding.shape[1]
        self.center = nn.Buffer(embedding.mean(dim=0, dtype=torch.float32))
        self.hidden_projection = Linear(hidden, config.rank, bias=False)
        self.predecessor_up = Linear(hidden, config.generator_size, bias=False)
        self.predecessor_down = Linear(config.generator_size, config.rank, bias=False)
        self.successor = Linear(config.rank, hidden, bias=False)

    def forward(self, states: Tensor, previous: Tensor, embedding: Tensor) -> Tensor:
        tokens, places = previous.to(states.device).unique(return_inverse=True)
        x = functional.rms_norm(
            embedding[bucketed(tokens)] - self.center, self.center.shape, eps=1e-12
        )
        predecessors = self.predecessor_down(functional.relu(self.predecessor_up(x)))
        query = functional.embedding(places, predecessors) * self.hidden_projection(states)
        return states + self.successor.forward(query)

    def head(self, head: Tensor, vocabulary: Tensor) -> Tensor:
        return head


class TableSelector(nn.Module):
    """A published selector. Its codebooks stay frozen: a short run sees few of their rows."""

    def __init__(self, config: DFlash2Config, embedding: Tensor) -> None:
        super().__init__()
        vocab_size, hidden = embedding.shape
        self.hidden_projection = Linear(hidden, config.rank, bias=False)
        self.predecessor_codebook = nn.Buffer(torch.zeros(vocab_size, config.rank))
        self.successor_codebook = nn.Buffer(torch.zeros(vocab_size, config.rank))

    def forward(self, states: Tensor, previous: Tensor, embedding: Tensor) -> Tensor:
        query = self.predecessor_codebook[previous] * self.hidden_projection(states)
        return torch.cat([states, query], dim=-1)

    def head(self, head: Tensor, vocabulary: Tensor) -> Tensor:
        return torch.cat([head, self.successor_codebook[vocabulary]], dim=-1)
