"""Recording a function's kernels once, to launch them again as one CUDA graph."""

import gc
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_WARM_UP_RUNS = 2  # Libraries choose kernels and allocate on first use, which a graph cannot hold.


class Recorder:
    """Its graphs share memory, so a result is valid until the next replay of any of them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        # Destroying any one of them frees cuBLAS's workspace, to which all the others write.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        gc.collect()  # An earlier model's graphs must not be destroyed in the middle of a capture.

    def record(self, run: Callable[[], T]) -> Callable[[], T]:
        """A replay reads and writes the very tensors that `run` did."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):  # A failed capture would not switch back.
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


class Graph(Generic[T]):
    """A function of tensors, recorded on `inputs`. A call copies its arguments into those."""

    @torch.no_grad()
    def __init__(self, recorder: Recorder, function: Callable[..., T], *inputs: Tensor) -> None:
        self._inputs = inputs
        self._replay = recorder.record(lambda: function(*inputs))

    @torch.no_grad()
    def __call__(self, *arguments: Tensor) -> T:
        """An argument may be short of rows. The other rows keep whatever they held."""
        for own, given in zip(self._inputs, arguments, strict=True):
            own[: len(given)].copy_(given, non_blocking=own.is_cuda)
        return self._replay()
