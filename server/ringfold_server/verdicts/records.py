"""What the coordinator stores of a run."""

import enum
from dataclasses import dataclass

from ringfold_protos.protocol.links import MeasuredLink
from ringfold_protos.protocol.messages import Failure, FailureKind, JobSettings, Kept, Verdict
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.status import ENCRYPTED, IN_THE_CLEAR, ON_ONE_HOST, Change


class Phase(enum.Enum):
    """The life of a run. It goes back only from `FROZEN` and from `DORMANT`, to `OPEN`."""

    OPEN = enum.auto()
    """Its members make calls under its plan."""
    FROZEN = enum.auto()
    """They report, for a verdict. This is not stored, since they report again after a restart."""
    ENDED = enum.auto()
    """A verdict has ended it, which some members may have yet to hear."""
    DORMANT = enum.auto()
    """All its members have long been silent. Any that calls back wakes it."""
    RETIRED = enum.auto()
    """It is over for good, and is kept only to tell evicted workers why they were."""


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
    """See `phase`. The plan of a retired run lists only its silent members."""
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
    def phase(self) -> Phase:
        """Released stores have no field for it, and mark a retired run by erasing its secret."""
        if self.is_over:
            return Phase.DORMANT if self.verdict.secret else Phase.RETIRED
        return Phase.ENDED if self.verdict.closes == self.plan.epoch else Phase.OPEN

    @property
    def root_job(self) -> str:
        return self.split_from or self.plan.job

    @property
    def encryption(self) -> str:
        spans_hosts = len(self.plan.hosts) > 1
        if not spans_hosts and all(member.shares_memory for member in self.plan.members):
            return ON_ONE_HOST
        if self.settings.encryption.applies(between_hosts=spans_hosts):
            return ENCRYPTED
        return IN_THE_CLEAR if spans_hosts else ON_ONE_HOST

    @property
    def has_ended(self) -> bool:
        """Whether a verdict has ended it. A run whose members all leave needs none."""
        return self.phase is Phase.ENDED

    def has_had(self, worker: int) -> bool:
        return worker in self.plan.ranks or any(each.id == worker for each in self.evicted)


def stop_failure(operator: str) -> Failure:
    return Failure(FailureKind.STOPPED, f"{operator} stopped the run")
