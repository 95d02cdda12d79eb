"""How a plan's links are driven. Every member derives the same, and no result depends on it."""

import math
from dataclasses import dataclass

from ringfold import _native
from ringfold_protos.protocol.plan import Plan

# The bound on a call's scratch memory, whatever the size of its arrays.
_SCRATCH_BYTES = 32 << 20
# A chunk this long keeps several connections' windows full.
_SPREAD_FROM_BYTES = 4 << 20


@dataclass(frozen=True)
class Tuning:
    slice_bytes: int
    window: int
    """The slices that a lane has in flight."""
    connections: int = 1
    """Between two neighbours, over all rings. One alone is held back by TCP's congestion window."""
    zero_copy_from_bytes: float = 2 << 20
    """The size of a call from which saving TCP's copy is worth two more barriers."""
    whole_inputs_bytes: int = 48 << 10
    """The most that one worker takes in when others send it their whole inputs, to save frames."""
    shares_memory: bool = False

    @property
    def segment_shape(self) -> _native.SegmentShape:
        """A link needs a slot for each slice of the window, and one for the slice that a step has
        received but cannot yet pass on. One more takes a frame that carries only a signature."""
        return _native.SegmentShape(self.window + 2, self.slice_bytes)

    def slice_elements(self, itemsize: int, tile_elements: int, buffers: int) -> int:
        """Slices shrink when a schedule has so many `buffers` that scratch would pass its bound."""
        slice_bytes = min(self.slice_bytes, _SCRATCH_BYTES // (buffers * (self.window + 1)))
        return max(slice_bytes // itemsize // tile_elements, 1) * tile_elements

    def connections_per_ring(self, rings: int, chunk_bytes: int) -> int:
        return max(self.connections // rings, 1) if chunk_bytes >= _SPREAD_FROM_BYTES else 1


SHARED_MEMORY = Tuning(128 << 10, window=2, zero_copy_from_bytes=math.inf, shares_memory=True)
LOOPBACK = Tuning(512 << 10, window=2, zero_copy_from_bytes=4 << 20, whole_inputs_bytes=256 << 10)
NETWORK = Tuning(256 << 10, window=4, connections=4)


def tuning_for(plan: Plan) -> Tuning:
    if len({member.host for member in plan.members}) > 1:
        return NETWORK
    return SHARED_MEMORY if all(member.shares_memory for member in plan.members) else LOOPBACK
