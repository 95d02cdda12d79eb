"""What workers and the coordinator tell each other. docs/architecture.md gives the rules."""

import math
from dataclasses import dataclass
from enum import IntEnum

from ringfold_protos import errors
from ringfold_protos.protocol.amendments import Amendment
from ringfold_protos.protocol.plan import Plan

PROTOCOL = 8
"""Covers these messages, the link handshake, frames and schedules. Attaching checks it."""

PREEMPTION = "it was given notice by SIGTERM"
"""The reason of a `Leave` ends so if the worker was preempted."""

SIGNATURE_BYTES = 16
STALE_SIGNATURE = b"\xff" * SIGNATURE_BYTES
"""Signs a call that runs without data, since its caller's idea of the members is out of date."""


class FailureKind(IntEnum):
    CLOSED = 0
    REFUSED = 1
    MISMATCH = 2
    MEMBERSHIP = 3
    WORKER_LOST = 4
    TIMEOUT = 5
    EVICTED = 6
    COORDINATOR_LOST = 7
    STOPPED = 8


_ERRORS: dict[FailureKind, type[errors.RingfoldError]] = {
    FailureKind.CLOSED: errors.RingfoldError,
    FailureKind.REFUSED: errors.AttachError,
    FailureKind.MISMATCH: errors.MismatchError,
    FailureKind.MEMBERSHIP: errors.MembershipChangedError,
    FailureKind.WORKER_LOST: errors.WorkerLostError,
    FailureKind.TIMEOUT: errors.CallTimeoutError,
    FailureKind.EVICTED: errors.EvictedError,
    FailureKind.COORDINATOR_LOST: errors.CoordinatorLostError,
    FailureKind.STOPPED: errors.WorkerLostError,
}


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str

    def error(self, call: str) -> errors.RingfoldError:
        return _ERRORS[self.kind](f"{call}: {self.message}")


class Encryption(IntEnum):
    """Which of a job's TCP links use TLS."""

    NONE = 0
    BETWEEN_HOSTS = 1
    ALL = 2

    def applies(self, *, between_hosts: bool) -> bool:
        return self is Encryption.ALL or (self is Encryption.BETWEEN_HOSTS and between_hosts)


class Protection(IntEnum):
    """What guards the frames of one TCP link."""

    NONE = 0
    CHECKSUMS = 1
    TLS = 2


# From a worker.


@dataclass(frozen=True)
class JobSettings:
    """What the workers of a job must agree on."""

    workers: int
    min_workers: int | None = None
    raise_on_loss: bool = False
    topology: bytes = b""
    subchunks: int = 1
    device_order: tuple[int, ...] = ()
    replica_size: int = 0
    """If this is not 0, `workers` and `min_workers` count replicas of so many workers."""
    measure: bool = False
    encryption: Encryption = Encryption.NONE

    @property
    def founders(self) -> int:
        """How many processes start a run."""
        return self.workers * (self.replica_size or 1)

    @property
    def elastic(self) -> bool:
        return self.min_workers is not None


@dataclass(frozen=True)
class Parent:
    """The run that a subgroup comes from, and its members' ids there, by their new rank."""

    run_id: str
    siblings: tuple[int, ...]
    root_job: str
    """The job that this subgroup, or its farthest ancestor, was split from."""


@dataclass(frozen=True)
class Hello:
    """Opens every stream. After a reconnect, `run_id` and `epoch` say where the worker stands."""

    job: str
    id: int
    name: str
    host: str
    address: str
    settings: JobSettings
    timeout_seconds: float
    shares_memory: bool = False
    rank: int | None = None
    task: int | None = None
    devices: tuple[int, ...] = ()
    parent: Parent | None = None
    run_id: str = ""
    epoch: int = 0
    launch: str = ""
    """Tells apart the jobs that one name covers, such as the steps of a Slurm job."""
    replica: str = ""
    index: int = 0
    protocol: int = PROTOCOL
    token_digest: bytes = b""
    """The SHA-256 of the token that opened the stream, which the coordinator fills in."""

    @property
    def root_job(self) -> str:
        return self.parent.root_job if self.parent else self.job


@dataclass(frozen=True)
class Training:
    """How far an `Elastic` has come, and how much of that is saved."""

    step: int = 0
    """The job's, over all its runs."""
    has_checkpoints: bool = False
    """Whether it has somewhere to write them."""
    are_saves_failing: bool = False
    checkpoint_step: int = 0
    checkpoint_age_seconds: float | None = None
    """Both are of the newest checkpoint that is whole."""
    merge_waiting_share: float | None = None
    """Under local steps, how much of the recent time went on waiting for merges."""

    @property
    def can_save(self) -> bool:
        return self.has_checkpoints and not self.are_saves_failing

    @property
    def summary(self) -> str:
        share = self.merge_waiting_share
        waits = "" if share is None else f". Waiting for merges {share:.0%} of the time"
        return self._progress + waits

    @property
    def _progress(self) -> str:
        if not self.has_checkpoints:
            return f"step {self.step}, with nowhere to save"
        newest = f"a checkpoint of step {self.checkpoint_step}"
        if self.checkpoint_age_seconds is not None:
            newest += f" that is {self.checkpoint_age_seconds:,.0f} s old"
        elif not self.checkpoint_step:
            newest = "no checkpoint yet"
        return f"step {self.step}, with {newest}{'. Saves are failing' * self.are_saves_failing}"


