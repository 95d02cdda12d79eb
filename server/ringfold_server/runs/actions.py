"""What the state machines ask of their shell, which performs the actions in order."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from ringfold_protos.protocol.links import MeasuredLink
from ringfold_protos.protocol.messages import (
    CoordinatorMessage,
    Dismissal,
    Failure,
    FailureKind,
    JobSettings,
    Kept,
    Verdict,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.status import ENCRYPTED, IN_THE_CLEAR, ON_ONE_HOST, Change


@dataclass(frozen=True)
class Departure:
    id: int
    name: str
    reason: str
    last_call: int = -1
    is_orderly: bool = False
    """Whether it left of its own accord, and not after an exception."""

    @property
    def has_said_goodbye(self) -> bool:
        return self.is_orderly or self.last_call >= 0


@dataclass(frozen=True)
class RunRecord:
    """All that a restarted coordinator needs of a run. Workers repeat the rest."""

    settings: JobSettings
    plan: Plan
    verdict: Verdict
    """The latest, less its plan if that is `plan`. No survivor can be further behind than one."""
    timeout_seconds: float
    is_subgroup: bool = False
    owns_name: bool = True
    leavers: tuple[Departure, ...] = ()
    """Members of `plan` that have left."""
    evicted: tuple[Departure, ...] = ()
    """The most recent members that earlier plans lost."""
    changes: tuple[Change, ...] = ()
    evictions: int = 0
    accepting: tuple[int, ...] = ()
    """The members whose data ports have answered a probe."""
    launch: str = ""
    is_over: bool = False
    """The record is then kept only for `evicted`, and its plan lists only silent members."""
    links: tuple[MeasuredLink, ...] = ()
    split_from: str = ""
    """The root job of a subgroup."""
    drained: tuple[Departure, ...] = ()
    """Members that have been given notice, each with the reason for which it will have left."""
    stopped_by: str = ""
    """The operator, from the command to stop on."""
    token_digests: tuple[bytes, ...] = ()
    """Of the tokens that its members attached with, which they may use for as long as it lasts."""
    was_deserted: bool = False
    """Whether its members all seemed to have exited, which a restarted coordinator cannot see."""
    kept: Kept | None = None
    """The latest small call that a member is known to have returned under `plan`."""

    @property
    def root_job(self) -> str:
        return self.split_from or self.plan.job

    @property
    def encryption(self) -> str:
        spans_hosts = len({member.host for member in self.plan.members}) > 1
        if not spans_hosts and all(member.shares_memory for member in self.plan.members):
            return ON_ONE_HOST
        if self.settings.encryption.applies(between_hosts=spans_hosts):
            return ENCRYPTED
        return IN_THE_CLEAR if spans_hosts else ON_ONE_HOST

    @property
    def has_ended(self) -> bool:
        """Whether a verdict has ended it. A run whose members all leave needs none."""
        return self.verdict.closes == self.plan.epoch

    def has_had(self, worker: int) -> bool:
        return worker in self.plan.ranks or any(each.id == worker for each in self.evicted)


@dataclass(frozen=True)
class Send:
    """Reaches those of the workers that are connected."""

    workers: tuple[int, ...]
    message: CoordinatorMessage


@dataclass(frozen=True)
class Save:
    """Like every `Write`, it must be durable before anyone hears of what follows it."""

    record: RunRecord


@dataclass(frozen=True)
class Forget:
    run_id: str


@dataclass(frozen=True)
class NoteChange:
    """Adds a change of members to the history. The shell adds the time."""

    plan: Plan
    workers: int
    reason: str
    encryption: str = ""


@dataclass(frozen=True)
class NoteOutcome:
    """Says in the history that a run has ended, or that it is running after all."""

    plan: Plan
    outcome: str
    reason: str = ""


@dataclass(frozen=True)
class Publish:
    plan: Plan


@dataclass(frozen=True)
class Log:
    text: str
    level: int = logging.INFO


Write = Save | Forget | NoteChange | NoteOutcome
Action = Write | Send | Publish | Log


def stop_failure(operator: str) -> Failure:
    return Failure(FailureKind.STOPPED, f"{operator} stopped the run")


def evict(worker: int, evicted: Iterable[Departure]) -> Send:
    reason = next((each.reason for each in evicted if each.id == worker), "could not be heard")
    message = f"this worker was evicted, since it {reason}. It may attach again"
    return dismiss(worker, FailureKind.EVICTED, message)


def farewell(worker: int, record: RunRecord, leavers: Iterable[Departure] = ()) -> Send:
    """The answer to a former member that calls back."""
    if record.stopped_by:
        return Send((worker,), Dismissal(stop_failure(record.stopped_by)))
    return evict(worker, (*record.evicted, *leavers))


def dismiss(worker: int, kind: FailureKind, message: str) -> Send:
    return Send((worker,), Dismissal(Failure(kind, message)))
