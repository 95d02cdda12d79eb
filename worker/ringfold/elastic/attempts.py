"""One worker's attempts to write checkpoints, and how they have gone."""

import logging
from collections.abc import Callable

from ringfold.state.folder import START, Place
from ringfold.state.writing import Attempt, Stale, Superseded

logger = logging.getLogger("ringfold")

# A store that is full or forbidden says so at once. One that is down may well come back.
_REFUSAL_SECONDS = 2.0
_OUTAGE_SECONDS = 300.0


class Attempts:
    """The loop's thread owns it. A signal handler may `add` one."""

    def __init__(self, clock: Callable[[], float], on_stale: Callable[[], None]) -> None:
        self.written: Place = START
        """The newest place that is known to be in this worker's folder, whoever wrote it."""
        self.failures = 0
        """Since then."""
        self.error: Exception | None = None
        """That of this worker's own last attempt."""
        self.running: list[Attempt] = []
        self._stalled: list[Attempt] = []
        """These have been counted as failures, but may still succeed."""
        self._clock, self._on_stale = clock, on_stale
        self._failing_since = 0.0

    @property
    def are_under_way(self) -> bool:
        return bool(self.running or self._stalled)

    @property
    def is_superseded(self) -> bool:
        return isinstance(self.error, Superseded)

    @property
    def seconds_past_patience(self) -> float:
        """Negative while there is some left."""
        is_lasting = getattr(self.error, "is_lasting", True)
        patience = _REFUSAL_SECONDS if is_lasting else _OUTAGE_SECONDS
        return (self._clock() - self._failing_since if self.failures else 0) - patience

    def add(self, attempt: Attempt) -> None:
        self.running.append(attempt)

    def note_written(self, place: Place) -> None:
        if place > self.written:
            self.written, self.failures = place, 0

    def note_failure(self, place: Place, error: Exception) -> None:
        if not self.failures:
            self._failing_since = self._clock()
        self.failures += 1
        self.error = self.error if self.is_superseded else error
        if self.failures.bit_count() == 1:
            logger.error("the checkpoint of step %d was not written: %s", place[0], error)

    def collect(self) -> None:
        for attempts in (self._stalled, self.running):
            for attempt in list(attempts):
                if attempt.has_ended:
                    attempts.remove(attempt)
                    self._note_end(attempt)
                elif attempts is self.running and (stall := attempt.stall):
                    attempts.remove(attempt)
                    self._stalled.append(attempt)
                    self.note_failure(attempt.place, stall)

    def wait(self, seconds: float) -> None:
        for attempt in self.running[-1:]:
            attempt.wait(seconds)
        self.collect()

    def _note_end(self, attempt: Attempt) -> None:
        if attempt.error is None:
            if self.failures:
                logger.warning("the checkpoint of step %d has been written", attempt.place[0])
            self.note_written(attempt.place)
            self.error = self.error if self.is_superseded else None
        elif isinstance(attempt.error, Stale):
            self._on_stale()
        elif attempt.place > self.written or isinstance(attempt.error, Superseded):
            self.note_failure(attempt.place, attempt.error)
