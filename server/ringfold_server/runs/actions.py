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
    Verdict,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.status import Change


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


@dataclass(frozen=True)
class Send:
    """Reaches those of the workers that are connected."""

    workers: tuple[int, ...]
    message: CoordinatorMessage


@dataclass(frozen=True)
class Save:
    """Must be durable before any later action is performed."""

    record: RunRecord


@dataclass(frozen=True)
class Forget:
    run_id: str


@dataclass(frozen=True)
class Publish:
    plan: Plan


@dataclass(frozen=True)
class Log:
    text: str
    level: int = logging.INFO


Action = Send | Save | Forget | Publish | Log


def evict(worker: int, evicted: Iterable[Departure]) -> Send:
    """The answer to a former member."""
    reason = next((each.reason for each in evicted if each.id == worker), "could not be heard")
    message = f"this worker was evicted, since it {reason}. It may attach again"
    return dismiss(worker, FailureKind.EVICTED, message)


def dismiss(worker: int, kind: FailureKind, message: str) -> Send:
    return Send((worker,), Dismissal(Failure(kind, message)))
