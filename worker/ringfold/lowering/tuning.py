"""How a plan's links are driven. Every member derives the same, and no result depends on it."""

import math
from dataclasses import dataclass, replace

from ringfold import _native
from ringfold_protos.protocol.messages import Encryption
from ringfold_protos.protocol.plan import Plan

# A long link is driven so that its round trip would not hold back this rate, 10 Gbit/s...
_LONG_LINK_BYTES_PER_SECOND = 1.25e9
# ...but with no more than this many times the usual bytes in flight, which bounds memory.
_MOST_STRETCH = 8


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
    whole_inputs_bytes: int = 48 << 10
    """The most that one worker takes in when others send it their whole inputs, to save frames."""
    frames_are_cheap: bool = False
    """Whether many frames cost less than one more hop, as in shared memory or on a long link."""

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


SHARED_MEMORY = Tuning(128 << 10, window=2, zero_copy_from_bytes=math.inf, frames_are_cheap=True)
LOOPBACK = Tuning(512 << 10, window=2, zero_copy_from_bytes=4 << 20, whole_inputs_bytes=256 << 10)
NETWORK = Tuning(256 << 10, window=4, connections=4)


def tuning_for(plan: Plan, encryption: Encryption) -> Tuning:
    spans_hosts = len({member.host for member in plan.members}) > 1
    if spans_hosts:
        tuning = _between_hosts(plan.round_trip_seconds)
    else:
        tuning = SHARED_MEMORY if all(member.shares_memory for member in plan.members) else LOOPBACK
    if encryption.applies(between_hosts=spans_hosts):
        return replace(tuning, zero_copy_from_bytes=math.inf)  # Encrypting makes a copy anyway.
    return tuning


def _between_hosts(round_trip_seconds: float) -> Tuning:
    in_flight = NETWORK.connections * NETWORK.window * NETWORK.slice_bytes
    wanted = _LONG_LINK_BYTES_PER_SECOND * round_trip_seconds
    stretch = min(math.ceil(wanted / in_flight), _MOST_STRETCH)
    if stretch <= 1:
        return NETWORK
    # Connections come first, since Linux bounds what each can have in flight.
    widening = min(stretch, 4)
    return replace(
        NETWORK,
        window=-(-NETWORK.window * stretch // widening),
        connections=NETWORK.connections * widening,
        bytes_per_connection=NETWORK.bytes_per_connection // widening,
        scratch_bytes=NETWORK.scratch_bytes * widening,
        zero_copy_from_bytes=math.inf,
        whole_inputs_bytes=NETWORK.whole_inputs_bytes * stretch,
        frames_are_cheap=True,
    )
