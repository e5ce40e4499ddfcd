"""How many guesses to verify, and whether to run the drafter at all.

Time has a price: the tokens that it has lately been yielding. A step takes the guesses whose
expected tokens most exceed the price of their rows, which maximises the long-run rate.
"""

from collections.abc import Iterable

from blockdraft.engine.propose.cost import CostCurve

_MAX_GUESSES_PER_JOB = 63
_LEAST_PROBABILITY = 0.02
_RATE_MEMORY = 0.95
_SURPLUS_MEMORY = 0.88
_GAIN_CREDIT = 1.2  # The drafter also sharpens the odds of lookup's guesses, which goes uncounted.
_LONGEST_REST = 64
_CROWD = 3  # Jobs.
# Among many jobs, one that ends early frees only its own row until another comes, not its share of
# the whole pass. So a guess must beat its price by this much.
_CROWD_MARKUP = 0.15
_CROWDED_THRESHOLD = 0.6  # Above this, too few guesses pay to be worth looking for.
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
        self._drafting_cost: float | None = None  # For one job.
        self._surplus = 0.3  # Tokens that drafting adds to a step, net of the price of its time.
        self._rest = self._rest_left = 0

    @property
    def price(self) -> float:
        """Tokens per unit of cost. It follows the number of jobs at once."""
        speedup = self._worth / self._spent if self._spent else 1.0
        markup = 1 + _CROWD_MARKUP * (1 - 1 / self.jobs)
        return speedup * markup * self.jobs / self.cost(self.jobs)

    @property
    def _slope_so_far(self) -> float:
        """What a crowd's own later rows cost, each. Where more seem cheaper, that is noise."""
        return self.cost.slope_before(self.jobs) if self.jobs >= _CROWD else 0.0

    def is_crowded(self, limit: int) -> bool:
        """Whether the jobs alone keep the processor so busy that a guess costs nearly a token."""
        return self.jobs >= _CROWD and self.threshold(self.jobs, limit) > _CROWDED_THRESHOLD

    @property
    def is_probing(self) -> bool:
        return self._steps >= self._next_probe

    def limit(self, jobs: int, max_rows: int) -> int:
        if jobs >= _CROWD and not self.cost.has_seen(jobs):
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

    def reconsider(self) -> None:
        """Another text may suit the drafter better."""
        self._rest //= 4
        self._rest_left = min(self._rest_left, self._rest)

    def wants_draft(self) -> bool:
        if self._rest_left:
            self._rest_left -= 1
            return False
        return True

    def observe(self, rows: int, seconds: float, expected_tokens: float) -> None:
        self.cost.observe(rows, seconds)
        worth = expected_tokens * self.cost(self.jobs) / self.jobs
        self._worth = _RATE_MEMORY * self._worth + worth
        self._spent = _RATE_MEMORY * self._spent + self.cost(rows)

    def observe_draft(self, cost: float, gain: float, jobs: int) -> None:
        """Drafting for `jobs` cost this much, and raised the step's net gain by `gain` tokens."""
        each = cost / jobs
        if self._drafting_cost is None:
            self._drafting_cost = min(each, 0.1 * self.cost(1))  # The first draft reads a prompt.
        self._drafting_cost += 0.2 * (min(each, 2 * self._drafting_cost) - self._drafting_cost)
        self._spent += jobs * self._drafting_cost
        surplus = (
            _GAIN_CREDIT if jobs < _CROWD else 1
        ) * gain - self.price * jobs * self._drafting_cost
        self._surplus += (1 - _SURPLUS_MEMORY) * (surplus - self._surplus)
        if self._surplus >= 0:
            self._rest = 0
        elif surplus >= 0:
            self._rest //= 4
        else:
            self._rest = self._rest_left = min(2 * self._rest + 1, _LONGEST_REST)
