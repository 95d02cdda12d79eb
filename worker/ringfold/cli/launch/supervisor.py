"""Starts a job's workers, and sees them to the job's end."""

import collections
import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringfold.cli.launch import gpus
from ringfold.cli.launch.child import Child, relay, say
from ringfold.cli.launch.overview import ASK_SECONDS, Overview, last_run
from ringfold.control.private_coordinator import PrivateCoordinator
from ringfold.elastic.preemption import EXIT_STATUS as PREEMPTED
from ringfold.process import supervision
from ringfold.process.settings import resolve_network
from ringfold_protos.address import Addresses
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.status import EndedRun, Status

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_POLL_SECONDS = 0.02
# After a failure the other workers get time to report it. After a signal they get time to save.
_REPORT_SECONDS = 2.0
_STOP_SECONDS = 10.0
# After SIGTERM an elastic job finishes its step, and writes a checkpoint.
_PREEMPTION_SECONDS = 600.0
# A rank that is preempted so often within so short a time is failing.
_MOST_PREEMPTIONS = 5
_PREEMPTIONS_SECONDS = 60.0
_AFTER_FAILURE_SECONDS = 3.0
# The coordinator takes a killed worker for gone only when it has not called back.
_ENDING_SECONDS = 3.0


@dataclass(frozen=True)
class Job:
    command: Sequence[str]
    workers: int
    min_workers: int | None = None
    restarts: int = 0
    coordinator: Addresses | None = None
    hosts: int = 1
    marks_output: bool = True

    @property
    def founders(self) -> int:
        """How many workers start the run, over all its launchers."""
        return max(self.workers * self.hosts, self.min_workers or 0)


def supervise(job: Job) -> int:
    """Returns the job's exit status, and leaves none of its processes behind."""
    command = _executable(job.command)
    with contextlib.ExitStack() as stack:
        notes = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ringfold-run-")))
        if job.coordinator is None:
            own = PrivateCoordinator.start(log=subprocess.PIPE)
            assert own.process.stderr is not None
            stack.callback(relay(own.process.stderr, sys.stderr, "[coordinator] ").join)
            stack.callback(own.close)
            overview = Overview(Addresses([own.address]), own.network, is_shared=False)
        else:
            overview = Overview(job.coordinator, resolve_network(None), is_shared=True)
        supervisor = _Supervisor(job, command, overview, notes)
        stack.enter_context(supervisor.passing_signals())
        stack.callback(supervisor.kill_all)
        return supervisor.run()


def _executable(command: Sequence[str]) -> list[str]:
    first = os.path.expanduser(command[0])
    command = [first, *command[1:]]
    if first.endswith(".py"):
        if not os.path.isfile(first):
            raise RingfoldError(f"there is no script {first!r}")
        return [sys.executable, *command]
    if shutil.which(first) is None:
        raise RingfoldError(f"{first!r} is neither a .py script nor a command that can be run")
    return list(command)


