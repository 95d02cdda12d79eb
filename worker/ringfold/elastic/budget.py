"""Keeps a recurring chore within a share of the job's time."""

import contextlib
from collections.abc import Callable, Iterator


class Budget:
    """`credit_seconds` may be spent ahead of time."""

    def __init__(self, clock: Callable[[], float], share: float, credit_seconds: float = 0) -> None:
        self._clock, self._share, self._credit_seconds = clock, share, credit_seconds
        self._refilled_at = clock()

    @property
    def has_time(self) -> bool:
        return self._clock() >= self._refilled_at - self._credit_seconds / self._share

    def charge(self, seconds: float) -> None:
        self._refilled_at = max(self._refilled_at, self._clock() - seconds) + seconds / self._share

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = self._clock()
        yield
        self.charge(self._clock() - start)
