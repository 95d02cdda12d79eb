from ringfold_protos.v1 import coordinator_pb2 as _coordinator_pb2
from ringfold_protos.v1 import plan_pb2 as _plan_pb2
from ringfold_protos.v1 import session_pb2 as _session_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RunRecord(_message.Message):
    __slots__ = ("settings", "plan", "verdict", "timeout_seconds", "is_subgroup", "owns_name", "leavers", "evicted", "changes", "evictions", "accepting", "launch", "is_over", "links", "split_from", "drained", "stopped_by", "token_digests", "was_deserted", "kept")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    IS_SUBGROUP_FIELD_NUMBER: _ClassVar[int]
    OWNS_NAME_FIELD_NUMBER: _ClassVar[int]
    LEAVERS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTING_FIELD_NUMBER: _ClassVar[int]
    LAUNCH_FIELD_NUMBER: _ClassVar[int]
    IS_OVER_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FROM_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    STOPPED_BY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    WAS_DESERTED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    settings: _session_pb2.JobSettings
    plan: _plan_pb2.Plan
    verdict: _session_pb2.Verdict
    timeout_seconds: float
    is_subgroup: bool
    owns_name: bool
    leavers: _containers.RepeatedCompositeFieldContainer[Departure]
    evicted: _containers.RepeatedCompositeFieldContainer[Departure]
    changes: _containers.RepeatedCompositeFieldContainer[_coordinator_pb2.Change]
    evictions: int
    accepting: _containers.RepeatedScalarFieldContainer[int]
    launch: str
    is_over: bool
    links: _containers.RepeatedCompositeFieldContainer[_plan_pb2.MeasuredLink]
    split_from: str
    drained: _containers.RepeatedCompositeFieldContainer[Departure]
    stopped_by: str
    token_digests: _containers.RepeatedScalarFieldContainer[bytes]
    was_deserted: bool
    kept: _session_pb2.Kept
    def __init__(self, settings: _Optional[_Union[_session_pb2.JobSettings, _Mapping]] = ..., plan: _Optional[_Union[_plan_pb2.Plan, _Mapping]] = ..., verdict: _Optional[_Union[_session_pb2.Verdict, _Mapping]] = ..., timeout_seconds: _Optional[float] = ..., is_subgroup: bool = ..., owns_name: bool = ..., leavers: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., evicted: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., changes: _Optional[_Iterable[_Union[_coordinator_pb2.Change, _Mapping]]] = ..., evictions: _Optional[int] = ..., accepting: _Optional[_Iterable[int]] = ..., launch: _Optional[str] = ..., is_over: bool = ..., links: _Optional[_Iterable[_Union[_plan_pb2.MeasuredLink, _Mapping]]] = ..., split_from: _Optional[str] = ..., drained: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., stopped_by: _Optional[str] = ..., token_digests: _Optional[_Iterable[bytes]] = ..., was_deserted: bool = ..., kept: _Optional[_Union[_session_pb2.Kept, _Mapping]] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("id", "name", "reason", "last_call", "is_orderly")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    LAST_CALL_FIELD_NUMBER: _ClassVar[int]
    IS_ORDERLY_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    reason: str
    last_call: int
    is_orderly: bool
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., reason: _Optional[str] = ..., last_call: _Optional[int] = ..., is_orderly: bool = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("snapshot", "batch")
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    snapshot: bytes
    batch: Batch
    def __init__(self, snapshot: _Optional[bytes] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("time", "rows", "notes")
    TIME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    time: float
    rows: _containers.RepeatedCompositeFieldContainer[Row]
    notes: _containers.RepeatedCompositeFieldContainer[Note]
    def __init__(self, time: _Optional[float] = ..., rows: _Optional[_Iterable[_Union[Row, _Mapping]]] = ..., notes: _Optional[_Iterable[_Union[Note, _Mapping]]] = ...) -> None: ...

class Row(_message.Message):
    __slots__ = ("run_id", "record")
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    record: bytes
    def __init__(self, run_id: _Optional[str] = ..., record: _Optional[bytes] = ...) -> None: ...

class Note(_message.Message):
    __slots__ = ("change", "outcome")
    CHANGE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    change: NoteChange
    outcome: NoteOutcome
    def __init__(self, change: _Optional[_Union[NoteChange, _Mapping]] = ..., outcome: _Optional[_Union[NoteOutcome, _Mapping]] = ...) -> None: ...

class NoteChange(_message.Message):
    __slots__ = ("job", "run_id", "epoch", "workers", "reason", "encryption")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    ENCRYPTION_FIELD_NUMBER: _ClassVar[int]
    job: str
    run_id: str
    epoch: int
    workers: int
    reason: str
    encryption: str
    def __init__(self, job: _Optional[str] = ..., run_id: _Optional[str] = ..., epoch: _Optional[int] = ..., workers: _Optional[int] = ..., reason: _Optional[str] = ..., encryption: _Optional[str] = ...) -> None: ...

class NoteOutcome(_message.Message):
    __slots__ = ("job", "run_id", "outcome", "reason")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    job: str
    run_id: str
    outcome: str
    reason: str
    def __init__(self, job: _Optional[str] = ..., run_id: _Optional[str] = ..., outcome: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...
