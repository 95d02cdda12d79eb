"""Small tables in which every worker fills in a row, and then reads them all."""

import functools
from collections.abc import Generator

import numpy as np

from ringfold.collectives.reductions import AllReduce
from ringfold.collectives.requests import Collective, RankAndSize, Round
from ringfold.lowering.transfers import Wiring, among_siblings
from ringfold.values.dtypes import Array, Spec
from ringfold.values.tree import Tree


def compile_kernels() -> None:
    """So that nobody waits for the compiler in a call."""
    _union(1)


def gather_rows(
    wiring: Wiring, row: Array, *, from_siblings: bool = False
) -> Generator[Round, None, Array]:
    """Returns the counterparts' rows by rank, or with `from_siblings` all by rank and index.

    Each worker's table is zero outside its own row, so an OR joins them, in as few hops as a small
    all-reduce takes.
    """
    layout = wiring.layout
    places = (layout.size, wiring.replica_size) if from_siblings else (layout.size,)
    table = np.zeros((*places, *row.shape), row.dtype)
    table[(layout.rank, wiring.index)[: len(places)]] = row
    return (yield from joined(wiring, table, from_siblings=from_siblings))


def gather_bytes(wiring: Wiring, data: bytes) -> Generator[Round, None, list[list[bytes]]]:
    """Returns every worker's, by rank and index. Their lengths may differ."""
    lengths = yield from gather_rows(wiring, np.array(len(data)), from_siblings=True)
    starts = lengths.cumsum().reshape(lengths.shape) - lengths
    table = np.zeros(lengths.sum(), np.uint8)
    table[starts[wiring.layout.rank, wiring.index] :][: len(data)] = np.frombuffer(data, np.uint8)
    table = yield from joined(wiring, table, from_siblings=True)
    return [
        [table[start:][:length].tobytes() for start, length in zip(*replica, strict=True)]
        for replica in zip(starts, lengths, strict=True)
    ]


def joined(
    wiring: Wiring, table: Array, *, from_siblings: bool = False
) -> Generator[Round, None, Array]:
    """The OR of the workers' tables."""
    union = _union(table.nbytes).transfers
    stages = [lambda: union(wiring), lambda: among_siblings(union(wiring.within_replica))]
    for number, stage in enumerate(stages[: 1 + (from_siblings and wiring.replica_size > 1)]):
        given, table = table, np.zeros_like(table)
        yield Round(stage, [given, table], key=("table", table.nbytes, number))
    return table


@functools.lru_cache(maxsize=64)
def _union(nbytes: int) -> Collective:
    tree = Tree([Spec((nbytes,), np.dtype(np.uint8))], None)
    return AllReduce("or").compile(tree, RankAndSize(0, 1))
