"""The short form's arithmetic: who takes which samples of a batch, and with what weight.

A weighted mean travels as a plain one. Each worker first scales its value by its `factor`, which is
exactly 1 when the weights are equal. If a worker is then lost, the survivors' mean needs only one
more scaling, by `correction`, so nothing has to be computed twice.
"""

import math
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ringfold.api.communicator import Communicator, Exchanged, Members
from ringfold.elastic.assignment import Division
from ringfold.elastic.sources.base import STAND_INS
from ringfold.values.dtypes import Array


class _Weight(NamedTuple):
    weight: float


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


def gathered_weights(communicator: Communicator, weight: float) -> Weights:
    records = communicator.gather("weights", _Weight(weight))
    by_member = {
        m: statistics.fmean(each.weight for each in replica) for m, replica in records.items()
    }
    return Weights(by_member, weight)


def weighted_mean(
    communicator: Communicator, division: Division, x: Any, weights: Weights | None, **more: Any
) -> tuple[Any, Exchanged[Any]]:
    """With no weights, the workers count alike. `more` rides with the same call."""
    size = len(communicator.members)
    weights = weights and weights.among(communicator.members)
    exchanged = communicator.exchange(
        "mean", mean=x, factor=weights.factor(size) if weights else 1.0, **more
    )
    mean = exchanged.mean(correction([weights], size, communicator.members) if weights else 1.0)
    if division.parts > 1:
        mean = communicator.mean_among_siblings("mean", mean)
    return mean, exchanged


class Share:
    """One batch, shared out. `indices` are this worker's, or stand-ins that have no weight."""

    def __init__(
        self, batch: Array, members: Members, rank: int, division: Division, stand_ins: Array
    ) -> None:
        counts = np.zeros(len(members) * division.parts, np.int64)
        sizes = division.even_sizes(len(batch), len(counts))
        counts[: len(sizes)] = sizes
        self.place = rank * division.parts + division.part
        own = batch[counts[: self.place].sum() :][: counts[self.place]]
        by_replica = counts.reshape(len(members), division.parts)

        self.contributors: Members | None = None
        """Those whose samples were used, once an averaging of gradients has decided that."""
        self.is_empty = len(own) == 0
        self.indices = np.resize(stand_ins, STAND_INS) if self.is_empty else own
        self.weights = Weights(
            dict(zip(members, by_replica.mean(1).tolist(), strict=True)), len(own)
        )
        self._batch = batch
        self._members = members
        self._ends = by_replica.sum(1).cumsum()

    def unused(self, survivors: Members) -> list[int]:
        contributors = self.contributors or survivors
        if contributors == self._members:
            return []
        pieces = zip(self._members, np.split(self._batch, self._ends[:-1]), strict=True)
        return [
            row for member, rows in pieces if member not in contributors for row in rows.tolist()
        ]
