"""How a plan's links are driven. Every member derives the same, and no result depends on it."""

import math
from dataclasses import dataclass

from ringfold import _native
from ringfold.schedules.steps import BLOCK_ELEMENTS
from ringfold_protos.plan import Plan

SPIN_SECONDS = 1e-3
_SCRATCH_BYTES = 32 << 20
# A chunk this long keeps several connections' windows full.
_SPREAD_FROM_BYTES = 4 << 20


@dataclass(frozen=True)
class Tuning:
    slice_bytes: int
    window: int
    """The slices that a lane has in flight."""
    connections: int = 1
    """Between two neighbours, over all rings. One alone is held back by its TCP window."""

    lends_pages_from: float = 2 << 20
    """The bytes of a call from which saving TCP's copy is worth two more barriers."""

    @property
    def segment_shape(self) -> _native.SegmentShape:
        return _native.SegmentShape(self.window + 2, self.slice_bytes)

    def slice_elements(self, itemsize: int, buffers: int) -> int:
        """Slices shrink when a schedule has so many `buffers` that scratch would pass its bound."""
        slice_bytes = min(self.slice_bytes, _SCRATCH_BYTES // (buffers * (self.window + 1)))
        return max(slice_bytes // itemsize // BLOCK_ELEMENTS, 1) * BLOCK_ELEMENTS

    def connections_per_ring(self, rings: int, chunk_bytes: int) -> int:
        return max(self.connections // rings, 1) if chunk_bytes >= _SPREAD_FROM_BYTES else 1


SHARED_MEMORY = Tuning(slice_bytes=256 << 10, window=1, lends_pages_from=math.inf)
LOOPBACK = Tuning(slice_bytes=512 << 10, window=2)
NETWORK = Tuning(slice_bytes=256 << 10, window=4, connections=4)


def tuning_for(plan: Plan) -> Tuning:
    if len({member.host for member in plan.members}) > 1:
        return NETWORK
    return SHARED_MEMORY if all(member.shares_memory for member in plan.members) else LOOPBACK
