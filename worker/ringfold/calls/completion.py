"""The end of an asynchronous call, as other threads wait for it.

`concurrent.futures.Future` would do, but for its lock. A signal's handler can run while its thread
holds that lock, and a call from the handler would then wait for a thread that needs the lock too.
"""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ringfold.agreement.membership import Outcome

Finished = tuple[Any, Outcome]
"""A call's value, or None after a failure, and its outcome."""

# A signal wakes no wait that it has just preceded, nor one on another thread than it was given to.
# Its handler runs only once the main thread is back in Python.
_SIGNAL_SECONDS = 0.2


class Completion:
    """One thread finishes it, once. Any thread may wait."""

    def __init__(self, end: Finished | Exception | None = None) -> None:
        self._end = end
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()

    @property
    def is_done(self) -> bool:
        return self._end is not None

    def finish(self, end: Finished | Exception) -> None:
        self._end = end
        self._run_callbacks()

    def finish_as(self, other: "Completion") -> None:
        assert other._end is not None
        self.finish(other._end)

    def when_done(self, callback: Callable[[], object]) -> None:
        """The callback may run on the thread that moves the group's calls. It must not raise."""
        self._callbacks.append(callback)
        if self._end is not None:
            self._run_callbacks()

    def wait(self, deadline: float | None = None) -> bool:
        """Returns whether it is done."""
        if self._end is not None:
            return True
        latch = threading.Lock()
        latch.acquire()
        self._callbacks.appendleft(release := latch.release)
        end = math.inf if deadline is None else deadline
        while self._end is None and (left := end - time.monotonic()) > 0:
            latch.acquire(timeout=min(left, _SIGNAL_SECONDS))
        with contextlib.suppress(ValueError, IndexError):  # The finishing thread may have taken it.
            self._callbacks.remove(release)
        return self._end is not None

    def result(self) -> Finished:
        self.wait()
        if isinstance(self._end, Exception):
            raise self._end
        assert self._end is not None
        return self._end

    def _run_callbacks(self) -> None:
        # Two threads can be here at once, and taking a callback from the deque is atomic.
        while True:
            try:
                callback = self._callbacks.popleft()
            except IndexError:
                return
            callback()


def wait_for_all(completions: Iterable[Completion], deadline: float | None) -> bool:
    return all(completion.wait(deadline) for completion in completions)
