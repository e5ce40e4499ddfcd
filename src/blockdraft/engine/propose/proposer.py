"""The part of a step that decides what to verify."""

from collections.abc import Sequence

from blockdraft.engine.protocols import Features
from blockdraft.engine.request import Job
from blockdraft.engine.tree import Tree


class Proposer:
    """Proposes only each job's anchor, which is plain decoding. Subclasses add guesses.

    Whatever a proposer does, the output stays the same: it changes only the speed.
    """

    def __init__(self, taps: tuple[int, ...] = (), window: int | None = None) -> None:
        self.taps, self.window = taps, window  # As a `Drafter`'s.
        self.drafting_seconds = 0.0

    def open(self, job: Job) -> None:
        """A job has arrived."""

    def close(self, job: Job) -> None:
        """A job has finished or was cancelled."""

    def held_bytes(self, job: Job) -> int:
        """The memory that it holds for an open job."""
        return 0

    def share_pass(self, with_prompts: bool) -> None:
        """Whether the next pass will also read prompts."""

    def propose(self, jobs: Sequence[Job], max_rows: int) -> list[Tree]:
        """A tree for each job, rooted at its anchor, with at most `max_rows` nodes in all."""
        return [Tree(job.tokens[-1]) for job in jobs]

    def observe(self, job: Job, tokens: Sequence[int], features: Features) -> None:
        """A job gained `tokens`, and committed rows with these `features`."""

    def observe_cost(self, rows: int, seconds: float) -> None:
        """A pass over the proposed trees, and nothing else, took this long."""
