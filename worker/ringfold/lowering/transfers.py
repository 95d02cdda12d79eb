"""What a collective asks for: schedules, and the memory that they work on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ringfold.fold.folds import Fold
from ringfold.lowering.tuning import Tuning
from ringfold.schedules import rewrites
from ringfold.schedules.steps import Layout, Schedule
from ringfold_protos.limits import MAX_KEPT_BYTES_OF_RUN
from ringfold_protos.protocol.plan import Plan

Extent = tuple[int, int, int]
"""The index of an array among the call's, an offset into it, and a length, in bytes."""
Piece = Sequence[Extent]
"""Extents that a schedule sees as one run of elements. This is how leaves fuse without a copy."""


@dataclass(frozen=True)
class Wiring:
    """All that a collective needs to know of one epoch.

    `layout` has this worker and its counterparts in the other replicas, by their replicas' ranks.
    """

    layout: Layout
    tuning: Tuning
    identical_folds: frozenset[str] = frozenset()
    """The names of the folds for which every member is known to run the same machine code."""
    index: int = 0
    replica_size: int = 1

    @classmethod
    def of(cls, plan: Plan, place: int, rings: Sequence[Sequence[int]], tuning: Tuning) -> "Wiring":
        """`place` and `rings` count all the plan's members."""
        size = plan.replica_size
        rank, index = divmod(place, size)
        own = tuple(tuple(p // size for p in ring if p % size == index) for ring in rings)
        numbers: dict[str, int] = {}
        hosts = tuple(numbers.setdefault(m.host, len(numbers)) for m in plan.members[index::size])
        layout = Layout(rank, own, hosts, plan.sites[index::size])
        return cls(layout, tuning, index=index, replica_size=size)

    @property
    def kept_bytes(self) -> int:
        """The most that a small call may keep."""
        return min(self.tuning.kept_bytes, MAX_KEPT_BYTES_OF_RUN // self.layout.size)

    @property
    def gathered_bytes(self) -> int:
        """The same, for one whose schedule is among those of `gathers`."""
        return min(self.kept_bytes, self.tuning.slice_bytes)

    def spread(self, schedule: Schedule, chunk_bytes: int, channels_per_ring: int = 1) -> Schedule:
        """Over as many connections as suit it. A ring's channels each have a chunk of their own."""
        channels, nbytes = (
            len(self.layout.rings) * channels_per_ring,
            chunk_bytes * channels_per_ring,
        )
        return rewrites.spread(schedule, self.tuning.connections_for(channels, nbytes))

    @property
    def within_replica(self) -> "Wiring":
        """As if this worker's replica were the whole run. Its transfers go to `among_siblings`."""
        return Wiring(Layout(self.index, (tuple(range(self.replica_size)),)), self.tuning)

    def place_of(self, rank: int, *, is_sibling: bool = False) -> int:
        """Where a counterpart stands among the plan's members, or a sibling with that index."""
        replica, index = (self.layout.rank, rank) if is_sibling else (rank, self.index)
        return replica * self.replica_size + index


@dataclass(frozen=True)
class Transfer:
    """A schedule and the memory that it works on. Without a fold, its elements are bytes."""

    schedule: Schedule
    inputs: Sequence[Piece] = ()
    outputs: Sequence[Piece] = ()
    fold: Fold | None = None
    contributors: int = 0
    buffers: int = 1
    """How many slices of scratch any rank may need for each one in flight."""
    hears_every_rank: bool = False
    """Whether no rank can finish it before frames of all the others have been checked."""
    is_among_siblings: bool = False
    """Whether its ranks are indices within this worker's replica."""


def among_siblings(transfers: Sequence[Transfer]) -> list[Transfer]:
    return [replace(each, is_among_siblings=True, hears_every_rank=False) for each in transfers]


def size_of(piece: Piece) -> int:
    return sum(length for _, _, length in piece)
