"""Remembers who took part in the largest of a group's recent all-reduces. Any thread may use it.

Healthy calls never reach Python, so native code keeps the size of its own largest. All that it
finishes between two verdicts have the same members.
"""

import threading

from ringfold import _native
from ringfold_protos.protocol.plan import Plan


class LargestReduction:
    def __init__(self, queue: _native.CallQueue) -> None:
        self._queue = queue
        self._lock = threading.RLock()
        self._current_plan: Plan | None = None
        self._bytes = 0
        self._plan: Plan | None = None

    def note(self, nbytes: int, plan: Plan | None) -> None:
        """Of two calls of one size, the later one counts."""
        with self._lock:
            if nbytes and nbytes >= self._bytes:
                self._bytes, self._plan = nbytes, plan

    def enter_epoch(self, plan: Plan) -> None:
        with self._lock:
            self.note(self._queue.take_largest_reduction(), self._current_plan)
            self._current_plan = plan

    def take(self) -> Plan | None:
        """Returns its plan, or None if there has been no all-reduce since the last `take`."""
        with self._lock:
            self.note(self._queue.take_largest_reduction(), self._current_plan)
            plan, self._bytes, self._plan = self._plan, 0, None
            return plan
