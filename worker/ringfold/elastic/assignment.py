"""Cuts a step into micro-batches, and gives them out. Every worker derives the same."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ringfold.elastic.pace import counts_by_cost, counts_in_step
from ringfold.elastic.sources.base import Piece

T = TypeVar("T")

Turn = Sequence[Piece]
"""What a replica computes at once: a piece for each of its parts, or fewer at a step's end."""


@dataclass(frozen=True)
class Division:
    """How a replica divides its work among its workers. By default each takes all of it."""

    part: int = 0
    parts: int = 1
    least: int = 1
    """The fewest samples that a worker can train on."""

    def turns(self, pieces: Sequence[Piece]) -> list[Turn]:
        return [pieces[start : start + self.parts] for start in range(0, len(pieces), self.parts)]

    def own(self, turn: Turn) -> tuple[Piece, bool]:
        """This worker's piece, and whether it counts. FSDP's workers must all compute something."""
        return (turn[self.part], True) if self.part < len(turn) else (turn[0], False)

    def even_sizes(self, samples: int, takers: int) -> list[int]:
        """Fewer than `takers`, if each would otherwise be too small."""
        count = min(max(samples // self.least, 1), takers)
        return [samples // count + (place < samples % count) for place in range(count)]

    def consecutive_sizes(self, samples: int, size: int) -> list[int]:
        """A last piece that would be too small borrows from the one before it."""
        sizes = [min(size, samples - start) for start in range(0, samples, size)]
        if len(sizes) > 1 and 0 < (lacking := self.least - sizes[-1]) <= size - self.least:
            sizes[-2:] = size - lacking, self.least
        return sizes


def bounds(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


def deal(
    turns: Sequence[T], costs: Mapping[int, float], step: int | None = None
) -> dict[int, Sequence[T]]:
    """Each member that has a cost gets a run of the turns, which may be empty.

    With a `step`, shares are fractions, and it decides how they are rounded.
    """
    given = tuple(costs.values()), len(turns)
    runs = bounds(counts_by_cost(*given) if step is None else counts_in_step(*given, step))
    return {member: turns[start:stop] for member, (start, stop) in zip(costs, runs, strict=True)}
