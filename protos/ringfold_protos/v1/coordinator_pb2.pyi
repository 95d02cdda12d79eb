from ringfold_protos.v1 import plan_pb2 as _plan_pb2
from ringfold_protos.v1 import session_pb2 as _session_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union
from ringfold_protos.v1.plan_pb2 import Plan as Plan
from ringfold_protos.v1.plan_pb2 import Member as Member
from ringfold_protos.v1.plan_pb2 import MeasuredLink as MeasuredLink
from ringfold_protos.v1.plan_pb2 import Ring as Ring
from ringfold_protos.v1.session_pb2 import WorkerMessage as WorkerMessage
from ringfold_protos.v1.session_pb2 import CoordinatorMessage as CoordinatorMessage
from ringfold_protos.v1.session_pb2 import JobSettings as JobSettings
from ringfold_protos.v1.session_pb2 import Parent as Parent
from ringfold_protos.v1.session_pb2 import Hello as Hello
from ringfold_protos.v1.session_pb2 import Progress as Progress
from ringfold_protos.v1.session_pb2 import Training as Training
from ringfold_protos.v1.session_pb2 import Awaiting as Awaiting
from ringfold_protos.v1.session_pb2 import Probed as Probed
from ringfold_protos.v1.session_pb2 import Measured as Measured
from ringfold_protos.v1.session_pb2 import Kept as Kept
from ringfold_protos.v1.session_pb2 import Report as Report
from ringfold_protos.v1.session_pb2 import Join as Join
from ringfold_protos.v1.session_pb2 import Leave as Leave
from ringfold_protos.v1.session_pb2 import Welcome as Welcome
from ringfold_protos.v1.session_pb2 import Failure as Failure
from ringfold_protos.v1.session_pb2 import Verdict as Verdict
from ringfold_protos.v1.session_pb2 import Amendment as Amendment
from ringfold_protos.v1.session_pb2 import RingAmendment as RingAmendment
from ringfold_protos.v1.session_pb2 import Notice as Notice
from ringfold_protos.v1.session_pb2 import Target as Target
from ringfold_protos.v1.session_pb2 import Probe as Probe
from ringfold_protos.v1.session_pb2 import Measure as Measure
from ringfold_protos.v1.session_pb2 import Hint as Hint
from ringfold_protos.v1.session_pb2 import Stall as Stall
from ringfold_protos.v1.session_pb2 import Drain as Drain
from ringfold_protos.v1.session_pb2 import Dismissal as Dismissal
from ringfold_protos.v1.session_pb2 import DialBack as DialBack
from ringfold_protos.v1.session_pb2 import DialBackFailed as DialBackFailed
from ringfold_protos.v1.session_pb2 import Encryption as Encryption
from ringfold_protos.v1.session_pb2 import Answer as Answer
from ringfold_protos.v1.session_pb2 import Cause as Cause
from ringfold_protos.v1.session_pb2 import FailureKind as FailureKind
from ringfold_protos.v1.session_pb2 import Protection as Protection

DESCRIPTOR: _descriptor.FileDescriptor
ENCRYPTION_NONE: _session_pb2.Encryption
ENCRYPTION_BETWEEN_HOSTS: _session_pb2.Encryption
ENCRYPTION_ALL: _session_pb2.Encryption
ANSWER_NONE: _session_pb2.Answer
ANSWER_REFUSED: _session_pb2.Answer
ANSWER_BUSY: _session_pb2.Answer
ANSWER_RUNNING: _session_pb2.Answer
ANSWER_UNTRIED: _session_pb2.Answer
CAUSE_NOTICE: _session_pb2.Cause
CAUSE_LINK: _session_pb2.Cause
CAUSE_MISMATCH: _session_pb2.Cause
CAUSE_TIMEOUT: _session_pb2.Cause
CAUSE_JOIN: _session_pb2.Cause
CAUSE_UNSENDABLE: _session_pb2.Cause
FAILURE_KIND_CLOSED: _session_pb2.FailureKind
FAILURE_KIND_REFUSED: _session_pb2.FailureKind
FAILURE_KIND_MISMATCH: _session_pb2.FailureKind
FAILURE_KIND_MEMBERSHIP: _session_pb2.FailureKind
FAILURE_KIND_WORKER_LOST: _session_pb2.FailureKind
FAILURE_KIND_TIMEOUT: _session_pb2.FailureKind
FAILURE_KIND_EVICTED: _session_pb2.FailureKind
FAILURE_KIND_COORDINATOR_LOST: _session_pb2.FailureKind
FAILURE_KIND_STOPPED: _session_pb2.FailureKind
PROTECTION_NONE: _session_pb2.Protection
PROTECTION_CHECKSUMS: _session_pb2.Protection
PROTECTION_TLS: _session_pb2.Protection

class Introduction(_message.Message):
    __slots__ = ("fingerprint", "nonce", "hint", "proof", "asks_for_no_token")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    ASKS_FOR_NO_TOKEN_FIELD_NUMBER: _ClassVar[int]
    fingerprint: bytes
    nonce: bytes
    hint: bytes
    proof: bytes
    asks_for_no_token: bool
    def __init__(self, fingerprint: _Optional[bytes] = ..., nonce: _Optional[bytes] = ..., hint: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., asks_for_no_token: bool = ...) -> None: ...

