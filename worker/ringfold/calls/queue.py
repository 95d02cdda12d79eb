"""Runs calls one at a time, in the order made. native/core/call_queue.h keeps the order itself.

A blocking call that finds the queue empty runs on its caller's thread. Every other call runs on
the group's progress thread, which starts when it is first needed.
"""

import threading
import time

from ringfold import _native
from ringfold.agreement.membership import Outcome
from ringfold.calls.call import Call, RefusedCall
from ringfold.calls.completion import Completion, Finished, wait_for_all
from ringfold.calls.engine import Abort, Engine
from ringfold.calls.traces import COLLECTIVES, Trace
from ringfold.process.forking import kept_from_children
from ringfold_protos.errors import RingfoldError

MOST_PENDING = 65_536
"""A group's asynchronous calls, and again its messages. A caller with more waits for room."""

_STOP_SECONDS = 5.0
_ROOM_SECONDS = 0.01
_EVENT_SECONDS = 0.01


class CallQueue:
    """Any thread may use it. `_lock` guards the admission of calls against closing."""

    def __init__(self, engine: Engine, trace: Trace | None) -> None:
        self.native = engine.queue
        self._engine = engine
        self._trace = trace
        if trace is not None:
            self.native.trace = trace.native
        self._lock = threading.RLock()
        self._pending: set[Completion] = set()
        self._refusal: str | None = None
        self._thread: threading.Thread | None = None
        self._has_left = False
        self._is_woken = False
        engine.on_post = self._wake
        kept_from_children(self)

    def run(self, call: Call, status: int | None = None) -> Finished:
        """`status` is given if native code has already made its attempt, on this thread."""
        if status is None or status == _native.QUEUED:
            self.check_not_interrupting()
        completion = None
        try:
            if status is None:
                status = self.native.run(call.prepared, call.signature, call.label, call.arrays)
            if status == _native.QUEUED:
                self.submit(call, completion := Completion())
                while threading.current_thread() is self._thread and not completion.is_done:
                    self._serve_one()  # A callback is making this call.
                return completion.result()
            outcome = self._conclude(call, status)
            self.native.release_turn()
            return (None if outcome.failure else call.value()), outcome
        except BaseException as error:
            self.abandon(error, call.label, completion)
            raise

    def submit(self, call: Call, completion: Completion | None = None) -> Completion:
        self.check_open()
        while len(self._pending) >= MOST_PENDING:
            self._await_room()
        completion = completion or Completion()
        if call.prepared.plan is not self._engine.snapshot.plan and self.native.try_take_turn():
            try:
                self._engine.bind_early(call)
            finally:
                self.native.release_turn()
        with self._lock:
            self.check_open()
            self._start_thread()
            self._pending.add(completion)
            # Native code starts no call that is short of arrays.
            task, arrays = (call, completion), [] if call.is_deferred else call.arrays
            self.native.submit(task, call.prepared, call.signature, call.label, arrays)
        return completion

    def abandon(
        self, error: BaseException, label: str, completion: Completion | None = None
    ) -> None:
        """After an exception in a blocking call. A worker that is interrupted in one leaves."""
        is_queued = completion in self._pending
        if is_queued or self.native.has_turn or isinstance(error, KeyboardInterrupt | SystemExit):
            self._engine.post(Abort(f"{type(error).__name__} in {label}"))
            self.native.release_turn()
        if completion and is_queued and threading.current_thread() is not self._thread:
            # The caller may free the call's buffers, as XLA does, so the pump must stop first.
            completion.wait(time.monotonic() + _STOP_SECONDS)

    def check_open(self) -> None:
        if self._refusal is not None:
            raise RingfoldError(self._refusal)

    def check_not_interrupting(self) -> None:
        """A thread that has the turn would wait for ever for a call that is queued behind it."""
        if self.native.has_turn:
            raise RingfoldError(
                "this thread is already in a call of this group, which a signal's handler has "
                "interrupted. Let the handler set a flag, and make the call from the main program"
            )

    @property
    def timeout(self) -> float:
        return self._engine.snapshot.timeout

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def await_pending(self) -> None:
        wait_for_all(list(self._pending), None)

    def drain(self, deadline: float) -> None:
        """Refuses new calls, and gives those that were made a bounded time."""
        with self._lock:
            self._refuse("the group is closed")
            pending = list(self._pending)
        if self._may_wait:
            wait_for_all(pending, deadline)

    def stop(self, reason: str) -> None:
        """Leaves the run, and fails the calls that are still pending."""
        with self._lock:
            self._refuse("the group is closed")
        self._engine.post(Abort(reason))
        if self._thread is not None and self._may_wait:
            self._thread.join(_STOP_SECONDS)

    def disown(self) -> None:
        self._refuse("the group belongs to the parent process: a forked child cannot use it")

    @property
    def _may_wait(self) -> bool:
        """A callback or a signal's handler may itself be holding up the queue."""
        return threading.current_thread() is not self._thread and not self.native.has_turn

    def _await_room(self) -> None:
        self.check_open()
        self.check_not_interrupting()
        if threading.current_thread() is self._thread:
            self._serve_one()
        else:
            time.sleep(_ROOM_SECONDS)

    def _refuse(self, reason: str) -> None:
        self._refusal = reason
        self.native.refuse_callers()

    def _conclude(self, call: Call, status: int) -> Outcome:
        if status == _native.DONE:
            return Outcome(self.native.finished, call.prepared.plan)
        outcome = self._engine.perform(call, status)
        if outcome.failure is None:
            reduced_bytes = call.prepared.collective.reduced_bytes
            self._engine.largest_reduction.note(reduced_bytes, outcome.plan)
        if self._trace is not None:
            self._trace.record(COLLECTIVES, call, outcome, self.native.started_ns)
        return outcome

    # The progress thread.

    def _wake(self) -> None:
        with self._lock:
            self._start_thread()
            was_woken, self._is_woken = self._is_woken, True
        if not was_woken:
            self.native.wake()

    def _start_thread(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="ringfold-calls", daemon=True)
            self._thread.start()

    def _serve(self) -> None:
        while not (self._has_left and self._refusal and not self._pending):
            self._serve_one()
        self._engine.on_post = None  # Without this cycle, the pump's descriptor is freed at once.

    def _await_inputs(self, call: Call) -> None:
        """Goes on answering the coordinator meanwhile."""
        try:
            while not call.await_inputs(_EVENT_SECONDS) and not self._engine.poll():
                pass
        except Exception as error:
            refusal = RefusedCall(call.membership, call.prepared.request.word, error)
            self._engine.perform(refusal, _native.NOT_STARTED)
            raise

    def _serve_one(self) -> None:
        task, status = self.native.serve()
        if task is None:
            self._is_woken = False
            try:
                self._has_left = self._engine.poll()
            finally:
                self.native.release_turn()
            return
        call, completion = task
        try:
            try:
                if call.is_deferred and status == _native.NOT_STARTED:
                    self._await_inputs(call)
                # The next call may read this one's `out`, so that is filled before the turn goes.
                outcome = self._conclude(call, status)
                finished = (None if outcome.failure else call.value()), outcome
            finally:
                self._pending.discard(completion)
                self.native.release_turn()
        except Exception as error:
            completion.finish(error)
        else:
            completion.finish(finished)
