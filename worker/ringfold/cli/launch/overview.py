"""What a launcher learns of its job from the coordinator."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Set
from dataclasses import replace

from ringfold.cli.launch.child import say
from ringfold.control.channel import NoAnswer
from ringfold.control.client import fetch_status
from ringfold.process import environment, launchers
from ringfold.process.settings import DEFAULT_TIMEOUT_SECONDS, Network
from ringfold_protos.address import Addresses
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.status import EndedRun, Status
from ringfold_protos.text import printable

ASK_SECONDS = 0.5
# An evicted worker has between one and two times this long to exit, or to attach again.
_EVICTED_SECONDS = 5.0

Worker = tuple[str, str]
"""Its job, and its name."""


class Overview:
    """A coordinator that `is_shared` may have other jobs, and may not be up yet."""

    def __init__(self, address: Addresses, network: Network, *, is_shared: bool) -> None:
        self.address, self._network, self._is_shared = address, network, is_shared
        ended = self._await_coordinator().ended if is_shared else ()
        self._earlier_runs = {run.run_id for run in ended}
        """These had ended before this launch, and so say nothing about it."""
        self._evicted: set[Worker] = set()
        self._long_evicted: set[Worker] = set()
        self._look_at = time.monotonic() + _EVICTED_SECONDS

    def network(self) -> Network:
        """The token in a file may have been rotated. A pipe can be read only once."""
        file = environment.path("RINGFOLD_TOKEN_FILE")
        if self._is_shared and file and os.path.isfile(file):
            with contextlib.suppress(environment.SettingError):
                self._network = replace(self._network, token=environment.token())
        return self._network

    def status(self, job: str | None = None) -> Status | None:
        name = job or environment.text("RINGFOLD_JOB") or launchers.launch().job or "default"
        try:
            status = fetch_status(self.address, self.network(), name if self._is_shared else "")
        except RingfoldError:
            return None
        ended = tuple(run for run in status.ended if run.run_id not in self._earlier_runs)
        return replace(status, ended=ended)

    def long_evicted(self, workers: Set[Worker]) -> set[Worker]:
        """It asks now and then, on another thread, since the coordinator may not answer."""
        if workers and time.monotonic() >= self._look_at:
            self._look_at = math.inf
            threading.Thread(target=self._look_for_evicted, args=[workers], daemon=True).start()
        found, self._long_evicted = self._long_evicted, set()
        return found

    def _look_for_evicted(self, workers: Set[Worker]) -> None:
        evicted: set[Worker] = set()
        for status in filter(None, map(self.status, {job for job, _ in workers})):
            for job in () if status.problem else status.jobs:  # An eviction may not be stored yet.
                present = {worker.name for worker in job.workers if worker.state != "gone"}
                evicted |= {(job.job, name) for name in job.evicted if name not in present}
        self._long_evicted, self._evicted = self._evicted & evicted, evicted & workers
        self._look_at = time.monotonic() + _EVICTED_SECONDS

    def _await_coordinator(self) -> Status:
        """It may start after its workers, as after a reboot. A wrong token fails here, at once."""
        timeout = environment.number("RINGFOLD_TIMEOUT") or DEFAULT_TIMEOUT_SECONDS
        deadline, has_said_so = time.monotonic() + timeout, False
        while True:
            try:
                return fetch_status(self.address, self._network)
            except NoAnswer as silence:
                if not time.monotonic() + ASK_SECONDS < deadline:
                    raise
                cause = printable(silence.cause)
            if not has_said_so:
                say(f"waiting up to {timeout:g} s for the coordinator at {self.address} ({cause})")
            has_said_so = True
            time.sleep(ASK_SECONDS)


def last_run(status: Status | None) -> EndedRun | None:
    """The run that ended last, unless another is still going."""
    if status is None or any(job.state not in ("starting", "ended") for job in status.jobs):
        return None
    return status.ended[-1] if status.ended else None
