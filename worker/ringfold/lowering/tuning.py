"""How a plan's links are driven. Every member derives the same, and no result depends on it."""

import math
from dataclasses import dataclass, replace

from ringfold import _native
from ringfold.process import memory
from ringfold.schedules.choice import Costs
from ringfold_protos.limits import MAX_KEPT_BYTES
from ringfold_protos.protocol.messages import Encryption
from ringfold_protos.protocol.plan import Plan

_LONG_FROM_SECONDS = 0.002
# A long link is driven as if it had 1 Gbit/s, unless more has been measured.
_ASSUMED_BYTES_PER_SECOND = 125e6
_LEAST_IN_FLIGHT, _MOST_IN_FLIGHT = 4 << 20, 32 << 20
_LONG_LINK_SCRATCH_BYTES = 160 << 20
_SHORT_LINKS = Costs()
# Other processes, and on a virtual machine other guests, use the rest of the last-level cache.
_SHARE_OF_CACHE = 0.5


@dataclass(frozen=True)
class Tuning:
    slice_bytes: int
    window: int
    """The slices that a lane has in flight."""
    connections: int = 1
    """Between two neighbours, over all rings. One alone is held back by TCP's congestion window."""
    bytes_per_connection: int = 1 << 20
    """The least share of a chunk that is worth a connection."""
    scratch_bytes: int = 32 << 20
    """The bound on a call's scratch memory, whatever the size of its arrays."""
    zero_copy_from_bytes: float = 2 << 20
    """The size of a call from which saving TCP's copy is worth two more barriers."""
    costs: Costs = _SHORT_LINKS
    kept_bytes: int = 128 << 10
    """The largest result for which keeping a copy costs less than a closing barrier."""
    barrier_bytes: int = 48 << 10
    """How many bytes a worker can take in during the time of a closing barrier."""
    shares_memory: bool = False

    def loan_for(self, nbytes: int) -> _native.Loan:
        if nbytes >= self.zero_copy_from_bytes:
            return _native.Loan.UNTIL_RECEIVED
        return _native.Loan.REVOCABLE if self.shares_memory else _native.Loan.UNTIL_FLUSHED

    def bypasses_cache(self, touched_bytes: int) -> bool:
        """Whether results would have left the cache before they are read, when a host's workers
        touch so many bytes in one call. Over TCP, Linux writes most of a result."""
        return self.shares_memory and touched_bytes > memory.cache_bytes() * _SHARE_OF_CACHE

    @property
    def segment_shape(self) -> _native.SegmentShape:
        """A link needs a slot for each slice of the window, and one for the slice that a step has
        received but cannot yet pass on. One more takes a frame that carries only a signature."""
        return _native.SegmentShape(self.window + 2, self.slice_bytes)

    def slice_elements(self, itemsize: int, tile_elements: int, buffers: int) -> int:
        """Slices shrink when a schedule has so many `buffers` that scratch would pass its bound."""
        slice_bytes = min(self.slice_bytes, self.scratch_bytes // (buffers * (self.window + 1)))
        return max(slice_bytes // itemsize // tile_elements, 1) * tile_elements

    def connections_for(self, channels: int, chunk_bytes: int) -> int:
        """Over how many connections to spread each of a schedule's `channels`."""
        worthwhile = min(self.connections, chunk_bytes // self.bytes_per_connection)
        return max(worthwhile // channels, 1)


SHARED_MEMORY = Tuning(
    128 << 10,
    window=2,
    scratch_bytes=2304 << 10,  # Slices shrink as peers multiply, and so stay in a core's cache.
    zero_copy_from_bytes=math.inf,
    costs=Costs(frames_are_cheap=True, goes_direct=True),
    kept_bytes=32 << 10,
    barrier_bytes=12 << 10,
    shares_memory=True,
)
LOOPBACK = Tuning(
    512 << 10,
    window=2,
    zero_copy_from_bytes=512 << 10,
    costs=Costs(256 << 10, goes_direct=True),
)
NETWORK = Tuning(256 << 10, window=4, connections=4)


def tuning_for(plan: Plan, encryption: Encryption) -> Tuning:
    spans_hosts = len({member.host for member in plan.members}) > 1
    if spans_hosts and plan.round_trip_seconds >= _LONG_FROM_SECONDS:
        tuning = _long_link(plan.round_trip_seconds, plan.bytes_per_second)
    elif spans_hosts:
        tuning = NETWORK
    else:
        tuning = SHARED_MEMORY if all(member.shares_memory for member in plan.members) else LOOPBACK
    if encryption.applies(between_hosts=spans_hosts):
        return replace(tuning, zero_copy_from_bytes=math.inf)  # Encrypting makes a copy anyway.
    return tuning


def _long_link(round_trip_seconds: float, bytes_per_second: float) -> Tuning:
    """The path holds half a round trip's bytes. Far more would only queue in routers, and delay
    the acknowledgements that come back."""
    wanted = 0.8 * round_trip_seconds * max(bytes_per_second, _ASSUMED_BYTES_PER_SECOND)
    in_flight = min(max(wanted, _LEAST_IN_FLIGHT), _MOST_IN_FLIGHT)
    # Linux bounds what one connection has unacknowledged, but more of them share a link unevenly.
    connections = min(2 ** round(math.log2(in_flight / (1 << 20))), 16)
    slice_bytes = 64 << 10  # A pipeline through several workers fills sooner with small slices.
    # A tenth of the assumed rate still carries these in less time than another hop takes.
    spare_bytes = int(_ASSUMED_BYTES_PER_SECOND / 10 * round_trip_seconds / 2)
    return Tuning(
        slice_bytes,
        window=math.ceil(in_flight / connections / slice_bytes),
        connections=connections,
        bytes_per_connection=4 * slice_bytes,
        scratch_bytes=_LONG_LINK_SCRATCH_BYTES,
        zero_copy_from_bytes=math.inf,
        costs=Costs(_SHORT_LINKS.whole_inputs_bytes + spare_bytes, frames_are_cheap=True),
        kept_bytes=MAX_KEPT_BYTES,
    )
