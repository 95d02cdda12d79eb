"""The coordinator's state machine. An event and the time go in, and writes and messages come out.

It does no I/O and reads no clock, so the simulation drives the very code that serves.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ringfold_protos.protocol.messages import (
    DialBack,
    DialBackFailed,
    FailureKind,
    Hello,
    Leave,
    Probed,
    Progress,
    Relayed,
    Report,
    WorkerMessage,
)
from ringfold_protos.protocol.rpc import RETURN_SECONDS
from ringfold_protos.protocol.timing import Timing
from ringfold_server.jobs import events, operations, rivals
from ringfold_server.jobs.seating import Jobs
from ringfold_server.jobs.seats import Seat, Worker
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts.records import RunRecord

T = TypeVar("T")


@dataclass(frozen=True)
class Policy:
    dead_after: float = 10.0
    default_topology: bytes = b""
    may_lack_runs: bool = True
    """Whether runs may exist that the store does not hold, as after the loss of a disk."""

    @property
    def timing(self) -> Timing:
        return Timing(self.dead_after)


class Coordinator:
    def __init__(
        self,
        policy: Policy,
        records: Sequence[RunRecord],
        random_bytes: Callable[[int], bytes],
        now: float,
    ) -> None:
        orphans_due = now + (RETURN_SECONDS if policy.may_lack_runs else 0)
        self.jobs = Jobs(records, policy.timing, random_bytes, now, orphans_due)
        self._policy = policy

    def step(self, event: events.Event, now: float) -> Step:
        step, jobs = Step(now), self.jobs
        match event:
            case events.Received(sender, message):
                if worker := jobs.seats.workers.get(sender):
                    self._receive(worker, message, step)
            case events.Opened(hello):
                jobs.arrive(self._completed(hello), step)
            case events.Closed(sender):
                jobs.unseat(sender, step)
            case events.Tick():
                self._tick(step)
            case events.Revoked(sender, reason):
                jobs.turn_away(sender, FailureKind.REFUSED, reason, step)
            case _:
                step.receipt = operations.carry_out(event, jobs, step)
        return step

    def _completed(self, hello: Hello) -> Hello:
        settings = hello.settings
        if not settings.topology and self._policy.default_topology:
            settings = replace(settings, topology=self._policy.default_topology)
        return replace(hello, settings=_shared(settings), parent=_shared(hello.parent))

    def _receive(self, worker: Worker, message: WorkerMessage, step: Step) -> None:
        jobs = self.jobs
        if isinstance(message, Relayed):
            self._relay(worker, message, step)
            return
        match worker.seat, message:
            case Seat.IN_RUN, _ if run := worker.run:
                run.receive(worker.id, message, step)
                jobs.names.review(run, step)
            case Seat.FOUNDER, _:
                jobs.lobbies.receive(worker, message, step)
            case Seat.HELD, Probed() if owner := jobs.names.owners.get(worker.job):
                owner.note_probe(worker.id, message, step)
            case Seat.BENCHED, _ if not isinstance(message, Leave):
                jobs.unbench(worker, step)
            case Seat.ORPHAN, Progress():
                worker.progress = message
            case Seat.ORPHAN, Report():
                jobs.end_orphaned_run(worker.hello.run_id, step)
        if isinstance(message, Leave):
            jobs.unseat(worker.id, step)

    def _relay(self, sender: Worker, message: Relayed, step: Step) -> None:
        """Passes a message on within its job. Its link's handshake then checks the run's secret."""
        peer = self.jobs.seats.workers.get(message.peer)
        if peer and peer.job == sender.job:
            if isinstance(message, DialBack):
                message = replace(message, address=sender.hello.address)
            step.send([peer.id], replace(message, peer=sender.id))
        elif isinstance(message, DialBack):
            link = message.run_id, message.epoch, message.channel, message.peer
            step.send([sender.id], DialBackFailed(*link, "it is not connected to the coordinator"))

    def _tick(self, step: Step) -> None:
        jobs = self.jobs
        jobs.now = step.now
        for run in list(jobs.runs.values()):
            if not run.is_idle or run.is_over(step.now):
                run.tick(step)
                jobs.names.review(run, step)
        rivals.end_outrun(jobs, step)
        jobs.lobbies.false_starts.tick(step)
        jobs.seat_the_held(step)
        jobs.lobbies.tick(step)


@functools.lru_cache(maxsize=64)
def _shared(value: T) -> T:
    """An equal one that is kept already. Each worker sends its job's topology and its siblings."""
    return value
