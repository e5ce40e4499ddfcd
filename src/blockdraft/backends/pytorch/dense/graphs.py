"""Recording a function's kernels once, to launch them again as one CUDA graph."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")

_WARM_UP_RUNS = 2  # Libraries choose kernels and allocate on first use, which a graph cannot hold.


class Recorder:
    """Its graphs share memory, so a result is valid until the next replay of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, run: Callable[[], T]) -> Callable[[], T]:
        """A replay reads and writes the very tensors that `run` did."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                for _ in range(_WARM_UP_RUNS):
                    run()
            with torch.cuda.graph(
                graph, self._pool, self._stream, capture_error_mode="thread_local"
            ):
                result = run()

        def replay() -> T:
            with torch.cuda.device(self._device):
                graph.replay()
            return result

        return replay
