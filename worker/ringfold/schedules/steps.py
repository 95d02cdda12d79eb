"""The language of schedules.

A schedule is a list of lanes that run side by side. A lane runs its steps in order on the first
slice of their operands, then on the second, and so on. Within a schedule, one lane owns each
direction of a link, and no element of the output is written twice.
"""

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from ringfold.fold.forms import Form
from ringfold_protos.limits import MAX_SUBCHUNKS


@dataclass(frozen=True, slots=True)
class Input:
    """A range of the caller's value. Collectives that split it by rank have a piece for each."""

    piece: int = 0
    start: int = 0
    form: ClassVar[Form] = Form.RAW


@dataclass(frozen=True, slots=True)
class Output:
    piece: int = 0
    start: int = 0
    form: ClassVar[Form] = Form.RAW


@dataclass(frozen=True, slots=True)
class RemainderOutput(Output):
    """It gets what compressing the step's result leaves out."""

    form: ClassVar[Form] = Form.REMAINDER


@dataclass(frozen=True, slots=True)
class Scratch:
    """One slice of memory that belongs to the lane."""

    register: int = 0
    form: Form = Form.PARTIAL


@dataclass(frozen=True, slots=True)
class Peer:
    """The link to a rank: receives as a source, and sends as a target."""

    rank: int
    channel: int = 0
    form: Form = Form.RAW

    def carrying(self, form: Form) -> "Peer":
        return Peer(self.rank, self.channel, form)


Operand = Input | Output | Scratch | Peer


@dataclass(frozen=True, slots=True)
class Step:
    """Gives every target its one source, or the fold of its two, in the targets' form."""

    count: int
    sources: tuple[Operand, ...]
    targets: tuple[Operand, ...]
    finishes: bool = False
    """Whether every contributor is now in, so that the reducer's `finish` applies."""


Lane = list[Step]
Schedule = list[Lane]


@dataclass(frozen=True)
class Layout:
    """All that a schedule needs of a plan: this rank, and the ranks on each ring by position."""

    rank: int
    rings: tuple[tuple[int, ...], ...]
    hosts: tuple[int, ...] = ()
    """A number for each rank's host. It may be empty if there is only one."""
    sites: tuple[int, ...] = ()
    """Likewise for each rank's site."""

    @property
    def size(self) -> int:
        return len(self.rings[0])

    @cached_property
    def is_hierarchical(self) -> bool:
        """Whether there are several `groups`, and one of them has several workers."""
        return 1 < len(set(self._group_numbers)) < self.size

    @cached_property
    def _group_numbers(self) -> tuple[int, ...]:
        return self.sites if len(set(self.sites)) > 1 else self.hosts

    def groups(self, ring: int) -> tuple[tuple[int, ...], ...]:
        """The ranks of each site, or of each host if there is one site, as a ring meets them."""
        host_by_host = itertools.chain(*_gathered(self.rings[ring], self.hosts))
        return _gathered(host_by_host, self._group_numbers)

    def is_on_another_host(self, rank: int) -> bool:
        return self.hosts[rank] != self.hosts[self.rank]

    def position(self, ring: int) -> int:
        return self.rings[ring].index(self.rank)

    def neighbour(self, ring: int, distance: int) -> Peer:
        return Peer(self.rings[ring][(self.position(ring) + distance) % self.size], channel=ring)

    def others(self) -> list[int]:
        """From the next rank round to the previous, so that ranks do not all start on one peer."""
        return [(self.rank + distance) % self.size for distance in range(1, self.size)]

    def among(self, ranks: Collection[int]) -> "Layout":
        rings = tuple(tuple(rank for rank in ring if rank in ranks) for ring in self.rings)
        return replace(self, rings=rings)


def _gathered(ranks: Iterable[int], numbers: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Puts ranks with the same number together, and otherwise keeps their order."""
    alike: dict[int, list[int]] = {}
    for rank in ranks:
        alike.setdefault(numbers[rank], []).append(rank)
    return tuple(map(tuple, alike.values()))


def channel_of(ring: int, connection: int) -> int:
    """Each ring has its own connections between two workers, which are numbered from 0."""
    return ring + connection * MAX_SUBCHUNKS


def share(length: int, parts: int, index: int) -> tuple[int, int]:
    """The start and count of one of `parts` chunks. The last ones are short, or empty."""
    chunk = -(-length // parts)
    start = min(index * chunk, length)
    return start, min(chunk, length - start)


def alone(length: int, *, finishes: bool = False) -> Schedule:
    return [[Step(length, (Input(),), (Output(),), finishes)]]
