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
    rings: tuple[Ring, ...]

    @cached_property
    def ranks(self) -> dict[int, int]:
        """Each member's rank, by its id."""
        return {member.id: rank for rank, member in enumerate(self.members)}

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    def ring_orders(self, devices_per_task: int) -> tuple[tuple[int, ...], ...]:
        """The ranks on each ring by position. A worker stands where its first device does."""

        def order(ring: Ring) -> tuple[int, ...]:
            positions = [
                min(ring.rank[member.task * devices_per_task + d] for d in member.devices)
                for member in self.members
            ]
            return tuple(sorted(range(len(positions)), key=positions.__getitem__))

        return tuple(order(ring) for ring in self.rings)
