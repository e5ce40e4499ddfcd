"""How many guesses to verify.

Time has a price: the tokens that it has lately been yielding. A step takes the guesses whose
expected tokens most exceed the price of their rows, which maximises the long-run rate.
"""

from collections.abc import Iterable

from blockdraft.engine.propose.cost import CostCurve

_MAX_GUESSES_PER_JOB = 63
_LEAST_PROBABILITY = 0.02
_RATE_MEMORY = 0.95
_CROWD = 3  # Jobs.
# Among many jobs, one that ends early frees only its own row until another comes, not its share of
# the whole pass. So a guess must beat its price by this much.
_CROWD_MARKUP = 0.15
_CROWDED_THRESHOLD = 0.6  # Above this, too few guesses pay to be worth looking for.
# If three rows cost so many times one, trees are too shallow for better guesses to gain.
_DEAR = 1.6
_FIRST_STEPS = 6  # These show what rows cost.
# Now and then a step takes more or fewer rows than seems best, to keep the curve true nearby.
_PROBES = (-2, 1, -1, 2)
_PROBE_INTERVAL = 24
_PROBING_SHARE = 0.007  # Of the time.
_EARLY_PROBES = 16  # These come sooner, while the curve is still unknown.


class Budget:
    def __init__(self) -> None:
        self.cost = CostCurve()
        self.jobs = 1  # In the coming step.
        # Fading sums over recent steps: what their tokens would have cost plainly, and did cost.
        self._worth = self._spent = 0.0
        self._steps = self._probes = self._next_probe = 0

    @property
    def price(self) -> float:
        """Tokens per unit of cost. It follows the number of jobs at once."""
        speedup = self._worth / self._spent if self._spent else 1.0
        markup = 1 + _CROWD_MARKUP * (1 - 1 / self.jobs)
        return speedup * markup * self.jobs / self.cost(self.jobs)

    @property
    def is_crowd(self) -> bool:
        return self.jobs >= _CROWD

    @property
    def _slope_so_far(self) -> float:
        """What a crowd's own later rows cost, each. Where more seem cheaper, that is noise."""
        return self.cost.slope_before(self.jobs) if self.is_crowd else 0.0

    def is_crowded(self, limit: int) -> bool:
        """Whether the jobs alone keep the processor so busy that a guess costs nearly a token."""
        return self.is_crowd and self.threshold(self.jobs, limit) > _CROWDED_THRESHOLD

    def may_be_dear(self) -> bool:
        """Whether rows cost much on this machine, or it is too early to tell."""
        return self._steps < _FIRST_STEPS or self.cost(3 * self.jobs) > _DEAR * self.cost(self.jobs)

    @property
    def is_probing(self) -> bool:
        return self._steps >= self._next_probe

    def limit(self, jobs: int, max_rows: int) -> int:
        if (jobs >= _CROWD or self._steps == _FIRST_STEPS // 2) and not self.cost.has_seen(jobs):
            return jobs  # One plain pass shows what the next one's guesses add.
        return min(max_rows, jobs * (1 + _MAX_GUESSES_PER_JOB), self.cost.reach(jobs))

    def threshold(self, rows: int, limit: int) -> float:
        """Guesses less probable than this cannot pay for growing a pass of `rows`."""
        slope = max(self.cost.least_slope(rows, limit), self._slope_so_far)
        return max(self.price * slope, _LEAST_PROBABILITY)

    def best(self, jobs: int, probabilities: Iterable[float]) -> tuple[int, float]:
        """How many of these guesses to take, from the front, and their gain net of their price."""
        price, base, slope = self.price, self.cost(jobs), self._slope_so_far
        count, gain, expected = 0, 0.0, 0.0
        for taken, probability in enumerate(probabilities, 1):
            expected += probability
            added = max(self.cost(jobs + taken) - base, taken * slope)
            if (net := expected - price * added) > gain:
                count, gain = taken, net
        return count, gain

    def probe(self, rows: int) -> int:
        """Rows to add to this step's best number, usually none. Costly probes are rarer."""
        self._steps += 1
        if self._steps <= self._next_probe:
            return 0
        self._probes += 1
        offset = _PROBES[self._probes % len(_PROBES)] * max(1, rows // 6)  # Knots thin out, too.
        waste = self.cost(rows + max(offset, 0)) / self.cost(rows) - 1
        interval = max(_PROBE_INTERVAL, waste / _PROBING_SHARE)
        self._next_probe = self._steps + int(interval * min(1, self._probes / _EARLY_PROBES) ** 3)
        return offset

    def observe(self, rows: int, seconds: float, expected_tokens: float) -> None:
        self.cost.observe(rows, seconds)
        worth = expected_tokens * self.cost(self.jobs) / self.jobs
        self._worth = _RATE_MEMORY * self._worth + worth
        self._spent = _RATE_MEMORY * self._spent + self.cost(rows)

    def spend(self, cost: float) -> None:
        """A source of guesses took this much of the step."""
        self._spent += cost
