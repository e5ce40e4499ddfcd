"""The drafter in training, with the frozen tables that it borrows from the target."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from blockdraft.arrays import Array, Ints
from blockdraft.backends.pytorch.linear import matmul
from blockdraft.backends.pytorch.model import DrafterModel
from blockdraft.backends.pytorch.tensors import to_numpy, to_torch
from blockdraft.drafters.checkpoint import DrafterCheckpoint
from blockdraft.drafters.config import OWN_EMBEDDING, OWN_HEAD, DrafterConfig
from blockdraft.errors import BlockdraftError
from blockdraft.formats.weights import Checkpoint
from blockdraft.models.identity import Tables
from blockdraft.training.data.batches import anchor_positions
from blockdraft.training.data.corpus import Example
from blockdraft.training.hardware import bucketed
from blockdraft.training.model.loss import decay_weights, dpace_weights, head_loss, soft_goals
from blockdraft.training.model.selectors import DerivedSelector, Selector, TableSelector
from blockdraft.training.recipe import Recipe

# The selector only reranks the backbone's shortlist, so the backbone needs a loss of its own.
# Applying it to every fourth block saves most of a second pass through the head.
_BACKBONE_STRIDE = 4
_BACKBONE_WEIGHT = 0.5
_VALIDATED_AT_ONCE = 256
_ALL = slice(None)


def check_trainable(checkpoint: DrafterCheckpoint) -> None:
    for feature, present in [
        (
            "scaled or capped logits",
            checkpoint.config.soft_cap or checkpoint.config.logit_scale != 1,
        ),
        ("a head of its own", OWN_HEAD in checkpoint.tensors),
        ("an embedding of its own", OWN_EMBEDDING in checkpoint.tensors),
    ]:
        if present:
            raise BlockdraftError(f"a drafter with {feature} cannot be trained here; drop --init")


class Student(DrafterModel):
    def __init__(
        self, config: DrafterConfig, target: Tables, vocabulary: Ints, recipe: Recipe
    ) -> None:
        super().__init__(config)
        self.recipe = recipe
        embedding = to_torch(target.embedding_rows(np.arange(target.identity.vocab_size)))
        self.embedding = nn.Buffer(embedding, persistent=False)
        head = to_torch(target.head_rows(vocabulary)).float()
        # No softmax notices the rows' mean, which would only use up bfloat16's digits.
        self.head = nn.Buffer(head - head.mean(dim=0), persistent=False)
        places = torch.full((target.identity.vocab_size,), -1)
        places[vocabulary] = torch.arange(len(vocabulary))
        self.places = nn.Buffer(places, persistent=False)  # In `head`, or -1 if left out.
        # Channels of the features differ a thousandfold in size, so `fc` learns on scaled ones.
        self.feature_scale = nn.Buffer(torch.ones(self.fc.in_features))
        self.vocabulary = nn.Buffer(torch.from_numpy(vocabulary), persistent=False)
        if selector := config.selector:
            kind = DerivedSelector if selector.generator_size else TableSelector
            self.add_module(selector.module, kind(selector, self.embedding))

    @property
    def selector(self) -> Selector | None:
        return next((child for child in self.children() if isinstance(child, Selector)), None)

    @property
    def rescoring_head(self) -> Tensor:
        """What the rescored states are multiplied by."""
        return self.selector.head(self.head, self.vocabulary) if self.selector else self.head

    def derive_tables(self) -> None:
        """Compute whatever follows from the frozen weights. Call it when they have changed."""

    def fit_feature_scale(self, examples: Sequence[Example]) -> None:
        # A sequence's first token has enormous features, and is left out.
        squares = [self._features(example)[1:].square().mean(dim=0) for example in examples]
        self.feature_scale.copy_(torch.stack(squares).nanmean(dim=0).add(1e-12).rsqrt().bfloat16())

    def load_weights(self, tensors: Checkpoint) -> None:
        weights = {name: torch.from_numpy(tensors.floats(name)) for name in tensors.shapes}
        weights["fc.weight"] /= self.feature_scale.cpu()
        weights["feature_scale"] = self.feature_scale
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.derive_tables()

    def weights(self, dtype: torch.dtype = torch.bfloat16) -> dict[str, Array]:
        """The tensors of a checkpoint."""
        weights = dict(self.state_dict())
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("feature_scale")
        return {name: to_numpy(tensor.to(dtype)) for name, tensor in weights.items()}

    def stored(self) -> dict[str, Array]:
        """What goes into model.safetensors."""
        return self.weights()

    def scaled_features(self, example: Example, rows: Tensor | slice = _ALL) -> Tensor:
        return self._features(example, rows) * self.feature_scale

    def final_states(self, example: Example) -> Tensor:
        return to_torch(example.features)[:, -self.config.target_hidden_size :]

    def embed(self, tokens: Tensor | int) -> Tensor:
        return self.embedding[tokens].to(self.head.dtype)

    def states(self, example: Example, starts: Tensor) -> tuple[Tensor, Tensor]:
        """[A, guesses, H] twice: what the head reads without the selector, and with it."""
        tokens = torch.from_numpy(example.tokens)
        first, seen = self._seen(starts)
        contexts = self.contexts(self.fuse(self.scaled_features(example, seen)), first)
        anchors, mask = self.embed(tokens[starts]), self.embed(self.config.mask_token)
        states = self.forward(contexts, anchors, mask, starts, first + len(seen))
        if self.selector is None:
            return states, states
        previous = tokens[self._before(example, starts)]
        return states, self.selector(states, previous, self.embedding)

    def loss(self, example: Example, starts: Tensor) -> Tensor:
        """Summed over the blocks anchored at `starts`."""
        count, starts = len(starts), bucketed(starts)
        backbone, rescored = self.states(example, starts)
        head = self.rescoring_head
        labels, known = self._labels(example, starts)
        known[count:] = False
        goals = head[labels]
        if temperature := self.recipe.label_temperature:
            positions, rows = self._before(example, starts).unique(return_inverse=True)
            final = self.final_states(example)[bucketed(positions)]
            goals = soft_goals(final.to(head), self.head, head, temperature)
            goals = functional.embedding(rows.to(head.device), goals)

        losses, hits = head_loss(rescored, head, labels, goals)
        weigh = dpace_weights if self.recipe.loss == "dpace" else decay_weights
        weights = weigh(hits * known) * known
        total = (weights * losses).sum()
        if self.selector is None:
            return total
        some = slice(None, None, _BACKBONE_STRIDE)
        losses, _ = head_loss(
            backbone[some], self.head, labels[some], goals[some, :, : self.head.shape[1]]
        )
        return total + _BACKBONE_WEIGHT * (weights[some] * losses).sum()

    @torch.no_grad()
    def accepted_lengths(self, example: Example) -> list[int]:
        """For each anchor of the answer, how many guesses of a greedy chain are right."""
        lengths = []
        anchors = torch.from_numpy(anchor_positions(example))
        for starts in bucketed(anchors).split(_VALIDATED_AT_ONCE):
            backbone, rescored = (x.flatten(0, 1) for x in self.states(example, starts))
            logits = matmul(rescored, self.rescoring_head.T)
            if (extra := self.config.selector) and extra.top_k < len(self.head):
                unary = matmul(backbone, self.head.T)
                logits[unary < unary.topk(extra.top_k).values[:, -1:]] = -torch.inf
            labels, known = self._labels(example, starts)
            right = (logits.argmax(dim=-1).view_as(labels) == labels) & known
            lengths += right.cumprod(dim=-1).sum(dim=-1).tolist()
        return lengths[: len(anchors)]

    def _seen(self, starts: Tensor) -> tuple[int, Tensor]:
        """The first position of the context that these blocks read, and all of them."""
        reach = max(2, *self.windows)
        first = max(0, int(starts.min()) - reach + 1) if all(self.windows) else 0
        return first, bucketed(torch.arange(first, int(starts.max())))  # No block sees the padding.

    def _features(self, example: Example, rows: Tensor | slice = _ALL) -> Tensor:
        return to_torch(example.features)[rows, : self.fc.in_features].to(self.head)

    def _before(self, example: Example, starts: Tensor) -> Tensor:
        """[A, guesses]: the position before each guessed one, held within the example."""
        positions = starts[:, None] + torch.arange(self.config.guesses)
        return positions.clamp(max=len(example.tokens) - 2)

    def _labels(self, example: Example, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's label as a row of `head`, and whether it has one."""
        tokens = torch.from_numpy(example.tokens)
        inside = starts[:, None] + torch.arange(self.config.guesses) + 1 < len(tokens)
        places = self.places[tokens[self._before(example, starts) + 1]]
        return places.clamp(min=0), inside.to(places.device) & (places >= 0)
