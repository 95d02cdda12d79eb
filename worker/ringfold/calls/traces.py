"""`RINGFOLD_TRACE`: a group's calls as a JSON trace. Native code records those that it finishes."""

import logging
import os
import re
import threading
import time
from pathlib import Path

from ringfold import _native
from ringfold.agreement.membership import Outcome
from ringfold.calls.call import Call
from ringfold.process.environment import SettingError

logger = logging.getLogger("ringfold")

COLLECTIVES = "collectives"


class Trace:
    """Any thread may record."""

    def __init__(self, folder: Path, job: str, name: str, worker_id: int) -> None:
        stem = re.sub(r"[^\w-]+", "_", f"{job}-{name}", flags=re.ASCII)[:100]
        self._path = os.path.join(folder, f"{stem}-{worker_id:016x}.json")
        try:
            os.makedirs(folder, exist_ok=True)
            file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError as error:
            raise SettingError(
                f"RINGFOLD_TRACE: cannot write in {str(folder)!r}: {error.strerror}"
            ) from None
        self.native = _native.Trace(file, worker_id % 2**31)  # Pids repeat across containers.
        self.native.name_process(f"{name} in {job}")
        self._lock = threading.RLock()
        self._tracks: dict[str, int] = {}
        self._number_of(COLLECTIVES)

    def record(
        self, track: str, call: Call, outcome: Outcome, start_ns: int, end_ns: int = 0
    ) -> None:
        """The times are from the wall clock. By default the call ends now."""
        end_ns = end_ns or time.time_ns()
        self.native.record(
            self._number_of(track),
            call.label,
            start_ns,
            end_ns,
            outcome.call,
            outcome.plan.epoch if outcome.plan else 0,
            sum(array.nbytes for array in call.inputs if array is not None),
            outcome.failure.message if outcome.failure else "",
        )

    def close(self) -> None:
        if failure := self.native.close():
            logger.warning("the trace %s has ended early: %s", self._path, os.strerror(failure))

    def _number_of(self, track: str) -> int:
        with self._lock:
            if track not in self._tracks:
                self._tracks[track] = _native.COLLECTIVES_TRACK + len(self._tracks)
                self.native.name_track(self._tracks[track], track)
            return self._tracks[track]
