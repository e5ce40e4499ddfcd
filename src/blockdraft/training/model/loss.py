"""Cross-entropy against the target's frozen head, and how much each slot of a block counts."""

from typing import Any

import torch
from torch import Tensor

from blockdraft.backends.pytorch.linear import matmul

_LOGITS_PER_CHUNK, _LEAST_CHUNK = 1 << 22, 256


class _HeadLoss(torch.autograd.Function):
    """Keeps each row's gradient in place of its logits, so that only a chunk of them exists."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, head: Tensor, labels: Tensor, goals: Tensor
    ) -> tuple[Tensor, Tensor]:
        hits, means = [], []
        chunk = max(_LEAST_CHUNK, _LOGITS_PER_CHUNK // len(head))
        for state, label in zip(states.split(chunk), labels.split(chunk), strict=True):
            logs = matmul(state, head.T).log_softmax(dim=-1)
            hits.append(logs.gather(1, label[:, None])[:, 0].float())
            means.append(_mean_rows(logs, head))
        hit = torch.cat(hits)
        ctx.save_for_backward(torch.cat(means) - goals)
        ctx.mark_non_differentiable(probabilities := hit.exp())
        return torch.linalg.vecdot(states, head[labels] - goals) - hit, probabilities

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (error,) = ctx.saved_tensors
        return gradients[0][:, None].to(error) * error, None, None, None


def head_loss(states: Tensor, head: Tensor, labels: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
    """Each state's cross-entropy, and the probability that it gives its label.

    The wanted distribution matters only through its mean row of the head, the state's goal.
    """
    flat = states.flatten(0, -2), head, labels.flatten(), goals.flatten(0, -2)
    losses, hits = _HeadLoss.apply(*flat)
    return losses.view_as(labels), hits.view_as(labels)


def soft_goals(states: Tensor, target_head: Tensor, head: Tensor, temperature: float) -> Tensor:
    """Goals for the target's own distributions, from its final states."""
    logits = matmul(states / temperature, target_head.T)
    return _mean_rows(logits.log_softmax(dim=-1), head)


def _mean_rows(logs: Tensor, head: Tensor) -> Tensor:
    return matmul(logs.clamp_(min=-40).exp_(), head)  # Subnormal numbers would slow the product.


def decay_weights(hits: Tensor) -> Tensor:
    """The paper's weights. Its gamma is 4, 5 and 7 for blocks of 8, 10 and 16."""
    slots = hits.shape[-1]
    gamma = round(1 + 0.375 * (slots + 1))
    return torch.exp(-torch.arange(slots, device=hits.device) / gamma).expand_as(hits)


def dpace_weights(hits: Tensor) -> Tensor:
    """D-PACE: a slot counts by the expected accepted length that depends on it."""
    survival = ((1 + hits) / 2).cumprod(dim=-1)
    return survival.flip(-1).cumsum(dim=-1).flip(-1)
