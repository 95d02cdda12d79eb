"""`RINGFOLD_TRACE`: a group's calls as a JSON trace that Perfetto opens.

The file is whole after every call, so even a killed worker leaves one. Any thread may record.
"""

import json
import logging
import os
import re
import threading
import time
from pathlib import Path
from typing import Any

from ringfold.agreement.membership import Outcome
from ringfold.calls.call import Call
from ringfold.process.environment import SettingError

logger = logging.getLogger("ringfold")

_END = b"\n]\n"


class Trace:
    def __init__(self, folder: Path, job: str, name: str, worker_id: int) -> None:
        stem = re.sub(r"[^\w-]+", "_", f"{job}-{name}", flags=re.ASCII)[:100]
        self._path = os.path.join(folder, f"{stem}-{worker_id:016x}.json")
        try:
            os.makedirs(folder, exist_ok=True)
            self._file: int | None = os.open(
                self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666
            )
        except OSError as error:
            raise SettingError(
                f"RINGFOLD_TRACE: cannot write in {str(folder)!r}: {error.strerror}"
            ) from None
        self._lock = threading.Lock()
        self._length = 0
        self._tracks: dict[str, int] = {}
        self._process = worker_id % 2**31  # Pids repeat across containers.
        self._append({"ph": "M", "name": "process_name", "args": {"name": f"{name} in {job}"}})

    def record(self, track: str, call: Call, outcome: Outcome, start_ns: int) -> None:
        """`start_ns` is from the wall clock, so that several workers' files line up."""
        with self._lock:
            is_new = track not in self._tracks
            thread = {"tid": self._tracks.setdefault(track, len(self._tracks) + 1)}
        if is_new:
            self._append({"ph": "M", "name": "thread_name", "args": {"name": track}} | thread)
        details = {
            "call": outcome.call,
            "epoch": outcome.plan and outcome.plan.epoch,
            "bytes": sum(array.nbytes for array in call.inputs if array is not None),
            "error": outcome.failure and outcome.failure.message,
        }
        span = {"ts": start_ns / 1000, "dur": (time.time_ns() - start_ns) / 1000}
        self._append({"ph": "X", "name": call.label, "args": details} | span | thread)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
            self._file = None

    def _append(self, event: dict[str, Any]) -> None:
        text = json.dumps(event | {"pid": self._process}).encode()
        with self._lock:
            if self._file is None:
                return
            entry = (b",\n" if self._length else b"[\n") + text
            try:
                self._length += os.pwrite(self._file, entry + _END, self._length) - len(_END)
                return
            except OSError as error:
                logger.warning("the trace %s ends here: %s", self._path, error.strerror)
        self.close()
