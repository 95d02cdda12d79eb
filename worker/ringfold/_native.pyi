import enum
from collections.abc import Callable, Sequence
from typing import Any

DONE: int
NEEDS_FOLD: int
NEEDS_LINKS: int
PAUSED: int
INTERRUPTED: int
BROKEN: int
MISMATCH: int

next_tile_handler: object

def jit_handler(perform: Callable[[int, list[memoryview], list[memoryview]], str], /) -> object: ...

class Place(enum.Enum):
    MEMORY = 0
    SCRATCH = 1
    LINK = 2

class Format:
    def __init__(self, block_elements: int, block_bytes: int, /) -> None: ...

class Operand:
    def __init__(self, place: Place, index: int, offset: int, format: Format, /) -> None: ...

class Step:
    def __init__(
        self,
        elements: int,
        kernel: int | None,
        sources: Sequence[Operand],
        targets: Sequence[Operand],
    ) -> None: ...

class Phase:
    def __init__(
        self,
        fold: int | None,
        slice_elements: int,
        tile_elements: int,
        window: int,
        contributors: int,
        lanes: Sequence[Sequence[Step]],
        lends_pages: bool,
    ) -> None: ...

class Segment:
    def __init__(self, buffer: int, offset: int, bytes: int, /) -> None: ...

class Space:
    def __init__(self, segments: Sequence[Segment], /) -> None: ...

class Program:
    def __init__(
        self,
        links: Sequence[int],
        spaces: Sequence[Space],
        phases: Sequence[Phase],
        greeting: tuple[int, int] | None,
        closes: bool,
    ) -> None: ...
    @property
    def links(self) -> list[int]: ...

class SegmentShape:
    def __init__(self, slots: int, slot_bytes: int, /) -> None: ...
    @property
    def bytes(self) -> int: ...

class Pump:
    def __init__(self, spin_seconds: float, /) -> None: ...
    def add_link(self, key: int, socket: int, /) -> None: ...
    def add_shared_link(
        self, key: int, socket: int, segment: int, shape: SegmentShape, side: bool, /
    ) -> None: ...
    def reset(self) -> None: ...
    def start(
        self,
        program: Program,
        arrays: list[Any],
        call: int,
        signature: bytes,
        greets: bool,
        pauses: bool,
        /,
    ) -> int: ...
    def resume(self) -> int: ...
    def status(self) -> int: ...
    def interrupt(self) -> None: ...
    def clear_interrupt(self) -> None: ...
    def wait_until_detached(self, call: int, seconds: float, /) -> None: ...
    @property
    def interrupted(self) -> bool: ...
    @property
    def holds(self) -> bool: ...
    @property
    def fold(self) -> int: ...
    @property
    def faulty_link(self) -> int: ...
    @property
    def address(self) -> int: ...
    @property
    def bytes_sent(self) -> int: ...
    @property
    def bytes_received(self) -> int: ...
    @property
    def slept_seconds(self) -> float: ...

class Block:
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Pool:
    def __init__(self, limit: int, limit_on_miss: int, /) -> None: ...
    def take(self, bytes: int, /) -> Block: ...
    def release_idle(self, unused_seconds: float, /) -> None: ...
    @property
    def live_bytes(self) -> int: ...
    @property
    def idle_bytes(self) -> int: ...
