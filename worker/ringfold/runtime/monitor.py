"""Watches a group's calls from the side, so that a healthy call never reads a clock.

Its thread owns nothing of the engine's: it reads the native counters and the snapshot, and posts
alarms.
"""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ringfold import _native
from ringfold.runtime.snapshot import Snapshot
from ringfold.values import pool
from ringfold_protos.protocol.messages import Cause, Progress

_TICK_SECONDS = 0.25
_TICKS_PER_HEARTBEAT = 4


@dataclass(frozen=True)
class Alarm:
    """A reason to freeze `epoch`. With `call`, it lapses once that call is over."""

    epoch: int
    cause: Cause
    unreachable: Collection[int] = ()
    call: int | None = None


class Monitor:
    """Raises the alarm for a timeout or a cut link, and sends the heartbeats."""

    def __init__(
        self,
        queue: _native.CallQueue,
        snapshot: Callable[[], Snapshot],
        timeout_seconds: float,
        post: Callable[[Alarm], None],
        send: Callable[[Progress], None],
    ) -> None:
        self._queue = queue
        self._snapshot = snapshot
        self._timeout_seconds = timeout_seconds
        self._post = post
        self._send = send
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="ringfold-monitor", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _watch(self) -> None:
        queue, pump = self._queue, self._queue.pump
        attempt, movement = _Unchanged(), _Unchanged()
        ticks = 0
        while not self._stopping.wait(_TICK_SECONDS):
            snapshot, entered = self._snapshot(), queue.entered
            in_call = queue.finished < entered
            epoch = snapshot.plan.epoch if snapshot.plan else 0
            call_seconds = attempt.seconds((epoch, entered, in_call))
            stalled = movement.seconds((entered, in_call, pump.bytes_sent, pump.bytes_received))
            if not in_call:
                call_seconds = stalled = 0
            elif call_seconds >= self._timeout_seconds:
                self._post(Alarm(epoch, Cause.TIMEOUT, call=entered))
            elif stalled and snapshot.links and (cut := snapshot.links.cut_peers()):
                self._post(Alarm(epoch, Cause.LINK, cut, call=entered))

            ticks += 1
            if ticks % _TICKS_PER_HEARTBEAT == 0:
                self._send(
                    Progress(
                        entered,
                        queue.label,
                        in_call,
                        call_seconds,
                        stalled,
                        max(queue.finished, 0),
                        pump.bytes_sent,
                        pump.slept_seconds,
                    )
                )
                pool.pool.release_idle(pool.IDLE_SECONDS)


class _Unchanged:
    """How long a sampled value has stayed the same."""

    def __init__(self) -> None:
        self._value: object = None
        self._since = 0.0

    def seconds(self, value: object) -> float:
        now = time.monotonic()
        if value != self._value:
            self._value, self._since = value, now
        return now - self._since
