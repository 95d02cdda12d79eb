"""Which elements of a sharded array one worker holds."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Ranges = tuple[tuple[int, int], ...]
Index = tuple[slice, ...]


class Part(NamedTuple):
    """The worker's array is these ranges of each axis of the whole one, pushed together."""

    whole: tuple[int, ...]
    ranges: tuple[Ranges, ...]

    @classmethod
    def of(cls, whole: Iterable[int], ranges: Iterable[Iterable[Sequence[int]]]) -> "Part":
        return cls(tuple(whole), tuple(tuple((a, b) for a, b in axis) for axis in ranges))

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Part":
        return cls.of(shape, ([(0, extent)] for extent in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(stop - start for start, stop in axis) for axis in self.ranges)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def overlaps(self, other: "Part") -> Iterator[tuple[Index, Index]]:
        """Each block that both hold, as an index into this one's array and into the other's."""
        for block in itertools.product(*map(_overlaps, self.ranges, other.ranges)):
            yield tuple(own for own, _ in block), tuple(theirs for _, theirs in block)


def _overlaps(own: Ranges, other: Ranges) -> Iterator[tuple[slice, slice]]:
    for (a, b, shift), (c, d, other_shift) in itertools.product(_shifted(own), _shifted(other)):
        if (start := max(a, c)) < (stop := min(b, d)):
            yield slice(start - shift, stop - shift), slice(start - other_shift, stop - other_shift)


def _shifted(ranges: Ranges) -> Iterator[tuple[int, int, int]]:
    """Each range, and how far it has been pushed towards the start."""
    held = 0
    for start, stop in ranges:
        yield start, stop, start - held
        held += stop - start
