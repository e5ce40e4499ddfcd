"""AdamW in the eigenbasis of each matrix's gradients: one-sided SOAP (arXiv 2409.11321).

Only the side that faces the residual stream is rotated, and the statistics and the basis are
refreshed sparingly. That keeps the cost to a fraction of a small CPU batch's, which the
published implementations exceed.
"""

import threading

import torch
from torch import Tensor, nn

from blockdraft.backends.pytorch.linear import matmul

_BETAS = 0.9, 0.98
_EPSILON = 1e-12
_STATISTICS_EVERY = 3
_STATISTICS_DECAY = 0.95
_BASIS_EVERY = 24
_WIDEST_BASIS = 2048
# Gains and kernels are of size 1, where a matrix's entries are of size 1 / sqrt(width).
_GAIN_SPEEDUP = 4.0
_CUDA_SOLVER = threading.Lock()  # It loads on first use, and fails if two threads ask at once.


class WeightOptimizer:
    """The optimiser of one parameter. Updates are independent, so threads can share them out."""

    def __init__(
        self, parameter: nn.Parameter, working: nn.Parameter, hidden: int, *, writes_residual: bool
    ) -> None:
        """`working` is kept equal to `parameter`, in the precision that products run in.

        With a `hidden` size of 0, nothing is rotated, which leaves plain AdamW.
        """
        self._weight, self._working = parameter.detach(), working.detach()
        self._is_matrix = parameter.ndim == 2
        self._transposed = self._is_matrix and writes_residual
        rows = self._oriented(self._weight)
        rotated = self._is_matrix and 0 < hidden <= _WIDEST_BASIS and rows.shape[1] % hidden == 0
        # [bases, rows, width]. The fusing matrix has a basis for each tap.
        self._shape = (rows.shape[1] // hidden, len(rows), hidden) if rotated else None
        self.state = {
            name: rows.new_zeros(self._shape or rows.shape) for name in ("mean", "square")
        }
        if self._shape:
            identity = torch.eye(hidden, device=parameter.device).repeat(self._shape[0], 1, 1)
            self.state |= {"basis": identity, "statistics": torch.zeros_like(identity)}

    def apply(self, gradient: Tensor, step: int, learning_rate: float, weight_decay: float) -> None:
        state, gradient = self.state, self._oriented(gradient)
        if self._shape:
            gradient = gradient.unflatten(1, (self._shape[0], -1)).transpose(0, 1)
            gradient = gradient.to(self._working.dtype)
            self._track(gradient, step)
            basis = state["basis"].to(gradient.dtype)
            gradient = _products(gradient, basis).float()
        state["mean"].lerp_(gradient, 1 - _BETAS[0])
        state["square"].mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        direction = state["mean"] / state["square"].sqrt().add_(_EPSILON)
        if self._shape:
            direction = _products(direction.to(basis.dtype), basis.mT).transpose(0, 1).flatten(1)

        unbias = (1 - _BETAS[1] ** (step + 1)) ** 0.5 / (1 - _BETAS[0] ** (step + 1))
        if self._is_matrix:
            self._weight.mul_(1 - learning_rate * weight_decay)
        else:
            learning_rate *= _GAIN_SPEEDUP
        self._weight.sub_(self._oriented(direction), alpha=learning_rate * unbias)
        self._working.copy_(self._weight)

    def _oriented(self, x: Tensor) -> Tensor:
        return x.T if self._transposed else x

    def _track(self, gradient: Tensor, step: int) -> None:
        state = self.state
        if step % _STATISTICS_EVERY == 0:
            state["statistics"].mul_(_STATISTICS_DECAY).add_(_products(gradient.mT, gradient))
        if step % _BASIS_EVERY == 0 or step in (3, 9):  # The first estimates are soon outdated.
            sizes = state["statistics"].abs().amax(dim=(1, 2), keepdim=True)
            if not sizes.all():
                return
            ridge = 1e-6 * torch.eye(gradient.shape[-1], device=gradient.device)
            basis = _eigenvectors(state["statistics"] / sizes + ridge)
            turn = _products(state["basis"].mT, basis)
            state["mean"] = _products(state["mean"], turn)
            state["square"] = _products(state["square"], turn.square())
            state["basis"] = basis.contiguous()


def _eigenvectors(matrices: Tensor) -> Tensor:
    vectors: Tensor
    if matrices.is_cuda:
        with _CUDA_SOLVER:
            vectors = torch.linalg.eigh(matrices).eigenvectors
    else:  # MPS has no solver.
        vectors = torch.linalg.eigh(matrices.cpu()).eigenvectors
    return vectors.to(matrices.device)


def _products(a: Tensor, b: Tensor) -> Tensor:
    if len(a) == 1:
        return matmul(a[0], b[0])[None]
    return torch.stack([matmul(x, y) for x, y in zip(a, b, strict=True)])
