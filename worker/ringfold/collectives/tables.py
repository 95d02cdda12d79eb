"""Small tables in which every worker fills in a row, and then reads them all."""

from collections.abc import Generator

import numpy as np

from ringfold.collectives.reductions import AllReduce
from ringfold.collectives.requests import Collective, RankAndSize, Round
from ringfold.lowering.transfers import Wiring, among_siblings
from ringfold.values.dtypes import Array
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
    if from_siblings:
        alone = wiring.replica_size == 1
        row = row[None] if alone else (yield from _gather(wiring, row, among_own=True))
    return (yield from _gather(wiring, row, among_own=False))


def _gather(wiring: Wiring, row: Array, *, among_own: bool) -> Generator[Round, None, Array]:
    where = wiring.within_replica if among_own else wiring
    mine, table = np.zeros((2, where.layout.size, *row.shape), row.dtype)
    mine[where.layout.rank] = row
    placed = among_siblings if among_own else list
    yield Round(
        lambda: placed(_union(mine.nbytes).transfers(where)),
        [mine, table],
        key=("table", mine.nbytes, among_own),
    )
    gathered: Array = table
    return gathered


def _union(nbytes: int) -> Collective:
    return AllReduce("or").compile(Tree([np.zeros(nbytes, np.uint8)], None), RankAndSize(0, 1))
