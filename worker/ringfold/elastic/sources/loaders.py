"""A `DataLoader` as a source."""

import array
import contextlib
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SequentialSampler,
)
from torch.utils.data._utils.pin_memory import pin_memory

from ringfold.elastic.seeds import Generators, derive
from ringfold.elastic.sources import loading
from ringfold.elastic.sources.base import STAND_INS, Piece, Source
from ringfold.elastic.sources.indices import IndexSource, Order, index_dtype, rows_of
from ringfold.elastic.sources.loading import Loading, Loadings, Request
from ringfold.elastic.sources.streams import Stream
from ringfold.state.position import Terms
from ringfold.values.dtypes import Array


def loader_source(loader: DataLoader[Any], loadings: Loadings) -> Source:
    _check_is_whole(loader)
    if type(loader).__iter__ is not DataLoader.__iter__:
        return Stream(loader, loader, Generators())  # Its own way of iterating must run.
    if isinstance(loader.dataset, IterableDataset):
        return StreamLoader(loader)
    return IndexLoader(loader, loadings)


def check_can_be_shared(loader: Any) -> None:
    """For `batches`, which must be able to load any sample again, and in any batch."""
    if not isinstance(loader, DataLoader):
        problem = f"batches() needs a torch DataLoader, not {type(loader).__name__}"
    elif isinstance(loader.dataset, IterableDataset):
        problem = "batches() cannot load a lost worker's samples again from an IterableDataset"
    elif loader.batch_sampler is None:
        problem = "batches() cannot cut the batches of a loader with batch_size=None"
    elif type(loader).__iter__ is not DataLoader.__iter__:
        problem = f"batches() would pass over the own __iter__ of a {type(loader).__name__}"
    else:
        return _check_is_whole(loader)
    raise TypeError(f"{problem}. Use steps(), which takes any source")


class IndexLoader(IndexSource):
    """Every worker runs the loader's own sampler, with all generators seeded alike."""

    def __init__(self, loader: DataLoader[Any], loadings: Loadings) -> None:
        super().__init__()
        self.is_cut = loader.batch_sampler is not None
        self._loader, self._loadings = loader, loadings
        self._loading: Loading | None = None
        self._outer: Any = loader.batch_sampler if self.is_cut else loader.sampler
        self._inner: Any = getattr(self._outer, "sampler", None) if self.is_cut else self._outer
        self._is_regular = not self.is_cut or type(self._outer) is BatchSampler
        """Whether all batches but the last have one size, so that their starts need no room."""
        try:
            self.batches = len(loader)
        except TypeError:
            raise TypeError("the loader's sampler needs a __len__, to count the steps") from None
        if not self.batches:
            raise ValueError("the loader has no batches")
        dataset: Any = loader.dataset
        self.terms = Terms(
            len(dataset) if hasattr(dataset, "__len__") else 0,
            getattr(self._outer, "batch_size", None) or 0,
            not isinstance(self._inner, SequentialSampler),
            next((each.initial_seed() for each in self._generators()), None),
        )

    def order(self, seed: int, epoch: int) -> Order:
        for sampler in (self._outer, self._inner):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        size = self._outer.batch_size if self.is_cut and self._is_regular else 1
        if self._is_regular and type(self._inner) is SequentialSampler:
            return Order.in_batches_of(size, range(min(len(self._inner), self.batches * size)))
        with self._seeded(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0])):
            indices, starts = self._drawn()
        order = Order.in_batches_of(size, indices) if self._is_regular else Order(indices, starts)
        return order.with_digest()

    def warm_up(self, seed: int) -> None:
        order = self._order(seed if self.terms.seed is None else self.terms.seed, 0)
        self._started().warm_up(Request(0, 0, order.batch(0)[:STAND_INS].tolist()))

    def load(self, piece: Piece) -> Any:
        return self._started().load(_request(piece), self._later_requests())

    def load_aside(self, piece: Piece) -> Any:
        return self._started().fetcher[_request(piece)]

    def close(self) -> None:
        if self._loading is not None:
            self._loadings.put_back(self._loader, self._loading)
        self._loading = None

    def _started(self) -> Loading:
        self._loading = self._loading or self._loadings.take(self._loader)
        return self._loading

    def _later_requests(self) -> Iterator[Request]:
        yield from map(_request, self._forecast())

    def _drawn(self) -> tuple[Array, Array]:
        """The samples' indices and the batches' starts, with no Python object for each."""
        indices = array.array(np.dtype(index_dtype(self.terms.samples or 2**31)).char)
        starts, count = array.array("q", [0]), 0
        for count, batch in enumerate(itertools.islice(self._outer, self.batches + 1), 1):
            length = len(indices)
            try:
                indices.extend(map(operator.index, batch if self.is_cut else [batch]))
            except (TypeError, OverflowError) as error:
                raise TypeError(f"the loader's sampler must give integers: {error}") from None
            if len(indices) == length:
                raise ValueError(f"the loader's sampler gave an empty batch, as its number {count}")
            if not self._is_regular:
                starts.append(len(indices))
        if count != self.batches:
            raise ValueError(
                f"the loader's sampler must give {self.batches} batches in every epoch, as its "
                "length says"
            )
        return np.asarray(indices), np.asarray(starts)

    def _generators(self) -> list[torch.Generator]:
        found = (getattr(sampler, "generator", None) for sampler in (self._outer, self._inner))
        return [each for each in found if isinstance(each, torch.Generator)]

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with Generators().seeded(seed), contextlib.ExitStack() as restoring:
            for generator in self._generators():
                restoring.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            yield


class StreamLoader(Stream):
    """Every worker reads all the samples of a batch, and collates only its own."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader, loader.dataset, Generators())
        self.is_cut = loader.batch_size is not None
        self.terms = replace(self.terms, batch_size=loader.batch_size or 1)
        self.trusts_state_dict &= not loader.num_workers  # Each process reads a copy of its own.
        self._loader = loader

    def iterate(self, seed: int) -> Iterator[Any]:
        given = self._loader
        options = {"batch_size": given.batch_size, "drop_last": given.drop_last}
        reader = loading.loader_like(
            given, given.dataset, **options, pin_memory=False, persistent_workers=False
        )
        reader.generator.manual_seed(seed)
        return _Reading(loading.start_processes(reader))

    def size_of(self, content: Any) -> int:
        return len(content) if self.is_cut else 1

    def prepared(self, content: Any, piece: Piece) -> Any:
        with self._generators.seeded(derive(piece.seed, "load")):
            batch = self._loader.collate_fn(
                content[piece.start : piece.stop] if self.is_cut else content
            )
        pins = self._loader.pin_memory and torch.accelerator.is_available()
        return pin_memory(batch) if pins else batch


class _Reading:
    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def close(self) -> None:
        loading.stop_processes(self._batches)


def _request(piece: Piece) -> Request:
    return Request(piece.batch.epoch, derive(piece.seed, "load"), rows_of(piece).tolist())


def _check_is_whole(loader: DataLoader[Any]) -> None:
    for sampler in (loader.sampler, getattr(loader.batch_sampler, "sampler", None)):
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
            raise TypeError("Elastic shares each batch out itself: drop the DistributedSampler")
