"""Who takes which samples of a batch, and what each worker's mean then counts for.

A weighted mean travels as a plain one. Each worker first scales its value by its `factor`, which is
exactly 1 when the weights are equal. If a worker is then lost, the survivors' mean needs only one
more scaling, by `correction`, so nothing has to be computed twice.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ringfold.values.dtypes import Array

Members = tuple[int, ...]
"""The ids of this worker's counterparts, its own included, by rank."""

# One sample would not do for BatchNorm.
STAND_INS = 2


@dataclass(frozen=True)
class Split:
    """How a replica divides its share among its workers. By default each takes all of it."""

    part: int = 0
    parts: int = 1
    least: int = 1
    """Rather than get fewer samples than this, a worker gets none."""


@dataclass(frozen=True)
class Weights:
    by_member: Mapping[int, float]
    """Of a replica that divides its share, the mean of its workers'."""
    own: float

    def among(self, members: Members) -> "Weights":
        return Weights({member: self.by_member[member] for member in members}, self.own)

    def factor(self, size: int) -> float:
        return self.own and self.own * size / sum(self.by_member.values())


def correction(batches: Collection[Weights], size: int, survivors: Members) -> float:
    """For the survivors' mean of a sum over `batches`, whose terms were scaled for `size`."""
    kept = [
        sum(each.by_member[member] for member in survivors) / total
        for each in batches
        if (total := sum(each.by_member.values()))
    ]
    scale = len(survivors) / size * len(kept) / sum(kept) if any(kept) else 1.0
    return 1.0 if math.isclose(scale, 1.0) else scale


class Share:
    """One batch, shared out. `indices` are this worker's, or stand-ins that have no weight."""

    def __init__(self, batch: Array, epoch: int, members: Members, rank: int, split: Split) -> None:
        places = len(members) * split.parts
        takers = min(max(len(batch) // split.least, 1), places)
        counts = np.zeros(places, np.int64)
        counts[:takers] = len(batch) // takers + (np.arange(takers) < len(batch) % takers)
        place = rank * split.parts + split.part
        own = batch[counts[:place].sum() :][: counts[place]]
        by_replica = counts.reshape(len(members), split.parts)

        self.epoch = epoch
        self.contributors: Members | None = None
        """Those whose samples were used, once a mean has decided that."""
        self.is_empty = len(own) == 0
        self.indices = np.resize(batch, STAND_INS) if self.is_empty else own.copy()
        self.weights = Weights(
            dict(zip(members, by_replica.mean(1).tolist(), strict=True)), len(own)
        )
        self._batch = batch
        self._members = members
        self._ends = by_replica.sum(1).cumsum()

    def unused(self, survivors: Members) -> Sequence[Array]:
        contributors = self.contributors or survivors
        if contributors == self._members:
            return []
        pieces = zip(self._members, np.split(self._batch, self._ends[:-1]), strict=True)
        return [piece for member, piece in pieces if member not in contributors]
