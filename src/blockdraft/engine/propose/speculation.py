"""The default proposer: trees grown best-first from the drafter and from lookup, to a budget."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush, nlargest
from operator import attrgetter
from typing import Any

from blockdraft.engine.propose.budget import Budget
from blockdraft.engine.propose.calibration import Calibration, Calibrator, Guess
from blockdraft.engine.propose.drafting import BlockDepth, DraftingProposer
from blockdraft.engine.propose.guesses import add_drafted, add_noise, matched_guesses
from blockdraft.engine.propose.lookup import Gram, Lookup, extended
from blockdraft.engine.protocols import Draft, Drafter, Features
from blockdraft.engine.request import Job
from blockdraft.engine.rules import Guide
from blockdraft.engine.tree import Source, Tree

_CROWDED_ORDER = 6
_PROBABILITY = attrgetter("probability")
_EXPECTED_PROBABILITY = 0.99  # Of a token that a grammar expects.


@dataclass(slots=True, eq=False)
class _Node:
    """A guess in its place. It does not know its parent, so a step leaves no cycles."""

    job: Job
    path: Gram  # From the anchor to here.
    suffix: Gram
    source: Source = "target"
    probability: float = 1.0  # That the whole path to here is accepted.
    drafted: bool = False  # Whether that path needed the drafter.
    chosen: bool = False
    model: Calibrator | None = None
    guesses: Sequence[Guess] = ()
    children: dict[int, "_Node"] = field(default_factory=dict)


# Guesses that could come next, for heapq: minus the probability, a tie-breaker, parent and guess.
_Frontier = list[tuple[float, int, _Node, Guess]]


class TreeProposer(DraftingProposer):
    """All jobs' guesses compete for the same rows. Without `forks`, each job gets a chain."""

    def __init__(
        self,
        drafter: Drafter[Any] | None,
        *,
        lookup: bool = True,
        forks: bool = True,
    ) -> None:
        super().__init__(drafter)
        self.calibration = Calibration()
        self.budget = Budget()
        self.depth = BlockDepth()
        self._uses_lookup, self._forks = lookup, forks
        self._beside_prompts = False
        self._least_order = 0  # Of the matches that are worth rating in this step.
        self._ties = itertools.count()
        self._lookups: dict[Job, Lookup] = {}
        self._guides: dict[Job, Guide | None] = {}
        self._roots: dict[Job, _Node] = {}
        self._drafts: dict[Job, Draft] = {}
        # What the budget is told once the pass has run.
        self._expected_tokens = self._draft_gain = self._draft_seconds = 0.0

    def open(self, job: Job) -> None:
        super().open(job)
        if not self._lookups:  # Beside other jobs, one more text changes little.
            self.budget.reconsider()
        self._lookups[job] = Lookup()
        self._guides[job] = next((x for x in job.request.rules if isinstance(x, Guide)), None)
        if self._uses_lookup:
            self._lookups[job].extend(job.tokens)

    def close(self, job: Job) -> None:
        super().close(job)
        self._lookups.pop(job, None)
        self._guides.pop(job, None)
        self._roots.pop(job, None)
        self._drafts.pop(job, None)

    def share_pass(self, with_prompts: bool) -> None:
        self._beside_prompts = with_prompts

    def propose(self, jobs: Sequence[Job], max_rows: int) -> list[Tree]:
        if self._beside_prompts:  # They fill the pass, so a guess would only lengthen it.
            return super().propose(jobs, max_rows)
        started = time.perf_counter()
        budget = self.budget
        budget.jobs = len(jobs)
        limit = budget.limit(len(jobs), max_rows)
        crowded = budget.is_crowded(limit)
        drafting = not crowded and budget.wants_draft()
        timely = [job for job in jobs if not self.is_late(job)] if drafting else []
        self._drafts = self.draft(timely, int(self.depth))
        self._least_order = _CROWDED_ORDER if crowded and not budget.is_probing else 0
        self._roots = {
            job: _Node(job, (job.tokens[-1],), self._lookups[job].suffix) for job in jobs
        }
        nodes = self._grow(limit)
        if self._drafts:
            depth = next(iter(self._drafts.values())).depth
            deep = {node.job for node in nodes if node.drafted and len(node.path) > depth}
            self.depth.observe(depth, len(deep) / len(self._drafts))

        for node in nodes:
            node.chosen = True
        trees = [_plant(root, Tree(root.path[0]), 0) for root in self._roots.values()]
        self._expected_tokens = len(jobs) + sum(node.probability for node in nodes)
        self._draft_seconds = time.perf_counter() - started if self._drafts else 0.0
        return trees

    def observe(self, job: Job, tokens: Sequence[int], features: Features) -> None:
        super().observe(job, tokens, features)
        if self._uses_lookup:
            self._lookups[job].extend(tokens)
        node = self._roots.pop(job, None)
        for token in tokens:
            if node is None:
                break
            if node.model:
                node.model.learn(node.guesses, token)
            node = node.children.get(token)

    def observe_cost(self, rows: int, seconds: float) -> None:
        self.budget.observe(rows, seconds, self._expected_tokens)
        if self._draft_seconds:
            cost = self._draft_seconds / seconds * self.budget.cost(rows)
            self.budget.observe_draft(cost, self._draft_gain, len(self._drafts))

    def _grow(self, limit: int) -> list[_Node]:
        """The guesses to verify, most probable first, which puts parents before children."""
        budget, jobs = self.budget, len(self._roots)
        frontier: _Frontier = []
        for root in self._roots.values():
            self._expand(root, frontier)
        nodes: list[_Node] = []
        threshold = budget.threshold(jobs, limit)
        while frontier and -frontier[0][0] > threshold:
            nodes.append(node := _take(frontier))
            threshold = budget.threshold(jobs + len(nodes), limit)
            if node.probability > threshold:
                self._expand(node, frontier)

        count, gain = budget.best(jobs, (node.probability for node in nodes))
        if self._drafts:
            undrafted = (node.probability for node in nodes if not node.drafted)
            self._draft_gain = gain - budget.best(jobs, undrafted)[1]
        count = max(0, min(count + budget.probe(jobs + count), limit - jobs))
        while frontier and len(nodes) < count:
            nodes.append(_take(frontier))
        return nodes[:count]

    def _expand(self, node: _Node, frontier: _Frontier) -> None:
        job, depth = node.job, len(node.path) - 1
        if depth >= job.max_depth:
            return
        if (guide := self._guides.get(job)) and (
            token := guide.expected(node.path[1:])
        ) is not None:
            sure = node.probability * _EXPECTED_PROBABILITY
            heappush(frontier, (-sure, next(self._ties), node, Guess(token, "grammar")))
            return
        sampling, position = job.request.sampling, len(job.tokens) + depth
        lookup = self._lookups[job]
        if self._least_order and not lookup.has_match(node.suffix, self._least_order):
            return
        guesses = matched_guesses(lookup, node.suffix, len(job.request.prompt))
        if guesses and not sampling.greedy:
            add_noise(guesses, sampling, position)
        draft, drafted = self._drafts.get(job), False
        if draft and depth < draft.depth:
            tokens, logits = draft.candidates(node.path)
            drafted = add_drafted(guesses, tokens, logits, lookup, sampling, position, depth)
            if not drafted:
                self.give_up()

        node.guesses = list(guesses.values())
        node.model = self.calibration.model(greedy=sampling.greedy, drafted=drafted)
        node.model.rate(node.guesses)
        for guess in node.guesses if self._forks else nlargest(1, node.guesses, _PROBABILITY):
            heappush(
                frontier, (-node.probability * guess.probability, next(self._ties), node, guess)
            )


def _take(frontier: _Frontier) -> _Node:
    minus_probability, _, parent, guess = heappop(frontier)
    node = parent.children[guess.token] = _Node(
        parent.job,
        (*parent.path, guess.token),
        extended(parent.suffix, guess.token),
        guess.source,
        -minus_probability,
        parent.drafted or guess.source == "drafter",
    )
    return node


def _plant(node: _Node, tree: Tree, row: int) -> Tree:
    """Depth first, so that the likeliest path is in place in the cache when it is accepted."""
    for token, child in node.children.items():
        if child.chosen:
            _plant(child, tree, tree.add(row, token, child.source))
    return tree
