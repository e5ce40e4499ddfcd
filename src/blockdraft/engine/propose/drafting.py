"""Keeping a drafter's context for each job, and the paper's way of using its drafts."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from blockdraft.engine.propose.proposer import Proposer
from blockdraft.engine.protocols import Draft, Drafter, Features
from blockdraft.engine.request import Job
from blockdraft.engine.tree import Tree

logger = logging.getLogger(__name__)

_ROWS_PER_TOKEN_LEFT = 8
_FIRST_DEPTH, _LEAST_DEPTH = 7, 4  # A block that is much shorter than in training guesses worse.
_USE_OF_LAST_POSITION = 1 / 8  # About what a row of a large drafter costs, in rows of its target.
_DEPTH_STEP = 0.5


class BlockDepth:
    """How many positions to draft: so many that one tree in eight uses the last."""

    def __init__(self) -> None:
        self._depth = float(_FIRST_DEPTH)

    def __int__(self) -> int:
        return int(self._depth)

    def observe(self, drafted: int, used: float) -> None:
        """Drafts had `drafted` positions, and a share `used` of their trees went as deep."""
        depth = min(self._depth, drafted + 1) + _DEPTH_STEP * (used - _USE_OF_LAST_POSITION)
        self._depth = max(depth, _LEAST_DEPTH)


@dataclass
class _Feed:
    context: Any
    unread: deque[Features] = field(default_factory=deque)
    unread_rows: int = 0


class DraftingProposer(Proposer):
    """Features wait until a draft needs them, so a resting drafter costs nothing."""

    def __init__(self, drafter: Drafter[Any] | None) -> None:
        super().__init__(*(drafter.taps, drafter.window) if drafter else ())
        self.drafter = drafter
        self._feeds: dict[Job, _Feed] = {}

    def open(self, job: Job) -> None:
        if self.drafter:
            self._feeds[job] = _Feed(self.drafter.new_context())

    def close(self, job: Job) -> None:
        self._feeds.pop(job, None)

    def observe(self, job: Job, tokens: Sequence[int], features: Features) -> None:
        if not self.drafter:
            return
        feed, window = self._feeds[job], self.drafter.window
        feed.unread.append(features[-window:] if window else features)
        feed.unread_rows += len(feed.unread[-1])
        while window and feed.unread_rows - len(feed.unread[0]) >= window:
            feed.unread_rows -= len(feed.unread.popleft())

    def is_late(self, job: Job) -> bool:
        """Whether a job has gone without drafts until too little is left to repay catching up."""
        unread = self._feeds[job].unread_rows if self.drafter else 0
        return unread > _ROWS_PER_TOKEN_LEFT * job.max_depth and job.steps > 2 * job.max_depth

    def draft(self, jobs: Sequence[Job], depth: int | None = None) -> dict[Job, Draft]:
        """Drafts for those of the jobs that have a use for one."""
        drafter, jobs = self.drafter, [job for job in jobs if job.max_depth]
        if not (drafter and jobs):
            return {}
        feeds, started = [self._feeds[job] for job in jobs], time.perf_counter()
        for feed in feeds:
            drafter.extend(feed.context, list(feed.unread))
            feed.unread.clear()
            feed.unread_rows = 0
        drafts = drafter.draft([x.context for x in feeds], [job.tokens for job in jobs], depth)
        self.drafting_seconds += time.perf_counter() - started
        return dict(zip(jobs, drafts, strict=True))

    def give_up(self) -> None:
        """The drafter has overflowed."""
        if self.drafter:
            logger.warning(
                "the drafter's logits are not finite, so decoding goes on without it; "
                "check its weights, or run the model in bfloat16 or float32"
            )
            self.drafter = None


class ChainProposer(DraftingProposer):
    """One chain through the whole block, whatever it costs."""

    def propose(self, jobs: Sequence[Job], max_rows: int) -> list[Tree]:
        trees = super().propose(jobs, max_rows)
        drafts = self.draft(jobs)
        for job, tree in zip(jobs, trees, strict=True):
            if not (draft := drafts.get(job)):
                continue
            for index in range(min(draft.depth, job.max_depth, max_rows // len(jobs) - 1)):
                tokens, logits = draft.candidates(tree.tokens)
                if not math.isfinite(logits.max()):
                    self.give_up()
                    break
                scores = job.request.sampling.perturb(tokens, logits, len(job.tokens) + index)
                tree.add(index, int(tokens[scores.argmax()]), "drafter")
        return trees
