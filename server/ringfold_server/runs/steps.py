"""What the state machines ask of their shell in one step: writes, and then messages."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field

from ringfold_protos.protocol.messages import CoordinatorMessage, Dismissal, Failure, FailureKind
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.text import printable
from ringfold_server.verdicts.records import Departure, RunRecord, stop_failure


@dataclass(frozen=True)
class Save:
    record: RunRecord


@dataclass(frozen=True)
class Forget:
    run_id: str


@dataclass(frozen=True)
class NoteChange:
    """Adds a change of members to the history. The shell adds the time."""

    job: str
    run_id: str
    epoch: int
    workers: int
    reason: str
    encryption: str = ""


@dataclass(frozen=True)
class NoteOutcome:
    """Says in the history that a run has ended, or that it is running after all."""

    job: str
    run_id: str
    outcome: str
    reason: str = ""


@dataclass(frozen=True)
class Send:
    """Reaches those of the workers that are connected."""

    workers: tuple[int, ...]
    message: CoordinatorMessage


@dataclass(frozen=True)
class Publish:
    plan: Plan


@dataclass(frozen=True)
class Log:
    text: str
    level: int


Write = Save | Forget | NoteChange | NoteOutcome
Message = Send | Publish | Log


@dataclass
class Step:
    """The time of one event, and what the event calls for.

    Nobody may hear its messages, or those of any later step, until all its writes are durable.
    """

    now: float
    writes: list[Write] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    receipt: str | Exception = ""
    """For an operator: what the command has done, or why it was refused."""

    def send(self, workers: Iterable[int], message: CoordinatorMessage) -> None:
        if workers := tuple(workers):
            self.messages.append(Send(workers, message))

    def dismiss(self, worker: int, kind: FailureKind, text: str) -> None:
        self.send([worker], Dismissal(Failure(kind, text)))

    def log(self, job: str, text: str, level: int = logging.INFO) -> None:
        self.messages.append(Log(f"job {printable(job)}: {text}", level))


def eviction_of(worker: int, evicted: Iterable[Departure]) -> Dismissal:
    reason = next((each.reason for each in evicted if each.id == worker), "could not be heard")
    text = f"this worker was evicted, since it {reason}. It may attach again"
    return Dismissal(Failure(FailureKind.EVICTED, text))


def farewell(worker: int, record: RunRecord, leavers: Iterable[Departure] = ()) -> Dismissal:
    """The answer to a former member that calls back."""
    if record.stopped_by:
        return Dismissal(stop_failure(record.stopped_by))
    return eviction_of(worker, (*record.evicted, *leavers))
