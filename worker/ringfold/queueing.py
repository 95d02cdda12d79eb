"""Runs calls one at a time, in the order made.

Whoever holds the turn owns the performer: the caller's thread for a blocking call that finds the
queue empty, and otherwise the queue's own thread, which starts when it is first needed.
"""

import collections
import threading
from concurrent.futures import Future, wait
from typing import Any, Generic, Protocol, TypeVar

from ringfold.agreement.machine import Outcome
from ringfold.forking import kept_from_children
from ringfold_protos.errors import RingfoldError

_STOP_SECONDS = 5.0


class Task(Protocol):
    def value(self) -> Any: ...


T = TypeVar("T", bound=Task)
T_contra = TypeVar("T_contra", bound=Task, contravariant=True)

Finished = tuple[Any, Outcome]


class Performer(Protocol[T_contra]):
    def perform(self, call: T_contra) -> Outcome: ...

    def attend(self) -> bool:
        """Does whatever needs the turn but belongs to no call. Returns whether it has shut down."""


class CallQueue(Generic[T]):
    def __init__(self, performer: Performer[T]) -> None:
        self._performer = performer
        self._turn = threading.Lock()
        self._pending: collections.deque[tuple[T, Future[Finished]]] = collections.deque()
        """A call stays here until it has finished, so nothing can overtake it."""
        self._refusal: str | None = None
        self._work = threading.Event()
        self._admitting = threading.Lock()
        self._thread: threading.Thread | None = None
        kept_from_children(self)

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def run(self, call: T) -> Finished:
        if self._refusal is not None:
            raise RingfoldError(self._refusal)
        if self._pending:
            if threading.current_thread() is not self._thread:
                return self.submit(call).result()
            self._run_pending()  # A future's callback is making this call.
        with self._turn:
            outcome = self._performer.perform(call)
            return (None if outcome.failure else call.value()), outcome

    def submit(self, call: T) -> Future[Finished]:
        future: Future[Finished] = Future()
        future.set_running_or_notify_cancel()  # The other workers count on it, so none may cancel.
        self.check_open()
        with self._admitting:
            self.check_open()
            self._pending.append((call, future))
        self.wake()
        return future

    def check_open(self) -> None:
        if self._refusal is not None:
            raise RingfoldError(self._refusal)

    def wake(self) -> None:
        """Has the queue's thread take the turn."""
        with self._admitting:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="ringfold-calls", daemon=True
                )
                self._thread.start()
        self._work.set()

    def drain(self, seconds: float) -> None:
        """Refuses new calls, and gives those that were made a bounded time."""
        with self._admitting:
            self._refusal = "the group is closed"
            pending = [future for _, future in list(self._pending)]
        if threading.current_thread() is not self._thread:
            wait(pending, seconds)

    def stop(self) -> None:
        """After `drain`, and once the performer has been told to give up."""
        self.wake()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def disown(self) -> None:
        self._refusal = "the group belongs to the parent process: a forked child cannot use it"

    def _serve(self) -> None:
        while True:
            self._work.wait()
            self._work.clear()
            self._run_pending()
            with self._turn:
                if self._performer.attend() and not self._pending and self._refusal:
                    return

    def _run_pending(self) -> None:
        while self._pending:
            call, future = self._pending[0]
            try:
                with self._turn:
                    try:
                        outcome = self._performer.perform(call)
                        finished = (None if outcome.failure else call.value()), outcome
                    finally:
                        self._pending.popleft()
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(finished)
