from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Plan(_message.Message):
    __slots__ = ("epoch", "topology", "members", "rings", "job", "run_id", "membership", "sites", "round_trip_seconds", "bytes_per_second")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    RINGS_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    MEMBERSHIP_FIELD_NUMBER: _ClassVar[int]
    SITES_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    topology: bytes
    members: _containers.RepeatedCompositeFieldContainer[Member]
    rings: _containers.RepeatedCompositeFieldContainer[Ring]
    job: str
    run_id: str
    membership: int
    sites: _containers.RepeatedScalarFieldContainer[int]
    round_trip_seconds: float
    bytes_per_second: float
    def __init__(self, epoch: _Optional[int] = ..., topology: _Optional[bytes] = ..., members: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., rings: _Optional[_Iterable[_Union[Ring, _Mapping]]] = ..., job: _Optional[str] = ..., run_id: _Optional[str] = ..., membership: _Optional[int] = ..., sites: _Optional[_Iterable[int]] = ..., round_trip_seconds: _Optional[float] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("id", "name", "host", "address", "task", "devices", "shares_memory", "joined_at", "replica", "index")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SHARES_MEMORY_FIELD_NUMBER: _ClassVar[int]
    JOINED_AT_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    id: int
    name: str
    host: str
    address: str
    task: int
    devices: _containers.RepeatedScalarFieldContainer[int]
    shares_memory: bool
    joined_at: int
    replica: str
    index: int
    def __init__(self, id: _Optional[int] = ..., name: _Optional[str] = ..., host: _Optional[str] = ..., address: _Optional[str] = ..., task: _Optional[int] = ..., devices: _Optional[_Iterable[int]] = ..., shares_memory: bool = ..., joined_at: _Optional[int] = ..., replica: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class MeasuredLink(_message.Message):
    __slots__ = ("source", "target", "bytes_per_second", "round_trip_seconds")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ROUND_TRIP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    source: str
    target: str
    bytes_per_second: float
    round_trip_seconds: float
    def __init__(self, source: _Optional[str] = ..., target: _Optional[str] = ..., bytes_per_second: _Optional[float] = ..., round_trip_seconds: _Optional[float] = ...) -> None: ...

class Ring(_message.Message):
    __slots__ = ("pred", "rank")
    PRED_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    pred: _containers.RepeatedScalarFieldContainer[int]
    rank: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pred: _Optional[_Iterable[int]] = ..., rank: _Optional[_Iterable[int]] = ...) -> None: ...
