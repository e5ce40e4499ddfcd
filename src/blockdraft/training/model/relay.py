"""The relay drafter in training, where the true previous token is given for every slot."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.arrays import Array, Ints
from blockdraft.backends.pytorch.relay import Relay
from blockdraft.drafters.config import DrafterConfig
from blockdraft.models.identity import Tables
from blockdraft.training.data.corpus import Example
from blockdraft.training.hardware import bucketed
from blockdraft.training.model.student import Student
from blockdraft.training.recipe import Recipe


class RelayStudent(Student):
    def __init__(
        self, config: DrafterConfig, target: Tables, vocabulary: Ints, recipe: Recipe
    ) -> None:
        super().__init__(config, target, vocabulary, recipe)
        self.relay = Relay(config)
        self.folded_head = nn.Buffer(self.head @ self.relay.head_proj, persistent=False)

    @property
    def rescoring_head(self) -> Tensor:
        return self.folded_head

    def derive_tables(self) -> None:
        self.folded_head.copy_(self.head @ self.relay.head_proj)

    def stored(self) -> dict[str, Array]:
        return dict(self.config.design.stored(self.weights(torch.float32)))

    def states(self, example: Example, starts: Tensor) -> tuple[Tensor, Tensor]:
        tokens, (first, seen) = torch.from_numpy(example.tokens), self._seen(starts)
        read = torch.cat([tokens[seen + 1], tokens[self._before(example, starts)].flatten()])
        distinct, places = read.unique(return_inverse=True)
        embedded = self.relay.embed(self.embed(bucketed(distinct)))
        embedded = functional.embedding(places.to(embedded.device), embedded)
        following, previous = embedded[: len(seen)], embedded[len(seen) :]

        fused = self.fuse(self.scaled_features(example, seen), following)
        newest = functional.embedding((starts - 1 - first).to(fused.device), fused)
        contexts, end = self.contexts(fused, first), first + len(seen)
        slots = self.run_layers(contexts, self.relay.block(newest), starts, end)
        states: list[Tensor] = []
        for slot, token in zip(slots.unbind(1), previous.view_as(slots).unbind(1), strict=True):
            states.append(self.relay(slot, token, states[-1]) if states else slot)
        return (normed := self.norm(torch.stack(states, dim=1))), normed


def student_class(config: DrafterConfig) -> type[Student]:
    return RelayStudent if config.relay_size else Student
