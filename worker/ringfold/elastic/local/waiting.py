"""How much of its time a worker waits for merges, and which settings would hide that."""

import collections
import math
from collections.abc import Callable

from ringfold.elastic.local.settings import Local

_LEAST_STEPS = 20
_HIGH_SHARE = 0.1
_MARGIN = 1.2


class Waiting:
    """Over the last two rounds of merges. Any thread may read `share`."""

    def __init__(self, local: Local, clock: Callable[[], float]) -> None:
        self.share = self.step_seconds = 0.0
        self._local, self._clock = local, clock
        self._waited = 0.0
        self._marks = collections.deque[tuple[float, float]](
            maxlen=max(2 * local.steps, _LEAST_STEPS) + 1
        )
        self._steps = 0

    @property
    def is_steady(self) -> bool:
        """The first merges also compile kernels and open links."""
        return self._steps > len(self._marks) + self._local.steps

    def note_wait(self, seconds: float) -> None:
        self._waited += seconds

    def note_step(self) -> None:
        self._steps += 1
        self._marks.append((self._clock(), self._waited))
        (start, earlier), (now, waited) = self._marks[0], self._marks[-1]
        if now > start:
            self.share = min((waited - earlier) / (now - start), 1.0)
            self.step_seconds = (now - start) * (1 - self.share) / (len(self._marks) - 1)


def advice(local: Local, fragments: int, share: float) -> str | None:
    """`share` is that of the worker that waits least, and so only for the link."""
    if not _HIGH_SHARE < share < 1:
        return None
    steps_waited = share / (1 - share) * local.steps / min(fragments, local.steps)
    delay = math.ceil((local.delay + steps_waited) * _MARGIN)
    steps = max(local.steps, min(fragments, local.steps) * delay)
    return (
        f"the workers wait for merges for {share:.0%} of their time. "
        f"Giving Local steps={steps} and delay={delay} would hide that"
    )