class _Supervisor:
    """Watches the workers that it starts, and replaces those of an elastic job.

    `notes` is a folder for what the workers tell it.
    """

    def __init__(self, job: Job, command: list[str], overview: Overview, notes: Path) -> None:
        self._job = job
        self._command = command
        self._overview = overview
        self._notes = notes
        self._running: dict[Child, int] = {}
        self._replacements: set[Child] = set()
        self._restarts_left = job.restarts
        self._preemptions: dict[int, list[float]] = collections.defaultdict(list)
        self._min_workers = job.min_workers
        """A script can make its job elastic too, as `Elastic` does."""
        self._failed: dict[Child, int] = {}
        self._names: dict[Child, str] = {}
        self._successes: set[str] = set()
        """The names of those that have exited with status 0."""
        self._stop_signal: int | None = None
        self._ask_at = self._read_notes_at = 0.0
        self._gpus = gpus.visible()

    def run(self) -> int:
        if self._gpus and len(self._gpus) % self._job.workers:
            say(f"{len(self._gpus)} GPUs do not divide evenly among {self._job.workers} workers")
        for rank in range(self._job.workers):
            self._start(rank)
        while self._running and self._stop_signal is None:
            for child, rank in self._collect():
                if not self._outlives(child, rank):
                    return self._fail()
            if self._only_stragglers_remain():
                self._stop_all(_AFTER_FAILURE_SECONDS)
                self.kill_all()
                self._failed |= self._running
                self._running.clear()
            self._kill_evicted()
            time.sleep(_POLL_SECONDS)
        if self._stop_signal is not None:
            is_notice = self._stop_signal == signal.SIGTERM and self._is_elastic()
            self._await_all(_PREEMPTION_SECONDS if is_notice else _STOP_SECONDS)
            status = 128 + self._stop_signal if self._running or self._failed else 0
            return next((child.finish() for child in self._with_lost_steps()), status)
        if failed_late := next(filter(self._has_failed_after_training, self._failed), None):
            return failed_late.finish()
        return self._fail() if self._failed and not self._has_finished() else 0

    def kill_all(self) -> None:
        for child in self._running:
            child.finish()

    @contextlib.contextmanager
    def passing_signals(self) -> Iterator[None]:
        def pass_on(number: int, _: object) -> None:
            is_impatient = number == signal.SIGINT and self._stop_signal is not None
            if number in _STOP_SIGNALS:
                self._stop_signal = self._stop_signal or number
            self._signal_all(signal.SIGKILL if is_impatient else number)

        # One that is ignored, as under nohup, stays ignored.
        numbers = [
            n for n in _STOP_SIGNALS + _OTHER_SIGNALS if signal.getsignal(n) != signal.SIG_IGN
        ]
        handlers = {number: signal.signal(number, pass_on) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _start(self, rank: int, replacement: int = 0) -> Child:
        label = f"{rank}.{replacement}" if replacement else str(rank)
        job, network, name = self._job, self._overview.network(), f"worker-{label}"
        if job.coordinator is not None:  # Other launchers have a worker-0 too.
            name += f"@{socket.gethostname()}:{os.getpid()}"
        variables = {
            "RINGFOLD_COORDINATOR": str(self._overview.address),
            "RINGFOLD_WORKERS": str(job.founders),
            "RINGFOLD_MIN_WORKERS": str(job.min_workers or ""),
            # No launcher knows its place among several, so the coordinator then gives the ranks.
            "RINGFOLD_RANK": str(rank) if job.founders == job.workers else "",
            "RINGFOLD_NAME": name,
            "RINGFOLD_TOKEN": network.token or "",
            "RINGFOLD_TLS_CA": str(network.tls_ca or ""),
            supervision.VARIABLE: str(self._notes / name),
            "PYTHONUNBUFFERED": "1",
        }
        if self._gpus:
            variables[gpus.VARIABLE] = ",".join(gpus.share_of(rank, job.workers, self._gpus))
        child = Child(self._command, os.environ | variables)
        self._running[child], self._names[child] = rank, name
        child.relay_output(f"[{label}] " if self._job.marks_output else "")
        return child

    def _collect(self) -> Iterator[tuple[Child, int]]:
        """Reaps the workers that have exited, and yields those that failed."""
        for child in [child for child in self._running if child.has_exited()]:
            status, rank = child.finish(), self._running.pop(child)
            if status == 0:
                self._successes.add(self._names[child])
            else:
                self._failed[child] = rank
                yield child, rank

    def _outlives(self, child: Child, rank: int) -> bool:
        """Whether the job goes on after this worker's failure."""
        if self._stop_signal is not None:
            return True
        failure = f"worker {rank} exited with status {child.status}"
        note = self._note_of(child)
        if note.was_stopped:
            say("an operator stopped the run")
            self._await_all(_STOP_SECONDS)  # The others may be writing a checkpoint.
            return False
        if note.has_lost_steps:
            say(f"{failure}, and has lost steps that it could not save")
            return False
        if note.was_drained:
            failure = f"worker {rank} was drained"
        if not self._is_elastic():
            say(failure)
            return False
        if self._has_failed_after_training(child):
            say(f"{failure} after its training, so the job's results may be incomplete")
            return True
        status = self._status()
        if (last := last_run(status)) and last.finishers:
            say(f"{failure}, but the run has finished")
            return True
        if not note.was_drained and self._may_replace(child, rank, last):
            say(f"{failure}; starting a replacement")
            self._replacements.add(self._start(rank, len(self._replacements) + 1))
            return True
        goes_on = self._may_go_on(status)
        end = "which ends the run" if note.was_drained else "and the job cannot go on"
        say(f"{failure}; the others carry on" if goes_on else f"{failure}, {end}")
        return goes_on

    def _note_of(self, child: Child) -> supervision.Note:
        return supervision.read_note(self._notes / self._names[child])

    def _has_failed_after_training(self, child: Child) -> bool:
        """By an error of its own, as in saving the model, and not by a signal."""
        return self._note_of(child).has_trained and 0 < (child.status or 0) < 128

    def _with_lost_steps(self) -> list[Child]:
        return [child for child in self._failed if self._note_of(child).has_lost_steps]

    def _is_elastic(self) -> bool:
        told = (self._note_of(child).min_workers for child in self._names)
        self._min_workers = self._min_workers or next(filter(None, told), None)
        if self._min_workers is None:
            self._status()
        return self._min_workers is not None

    def _may_replace(self, child: Child, rank: int, ended: EndedRun | None) -> bool:
        """A preemption is no fault of the job's, so it uses up none of the restarts.

        Nor is the failure of a replacement whose run was preempted away before it could join.
        """
        now = time.monotonic()
        latest = max((times[-1] for times in self._preemptions.values()), default=-math.inf)
        is_orphan = ended and child in self._replacements and now - latest < _PREEMPTIONS_SECONDS
        if child.status == PREEMPTED or is_orphan:
            recent = [at for at in self._preemptions[rank] if now - at < _PREEMPTIONS_SECONDS]
            self._preemptions[rank] = [*recent, now]
            if len(recent) < _MOST_PREEMPTIONS:
                return True
        self._restarts_left -= 1
        return self._restarts_left >= 0

    def _may_go_on(self, status: Status | None) -> bool:
        """On a shared coordinator, other launchers add workers, and scripts name their jobs."""
        is_shared = self._job.coordinator is not None
        if status is None or (is_shared and not status.jobs and not status.ended):
            elsewhere = self._job.founders - self._job.workers
            return self._has_enough(len(self._running) + elsewhere)
        is_live = any(job.state not in ("starting", "ended") for job in status.jobs)
        has_started = bool(is_live or status.ended or self._successes)
        return (is_shared and is_live) or (has_started and self._has_enough())

    def _has_enough(self, in_whole_job: int = 0) -> bool:
        survivors = max(len(self._running) + len(self._successes), in_whole_job)
        return survivors >= (self._min_workers or 0)

    def _has_finished(self) -> bool:
        """For an elastic job, once all its workers here have exited and some have failed.

        A worker that exited with status 0 may only have left early, so the run's end decides.
        """
        deadline = time.monotonic() + _ENDING_SECONDS
        while (status := self._status()) and status.jobs and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if (last := last_run(status)) is None:
            # The run goes on with other launchers' workers, or there never was one.
            return self._has_enough() or bool(status and status.jobs and self._successes)
        if not self._has_enough(len(last.finishers)):
            return False
        # Workers that chose their own names, or another launcher's, can only be counted.
        ours = set(last.finishers).intersection(self._names.values())
        return bool(ours & self._successes if ours else last.finishers)

    def _only_stragglers_remain(self) -> bool:
        """Whether the job is over, and each worker that is left would never exit by itself.

        That is one which was evicted for hanging, or a replacement in a run that cannot start.
        """
        is_short = self._successes or len(self._running) < self._job.workers
        if not (self._running and is_short) or time.monotonic() < self._ask_at:
            return False
        self._ask_at = time.monotonic() + ASK_SECONDS
        if (status := self._status()) is None or (last := last_run(status)) is None:
            return False
        if self._min_workers is None:
            return False
        is_starting = any(job.state == "starting" for job in status.jobs)
        stranded = self._replacements if is_starting else set()
        others = {self._names[child] for child in self._running if child not in stranded}
        if not others <= set(last.evicted) - set(last.finishers):
            return False
        self._await_all(_STOP_SECONDS if others else 0)  # It may be alive, and saving its work.
        return True

    def _kill_evicted(self) -> None:
        """One that hangs would keep its GPUs, and would never be replaced."""
        if time.monotonic() < self._read_notes_at:
            return
        self._read_notes_at = time.monotonic() + ASK_SECONDS
        notes = {child: self._note_of(child) for child in self._running}
        workers = {(n.job, n.name): child for child, n in notes.items() if n.job and n.name}
        for child in filter(None, map(workers.get, self._overview.long_evicted(workers.keys()))):
            say(f"worker {self._running[child]} was evicted and has not exited, so it is killed")
            child.signal(signal.SIGKILL)

    def _status(self) -> Status | None:
        if (status := self._overview.status()) is None:
            return None
        told = [job.min_workers for job in status.jobs] + [run.min_workers for run in status.ended]
        self._min_workers = self._min_workers or next(filter(None, told), None)
        return status

    def _fail(self) -> int:
        self._await_all(_REPORT_SECONDS)
        # A worker that fails leaves its group before it exits, so its victims may exit first.
        status = self._status()
        lost = {rank for run in (status.ended if status else ()) for rank in run.lost_ranks}
        suspects = [each for each in self._failed if not self._note_of(each).was_drained]
        suspects = self._with_lost_steps() or suspects
        culprit = min(suspects or self._failed, key=lambda child: self._failed[child] not in lost)
        self._stop_all(_AFTER_FAILURE_SECONDS)
        return culprit.finish()

    def _stop_all(self, seconds: float) -> None:
        self._signal_all(signal.SIGTERM)
        self._signal_all(signal.SIGCONT)
        self._await_all(seconds)

    def _await_all(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._running and time.monotonic() < deadline:
            list(self._collect())
            time.sleep(_POLL_SECONDS)

    def _signal_all(self, number: int) -> None:
        for child in list(self._running):
            child.signal(number)
