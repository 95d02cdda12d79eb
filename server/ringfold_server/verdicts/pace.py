"""Finds a run's straggler in its heartbeats.

Every worker leaves a collective at about the same moment. So the worker that arrives last waits
least, and the others wait longer by as much as it was late.
"""

import collections
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ringfold_protos.protocol.messages import Progress

_MOST_MARKS = 20
_FEWEST_MARKS = 4
_FRESH_SECONDS = 30.0
# Below this share of the time, the difference is noise or is not worth a person's attention.
_LEAST_SHARE = 0.1


class _Mark(NamedTuple):
    at: float
    steps: int
    waited_seconds: float


class Pace:
    """One worker's latest heartbeats, of those that followed the end of a step.

    They span whole steps, however long a step is. Outside `Elastic`, each call counts as a step.
    """

    def __init__(self) -> None:
        self.counts_steps = False
        self._marks: collections.deque[_Mark] = collections.deque(maxlen=_MOST_MARKS)

    def note(self, progress: Progress, now: float) -> None:
        if progress.steps and not self.counts_steps:
            self.counts_steps = True
            self._marks.clear()
        steps = progress.steps if self.counts_steps else progress.calls
        if steps > (self._marks[-1].steps if self._marks else 0):
            self._marks.append(_Mark(now, steps, progress.waited_seconds))

    def is_known(self, now: float) -> bool:
        if len(self._marks) < _FEWEST_MARKS or not self._span_seconds:
            return False
        return now - self._marks[-1].at <= max(_FRESH_SECONDS, self._span_seconds)

    @property
    def step_seconds(self) -> float:
        return self._span_seconds / (self._marks[-1].steps - self._marks[0].steps)

    @property
    def waiting_share(self) -> float:
        return (self._marks[-1].waited_seconds - self._marks[0].waited_seconds) / self._span_seconds

    @property
    def _span_seconds(self) -> float:
        return self._marks[-1].at - self._marks[0].at


@dataclass(frozen=True)
class Lag:
    worker: int
    share: float
    """Of the time, which the typical other worker spends in waiting for it."""


def find_straggler(paces: Mapping[int, Pace], now: float) -> Lag | None:
    if len(paces) < 2 or not all(pace.is_known(now) for pace in paces.values()):
        return None
    shares = {worker: pace.waiting_share for worker, pace in paces.items()}
    slowest = min(shares, key=shares.__getitem__)
    own = shares.pop(slowest)
    share = min(statistics.median(shares.values()) - own, 1.0)
    return Lag(slowest, share) if share >= _LEAST_SHARE else None
