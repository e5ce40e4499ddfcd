"""What a pass of the target costs for each number of rows, Python included."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockdraft.engine.protocols import Segment, Target
from blockdraft.engine.sampling import Sampling
from blockdraft.engine.tree import Tree

ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16)


def pass_seconds(
    target: Target[Any],
    context: int = 200,
    rows: Sequence[int] = ROWS,
    repeats: int = 15,
    taps: tuple[int, ...] = (),
    sampling: Sampling | None = None,
) -> dict[int, float]:
    """Median times, with the sizes interleaved. The context grows by a token with each pass.

    Without `sampling`, a pass computes every logit.
    """
    random = np.random.default_rng(0)
    room = target.max_positions - max(rows) - repeats * len(rows)
    context = max(1, min(context - repeats * len(rows) // 2, room))
    cache = target.new_cache(context + repeats * len(rows) + max(rows))

    def run(size: int, num_logits: int) -> float:
        tree = Tree.chain(random.integers(target.vocab_size, size=size).tolist())
        started = time.perf_counter()
        target.verify([Segment(cache, tree, num_logits, sampling)], taps)
        return time.perf_counter() - started

    while size := min(context - cache.length, target.max_rows):
        run(size, 0)
        cache.commit(range(size))
    times: dict[int, list[float]] = {size: [] for size in rows}
    for _ in range(repeats):
        for size in rows:
            times[size].append(run(size, size))
            cache.commit([0])
    return {size: float(np.median(samples)) for size, samples in times.items()}
