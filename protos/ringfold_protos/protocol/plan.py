"""The plan: who is in a run during one epoch, and where each stands on the rings."""

from dataclasses import dataclass
from functools import cached_property

FOUNDER = -1


@dataclass(frozen=True)
class Member:
    id: int
    name: str
    host: str
    address: str
    task: int
    devices: tuple[int, ...]
    shares_memory: bool = False
    joined_at: int = FOUNDER
    """The number of the `sync` that admitted it."""
    replica: str = ""
    index: int = 0
    """Within its replica. Its counterparts have the same index in the other replicas."""


@dataclass(frozen=True)
class Ring:
    """Both tables are indexed by device id, with -1 for a device that nobody holds."""

    pred: tuple[int, ...]
    rank: tuple[int, ...]


@dataclass(frozen=True)
class Plan:
    job: str
    run_id: str
    epoch: int
    membership: int
    """The epoch in which the members last changed."""
    topology: bytes
    members: tuple[Member, ...]
    """Replica by replica, and by index within each. A worker without a replica counts as one."""
    rings: tuple[Ring, ...]
    sites: tuple[int, ...] = ()
    """A number for each member's site. It is empty unless measurements show several."""
    round_trip_seconds: float = 0.0
    """The longest that is known between two members."""
    bytes_per_second: float = 0.0
    """The slowest that is measured between two hosts that are neighbours on the rings."""

    @cached_property
    def ranks(self) -> dict[int, int]:
        """Each member's place in `members`, by its id."""
        return {member.id: rank for rank, member in enumerate(self.members)}

    @cached_property
    def hosts(self) -> frozenset[str]:
        return frozenset(member.host for member in self.members)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Those of the replicas, or else of the workers."""
        return tuple(member.replica or member.name for member in self.members if not member.index)

    @cached_property
    def size(self) -> int:
        return len(self.names)

    @cached_property
    def replica_size(self) -> int:
        return self.members[-1].index + 1

    def member(self, id: int) -> Member:
        return self.members[self.ranks[id]]

    def rank_and_index(self, member: int) -> tuple[int, int]:
        """The rank that its user sees, which counts replicas, and its index."""
        return divmod(self.ranks[member], self.replica_size)

    def counterparts(self, member: int) -> tuple[Member, ...]:
        """Those with which it shares its collectives, itself included, by rank."""
        return self.members[self.rank_and_index(member)[1] :: self.replica_size]

    def ring_orders(self, devices_per_task: int) -> tuple[tuple[int, ...], ...]:
        """The ranks on each ring by position. A worker stands where its first device does."""

        def order(ring: Ring) -> tuple[int, ...]:
            positions = [
                min(ring.rank[member.task * devices_per_task + d] for d in member.devices)
                for member in self.members
            ]
            return tuple(sorted(range(len(positions)), key=positions.__getitem__))

        return tuple(order(ring) for ring in self.rings)
