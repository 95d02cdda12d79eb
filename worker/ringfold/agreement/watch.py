"""Times a worker's calls from samples of their counters, so that a healthy call reads no clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ringfold_protos.protocol.messages import Awaiting, Cause, Progress, Training
from ringfold_protos.protocol.timing import TICK_SECONDS, Timing


@dataclass(frozen=True)
class Alarm:
    """A reason to freeze `epoch`, which lapses once the attempt at `call` is over."""

    epoch: int
    call: int
    cause: Cause
    unreachable: tuple[int, ...] = ()


@dataclass(frozen=True)
class Sample:
    epoch: int
    entered: int
    finished: int
    label: str = ""
    bytes_sent: int = 0
    bytes_received: int = 0
    slept_seconds: float = 0.0
    awaited_peers: tuple[int, ...] = ()
    """Those that a `send` or a `recv` is waiting for."""
    steps: int = 0
    training: Training | None = None


class Waits:
    """When a process last waited for another worker, in any of its groups. Any thread may use it.

    A worker that is late for one group because another keeps it waiting is not to blame.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._latest = -math.inf

    def note(self) -> None:
        self._latest = self._clock()

    @property
    def away_seconds(self) -> float:
        return self._clock() - self._latest


class Watch:
    """It is shown a sample every `TICK_SECONDS`."""

    def __init__(self, waits: Waits) -> None:
        self.is_stalled = False
        self._waits = waits
        self._attempt, self._movement = _Unchanged(), _Unchanged()
        self._heartbeat_at: float | None = None
        self._has_told_of_peers = self._has_told_of_training = False

    def look(
        self, sample: Sample, timeout: float, timing: Timing, now: float
    ) -> list[Alarm | Progress | Awaiting]:
        """Returns an alarm for the machine, and messages for the coordinator, as they are due."""
        in_call = sample.finished < sample.entered
        call = sample.entered, in_call
        call_seconds = in_call * self._attempt.seconds((sample.epoch, call), now)
        stalled = in_call * self._movement.seconds(
            (call, sample.bytes_sent, sample.bytes_received), now
        )
        self.is_stalled = stalled > 0
        if self.is_stalled or sample.awaited_peers:
            self._waits.note()

        due: list[Alarm | Progress | Awaiting] = []
        if call_seconds >= timeout:
            due.append(Alarm(sample.epoch, sample.entered, Cause.TIMEOUT))
        if self._heartbeat_at is None:  # The first is due at once, unless thousands are attaching.
            self._heartbeat_at = now - timing.probe
        has_news = (sample.training is not None) != self._has_told_of_training
        if has_news or now - self._heartbeat_at > timing.heartbeat - TICK_SECONDS / 2:
            self._heartbeat_at, self._has_told_of_training = now, sample.training is not None
            counts = max(sample.finished, 0), sample.bytes_sent, sample.slept_seconds, sample.steps
            progress = Progress(
                sample.entered, sample.label, in_call, call_seconds, stalled, *counts
            )
            due.append(replace(progress, training=sample.training))
            if sample.awaited_peers or self._has_told_of_peers:
                due.append(Awaiting(sample.awaited_peers))
            self._has_told_of_peers = bool(sample.awaited_peers)
        return due


class _Unchanged:
    """How long a sampled value has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object, now: float) -> float:
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since
