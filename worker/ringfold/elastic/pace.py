"""Shares by speed. Every worker derives the same from the votes, and none of it does any I/O.

A worker's cost is its time for a micro-batch, relative to a typical worker's. Costs start at 1, and
change only if other shares would have been clearly faster in each of the last few steps. So equal
workers keep equal parts, and their runs repeat bit for bit.

Under local steps with a delay, the workers need only keep up on average. A share may then be a
fraction, which is rounded up in some steps and down in others.
"""

import collections
import functools
import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

_MEASURED_STEPS = 8
# A worker that was too slow to be given anything is tried again after this many steps.
_IDLE_STEPS = 200
# Workers whose times are within this factor of the typical one's count as equal.
_ALIKE = 1.15
_LEAST_GAIN = 0.05
_LEAST_GAIN_SECONDS = 0.005
# The fractional parts of its multiples spread most evenly, over any number of steps.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class Pace(NamedTuple):
    """The times are those of one full micro-batch in the last few steps, or 0 if unknown."""

    cost: float = 1.0
    best_seconds: float = 0.0
    usual_seconds: float = 0.0
    worst_seconds: float = 0.0


class PaceMeter:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.cost = 1.0
        self._clock = clock
        self._started_at = self._micro_batches = 0.0
        self._seconds: collections.deque[float] = collections.deque(maxlen=_MEASURED_STEPS)
        self._idle_steps = 0

    def start(self) -> None:
        self._started_at = self._clock()

    def stop(self, micro_batches: float) -> None:
        self._micro_batches = micro_batches
        self._idle_steps = 0 if micro_batches else self._idle_steps + 1
        if micro_batches:
            self._seconds.append((self._clock() - self._started_at) / micro_batches)
        elif self._idle_steps >= _IDLE_STEPS:
            self.cost = 1.0
            self._seconds.clear()

    def add_to_last(self) -> None:
        """The time since `start` belongs to the last step too."""
        if self._micro_batches:
            self._seconds[-1] += (self._clock() - self._started_at) / self._micro_batches

    @property
    def pace(self) -> Pace:
        if len(self._seconds) < _MEASURED_STEPS:
            return Pace(self.cost)
        # The very worst is left out, since one pause says nothing about a worker's speed.
        best, *middle, worst, _ = sorted(self._seconds)
        return Pace(self.cost, best, statistics.median([*middle, worst]), worst)


def agreed_costs(
    paces: Sequence[Pace], count: int, *, in_fractions: bool = False
) -> tuple[float, ...]:
    """For a step of `count` micro-batches."""
    current = tuple(pace.cost for pace in paces)
    known = [pace.usual_seconds for pace in paces if pace.usual_seconds]
    if not known:
        return current
    typical = statistics.median_low(known)
    ratios = (pace.usual_seconds / typical or pace.cost for pace in paces)
    measured = tuple(1.0 if 1 / _ALIKE < ratio < _ALIKE else ratio for ratio in ratios)
    if set(measured) == {1.0}:
        return measured
    if in_fractions and set(current) != {1.0}:
        # Each change wastes the batches that were fetched ahead, so a small one is not made.
        changes = [new / old for new, old in zip(measured, current, strict=True)]
        return measured if max(changes) > (1 + _LEAST_GAIN) * min(changes) else current

    def step_seconds(costs: tuple[float, ...], times: Sequence[float]) -> float:
        shares = _fractions(costs, count) if in_fractions else None
        parts = zip(shares or counts_by_cost(costs, count), times, current, strict=True)
        return max(part * (seconds or cost * typical) for part, seconds, cost in parts)

    now_at_best = step_seconds(current, [pace.best_seconds for pace in paces])
    gain = now_at_best - step_seconds(measured, [pace.worst_seconds for pace in paces])
    return measured if gain > max(_LEAST_GAIN * now_at_best, _LEAST_GAIN_SECONDS) else current


def counts_in_step(costs: tuple[float, ...], count: int, step: int) -> tuple[int, ...]:
    """Over a few steps, each worker's counts come to its exact share."""
    if (shares := _fractions(costs, count)) is None:
        return counts_by_cost(costs, count)
    ends = itertools.accumulate(shares[:-1], initial=step * _GOLDEN_RATIO % 1)
    return tuple(stop - start for start, stop in itertools.pairwise([*map(int, ends), count]))


def _fractions(costs: tuple[float, ...], count: int) -> list[float] | None:
    """None for equal workers, and if one would have nothing to update with in some steps."""
    speed = sum(1 / cost for cost in costs)
    shares = [count / cost / speed for cost in costs]
    return shares if min(shares) >= 1 and len(set(costs)) > 1 else None


@functools.lru_cache(maxsize=16)
def counts_by_cost(costs: tuple[float, ...], count: int) -> tuple[int, ...]:
    """Each micro-batch goes to the worker that would finish it first, or else the lowest rank."""
    counts = [0] * len(costs)
    ends = sorted((cost, rank) for rank, cost in enumerate(costs))
    for _ in range(count):
        rank = ends[0][1]
        counts[rank] += 1
        heapq.heapreplace(ends, (costs[rank] * (counts[rank] + 1), rank))
    return tuple(counts)
