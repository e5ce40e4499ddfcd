"""The paper's way of using a block drafter."""

import math
import time
from collections.abc import Sequence
from typing import Any

from blockdraft.engine.propose.roster import Roster
from blockdraft.engine.propose.sources.block import BlockSource
from blockdraft.engine.propose.sources.distribution import NotFinite
from blockdraft.engine.protocols import Drafter
from blockdraft.engine.request import Job
from blockdraft.engine.tree import Tree


class ChainProposer(Roster):
    """One chain through the whole block, whatever it costs."""

    def __init__(self, drafter: Drafter[Any]) -> None:
        self._source = BlockSource(drafter)
        super().__init__([self._source])

    def propose(self, jobs: Sequence[Job], max_rows: int) -> list[Tree]:
        trees, (member,) = super().propose(jobs, max_rows), self._members
        served = {job: tree for job, tree in zip(jobs, trees, strict=True) if job in member.jobs}
        member.call(self._lengthen, served, max_rows // len(jobs) - 1)
        return trees

    def _lengthen(self, trees: dict[Job, Tree], most: int) -> None:
        started = time.perf_counter()
        drafts = self._source.draft(list(trees))
        self.drafting_seconds += time.perf_counter() - started
        for job, draft in drafts.items():
            for index in range(min(draft.depth, job.max_depth, most)):
                tokens, logits = draft.candidates(trees[job].tokens)
                if not math.isfinite(logits.max()):
                    raise NotFinite
                scores = job.request.sampling.perturb(tokens, logits, len(job.tokens) + index)
                trees[job].add(index, int(tokens[scores.argmax()]), self._source.name)
