"""Where each connected worker sits. It has exactly one seat, until its stream closes."""

import enum
from collections.abc import Collection
from dataclasses import dataclass

from ringfold_protos.protocol.messages import Hello, Progress
from ringfold_server.runs.run import Run

Job = tuple[str, str]
"""A job's name, and the launch that it belongs to if that name covers several."""


class Seat(enum.Enum):
    HELD = enum.auto()
    """Its place depends on whether others are alive, so each tick tries to seat it again."""
    FOUNDER = enum.auto()
    """It waits in its job's lobby."""
    BENCHED = enum.auto()
    """It has missed its lobby's roll call, and is seated anew when it is next heard."""
    IN_RUN = enum.auto()
    """It is a member or a late joiner of a run, which hears all that it says."""
    ORPHAN = enum.auto()
    """It is a member of a run that the store does not hold."""
    DISMISSED = enum.auto()
    """It has had its last word."""


@dataclass(eq=False)
class Worker:
    hello: Hello
    arrived_at: float
    seat: Seat = Seat.HELD
    run: Run | None = None
    """For `Seat.IN_RUN`."""
    progress: Progress | None = None
    """For `Seat.ORPHAN`, whose heartbeats no run keeps."""

    @property
    def id(self) -> int:
        return self.hello.id

    @property
    def job(self) -> Job:
        return self.hello.job, self.hello.launch

    @property
    def is_waiting(self) -> bool:
        """Whether it may yet become a member."""
        if self.run is not None:
            return self.id in self.run.joiners
        return self.seat in (Seat.HELD, Seat.FOUNDER, Seat.BENCHED)


class Seats:
    def __init__(self) -> None:
        self.workers: dict[int, Worker] = {}
        self._by_seat: dict[Seat, dict[int, Worker]] = {seat: {} for seat in Seat}

    def __getitem__(self, seat: Seat) -> Collection[Worker]:
        """Those who have it, in the order in which they took it."""
        return self._by_seat[seat].values()

    def waiting(self) -> list[Hello]:
        return [worker.hello for worker in self.workers.values() if worker.is_waiting]

    def add(self, worker: Worker) -> None:
        self.workers[worker.id] = self._by_seat[worker.seat][worker.id] = worker

    def move(self, id: int, seat: Seat, run: Run | None = None) -> None:
        worker = self.workers[id]
        del self._by_seat[worker.seat][id]
        worker.seat, worker.run = seat, run
        self._by_seat[seat][id] = worker

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id], self._by_seat[worker.seat][worker.id]


def job_of(run: Run) -> Job:
    return run.plan.job, run.record.launch
