"""Optimisation steps and validation, with a state that resumes to the same bits."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blockdraft.backends.pytorch.tensors import to_numpy, to_torch
from blockdraft.errors import BlockdraftError
from blockdraft.formats.safetensors import Tensors, save_tensors
from blockdraft.formats.weights import Checkpoint
from blockdraft.training.data.batches import Batches, Piece
from blockdraft.training.data.corpus import Corpus, Example
from blockdraft.training.hardware import working_dtype
from blockdraft.training.model.student import Student
from blockdraft.training.optim.optimizer import WeightOptimizer
from blockdraft.training.processes import Processes

_WARMUP_STEPS = 20
_DECAYING_SHARE = 0.7  # The learning rate falls in a line over this last share of the run.
_COSINE_WARMUP = 0.04
_MAX_SKIPS_IN_A_ROW = 10
_RESIDUAL_WRITERS = ("o_proj.weight", "down_proj.weight", "successor.weight")
_COUNTERS = ("step", "anchors", "skipped")


class Validation(NamedTuple):
    tau: float  # Tokens per pass when a whole greedy chain is verified.
    acceptance: list[float]  # By slot: how often the chain is right up to there.

    def rounded(self) -> "Validation":
        return Validation(round(self.tau, 3), [round(share, 3) for share in self.acceptance])


class Trainer:
    def __init__(
        self,
        student: Student,
        corpus: Corpus,
        examples: Sequence[Example],
        pool: ThreadPoolExecutor,
        processes: Processes,
    ) -> None:
        self.student = student
        self.step = 0
        self.anchors = 0
        self.skipped = 0
        self.seconds = 0.0  # The caller's to advance; it is saved with the steps that took it.
        self._skips_in_a_row = 0
        self._corpus, self._pool, self._processes = corpus, pool, processes
        self._batches = Batches(examples, student.recipe)
        dtype = working_dtype(student.recipe.precision, student.head.device)
        self._working = student if dtype == torch.float32 else copy.deepcopy(student).to(dtype)
        self._updates = {
            name: WeightOptimizer(
                weight,
                working,
                _basis_size(student, name),
                writes_residual=name.endswith(_RESIDUAL_WRITERS),
            )
            for (name, weight), working in zip(
                student.named_parameters(), self._working.parameters(), strict=True
            )
        }

    def train_step(self, progress: float) -> float:
        """Take a step at `progress`, from 0 to 1, through the schedule. Returns the loss."""
        recipe = self.student.recipe
        anchors, loss, gradients = self.gradients()
        norm = float(torch.nn.utils.get_total_norm(gradients)) / anchors

        if math.isfinite(norm):
            self._skips_in_a_row = 0
            taken = self.step - self.skipped
            rate = recipe.learning_rate * _schedule(recipe.schedule, taken, progress)
            scale = 1 / anchors / max(1, norm)
            self._each(
                lambda update, x: update.apply(x * scale, taken, rate, recipe.weight_decay),
                zip(self._updates.values(), gradients, strict=True),
            )
        else:
            self._skip()
        self.step += 1
        self.anchors += anchors
        return loss / anchors

    def gradients(self) -> tuple[int, float, list[Tensor]]:
        """The anchors in this step's batch, and the sums of their losses and gradients."""
        pieces = sorted(self._batches[self.step], key=lambda piece: -len(piece.starts))
        results = self._pool.map(self._differentiate, self._processes.share(pieces))
        totals = list(self._pool.map(_total, zip(*results, strict=True)))
        self._processes.add_up(totals)
        return sum(len(piece.starts) for piece in pieces), float(totals[0]), totals[1:]

    def validate(
        self, examples: Sequence[Example], weights: Checkpoint | None = None
    ) -> Validation:
        """Of the student, or of a saved drafter's `weights` in its place."""
        student = self._working
        if weights:
            (student := copy.deepcopy(self.student)).load_weights(weights)

        def measure(example: Example) -> list[int]:
            return student.accepted_lengths(self._corpus.load(example.number))

        passes = []
        for lengths in self._pool.map(measure, examples):
            anchor = 0
            while anchor < len(lengths):
                passes.append(lengths[anchor])
                anchor += lengths[anchor] + 1
        slots = np.arange(self.student.config.guesses) + 1
        acceptance = (np.array(passes)[:, None] >= slots).mean(axis=0)
        return Validation(1 + float(acceptance.sum()), acceptance.tolist())

    def save(self, path: Path) -> None:
        counters = {name: np.array([getattr(self, name)]) for name in _COUNTERS}
        counters["milliseconds"] = np.array([round(1000 * self.seconds)])
        save_tensors(path, {name: to_numpy(x) for name, x in self._state().items()} | counters)

    def load(self, path: Path) -> None:
        saved = Tensors(path)
        for name, tensor in self._state().items():
            tensor.copy_(to_torch(saved[name]))
        self.student.derive_tables()
        self._working.load_state_dict(self.student.state_dict())
        for working, buffer in zip(self._working.buffers(), self.student.buffers(), strict=True):
            working.copy_(buffer)
        self.step, self.anchors, self.skipped = (int(saved[name][0]) for name in _COUNTERS)
        self.seconds = saved_seconds(path)

    def _state(self) -> dict[str, Tensor]:
        state = {f"student.{name}": x for name, x in self.student.state_dict().items()}
        for name, update in self._updates.items():
            state |= {f"optimizer.{name}.{key}": x for key, x in update.state.items()}
        return state

    def _differentiate(self, piece: Piece) -> tuple[Tensor, ...]:
        loss = self._working.loss(self._corpus.load(piece.number), torch.from_numpy(piece.starts))
        return loss.detach(), *torch.autograd.grad(loss, list(self._working.parameters()))

    def _each(
        self,
        work: Callable[[WeightOptimizer, Tensor], None],
        pairs: Iterable[tuple[WeightOptimizer, Tensor]],
    ) -> None:
        largest_first = sorted(pairs, key=lambda pair: -pair[1].numel())
        list(self._pool.map(lambda pair: work(*pair), largest_first))

    def _skip(self) -> None:
        self.skipped += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row == _MAX_SKIPS_IN_A_ROW:
            raise BlockdraftError(
                f"{_MAX_SKIPS_IN_A_ROW} steps in a row had non-finite gradients; start a new run "
                "with a lower learning_rate, and with --init if this one saved a drafter"
            )


def _basis_size(student: Student, name: str) -> int:
    """So many of a matrix's inputs share a basis. A narrow drafter's also come from its target."""
    if student.recipe.optimizer != "soap":
        return 0
    own, wide = student.config.decoder.hidden_size, student.config.target_hidden_size
    if not name.endswith(("fc.weight", "embed_proj.weight")):
        return own
    return max(size for size in range(1, own + 1) if wide % size == 0)


def _schedule(kind: str, step: int, progress: float) -> float:
    warmed = min(1, (step + 1) / _WARMUP_STEPS)
    if kind == "cosine":
        warmed = min(warmed, max(progress / _COSINE_WARMUP, 1 / _WARMUP_STEPS))
        return warmed * (1 + math.cos(math.pi * progress)) / 2
    return min(warmed, (1 - progress) / _DECAYING_SHARE)


def _total(parts: Sequence[Tensor]) -> Tensor:
    first, *rest = parts
    return sum(rest, first).float().contiguous()


def saved_seconds(path: Path) -> float:
    """The training time behind a saved state."""
    return int(Tensors(path)["milliseconds"][0]) / 1000 if path.exists() else 0.0
