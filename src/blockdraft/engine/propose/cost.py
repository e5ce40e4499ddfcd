"""What a pass costs on this machine for each number of rows, learnt from the passes that run."""

import math

import numpy as np

_KNOTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, 256)
_NEAREST_KNOT = [min(_KNOTS, key=lambda knot: abs(knot - n)) for n in range(_KNOTS[-1] + 1)]
_HOPEFUL_SLOPE = 0.02  # The least that an untried row is taken to add, as a share of a pass.
_LEAST_GAIN = 0.03
_SMALLEST_REDRAW = 0.02
_LARGEST_SURPRISE = 0.2  # In log time. More is taken for noise, once a size has been seen twice.


class CostCurve:
    """Costs have no unit. A machine's speed drifts by more than a row costs, so the curve learns
    only from the ratio between one pass and the next."""

    def __init__(self) -> None:
        self._costs: dict[int, float] = {}  # At the knots that have been tried.
        self._visits = dict.fromkeys(_KNOTS, 0)
        self._seen: set[int] = set()
        self._previous: tuple[int, float] | None = None
        self._curve = [1 + _HOPEFUL_SLOPE * (rows - 1) for rows in range(_KNOTS[-1] + 1)]
        self._slopes: dict[tuple[int, int], float] = {}
        self._unshown = 0.0  # How far the knots have moved since the curve was drawn.

    def __call__(self, rows: int) -> float:
        return self._curve[min(rows, _KNOTS[-1])]

    def reach(self, rows: int) -> int:
        """The most rows that the curve can speak for, in a pass that needs `rows` anyway."""
        return min(2 * max(2, rows, *self._costs) + 2, _KNOTS[-1])

    def has_seen(self, rows: int) -> bool:
        return _NEAREST_KNOT[min(rows, _KNOTS[-1])] in self._seen

    def slope_before(self, rows: int) -> float:
        """The cost per row over the later half of `rows`, or 0 if no pass so small was tried."""
        half = rows // 2
        known = min(self._costs, default=rows) <= half
        return (self(rows) - self(half)) / (rows - half) if known else 0.0

    def least_slope(self, rows: int, limit: int) -> float:
        """The lowest cost per added row over any growth from `rows` to at most `limit`."""
        if (rows, limit) not in self._slopes:
            ends = [end for end in (*_KNOTS, limit) if rows < end <= limit]
            slopes = ((self(end) - self(rows)) / (end - rows) for end in ends)
            self._slopes[rows, limit] = min(slopes, default=math.inf)
        return self._slopes[rows, limit]

    def observe(self, rows: int, seconds: float) -> None:
        self._seen.add(knot := _NEAREST_KNOT[min(rows, _KNOTS[-1])])
        if rows > _KNOTS[-1] or seconds <= 0:
            return
        seconds *= self(knot) / self(rows)
        previous, self._previous = self._previous, (knot, seconds)
        if previous is None or previous[0] == knot:
            return
        (few, shorter), (many, longer) = sorted([previous, (knot, seconds)])
        if not 0.5 < longer / shorter < 2 * many / few:  # One of them compiled, or was held up.
            return

        costs = [self._costs.get(k, self(k)) for k in (few, many)]
        visits = self._visits[few], self._visits[many]
        surprise = math.log(longer / shorter * costs[0] / costs[1])
        if min(visits) >= 2:
            surprise = max(-_LARGEST_SURPRISE, min(surprise, _LARGEST_SURPRISE))
        gains = [max(1 / (count + 1), _LEAST_GAIN) for count in visits]
        surprise /= max(1, sum(gains))
        self._costs[few] = costs[0] * math.exp(-gains[0] * surprise)
        self._costs[many] = costs[1] * math.exp(gains[1] * surprise)
        self._visits[few] += 1
        self._visits[many] += 1
        self._unshown += abs(surprise) * sum(gains)
        if self._unshown > _SMALLEST_REDRAW:
            self._redraw()

    def _redraw(self) -> None:
        knots = sorted(self._costs)
        costs = [self._costs[knot] for knot in knots]
        last, cost = knots[-1], costs[-1]
        middle = len(knots) // 2 - 1
        slope = max((cost - costs[middle]) / (last - knots[middle]), _HOPEFUL_SLOPE * cost / last)
        # Below the smallest size tried, hope that cost falls off, until that is tried too.
        knots = [0, *knots, _KNOTS[-1] + 1]
        costs = [costs[0] * 0.7, *costs, cost + slope * (knots[-1] - last)]
        self._curve = np.interp(np.arange(_KNOTS[-1] + 1), knots, costs).tolist()
        self._slopes, self._unshown = {}, 0.0
