"""Getting the most from the machine: precision, shapes, threads and the allocator."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from blockdraft.backends.protocols import LoadedTarget
from blockdraft.system import keep_freed_memory

_BUCKET = 32


def device_of(target: LoadedTarget) -> torch.device:
    return torch.device(getattr(target, "device", "cpu"))


def working_dtype(precision: str, device: torch.device) -> torch.dtype:
    """What passes and products run in. Weights and the optimiser's state stay in float32."""
    if precision != "auto":
        fast = precision == "bfloat16"
    elif device.type == "cuda":
        fast = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        fast = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if fast else torch.float32


def bucketed(indices: Tensor) -> Tensor:
    """Repeat the last index up to a round count: libraries compile a product for each shape."""
    return torch.cat([indices, indices[-1:].expand(-len(indices) % _BUCKET)])


@contextlib.contextmanager
def workers(threads: int, batch: int) -> Iterator[ThreadPoolExecutor]:
    """Give each piece of a batch its own cores, which beats splitting every small operation."""
    count, before = min(threads, batch), torch.get_num_threads()

    def prepare() -> None:
        torch.set_num_threads(threads // count)

    prepare()
    keep_freed_memory()  # Otherwise a quarter of a step goes to page faults.
    try:
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(count, initializer=prepare) as pool:
            yield pool
    finally:
        torch.set_num_threads(before)
