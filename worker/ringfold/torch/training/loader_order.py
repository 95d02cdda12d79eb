"""The order of a `DataLoader`'s samples, as a function of the run's seed and the epoch."""

import contextlib
import itertools
import operator
import random
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from ringfold.elastic.orders import Epoch, Terms


class LoaderOrder:
    """Every worker runs the loader's own sampler, with all generators seeded alike."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        _check(loader)
        self._batch_sampler = cast(Any, loader.batch_sampler)
        inner = getattr(self._batch_sampler, "sampler", None)
        self._samplers: list[Any] = [self._batch_sampler, inner]
        if isinstance(inner, DistributedSampler) and inner.num_replicas > 1:
            raise TypeError("Elastic shares each batch out itself: drop the DistributedSampler")
        try:
            self.batches = len(self._batch_sampler)
        except TypeError:
            raise TypeError("the loader's sampler needs a __len__, to count the steps") from None
        if not self.batches:
            raise ValueError("the loader has no batches")
        generators = self._generators()
        self.is_seed_given = bool(generators)
        dataset: Any = loader.dataset
        self.terms = Terms(
            len(dataset) if hasattr(dataset, "__len__") else 0,
            getattr(self._batch_sampler, "batch_size", None) or 0,
            not isinstance(inner, SequentialSampler),
            generators[0].initial_seed() if generators else torch.initial_seed(),
        )

    def epoch(self, seed: int, number: int) -> Epoch:
        for sampler in self._samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(number)
        with self._seeded(int(np.random.SeedSequence([seed, number]).generate_state(1)[0])):
            batches = [
                list(each) for each in itertools.islice(self._batch_sampler, self.batches + 1)
            ]
        if len(batches) != self.batches or not all(batches):
            raise ValueError(
                f"the loader's sampler must give {self.batches} batches in every epoch, as its "
                "length says, and none of them empty"
            )
        try:
            indices = np.fromiter(map(operator.index, itertools.chain(*batches)), np.int64)
        except TypeError as error:
            raise TypeError(f"the loader's sampler must give integers: {error}") from None
        return Epoch(indices, np.cumsum([0, *map(len, batches)], dtype=np.int64))

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(sampler, "generator", None) for sampler in self._samplers)
        return [each for each in found if isinstance(each, torch.Generator)]

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """The script's own random numbers go on as if nothing had drawn any."""
        with contextlib.ExitStack() as restoring:
            restoring.callback(random.setstate, random.getstate())
            restoring.callback(np.random.set_state, np.random.get_state(legacy=False))
            for generator in (torch.default_generator, *self._generators()):
                restoring.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield


def _check(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Elastic needs a torch DataLoader, not {type(loader).__name__}. "
            "For other data, elastic.shares() gives indices"
        )
    if isinstance(loader.dataset, IterableDataset):
        raise TypeError(
            "a loader over an IterableDataset cannot be shared out, since a lost worker's samples "
            "could not be fetched again. Use a dataset with __getitem__ and __len__"
        )
    if loader.batch_sampler is None:
        raise TypeError(
            "a loader with batch_size=None cannot be shared out: give it a batch_size or a "
            "batch_sampler"
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise TypeError(
            f"a {type(loader).__name__} cannot be shared out, since its own __iter__ would be "
            "passed over. Use a plain DataLoader"
        )
