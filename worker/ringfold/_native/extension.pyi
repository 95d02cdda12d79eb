"""The headers in worker/native say what each of these does."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]

# The result pool.

class Block:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Pool:
    def __init__(self, limit: int, limit_on_miss: int, /) -> None: ...
    def take(self, bytes: int, /) -> Block: ...
    def release_idle(self, unused_seconds: float, /) -> None: ...
    def serve_results(self) -> None: ...
    @property
    def live_bytes(self) -> int: ...
    @property
    def idle_bytes(self) -> int: ...

def allocate(shape: Sequence[int], dtype: np.dtype[Any], /) -> _Array: ...

# Kernels.

class Format:
    def __init__(self, block_elements: int, block_bytes: int, /) -> None: ...

class KernelShape:
    def __init__(
        self, sources: Sequence[Format], target: Format, tile_elements: int, /
    ) -> None: ...

class Kernel:
    def apply(
        self, target: _Array, sources: list[_Array], elements: int, contributors: int, /
    ) -> None: ...

class ExecutedKernel(Kernel):
    def __init__(
        self, shape: KernelShape, execute: Callable[[memoryview, list[memoryview], int], None], /
    ) -> None: ...

class Buffer(enum.Enum):
    TARGET = 0
    SCALARS = 1
    FIRST_SOURCE = 2
    SECOND_SOURCE = 3
    TEMPORARIES = 4
    CONSTANTS = 5

class Argument:
    def __init__(self, buffer: Buffer, offset: int, bytes: int, /) -> None: ...

class Launch:
    def __init__(self, symbol: str, arguments: Sequence[Argument], /) -> None: ...

class DirectKernel(Kernel):
    def __init__(
        self,
        shape: KernelShape,
        objects: Sequence[bytes],
        launches: Sequence[Launch],
        constants: bytes,
        temporary_bytes: int,
        /,
    ) -> None: ...

# Programs.

ZEROS: int
DISCARD: int

class Place(enum.Enum):
    MEMORY = 0
    SCRATCH = 1
    LINK = 2

class Operand:
    def __init__(self, place: Place, index: int, offset: int, format: Format, /) -> None: ...

class Step:
    def __init__(
        self,
        elements: int,
        kernel: Kernel | None,
        sources: Sequence[Operand],
        targets: Sequence[Operand],
    ) -> None: ...

class Phase:
    def __init__(
        self,
        slice_elements: int,
        window: int,
        contributors: int,
        lanes: Sequence[Sequence[Step]],
        zero_copy: bool,
    ) -> None: ...

class Extent:
    def __init__(self, buffer: int, offset: int, bytes: int, /) -> None: ...

class Space:
    def __init__(self, extents: Sequence[Extent], /) -> None: ...

class SignatureCheck:
    def __init__(self, successor: int, predecessor: int, is_implied: bool, /) -> None: ...

class Program:
    def __init__(
        self,
        links: Sequence[int],
        spaces: Sequence[Space],
        phases: Sequence[Phase],
        signature_check: SignatureCheck | None,
        closes: bool,
    ) -> None: ...
    @property
    def links(self) -> list[int]: ...

# The pump, and the statuses with which it stops.

DONE: int
QUEUED: int
NOT_STARTED: int
NEEDS_LINKS: int
PAUSED: int
INTERRUPTED: int
BROKEN: int
MISMATCH: int
FAILED: int

class SegmentShape:
    def __init__(self, slots: int, slot_bytes: int, /) -> None: ...
    @property
    def bytes(self) -> int: ...

class Pump:
    def add_link(
        self, key: int, socket: int, segment: int | None, shape: SegmentShape, has_dialled: bool, /
    ) -> None: ...
    def drop_links(self) -> None: ...
    def begin(self, call: int, signature: bytes, /) -> None: ...
    def start(self, program: Program, arrays: list[Any], /) -> int: ...
    def resume(self) -> int: ...
    def interrupt(self) -> None: ...
    def clear_interrupt(self) -> None: ...
    @property
    def interrupted(self) -> bool: ...
    @property
    def has_checked_signature(self) -> bool: ...
    @property
    def holds(self) -> bool: ...
    @property
    def faulty_link(self) -> int: ...
    @property
    def bytes_sent(self) -> int: ...
    @property
    def bytes_received(self) -> int: ...
    @property
    def slept_seconds(self) -> float: ...

# Calls.

class PreparedCall:
    def __init__(self, signature: bytes, label: str, /) -> None: ...
    def set_result(self, shape: Sequence[int], dtype: np.dtype[Any], /) -> None: ...
    def bind(self, program: Program, epoch: int, /) -> None: ...

class CallCache:
    def __init__(self, capacity: int, /) -> None: ...
    def find(self, fields: tuple[Any, ...], value: object, /) -> Any: ...
    def add(self, fields: tuple[Any, ...], value: object, prepared: PreparedCall, /) -> None: ...
    def __len__(self) -> int: ...

class CallQueue:
    def __init__(self, spin_seconds: float, main_thread_id: int, /) -> None: ...
    def run(
        self, prepared: PreparedCall, signature: bytes, label: str, arrays: list[Any], /
    ) -> int: ...
    def submit(
        self,
        task: object,
        prepared: PreparedCall,
        signature: bytes,
        label: str,
        arrays: list[Any],
        /,
    ) -> None: ...
    def wake(self) -> None: ...
    def serve(self) -> tuple[Any, int]: ...
    def try_take_turn(self) -> bool: ...
    def release_turn(self) -> None: ...
    def refuse_callers(self) -> None: ...
    def set_gate(self, epoch: int, last_call: int, /) -> None: ...
    def set_counters(self, entered: int, finished: int, /) -> None: ...
    def set_label(self, label: str, /) -> None: ...
    @property
    def has_turn(self) -> bool: ...
    @property
    def entered(self) -> int: ...
    @property
    def finished(self) -> int: ...
    @property
    def label(self) -> str: ...
    @property
    def pump(self) -> Pump: ...

class Dispatcher:
    fence: Callable[[], None] | None
    _cache: CallCache
    _seen_epoch: int
    def __init__(self, queue: CallQueue, cache: CallCache, /) -> None: ...
    def run(self, fields: tuple[Any, ...], x: Any, out: Any, name: str | None, /) -> Any: ...

jit_handler: object

class JitCall:
    def __init__(
        self,
        queue: CallQueue,
        prepared: PreparedCall,
        signature: bytes,
        label: str,
        has_result: bool,
        /,
    ) -> None: ...

class JitRegistration:
    def __init__(self, call: JitCall, /) -> None: ...
    @property
    def number(self) -> int: ...

# send and recv.

MESSAGE_FRAME_BYTES: int

class Transfer:
    def __init__(
        self,
        peer: int,
        sends: bool,
        is_awaited: bool,
        tag: int,
        signature: bytes,
        summary: bytes,
        arrays: list[Any],
        /,
    ) -> None: ...
    @property
    def is_done(self) -> bool: ...
    @property
    def is_mismatch(self) -> bool: ...
    @property
    def expected(self) -> bytes: ...
    @property
    def received(self) -> bytes: ...

class Messenger:
    def __init__(self, spin_seconds: float, /) -> None: ...
    def connect(
        self, peer: int, sends: bool, socket: int, segment: int | None, shape: SegmentShape, /
    ) -> None: ...
    def post(self, transfer: Transfer, wait_seconds: float, /) -> bool: ...
    def wait(self, transfer: Transfer, seconds: float, /) -> bool: ...
    def cancel(self, transfer: Transfer, /) -> None: ...
    def close(self, peer: int, sends: bool, /) -> None: ...
    def collect(self, tick_seconds: float, /) -> tuple[list[Transfer], list[tuple[int, bool]]]: ...
    def stop(self) -> None: ...