@dataclass(frozen=True)
class Progress:
    """The heartbeat. It is sent every second, or less often in a large run, whatever the calls."""

    entered: int = -1
    label: str = ""
    in_call: bool = False
    call_seconds: float = 0.0
    stalled_seconds: float = 0.0
    """How long the current call has moved no byte."""
    calls: int = 0
    bytes_sent: int = 0
    waited_seconds: float = 0.0
    steps: int = 0
    """The training steps that this worker has finished in an `Elastic`."""
    training: Training | None = None


@dataclass(frozen=True)
class Awaiting:
    """The members that this worker's `send`s and `recv`s are waiting for, until the next one."""

    peers: tuple[int, ...]


class Answer(IntEnum):
    """What a probe found at a member's data port."""

    NONE = 0
    REFUSED = 1
    BUSY = 2
    """The process is there, but its Python threads cannot run, since one holds the GIL."""
    RUNNING = 3
    UNTRIED = 4
    """The prober could not ask, which says nothing of the member."""

    @property
    def shows_life(self) -> bool:
        return self in (Answer.BUSY, Answer.RUNNING)


@dataclass(frozen=True)
class Probed:
    asked_at: float
    target: int
    answer: Answer
    round_trip_seconds: float = 0.0


@dataclass(frozen=True)
class Measured:
    """What came in during the `Measure` with that number."""

    number: int
    bytes_per_second: float = 0.0
    round_trip_seconds: float = 0.0
    is_unreachable: bool = False


class Cause(IntEnum):
    NOTICE = 0
    LINK = 1
    MISMATCH = 2
    TIMEOUT = 3
    JOIN = 4
    UNSENDABLE = 5


@dataclass(frozen=True)
class Kept:
    """A small call that a worker has returned, though others may still lack its result."""

    call: int
    sealed: bytes = b""
    """The result, under a key that only the workers have. A barrier has none."""


@dataclass(frozen=True)
class Report:
    """The worker has frozen `epoch`. `signature` is that of call `entered`, if still in it."""

    epoch: int
    cause: Cause
    held: int
    entered: int
    signature: bytes = b""
    description: tuple[str, ...] = ()
    """The call, and then a line for each leaf when those were asked for."""
    in_sync: bool = False
    unreachable: tuple[int, ...] = ()
    away_seconds: float = math.inf
    """How long ago its process last waited for another worker, in any group or message."""
    problem: str = ""
    """Why the state could not be sent, for `Cause.UNSENDABLE`."""
    kept: Kept | None = None

    @property
    def is_in_call(self) -> bool:
        return bool(self.signature)


@dataclass(frozen=True)
class Join:
    """A late joiner has reached its `sync`."""

    signature: bytes
    description: tuple[str, ...] = ()


@dataclass(frozen=True)
class Leave:
    last_call: int
    reason: str = ""
    kept: Kept | None = None


# From the coordinator.


@dataclass(frozen=True)
class Welcome:
    """The worker is heard: as a late joiner of a run, or as one of `present` who await a start."""

    joins_run: str = ""
    present: int = 0


@dataclass(frozen=True)
class Verdict:
    """Ends epoch `closes`, or starts a run when that is 0.

    Calls up to `committed` return. The next raises `failure` if there is one, and else runs
    under `plan`. Without a plan the run has ended, and every later call raises too.
    """

    closes: int
    committed: int
    plan: Plan | None
    failure: Failure | None = None
    reason: str = ""
    """Why the members changed, if they did."""
    secret: bytes = b""
    dead_after_seconds: float = 0.0
    timeout_seconds: float = 0.0
    lost: tuple[int, ...] = ()
    """The members that it goes without."""
    kept: Kept | None = None
    """Call `committed`, for the survivors that lack it."""
    amendment: Amendment | None = None
    """On the wire, it stands in for `plan` to a worker that has the plan of epoch `closes`."""


@dataclass(frozen=True)
class Notice:
    """Freeze `epoch` and report: now, or only on reaching a call later than `after_call`."""

    epoch: int
    after_call: int | None = None
    describe: bool = False


@dataclass(frozen=True)
class Target:
    id: int
    address: str


@dataclass(frozen=True)
class Probe:
    """Ask for each target at its data port, and send a `Probed` for each."""

    asked_at: float
    """On the coordinator's clock, which is the only one that reads it."""
    targets: tuple[Target, ...]
    timeout_seconds: float


@dataclass(frozen=True)
class Measure:
    """Fill the link to `peer`, which is told the same, and send a `Measured`."""

    run_id: str
    secret: bytes
    number: int
    peer: Target
    dials: bool
    dead_after_seconds: float


@dataclass(frozen=True)
class Hint:
    """A joiner is waiting for the next `sync`."""

    epoch: int


@dataclass(frozen=True)
class Stall:
    message: str


@dataclass(frozen=True)
class Drain:
    """An operator gives this worker a preemption notice."""


@dataclass(frozen=True)
class Dismissal:
    """The coordinator's last word to a worker."""

    failure: Failure


# From one worker to another. The coordinator passes these on, and makes `peer` the sender.


@dataclass(frozen=True)
class DialBack:
    """This worker could not dial its link to `peer`, which is to dial it instead."""

    run_id: str
    epoch: int
    channel: int
    peer: int
    protection: Protection
    timeout_seconds: float
    address: str = ""
    """The sender's, which the coordinator fills in."""


@dataclass(frozen=True)
class DialBackFailed:
    run_id: str
    epoch: int
    channel: int
    peer: int
    reason: str


Relayed = DialBack | DialBackFailed
WorkerMessage = Hello | Progress | Awaiting | Probed | Measured | Report | Join | Leave | Relayed
CoordinatorMessage = (
    Welcome | Verdict | Notice | Probe | Measure | Hint | Stall | Drain | Dismissal | Relayed
)
