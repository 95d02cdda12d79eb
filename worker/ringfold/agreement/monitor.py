"""Watches a group's calls from the side, so that a healthy call never reads a clock.

Its thread owns nothing of the engine's: it reads counters, and posts alarms.
"""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ringfold import _native
from ringfold.agreement.machine import Agreement
from ringfold.values import pool
from ringfold_protos.messages import Cause, Progress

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
    def __init__(
        self,
        agreement: Agreement,
        pump: _native.Pump,
        timeout: float,
        *,
        cut_peers: Callable[[], set[int]],
        post: Callable[[Alarm], None],
        send: Callable[[Progress], None],
    ) -> None:
        self._agreement = agreement
        self._pump = pump
        self._timeout = timeout
        self._cut_peers = cut_peers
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
        agreement, pump = self._agreement, self._pump
        attempt, movement = _Unchanged(), _Unchanged()
        ticks = 0
        while not self._stopping.wait(_TICK_SECONDS):
            entered, call = agreement.entered, agreement.call
            epoch = agreement.plan.epoch if agreement.plan else 0
            call_seconds = attempt.seconds((epoch, entered, call is None))
            stalled = movement.seconds(
                (entered, call is None, pump.bytes_sent, pump.bytes_received)
            )
            if call is None:
                call_seconds = stalled = 0
            elif agreement.is_running and call_seconds >= self._timeout:
                self._post(Alarm(epoch, Cause.TIMEOUT, call=entered))
            elif agreement.is_running and stalled and (cut := self._cut_peers()):
                self._post(Alarm(epoch, Cause.LINK, cut, call=entered))

            ticks += 1
            if ticks % _TICKS_PER_HEARTBEAT == 0:
                self._send(
                    Progress(
                        entered,
                        agreement.label,
                        call is not None,
                        call_seconds,
                        stalled,
                        max(agreement.finished, 0),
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