class Leadership(_message.Message):
    __slots__ = ("store", "term")
    STORE_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    store: str
    term: int
    def __init__(self, store: _Optional[str] = ..., term: _Optional[int] = ...) -> None: ...

class PlanRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class WorkerRequest(_message.Message):
    __slots__ = ("job", "worker")
    JOB_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    job: str
    worker: str
    def __init__(self, job: _Optional[str] = ..., worker: _Optional[str] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("jobs", "protocol", "ended", "leader", "problem")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    LEADER_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    protocol: int
    ended: _containers.RepeatedCompositeFieldContainer[EndedRun]
    leader: str
    problem: str
    def __init__(self, jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ..., protocol: _Optional[int] = ..., ended: _Optional[_Iterable[_Union[EndedRun, _Mapping]]] = ..., leader: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class EndedRun(_message.Message):
    __slots__ = ("job", "run_id", "lost_ranks", "finishers", "evicted", "min_workers")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    LOST_RANKS_FIELD_NUMBER: _ClassVar[int]
    FINISHERS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    job: str
    run_id: str
    lost_ranks: _containers.RepeatedScalarFieldContainer[int]
    finishers: _containers.RepeatedScalarFieldContainer[str]
    evicted: _containers.RepeatedScalarFieldContainer[str]
    min_workers: int
    def __init__(self, job: _Optional[str] = ..., run_id: _Optional[str] = ..., lost_ranks: _Optional[_Iterable[int]] = ..., finishers: _Optional[_Iterable[str]] = ..., evicted: _Optional[_Iterable[str]] = ..., min_workers: _Optional[int] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("job", "state", "summary", "workers", "run_id", "epoch", "changes", "evictions", "min_workers", "links", "ring_hosts", "straggler", "training", "encryption", "evicted")
    JOB_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    RING_HOSTS_FIELD_NUMBER: _ClassVar[int]
    STRAGGLER_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    job: str
    state: str
    summary: str
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    run_id: str
    epoch: int
    changes: _containers.RepeatedCompositeFieldContainer[Change]
    evictions: int
    min_workers: int
    links: _containers.RepeatedCompositeFieldContainer[_plan_pb2.MeasuredLink]
    ring_hosts: _containers.RepeatedScalarFieldContainer[str]
    straggler: Straggler
    training: _session_pb2.Training
    encryption: str
    evicted: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, job: _Optional[str] = ..., state: _Optional[str] = ..., summary: _Optional[str] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., run_id: _Optional[str] = ..., epoch: _Optional[int] = ..., changes: _Optional[_Iterable[_Union[Change, _Mapping]]] = ..., evictions: _Optional[int] = ..., min_workers: _Optional[int] = ..., links: _Optional[_Iterable[_Union[_plan_pb2.MeasuredLink, _Mapping]]] = ..., ring_hosts: _Optional[_Iterable[str]] = ..., straggler: _Optional[_Union[Straggler, _Mapping]] = ..., training: _Optional[_Union[_session_pb2.Training, _Mapping]] = ..., encryption: _Optional[str] = ..., evicted: _Optional[_Iterable[str]] = ...) -> None: ...

class Straggler(_message.Message):
    __slots__ = ("name", "address", "seconds", "per", "share")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PER_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    seconds: float
    per: str
    share: float
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., seconds: _Optional[float] = ..., per: _Optional[str] = ..., share: _Optional[float] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("name", "state", "rank", "host", "address", "task", "devices", "progress", "site")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: str
    rank: int
    host: str
    address: str
    task: int
    devices: _containers.RepeatedScalarFieldContainer[int]
    progress: _session_pb2.Progress
    site: int
    def __init__(self, name: _Optional[str] = ..., state: _Optional[str] = ..., rank: _Optional[int] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., task: _Optional[int] = ..., devices: _Optional[_Iterable[int]] = ..., progress: _Optional[_Union[_session_pb2.Progress, _Mapping]] = ..., site: _Optional[int] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("epoch", "reason")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    reason: str
    def __init__(self, epoch: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...

class History(_message.Message):
    __slots__ = ("runs",)
    RUNS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[RunHistory]
    def __init__(self, runs: _Optional[_Iterable[_Union[RunHistory, _Mapping]]] = ...) -> None: ...

class RunHistory(_message.Message):
    __slots__ = ("job", "run_id", "outcome", "reason", "started_at", "ended_at", "changes", "earlier_changes", "encryption")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    STARTED_AT_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    EARLIER_CHANGES_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_FIELD_NUMBER: _ClassVar[int]
    job: str
    run_id: str
    outcome: str
    reason: str
    started_at: float
    ended_at: float
    changes: _containers.RepeatedCompositeFieldContainer[MemberChange]
    earlier_changes: int
    encryption: str
    def __init__(self, job: _Optional[str] = ..., run_id: _Optional[str] = ..., outcome: _Optional[str] = ..., reason: _Optional[str] = ..., started_at: _Optional[float] = ..., ended_at: _Optional[float] = ..., changes: _Optional[_Iterable[_Union[MemberChange, _Mapping]]] = ..., earlier_changes: _Optional[int] = ..., encryption: _Optional[str] = ...) -> None: ...

class MemberChange(_message.Message):
    __slots__ = ("epoch", "reason", "workers", "time")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    reason: str
    workers: int
    time: float
    def __init__(self, epoch: _Optional[int] = ..., reason: _Optional[str] = ..., workers: _Optional[int] = ..., time: _Optional[float] = ...) -> None: ...
