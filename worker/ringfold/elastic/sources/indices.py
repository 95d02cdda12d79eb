"""Samples that have indices. Every worker derives the same order from the seed and the epoch."""

import abc
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ringfold.elastic.sources.base import Batch, Piece, Source, Work, checked_count, cursor_after
from ringfold.state.position import Cursor, Terms
from ringfold.values.dtypes import Array

# A batch grows by at most one sample in this many, to make up for a lost worker's.
_GROWTH = 4
_HASHED_AT_ONCE = 1 << 16


class Indices:
    """A source of index arrays for `Elastic.steps` and `Elastic.map`.

    Args:
        samples: The size of the data set.
        batch_size: Counts the samples of all workers.
        shuffle: Whether each epoch has a random order of its own.
        seed: The whole run uses rank 0's.
    """

    def __init__(self, samples: int, batch_size: int, *, shuffle: bool = True, seed: int = 0):
        self._terms = Terms(
            checked_count("samples", samples, 1),
            checked_count("batch_size", batch_size, 1),
            bool(shuffle),
            checked_count("seed", seed, 0, 2**64 - 1),
        )

    def __len__(self) -> int:
        return -(-self._terms.samples // self._terms.batch_size)

    def __iter__(self) -> Iterator[Array]:
        """Yields the first epoch's batches, as in one process."""
        assert self._terms.seed is not None
        order = Permutations(self).order(self._terms.seed, 0)
        return map(order.batch, range(len(self)))


@dataclass(frozen=True)
class Order:
    """One epoch's. Batch b is `indices[starts[b] : starts[b + 1]]`."""

    indices: Array | range
    starts: Array | range
    """The last may lie past the end."""
    digest: int = 0

    @classmethod
    def in_batches_of(cls, size: int, indices: Array | range) -> "Order":
        return cls(indices, range(0, len(indices) + size, size))

    def batch(self, number: int) -> Array:
        return _wide(self.indices[self.starts[number] : self.starts[number + 1]])

    def with_digest(self) -> "Order":
        """Checkpoints hold it, so it must never change."""
        digest = 0
        for start in range(0, len(self.indices), _HASHED_AT_ONCE):
            digest = zlib.crc32(_wide(self.indices[start : start + _HASHED_AT_ONCE]).data, digest)
        for start in range(0, len(self.starts), _HASHED_AT_ONCE):
            starts = _wide(self.starts[start : start + _HASHED_AT_ONCE]).clip(max=len(self.indices))
            digest = zlib.crc32(starts.data, digest)
        return replace(self, digest=digest)


class IndexSource(Source):
    """A batch's content is the indices of its samples."""

    batches: int
    is_cut = True

    def __init__(self) -> None:
        self._orders: dict[tuple[int, int], Order] = {}

    @abc.abstractmethod
    def order(self, seed: int, epoch: int) -> Order: ...

    def take(self, cursor: Cursor, count: int) -> Work:
        """Each batch takes on as many owed samples as it may."""
        order, owed, batches = self._order(self._seed, cursor.epoch), cursor.owed, []
        for number in range(cursor.batch, min(cursor.batch + count, self.batches)):
            rows = order.batch(number)
            if owed:
                extra = -(-len(rows) // _GROWTH)
                rows, owed = np.concatenate([rows, owed[:extra]]), owed[extra:]
            batches.append(Batch(cursor.epoch, number, len(rows), rows))
        after = cursor_after(replace(cursor, owed=owed), len(batches), self.batches)
        digest = zlib.crc32(np.array(cursor.owed, np.int64).data, order.digest)
        return Work(replace(cursor, digest=order.digest), batches, after, digest)

    def _order(self, seed: int, epoch: int) -> Order:
        """A forecast may be one epoch ahead, so two are kept."""
        if (seed, epoch) not in self._orders:
            self._orders = {k: v for k, v in self._orders.items() if k == (seed, epoch - 1)}
            self._orders[seed, epoch] = self.order(seed, epoch)
        return self._orders[seed, epoch]


class Permutations(IndexSource):
    def __init__(self, indices: Indices) -> None:
        super().__init__()
        self.terms, self.batches = indices._terms, len(indices)

    def order(self, seed: int, epoch: int) -> Order:
        samples, size = self.terms.samples, self.terms.batch_size
        if not self.terms.shuffle:
            return Order.in_batches_of(size, range(samples))
        indices = np.arange(samples, dtype=index_dtype(samples))
        # Checkpoints rely on this order, and NumPy promises to keep only this generator's.
        np.random.RandomState([*divmod(seed, 2**32), epoch]).shuffle(indices)
        return Order.in_batches_of(size, indices)

    def load(self, piece: Piece) -> Array:
        return rows_of(piece).copy()


def rows_of(piece: Piece) -> Array:
    rows: Array = piece.batch.content[piece.start : piece.stop]
    return rows


def index_dtype(samples: int) -> type[np.signedinteger[Any]]:
    return np.int32 if samples < 2**31 else np.int64


def _wide(values: Array | range) -> Array:
    if isinstance(values, range):
        return np.arange(values.start, values.stop, values.step, dtype=np.int64)
    return values.astype(np.int64)
