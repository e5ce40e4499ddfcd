"""The processes that share a run under torchrun or `accelerate launch`; usually just one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")


class Processes:
    """Every member answers and differentiates its share. The leader alone keeps the records."""

    def __init__(self, rank: int = 0, size: int = 1, device: torch.device | None = None) -> None:
        self.rank, self.size, self.device = rank, size, device

    @classmethod
    @contextmanager
    def joined(cls, on_cpu: bool) -> Iterator["Processes"]:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield cls()
            return
        from accelerate import PartialState

        state = PartialState(cpu=on_cpu or not torch.cuda.is_available())
        try:
            yield cls(state.process_index, state.num_processes, state.device)
        finally:
            state.destroy_process_group()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def neighbours(self) -> int:
        """Members on this machine, this one included."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self.size > 1 else 1

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def wait(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def agree(self, value: T) -> T:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the members."""
        if self.size > 1:
            for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()
