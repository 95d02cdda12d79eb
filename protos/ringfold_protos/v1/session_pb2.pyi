from ringfold_protos.v1 import plan_pb2 as _plan_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Encryption(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENCRYPTION_NONE: _ClassVar[Encryption]
    ENCRYPTION_BETWEEN_HOSTS: _ClassVar[Encryption]
    ENCRYPTION_ALL: _ClassVar[Encryption]

class Answer(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ANSWER_NONE: _ClassVar[Answer]
    ANSWER_REFUSED: _ClassVar[Answer]
    ANSWER_BUSY: _ClassVar[Answer]
    ANSWER_RUNNING: _ClassVar[Answer]
    ANSWER_UNTRIED: _ClassVar[Answer]

class Cause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CAUSE_NOTICE: _ClassVar[Cause]
    CAUSE_LINK: _ClassVar[Cause]
    CAUSE_MISMATCH: _ClassVar[Cause]
    CAUSE_TIMEOUT: _ClassVar[Cause]
    CAUSE_JOIN: _ClassVar[Cause]
    CAUSE_UNSENDABLE: _ClassVar[Cause]

class FailureKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FAILURE_KIND_CLOSED: _ClassVar[FailureKind]
    FAILURE_KIND_REFUSED: _ClassVar[FailureKind]
    FAILURE_KIND_MISMATCH: _ClassVar[FailureKind]
    FAILURE_KIND_MEMBERSHIP: _ClassVar[FailureKind]
    FAILURE_KIND_WORKER_LOST: _ClassVar[FailureKind]
    FAILURE_KIND_TIMEOUT: _ClassVar[FailureKind]
    FAILURE_KIND_EVICTED: _ClassVar[FailureKind]
    FAILURE_KIND_COORDINATOR_LOST: _ClassVar[FailureKind]
    FAILURE_KIND_STOPPED: _ClassVar[FailureKind]

class Protection(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROTECTION_NONE: _ClassVar[Protection]
    PROTECTION_CHECKSUMS: _ClassVar[Protection]
    PROTECTION_TLS: _ClassVar[Protection]
ENCRYPTION_NONE: Encryption
ENCRYPTION_BETWEEN_HOSTS: Encryption
ENCRYPTION_ALL: Encryption
ANSWER_NONE: Answer
ANSWER_REFUSED: Answer
ANSWER_BUSY: Answer
ANSWER_RUNNING: Answer
ANSWER_UNTRIED: Answer
CAUSE_NOTICE: Cause
CAUSE_LINK: Cause
CAUSE_MISMATCH: Cause
CAUSE_TIMEOUT: Cause
CAUSE_JOIN: Cause
CAUSE_UNSENDABLE: Cause
FAILURE_KIND_CLOSED: FailureKind
FAILURE_KIND_REFUSED: FailureKind
FAILURE_KIND_MISMATCH: FailureKind
FAILURE_KIND_MEMBERSHIP: FailureKind
FAILURE_KIND_WORKER_LOST: FailureKind
FAILURE_KIND_TIMEOUT: FailureKind
FAILURE_KIND_EVICTED: FailureKind
FAILURE_KIND_COORDINATOR_LOST: FailureKind
FAILURE_KIND_STOPPED: FailureKind
PROTECTION_NONE: Protection
PROTECTION_CHECKSUMS: Protection
PROTECTION_TLS: Protection

class WorkerMessage(_message.Message):
    __slots__ = ("hello", "progress", "report", "join", "leave", "awaiting", "probed", "measured", "dial_back", "dial_back_failed")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    JOIN_FIELD_NUMBER: _ClassVar[int]
    LEAVE_FIELD_NUMBER: _ClassVar[int]
    AWAITING_FIELD_NUMBER: _ClassVar[int]
    PROBED_FIELD_NUMBER: _ClassVar[int]
    MEASURED_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FAILED_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    progress: Progress
    report: Report
    join: Join
    leave: Leave
    awaiting: Awaiting
    probed: Probed
    measured: Measured
    dial_back: DialBack
    dial_back_failed: DialBackFailed
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., join: _Optional[_Union[Join, _Mapping]] = ..., leave: _Optional[_Union[Leave, _Mapping]] = ..., awaiting: _Optional[_Union[Awaiting, _Mapping]] = ..., probed: _Optional[_Union[Probed, _Mapping]] = ..., measured: _Optional[_Union[Measured, _Mapping]] = ..., dial_back: _Optional[_Union[DialBack, _Mapping]] = ..., dial_back_failed: _Optional[_Union[DialBackFailed, _Mapping]] = ...) -> None: ...

class CoordinatorMessage(_message.Message):
    __slots__ = ("welcome", "verdict", "notice", "probe", "hint", "stall", "dismissal", "measure", "dial_back", "dial_back_failed", "drain", "deflated")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    HINT_FIELD_NUMBER: _ClassVar[int]
    STALL_FIELD_NUMBER: _ClassVar[int]
    DISMISSAL_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FIELD_NUMBER: _ClassVar[int]
    DIAL_BACK_FAILED_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    DEFLATED_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    verdict: Verdict
    notice: Notice
    probe: Probe
    hint: Hint
    stall: Stall
    dismissal: Dismissal
    measure: Measure
    dial_back: DialBack
    dial_back_failed: DialBackFailed
    drain: Drain
    deflated: bytes
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., notice: _Optional[_Union[Notice, _Mapping]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., hint: _Optional[_Union[Hint, _Mapping]] = ..., stall: _Optional[_Union[Stall, _Mapping]] = ..., dismissal: _Optional[_Union[Dismissal, _Mapping]] = ..., measure: _Optional[_Union[Measure, _Mapping]] = ..., dial_back: _Optional[_Union[DialBack, _Mapping]] = ..., dial_back_failed: _Optional[_Union[DialBackFailed, _Mapping]] = ..., drain: _Optional[_Union[Drain, _Mapping]] = ..., deflated: _Optional[bytes] = ...) -> None: ...

class JobSettings(_message.Message):
    __slots__ = ("workers", "min_workers", "raise_on_loss", "topology", "subchunks", "device_order", "replica_size", "measure", "encryption")
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    RAISE_ON_LOSS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    SUBCHUNKS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ORDER_FIELD_NUMBER: _ClassVar[int]
    REPLICA_SIZE_FIELD_NUMBER: _ClassVar[int]
    MEASURE_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_FIELD_NUMBER: _ClassVar[int]
    workers: int
    min_workers: int
    raise_on_loss: bool
    topology: bytes
    subchunks: int
    device_order: _containers.RepeatedScalarFieldContainer[int]
    replica_size: int
    measure: bool
    encryption: Encryption
    def __init__(self, workers: _Optional[int] = ..., min_workers: _Optional[int] = ..., raise_on_loss: bool = ..., topology: _Optional[bytes] = ..., subchunks: _Optional[int] = ..., device_order: _Optional[_Iterable[int]] = ..., replica_size: _Optional[int] = ..., measure: bool = ..., encryption: _Optional[_Union[Encryption, str]] = ...) -> None: ...

class Parent(_message.Message):
    __slots__ = ("run_id", "siblings", "root_job")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SIBLINGS_FIELD_NUMBER: _ClassVar[int]
    ROOT_JOB_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    siblings: _containers.RepeatedScalarFieldContainer[int]
    root_job: str
    def __init__(self, run_id: _Optional[str] = ..., siblings: _Optional[_Iterable[int]] = ..., root_job: _Optional[str] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "job", "id", "name", "host", "address", "shares_memory", "settings", "timeout_seconds", "rank", "task", "devices", "parent", "run_id", "epoch", "launch", "replica", "index", "token_digest")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SHARES_MEMORY_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_DIGEST_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    job: str
    id: int
    name: str
    host: str
    address: str
    shares_memory: bool
    settings: JobSettings
    timeout_seconds: float
    rank: int
    task: int
    devices: _containers.RepeatedScalarFieldContainer[int]
    parent: Parent
    run_id: str
    epoch: int
    launch: str
    replica: str
    index: int
    token_digest: bytes
    def __init__(self, protocol: _Optional[int] = ..., job: _Optional[str] = ..., id: _Optional[int] = ..., name: _Optional[str] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., shares_memory: bool = ..., settings: _Optional[_Union[JobSettings, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., rank: _Optional[int] = ..., task: _Optional[int] = ..., devices: _Optional[_Iterable[int]] = ..., parent: _Optional[_Union[Parent, _Mapping]] = ..., run_id: _Optional[str] = ..., epoch: _Optional[int] = ..., launch: _Optional[str] = ..., replica: _Optional[str] = ..., index: _Optional[int] = ..., token_digest: _Optional[bytes] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("entered", "label", "in_call", "call_seconds", "stalled_seconds", "calls", "bytes_sent", "waited_seconds", "steps", "training")
    ENTERED_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    IN_CALL_FIELD_NUMBER: _ClassVar[int]
    CALL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    WAITED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    entered: int
    label: str
    in_call: bool
    call_seconds: float
    stalled_seconds: float
    calls: int
    bytes_sent: int
    waited_seconds: float
    steps: int
    training: Training
    def __init__(self, entered: _Optional[int] = ..., label: _Optional[str] = ..., in_call: bool = ..., call_seconds: _Optional[float] = ..., stalled_seconds: _Optional[float] = ..., calls: _Optional[int] = ..., bytes_sent: _Optional[int] = ..., waited_seconds: _Optional[float] = ..., steps: _Optional[int] = ..., training: _Optional[_Union[Training, _Mapping]] = ...) -> None: ...

class Training(_message.Message):
    __slots__ = ("step", "has_checkpoints", "are_saves_failing", "checkpoint_step", "checkpoint_age_seconds", "merge_waiting_share")
    STEP_FIELD_NUMBER: _ClassVar[int]
    HAS_CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    ARE_SAVES_FAILING_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEP_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MERGE_WAITING_SHARE_FIELD_NUMBER: _ClassVar[int]
    step: int
    has_checkpoints: bool
    are_saves_failing: bool
    checkpoint_step: int
    checkpoint_age_seconds: float
    merge_waiting_share: float
    def __init__(self, step: _Optional[int] = ..., has_checkpoints: bool = ..., are_saves_failing: bool = ..., checkpoint_step: _Optional[int] = ..., checkpoint_age_seconds: _Optional[float] = ..., merge_waiting_share: _Optional[float] = ...) -> None: ...

class Awaiting(_message.Message):
    __slots__ = ("peers",)
    PEERS_FIELD_NUMBER: _ClassVar[int]
    peers: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, peers: _Optional[_Iterable[int]] = ...) -> None: ...

class Probed(_message.Message):
    __slots__ = ("asked_at", "target", "answer", "round_trip_seconds")
    ASKED_AT_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    asked_at: float
    target: int
    answer: Answer
    round_trip_seconds: float
    def __init__(self, asked_at: _Optional[float] = ..., target: _Optional[int] = ..., answer: _Optional[_Union[Answer, str]] = ..., round_trip_seconds: _Optional[float] = ...) -> None: ...

class Measured(_message.Message):
    __slots__ = ("number", "bytes_per_second", "round_trip_seconds", "is_unreachable")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    number: int
    bytes_per_second: float
    round_trip_seconds: float
    is_unreachable: bool
    def __init__(self, number: _Optional[int] = ..., bytes_per_second: _Optional[float] = ..., round_trip_seconds: _Optional[float] = ..., is_unreachable: bool = ...) -> None: ...

class Kept(_message.Message):
    __slots__ = ("call", "sealed")
    CALL_FIELD_NUMBER: _ClassVar[int]
    SEALED_FIELD_NUMBER: _ClassVar[int]
    call: int
    sealed: bytes
    def __init__(self, call: _Optional[int] = ..., sealed: _Optional[bytes] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("epoch", "cause", "held", "entered", "signature", "description", "in_sync", "unreachable", "away_seconds", "problem", "kept")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    ENTERED_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    IN_SYNC_FIELD_NUMBER: _ClassVar[int]
    UNREACHABLE_FIELD_NUMBER: _ClassVar[int]
    AWAY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    cause: Cause
    held: int
    entered: int
    signature: bytes
    description: _containers.RepeatedScalarFieldContainer[str]
    in_sync: bool
    unreachable: _containers.RepeatedScalarFieldContainer[int]
    away_seconds: float
    problem: str
    kept: Kept
    def __init__(self, epoch: _Optional[int] = ..., cause: _Optional[_Union[Cause, str]] = ..., held: _Optional[int] = ..., entered: _Optional[int] = ..., signature: _Optional[bytes] = ..., description: _Optional[_Iterable[str]] = ..., in_sync: bool = ..., unreachable: _Optional[_Iterable[int]] = ..., away_seconds: _Optional[float] = ..., problem: _Optional[str] = ..., kept: _Optional[_Union[Kept, _Mapping]] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("signature", "description")
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    signature: bytes
    description: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, signature: _Optional[bytes] = ..., description: _Optional[_Iterable[str]] = ...) -> None: ...

class Leave(_message.Message):
    __slots__ = ("last_call", "reason", "kept")
    LAST_CALL_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    last_call: int
    reason: str
    kept: Kept
    def __init__(self, last_call: _Optional[int] = ..., reason: _Optional[str] = ..., kept: _Optional[_Union[Kept, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("joins_run", "present")
    JOINS_RUN_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    joins_run: str
    present: int
    def __init__(self, joins_run: _Optional[str] = ..., present: _Optional[int] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("kind", "message")
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    kind: FailureKind
    message: str
    def __init__(self, kind: _Optional[_Union[FailureKind, str]] = ..., message: _Optional[str] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("closes", "committed", "failure", "plan", "reason", "secret", "dead_after_seconds", "timeout_seconds", "lost", "kept", "amendment")
    CLOSES_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    DEAD_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LOST_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    AMENDMENT_FIELD_NUMBER: _ClassVar[int]
    closes: int
    committed: int
    failure: Failure
    plan: _plan_pb2.Plan
    reason: str
    secret: bytes
    dead_after_seconds: float
    timeout_seconds: float
    lost: _containers.RepeatedScalarFieldContainer[int]
    kept: Kept
    amendment: Amendment
    def __init__(self, closes: _Optional[int] = ..., committed: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., plan: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., reason: _Optional[str] = ..., secret: _Optional[bytes] = ..., dead_after_seconds: _Optional[float] = ..., timeout_seconds: _Optional[float] = ..., lost: _Optional[_Iterable[int]] = ..., kept: _Optional[_Union[Kept, _Mapping]] = ..., amendment: _Optional[_Union[Amendment, _Mapping]] = ...) -> None: ...

class Amendment(_message.Message):
    __slots__ = ("rest", "dropped", "rings")
    REST_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    RINGS_FIELD_NUMBER: _ClassVar[int]
    rest: _plan_pb2.Plan
    dropped: _containers.RepeatedScalarFieldContainer[int]
    rings: _containers.RepeatedCompositeFieldContainer[RingAmendment]
    def __init__(self, rest: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., dropped: _Optional[_Iterable[int]] = ..., rings: _Optional[_Iterable[_Union[RingAmendment, _Mapping]]] = ...) -> None: ...

class RingAmendment(_message.Message):
    __slots__ = ("size", "last", "devices", "preds")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    PREDS_FIELD_NUMBER: _ClassVar[int]
    size: int
    last: int
    devices: _containers.RepeatedScalarFieldContainer[int]
    preds: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, size: _Optional[int] = ..., last: _Optional[int] = ..., devices: _Optional[_Iterable[int]] = ..., preds: _Optional[_Iterable[int]] = ...) -> None: ...

class Notice(_message.Message):
    __slots__ = ("epoch", "after_call", "describe")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    AFTER_CALL_FIELD_NUMBER: _ClassVar[int]
    DESCRIBE_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    after_call: int
    describe: bool
    def __init__(self, epoch: _Optional[int] = ..., after_call: _Optional[int] = ..., describe: bool = ...) -> None: ...

class Target(_message.Message):
    __slots__ = ("id", "address")
    ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    id: int
    address: str
    def __init__(self, id: _Optional[int] = ..., address: _Optional[str] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("asked_at", "targets", "timeout_seconds")
    ASKED_AT_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    asked_at: float
    targets: _containers.RepeatedCompositeFieldContainer[Target]
    timeout_seconds: float
    def __init__(self, asked_at: _Optional[float] = ..., targets: _Optional[_Iterable[_Union[Target, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ...) -> None: ...

class Measure(_message.Message):
    __slots__ = ("run_id", "secret", "number", "peer", "dials", "dead_after_seconds")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    DIALS_FIELD_NUMBER: _ClassVar[int]
    DEAD_AFTER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    secret: bytes
    number: int
    peer: Target
    dials: bool
    dead_after_seconds: float
    def __init__(self, run_id: _Optional[str] = ..., secret: _Optional[bytes] = ..., number: _Optional[int] = ..., peer: _Optional[_Union[Target, _Mapping]] = ..., dials: bool = ..., dead_after_seconds: _Optional[float] = ...) -> None: ...

class Hint(_message.Message):
    __slots__ = ("epoch",)
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    def __init__(self, epoch: _Optional[int] = ...) -> None: ...

class Stall(_message.Message):
    __slots__ = ("message",)
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    message: str
    def __init__(self, message: _Optional[str] = ...) -> None: ...

class Drain(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Dismissal(_message.Message):
    __slots__ = ("failure",)
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    failure: Failure
    def __init__(self, failure: _Optional[_Union[Failure, _Mapping]] = ...) -> None: ...

class DialBack(_message.Message):
    __slots__ = ("run_id", "epoch", "channel", "peer", "protection", "timeout_seconds", "address")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    PROTECTION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    epoch: int
    channel: int
    peer: int
    protection: Protection
    timeout_seconds: float
    address: str
    def __init__(self, run_id: _Optional[str] = ..., epoch: _Optional[int] = ..., channel: _Optional[int] = ..., peer: _Optional[int] = ..., protection: _Optional[_Union[Protection, str]] = ..., timeout_seconds: _Optional[float] = ..., address: _Optional[str] = ...) -> None: ...

class DialBackFailed(_message.Message):
    __slots__ = ("run_id", "epoch", "channel", "peer", "reason")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    CHANNEL_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    epoch: int
    channel: int
    peer: int
    reason: str
    def __init__(self, run_id: _Optional[str] = ..., epoch: _Optional[int] = ..., channel: _Optional[int] = ..., peer: _Optional[int] = ..., reason: _Optional[str] = ...) -> None: ...
