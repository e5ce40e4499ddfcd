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
# Now and then a step takes more or fewer rows than seems best, to keep the curve true nearby.
_PROBES = (-2, 1, -1, 2)
_PROBE_INTERVAL = 24
_PROBING_SHARE = 0.007  # Of the time.
_EARLY_PROBES = 16  # These come sooner, while the curve is still unknown.


class Budget:
    def __init__(self) -> None:
        self.cost = CostCurve()
        self._tokens = self._spent = 0.0  # Fading sums over recent steps.
        self._steps = self._probes = self._next_probe = 0
        self._drafting_cost: float | None = None  # For one job.
        self._surplus = 0.3  # Tokens that drafting adds to a step, net of the price of its time.
        self._rest = self._rest_left = 0

    @property
    def price(self) -> float:
        """Tokens per unit of cost."""
        return self._tokens / self._spent if self._spent else 1.0

    def limit(self, jobs: int, max_rows: int) -> int:
        return min(max_rows, jobs * (1 + _MAX_GUESSES_PER_JOB), self.cost.reach(jobs))

    def threshold(self, rows: int, limit: int) -> float:
        """Guesses less probable than this cannot pay for growing a pass of `rows`."""
        return max(self.price * self.cost.least_slope(rows, limit), _LEAST_PROBABILITY)

    def best(self, jobs: int, probabilities: Iterable[float]) -> tuple[int, float]:
        """How many of these guesses to take, from the front, and their gain net of their price."""
        price, base = self.price, self.cost(jobs)
        count, gain, expected = 0, 0.0, 0.0
        for taken, probability in enumerate(probabilities, 1):
            expected += probability
            if (net := expected - price * (self.cost(jobs + taken) - base)) > gain:
                count, gain = taken, net
        return count, gain

    def probe(self, rows: int) -> int:
        """Rows to add to this step's best number, usually none. Dear probes are rarer."""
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
        self._tokens = _RATE_MEMORY * self._tokens + expected_tokens
        self._spent = _RATE_MEMORY * self._spent + self.cost(rows)

    def observe_draft(self, cost: float, gain: float, jobs: int) -> None:
        """Drafting for `jobs` cost this much, and raised the step's net gain by `gain` tokens."""
        each = cost / jobs
        if self._drafting_cost is None:
            self._drafting_cost = min(each, 0.1 * self.cost(1))  # The first draft reads a prompt.
        self._drafting_cost += 0.2 * (min(each, 2 * self._drafting_cost) - self._drafting_cost)
        self._spent += jobs * self._drafting_cost
        surplus = _GAIN_CREDIT * gain - self.price * jobs * self._drafting_cost
        self._surplus += (1 - _SURPLUS_MEMORY) * (surplus - self._surplus)
        if self._surplus >= 0:
            self._rest = 0
        elif surplus >= 0:
            self._rest //= 4
        else:
            self._rest = self._rest_left = min(2 * self._rest + 1, _LONGEST_REST)
