from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TopologyProto(_message.Message):
    __slots__ = ("mesh_shape", "num_tasks", "num_tpu_devices_per_task", "device_coordinates", "tpu_hardware_feature")
    MESH_SHAPE_FIELD_NUMBER: _ClassVar[int]
    NUM_TASKS_FIELD_NUMBER: _ClassVar[int]
    NUM_TPU_DEVICES_PER_TASK_FIELD_NUMBER: _ClassVar[int]
    DEVICE_COORDINATES_FIELD_NUMBER: _ClassVar[int]
    TPU_HARDWARE_FEATURE_FIELD_NUMBER: _ClassVar[int]
    mesh_shape: _containers.RepeatedScalarFieldContainer[int]
    num_tasks: int
    num_tpu_devices_per_task: int
    device_coordinates: _containers.RepeatedScalarFieldContainer[int]
    tpu_hardware_feature: TPUHardwareFeature
    def __init__(self, mesh_shape: _Optional[_Iterable[int]] = ..., num_tasks: _Optional[int] = ..., num_tpu_devices_per_task: _Optional[int] = ..., device_coordinates: _Optional[_Iterable[int]] = ..., tpu_hardware_feature: _Optional[_Union[TPUHardwareFeature, _Mapping]] = ...) -> None: ...

class TPUHardwareFeature(_message.Message):
    __slots__ = ("embedding_feature", "num_embedding_devices_per_chip")
    class EmbeddingFeature(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        UNSUPPORTED: _ClassVar[TPUHardwareFeature.EmbeddingFeature]
        V1: _ClassVar[TPUHardwareFeature.EmbeddingFeature]
        V2: _ClassVar[TPUHardwareFeature.EmbeddingFeature]
    UNSUPPORTED: TPUHardwareFeature.EmbeddingFeature
    V1: TPUHardwareFeature.EmbeddingFeature
    V2: TPUHardwareFeature.EmbeddingFeature
    EMBEDDING_FEATURE_FIELD_NUMBER: _ClassVar[int]
    NUM_EMBEDDING_DEVICES_PER_CHIP_FIELD_NUMBER: _ClassVar[int]
    embedding_feature: TPUHardwareFeature.EmbeddingFeature
    num_embedding_devices_per_chip: int
    def __init__(self, embedding_feature: _Optional[_Union[TPUHardwareFeature.EmbeddingFeature, str]] = ..., num_embedding_devices_per_chip: _Optional[int] = ...) -> None: ...
