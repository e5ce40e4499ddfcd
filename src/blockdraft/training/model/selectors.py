"""The selector in training, where the true previous token is given for every slot.

Each kind extends the states and the head so that one product gives the rescored logits.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.backends.pytorch.linear import Linear
from blockdraft.drafters.design import SelectorConfig
from blockdraft.training.hardware import bucketed


class Selector(nn.Module):
    def __init__(self, config: SelectorConfig, hidden: int) -> None:
        super().__init__()
        self.hidden_projection = Linear(hidden, config.rank, bias=False) if config.gated else None

    def head(self, head: Tensor, vocabulary: Tensor) -> Tensor:
        return head

    def _query(self, predecessors: Tensor, states: Tensor) -> Tensor:
        gate = self.hidden_projection
        return predecessors * gate.forward(states) if gate else predecessors


class DerivedSelector(Selector):
    """Its codebooks are functions of the target's frozen tables, so little data can train them.

    The successor codebook is linear in the head's rows, so its term folds into the state.
    """

    def __init__(self, config: SelectorConfig, embedding: Tensor) -> None:
        super().__init__(config, hidden := embedding.shape[1])
        self.center = nn.Buffer(embedding.mean(dim=0, dtype=torch.float32))
        self.predecessor_up = Linear(hidden, config.generator_size, bias=False)
        self.predecessor_down = Linear(config.generator_size, config.rank, bias=False)
        self.successor = Linear(config.rank, hidden, bias=False)

    def forward(self, states: Tensor, previous: Tensor, embedding: Tensor) -> Tensor:
        tokens, places = previous.to(states.device).unique(return_inverse=True)
        x = functional.rms_norm(
            embedding[bucketed(tokens)] - self.center, self.center.shape, eps=1e-12
        )
        predecessors = self.predecessor_down(functional.relu(self.predecessor_up(x)))
        query = self._query(functional.embedding(places, predecessors), states)
        return states + self.successor.forward(query)


class TableSelector(Selector):
    """A published selector. Its codebooks stay frozen: a short run sees few of their rows."""

    def __init__(self, config: SelectorConfig, embedding: Tensor) -> None:
        super().__init__(config, embedding.shape[1])
        self._names = [name.removeprefix(f"{config.module}.") for name in config.codebooks]
        for name in self._names:
            module, _, leaf = name.rpartition(".")
            if module:
                self.add_module(module, nn.Module())
            table = torch.zeros(len(embedding), config.rank)
            self.get_submodule(module).register_buffer(leaf, table)

    def forward(self, states: Tensor, previous: Tensor, embedding: Tensor) -> Tensor:
        query = self._query(self.get_buffer(self._names[0])[previous], states)
        return torch.cat([states, query], dim=-1)

    def head(self, head: Tensor, vocabulary: Tensor) -> Tensor:
        return torch.cat([head, self.get_buffer(self._names[1])[vocabulary]], dim=-1)
