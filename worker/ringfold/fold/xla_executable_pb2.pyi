from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Executable(_message.Message):
    __slots__ = ("compilation",)
    COMPILATION_FIELD_NUMBER: _ClassVar[int]
    compilation: Compilation
    def __init__(self, compilation: _Optional[_Union[Compilation, _Mapping]] = ...) -> None: ...

class Compilation(_message.Message):
    __slots__ = ("module", "assignment", "sequence", "objects")
    MODULE_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    module: ModuleWithConfig
    assignment: BufferAssignment
    sequence: ThunkSequence
    objects: _containers.RepeatedCompositeFieldContainer[ObjectFile]
    def __init__(self, module: _Optional[_Union[ModuleWithConfig, _Mapping]] = ..., assignment: _Optional[_Union[BufferAssignment, _Mapping]] = ..., sequence: _Optional[_Union[ThunkSequence, _Mapping]] = ..., objects: _Optional[_Iterable[_Union[ObjectFile, _Mapping]]] = ...) -> None: ...

class ObjectFile(_message.Message):
    __slots__ = ("contents",)
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    contents: bytes
    def __init__(self, contents: _Optional[bytes] = ...) -> None: ...

class ThunkSequence(_message.Message):
    __slots__ = ("thunks",)
    THUNKS_FIELD_NUMBER: _ClassVar[int]
    thunks: _containers.RepeatedCompositeFieldContainer[Thunk]
    def __init__(self, thunks: _Optional[_Iterable[_Union[Thunk, _Mapping]]] = ...) -> None: ...

class Thunk(_message.Message):
    __slots__ = ("kind", "kernel")
    KIND_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    kind: str
    kernel: KernelThunk
    def __init__(self, kind: _Optional[str] = ..., kernel: _Optional[_Union[KernelThunk, _Mapping]] = ...) -> None: ...

