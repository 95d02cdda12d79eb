"""The order of the samples. Every worker derives the same from the seed and the epoch."""

import functools
import numbers
import zlib
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ringfold.values.dtypes import Array


@dataclass(frozen=True)
class Terms:
    """What decides the order. A joiner and a resumed job must be on the run's terms."""

    samples: int
    batch_size: int
    shuffle: bool
    seed: int


@dataclass(frozen=True)
class Epoch:
    """Batch b is `indices[starts[b] : starts[b + 1]]`."""

    indices: Array
    starts: Array

    def batch(self, number: int) -> Array:
        return self.indices[self.starts[number] : self.starts[number + 1]]

    @functools.cached_property
    def digest(self) -> int:
        return zlib.crc32(self.starts.data, zlib.crc32(self.indices.data))


class Order(Protocol):
    terms: Terms
    """This worker's. The run goes by the seed of its rank 0."""
    is_seed_given: bool
    """Whether the user chose the seed, and so must choose the same to resume."""
    batches: int
    """In each epoch."""

    def epoch(self, seed: int, number: int) -> Epoch: ...


class Permutations:
    """The order of `Elastic.shares`."""

    is_seed_given = True

    def __init__(self, samples: int, batch_size: int, shuffle: bool, seed: int) -> None:
        self.terms = Terms(
            checked_count("samples", samples, 1),
            checked_count("batch_size", batch_size, 1),
            bool(shuffle),
            checked_count("seed", seed, 0, 2**64 - 1),
        )
        self.batches = -(-self.terms.samples // self.terms.batch_size)

    def epoch(self, seed: int, number: int) -> Epoch:
        samples = self.terms.samples
        indices = np.arange(samples, dtype=np.int64)
        if self.terms.shuffle:
            # Checkpoints rely on this order, and NumPy promises to keep only this generator's.
            np.random.RandomState([*divmod(seed, 2**32), number]).shuffle(indices)
        return Epoch(indices, np.append(np.arange(0, samples, self.terms.batch_size), samples))


def checked_count(name: str, value: Any, lowest: int, highest: int = 2**53) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, not {value}")
    return int(value)
