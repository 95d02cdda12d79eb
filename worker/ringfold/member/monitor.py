"""The thread that samples a group's calls for their `Watch`, and does the group's housekeeping.

It owns nothing of the engine's: it reads the native counters and the snapshot, and posts alarms.
"""

import signal
import threading
import time
from collections.abc import Callable

from ringfold import _native
from ringfold.agreement.watch import Alarm, Sample, Watch
from ringfold.calls.engine import WAITS, Abort, Engine
from ringfold.member.tenancy import Tenancy
from ringfold.messages.point_to_point import PointToPoint
from ringfold.transport.listener import Listener
from ringfold.values import pool
from ringfold_protos.protocol.messages import Cause
from ringfold_protos.protocol.timing import TICK_SECONDS, RunningClock, Timing

# A tick that takes longer than this had to wait for the GIL.
_PUNCTUAL_SECONDS = 1.5 * TICK_SECONDS
_UNHANDLED_INTERRUPT_SECONDS = 0.5


class Monitor:
    def __init__(
        self,
        engine: Engine,
        messages: PointToPoint,
        listener: Listener,
        tenancy: Tenancy,
        on_tick: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._messages = messages
        self._listener = listener
        self._tenancy = tenancy
        self._on_tick = on_tick
        self._watch = Watch(WAITS)
        self._clock = RunningClock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="ringfold-monitor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _serve(self) -> None:
        ticked_at = time.monotonic()
        while not self._stopping.wait(TICK_SECONDS):
            earlier, ticked_at = ticked_at, time.monotonic()
            if ticked_at - earlier < _PUNCTUAL_SECONDS:
                self._listener.acceptor.vouch_for_python(_PUNCTUAL_SECONDS)
            if self._engine.snapshot.ending is None:
                self._look()
                self._answer_ctrl_c()
            elif dismissal := self._engine.snapshot.dismissal:
                self._messages.end(dismissal)
            self._messages.forget_departed_peers()
            pool.pool.release_idle(pool.IDLE_SECONDS)
            self._on_tick()

    def _answer_ctrl_c(self) -> None:
        """For a main thread that is blocked on a jitted call's result. See python/interrupts.cc."""
        is_unhandled = _native.unhandled_interrupt_seconds() >= _UNHANDLED_INTERRUPT_SECONDS
        would_raise = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_unhandled and would_raise and self._watch.is_stalled:
            self._engine.post(Abort(f"KeyboardInterrupt in {self._engine.queue.label}"))

    def _look(self) -> None:
        engine, snapshot = self._engine, self._engine.snapshot
        queue, pump = engine.queue, engine.queue.pump
        sample = Sample(
            snapshot.plan.epoch if snapshot.plan else 0,
            queue.entered,
            queue.finished,
            queue.label,
            pump.bytes_sent,
            pump.bytes_received,
            pump.slept_seconds,
            self._messages.awaited_peers(),
            self._tenancy.steps,
            self._tenancy.report(),
        )
        timing = snapshot.credentials.timing if snapshot.credentials else Timing()
        for due in self._watch.look(sample, snapshot.timeout, timing, self._clock.now()):
            if isinstance(due, Alarm):
                engine.post(due)
            else:
                engine.session.send(due)
        if self._watch.is_stalled and snapshot.links and (cut := snapshot.links.cut_peers()):
            engine.post(Alarm(sample.epoch, sample.entered, Cause.LINK, cut))
