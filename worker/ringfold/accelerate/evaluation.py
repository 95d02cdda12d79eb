"""A script's loop over a loader that it does not train on.

Every worker gets the first batch. If the body gathers its results, the workers then share out the
rest, a batch each in turn. Otherwise it adds them up by itself, so each gets all the batches.
"""

import itertools
from collections.abc import Generator
from typing import Any

from ringfold.accelerate import gathering
from ringfold.elastic.sources.base import Batch
from ringfold.torch.training.hosted import Hosted
from ringfold_protos.errors import RingfoldError


class EvaluationLoop:
    def __init__(self, elastic: Hosted) -> None:
        self._elastic = elastic
        self._is_shared = self._has_gathered = False
        self._batch: Batch | None = None
        """This worker's in this turn. It is None for a stand-in."""
        self._gathered: set[int] | None = None
        """The batches whose values the script has been given in this turn."""

    def batches(self, loader: Any) -> Generator[Any, None, None]:
        self._full_size = getattr(loader.batch_sampler, "batch_size", 0)
        with self._elastic.evaluating(loader) as shared:
            self._map = shared
            for self._batch, loaded in shared.batches(1):
                yield loaded
            (self._is_shared,) = self._elastic.any_of("whether it gathers", [self._has_gathered])
            turns = shared.turns(lambda: self._gathered) if self._is_shared else shared.batches()
            for self._batch, loaded in turns:
                self._gathered = None
                yield loaded

    def share(self, value: Any, *, drops_repeats: bool = False) -> list[Any]:
        """The values of this turn's batches. Those after a lost one come again, in order."""
        self._has_gathered, batch = True, self._batch
        if drops_repeats and batch is not None and batch.size < self._full_size:
            value = gathering.first_rows(value, batch.size)
        if not self._is_shared:
            return [value]
        gathered = self._elastic.gather("gather", None if batch is None else (batch.number, value))
        found = dict(filter(None, gathered))
        found = {n: found[n] for n in itertools.takewhile(found.__contains__, self._map.awaited)}
        if self._gathered not in (None, found.keys()):
            raise RingfoldError(
                "a worker was lost between two gathers of one batch, so their rows do not match. "
                "Start the job again. To be safe from this, gather a batch's values in one call"
            )
        self._gathered = set(found)
        return list(found.values())

    def longest(self, lengths: list[int]) -> list[int]:
        gathered = self._elastic.gather("lengths", lengths) if self._is_shared else [lengths]
        return [max(each) for each in zip(*gathered, strict=True)]
