"""What a collective asks for: schedules, and the memory that they work on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ringfold.lowering.tuning import Tuning
from ringfold.schedules.steps import Layout, Schedule

if TYPE_CHECKING:
    from ringfold.fold.table import Fold

Extent = tuple[int, int, int]
"""The index of an array among the call's, an offset into it, and a length, in bytes."""
Piece = Sequence[Extent]
"""Extents that a schedule sees as one run of elements. This is how leaves fuse without a copy."""


@dataclass(frozen=True)
class Site:
    """All that a collective needs to know of one epoch."""

    layout: Layout
    tuning: Tuning
    identical_folds: frozenset[str] = frozenset()
    """The names of the folds for which every member is known to run the same machine code."""


@dataclass(frozen=True)
class Transfer:
    """A schedule and the memory that it works on. Without a fold, its elements are bytes."""

    schedule: Schedule
    inputs: Sequence[Piece] = ()
    outputs: Sequence[Piece] = ()
    fold: "Fold | None" = None
    contributors: int = 0
    buffers: int = 1
    """How many slices of scratch any rank may need for each one in flight."""
    hears_every_rank: bool = False
    """Whether no rank can finish it before frames of all the others have been checked."""


def size_of(piece: Piece) -> int:
    return sum(length for _, _, length in piece)