class KernelThunk(_message.Message):
    __slots__ = ("symbol", "workgroups", "arguments", "results")
    SYMBOL_FIELD_NUMBER: _ClassVar[int]
    WORKGROUPS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    symbol: str
    workgroups: Grid
    arguments: _containers.RepeatedCompositeFieldContainer[ShapedSlice]
    results: _containers.RepeatedCompositeFieldContainer[ShapedSlice]
    def __init__(self, symbol: _Optional[str] = ..., workgroups: _Optional[_Union[Grid, _Mapping]] = ..., arguments: _Optional[_Iterable[_Union[ShapedSlice, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[ShapedSlice, _Mapping]]] = ...) -> None: ...

class Grid(_message.Message):
    __slots__ = ("x", "y", "z")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    Z_FIELD_NUMBER: _ClassVar[int]
    x: int
    y: int
    z: int
    def __init__(self, x: _Optional[int] = ..., y: _Optional[int] = ..., z: _Optional[int] = ...) -> None: ...

class ShapedSlice(_message.Message):
    __slots__ = ("slice",)
    SLICE_FIELD_NUMBER: _ClassVar[int]
    slice: Slice
    def __init__(self, slice: _Optional[_Union[Slice, _Mapping]] = ...) -> None: ...

class Slice(_message.Message):
    __slots__ = ("offset", "bytes", "allocation")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    offset: int
    bytes: int
    allocation: int
    def __init__(self, offset: _Optional[int] = ..., bytes: _Optional[int] = ..., allocation: _Optional[int] = ...) -> None: ...

class BufferAssignment(_message.Message):
    __slots__ = ("buffers", "allocations")
    BUFFERS_FIELD_NUMBER: _ClassVar[int]
    ALLOCATIONS_FIELD_NUMBER: _ClassVar[int]
    buffers: _containers.RepeatedCompositeFieldContainer[LogicalBuffer]
    allocations: _containers.RepeatedCompositeFieldContainer[Allocation]
    def __init__(self, buffers: _Optional[_Iterable[_Union[LogicalBuffer, _Mapping]]] = ..., allocations: _Optional[_Iterable[_Union[Allocation, _Mapping]]] = ...) -> None: ...

class LogicalBuffer(_message.Message):
    __slots__ = ("id", "defined_at")
    ID_FIELD_NUMBER: _ClassVar[int]
    DEFINED_AT_FIELD_NUMBER: _ClassVar[int]
    id: int
    defined_at: Location
    def __init__(self, id: _Optional[int] = ..., defined_at: _Optional[_Union[Location, _Mapping]] = ...) -> None: ...

class Location(_message.Message):
    __slots__ = ("instruction",)
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    instruction: int
    def __init__(self, instruction: _Optional[int] = ...) -> None: ...

class Allocation(_message.Message):
    __slots__ = ("index", "bytes", "is_parameter", "parameter_number", "assigned", "is_constant")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_PARAMETER_FIELD_NUMBER: _ClassVar[int]
    PARAMETER_NUMBER_FIELD_NUMBER: _ClassVar[int]
    ASSIGNED_FIELD_NUMBER: _ClassVar[int]
    IS_CONSTANT_FIELD_NUMBER: _ClassVar[int]
    index: int
    bytes: int
    is_parameter: bool
    parameter_number: int
    assigned: _containers.RepeatedCompositeFieldContainer[Assigned]
    is_constant: bool
    def __init__(self, index: _Optional[int] = ..., bytes: _Optional[int] = ..., is_parameter: bool = ..., parameter_number: _Optional[int] = ..., assigned: _Optional[_Iterable[_Union[Assigned, _Mapping]]] = ..., is_constant: bool = ...) -> None: ...

class Assigned(_message.Message):
    __slots__ = ("buffer",)
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    buffer: int
    def __init__(self, buffer: _Optional[int] = ...) -> None: ...

class ModuleWithConfig(_message.Message):
    __slots__ = ("module",)
    MODULE_FIELD_NUMBER: _ClassVar[int]
    module: Module
    def __init__(self, module: _Optional[_Union[Module, _Mapping]] = ...) -> None: ...

class Module(_message.Message):
    __slots__ = ("computations",)
    COMPUTATIONS_FIELD_NUMBER: _ClassVar[int]
    computations: _containers.RepeatedCompositeFieldContainer[Computation]
    def __init__(self, computations: _Optional[_Iterable[_Union[Computation, _Mapping]]] = ...) -> None: ...

class Computation(_message.Message):
    __slots__ = ("instructions",)
    INSTRUCTIONS_FIELD_NUMBER: _ClassVar[int]
    instructions: _containers.RepeatedCompositeFieldContainer[Instruction]
    def __init__(self, instructions: _Optional[_Iterable[_Union[Instruction, _Mapping]]] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("literal", "id")
    LITERAL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    literal: Literal
    id: int
    def __init__(self, literal: _Optional[_Union[Literal, _Mapping]] = ..., id: _Optional[int] = ...) -> None: ...

class Literal(_message.Message):
    __slots__ = ("bool", "uint8", "int32", "int64", "uint32", "uint64", "float32", "float64", "int8", "uint16", "int16")
    BOOL_FIELD_NUMBER: _ClassVar[int]
    UINT8_FIELD_NUMBER: _ClassVar[int]
    INT32_FIELD_NUMBER: _ClassVar[int]
    INT64_FIELD_NUMBER: _ClassVar[int]
    UINT32_FIELD_NUMBER: _ClassVar[int]
    UINT64_FIELD_NUMBER: _ClassVar[int]
    FLOAT32_FIELD_NUMBER: _ClassVar[int]
    FLOAT64_FIELD_NUMBER: _ClassVar[int]
    INT8_FIELD_NUMBER: _ClassVar[int]
    UINT16_FIELD_NUMBER: _ClassVar[int]
    INT16_FIELD_NUMBER: _ClassVar[int]
    bool: _containers.RepeatedScalarFieldContainer[bool]
    uint8: bytes
    int32: _containers.RepeatedScalarFieldContainer[int]
    int64: _containers.RepeatedScalarFieldContainer[int]
    uint32: _containers.RepeatedScalarFieldContainer[int]
    uint64: _containers.RepeatedScalarFieldContainer[int]
    float32: _containers.RepeatedScalarFieldContainer[float]
    float64: _containers.RepeatedScalarFieldContainer[float]
    int8: bytes
    uint16: bytes
    int16: bytes
    def __init__(self, bool: _Optional[_Iterable[bool]] = ..., uint8: _Optional[bytes] = ..., int32: _Optional[_Iterable[int]] = ..., int64: _Optional[_Iterable[int]] = ..., uint32: _Optional[_Iterable[int]] = ..., uint64: _Optional[_Iterable[int]] = ..., float32: _Optional[_Iterable[float]] = ..., float64: _Optional[_Iterable[float]] = ..., int8: _Optional[bytes] = ..., uint16: _Optional[bytes] = ..., int16: _Optional[bytes] = ...) -> None: ...
