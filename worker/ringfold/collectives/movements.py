"""The collectives that only move bytes. All the leaves travel together."""

import abc
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ringfold.collectives.base import Call, Collective, Seat, by_rows, require_axis, size_of, whole
from ringfold.execution.executor import Executor
from ringfold.execution.lowering import Piece, Runnable, Site, Transfer, lower
from ringfold.schedules import direct, rewrites, ring
from ringfold.schedules.steps import Schedule
from ringfold.values.dtypes import Array, Spec
from ringfold.values.tree import Tree

Rows = Sequence[Sequence[int]]
"""For each rank, the rows of each leaf that come from it or go to it."""


class Broadcast(Collective):
    word = "broadcast"

    def __init__(self, tree: Tree, seat: Seat, name: str | None, root: int) -> None:
        self._root = seat.checked_rank("root", root)
        super().__init__(name, tree.describe(), root=self._root)
        self.tree, self.results, self.reads_input = tree, tree.specs, seat.rank == self._root

    def transfers(self, site: Site) -> list[Transfer]:
        specs = self.tree.specs
        inputs = [_all(specs)] if self.reads_input else []
        output = _all(specs, first=len(specs))
        schedule = ring.broadcast(site.layout, size_of(output), self._root)
        return [Transfer(_spread(site, schedule, size_of(output)), inputs, [output])]


class Scatter(Collective):
    word = "scatter"

    def __init__(self, tree: Tree, seat: Seat, name: str | None, root: int) -> None:
        self._root = seat.checked_rank("root", root)
        require_axis(tree, seat.size, f"there are {seat.size} workers")
        super().__init__(name, tree.describe(), root=self._root)
        self.tree, self.reads_input = tree, seat.rank == self._root
        self.results = self._rows = [spec.row for spec in tree.specs]

    def transfers(self, site: Site) -> list[Transfer]:
        specs = self.tree.specs
        inputs = _split(specs, _one_row_each(site, specs)) if self.reads_input else []
        output = _all(self._rows, first=len(specs))
        return [
            Transfer(direct.scatter(site.layout, size_of(output), self._root), inputs, [output])
        ]


class _Joining(Collective, abc.ABC):
    """Results are joined on axis 0 from a part for each rank.

    Where the parts' lengths vary, the call first moves those lengths the same way as the data.
    """

    def __init__(
        self, tree: Tree, name: str | None, parts: list[Spec], varies: bool, **options: object
    ) -> None:
        lines = tree.describe(_with_any_rows) if varies else tree.describe()
        super().__init__(name, lines, **options)
        self.tree, self.rows_vary = tree, varies
        self._parts = parts

    @abc.abstractmethod
    def _move(self, site: Site, sent: list[Piece], received: list[Piece]) -> Schedule: ...

    def _rows_sent(self, site: Site) -> Rows | None:
        """The rows for each rank, or None if the input goes as a whole."""
        return None

    def transfers(self, site: Site) -> list[Transfer]:
        return [self._transfer(site, _one_row_each(site, self._parts))]

    def run(self, call: Call, executor: Executor) -> None:
        if not self.rows_vary:
            super().run(call, executor)
            return
        rows = self._exchange_rows(executor)
        totals = [sum(counts) for counts in zip(*rows, strict=True)]
        results = [part.stacked(total) for part, total in zip(self._parts, totals, strict=True)]
        arrays = call.arrays(None if self.results is None else results)
        executor.run(self._lower_uneven(executor.site, rows), arrays)

    def _transfer(self, site: Site, rows: Rows) -> Transfer:
        specs, rows_sent = self.tree.specs, self._rows_sent(site)
        sent = [_all(specs)] if rows_sent is None else _split(specs, rows_sent)
        joined = [part.stacked(0) for part in self._parts]
        received = [] if self.results is None else _split(joined, rows, first=len(specs))
        return Transfer(self._move(site, sent, received), sent, received)

    @functools.lru_cache(maxsize=16)  # noqa: B019 (it pins at most 16 small collectives)
    def _lower_uneven(self, site: Site, rows: Rows) -> Runnable:
        return lower(site, [self._transfer(site, rows)])

    def _exchange_rows(self, executor: Executor) -> Rows:
        site, specs = executor.site, self.tree.specs
        mine = np.array(self._rows_sent(site) or [[spec.shape[0] for spec in specs]], np.int64)
        theirs = np.zeros((site.layout.size, len(specs)), np.int64)
        line = len(specs) * mine.itemsize
        sent: list[Piece] = [[(0, j * line, line)] for j in range(len(mine))]
        receivers = 0 if self.results is None else site.layout.size
        received: list[Piece] = [[(1, j * line, line)] for j in range(receivers)]
        transfer = Transfer(self._move(site, sent, received), sent, received)
        executor.run(lower(site, [transfer], closes=False), [mine, theirs])
        return tuple(map(tuple, theirs.tolist()))


class AllGather(_Joining):
    word = "all_gather"

    def __init__(
        self, tree: Tree, seat: Seat, name: str | None, concat: bool, **options: object
    ) -> None:
        if concat:
            require_axis(tree)
        parts = [spec.row if concat else spec for spec in tree.specs]
        super().__init__(tree, name, parts, bool(concat), **options, concat=bool(concat) or None)
        self.results = [part.stacked(seat.size) for part in parts]

    def _move(self, site: Site, sent: list[Piece], received: list[Piece]) -> Schedule:
        lengths = list(map(size_of, received))
        return _spread(site, ring.all_gather(site.layout, lengths), max(lengths))


class Gather(AllGather):
    word = "gather"

    def __init__(self, tree: Tree, seat: Seat, name: str | None, concat: bool, root: int) -> None:
        self._root = seat.checked_rank("root", root)
        super().__init__(tree, seat, name, concat, root=self._root)
        if seat.rank != self._root:
            self.results = None

    def _move(self, site: Site, sent: list[Piece], received: list[Piece]) -> Schedule:
        return direct.gather(
            site.layout, size_of(sent[0]), list(map(size_of, received)), self._root
        )


class Split(AllGather):
    """Gathers each worker's colour and key."""

    word = "split"

    def __init__(self, tree: Tree, seat: Seat, name: str | None) -> None:
        super().__init__(tree, seat, name, concat=False)

    @staticmethod
    def choice(color: int | None, key: int) -> Array:
        try:
            colored = (0, 0) if color is None else (1, operator.index(color))
            return np.array([*colored, operator.index(key)], np.int64)
        except (TypeError, OverflowError):
            raise TypeError(
                f"color and key must be 64-bit integers, not {color!r}, {key!r}"
            ) from None

    @staticmethod
    def ranks_with(color: int, choices: Array) -> list[int]:
        keys = {rank: key for rank, (*c, key) in enumerate(choices.tolist()) if c == [1, color]}
        return sorted(keys, key=keys.__getitem__)


class AllToAll(_Joining):
    word = "all_to_all"

    def __init__(self, tree: Tree, seat: Seat, name: str | None, sizes: Any) -> None:
        if sizes is None:
            require_axis(tree, seat.size, f"there are {seat.size} workers")
            self._sizes = [1] * seat.size
        else:
            self._sizes = _checked_sizes(sizes, seat.size)
            require_axis(tree, sum(self._sizes), f"sizes adds up to {sum(self._sizes)}")
        parts = [spec.row for spec in tree.specs]
        varies = sizes is not None
        super().__init__(tree, name, parts, varies, sizes="uneven" if varies else None)
        self.results = tree.specs

    def _rows_sent(self, site: Site) -> Rows:
        return [[rows] * len(self._parts) for rows in self._sizes]

    def _move(self, site: Site, sent: list[Piece], received: list[Piece]) -> Schedule:
        return direct.all_to_all(
            site.layout, list(map(size_of, sent)), list(map(size_of, received))
        )


def hashable_sizes(sizes: Any) -> Any:
    """`sizes` as part of a cache key. What is wrong with it is found, and refused, later."""
    plain = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(plain, list | tuple):
        return plain
    # A list is no key, so 1.0 cannot pass for a cached 1.
    return tuple(plain) if all(type(rows) is int for rows in plain) else list(plain)


def _checked_sizes(sizes: Any, size: int) -> list[int]:
    try:
        rows = [operator.index(count) for count in sizes]
    except TypeError:
        raise TypeError(f"sizes must be a list of integers, not {sizes!r:.80}") from None
    if len(rows) != size or min(rows) < 0:
        raise ValueError(f"sizes must give 0 or more rows for each of {size} ranks, not {rows}")
    return rows


def _with_any_rows(spec: Spec) -> str:
    return f"{spec.dtype}[{', '.join(['any', *map(str, spec.shape[1:])])}]"


def _all(specs: Sequence[Spec], first: int = 0) -> Piece:
    return whole(specs, range(len(specs)), first)


def _split(specs: Sequence[Spec], rows: Rows, first: int = 0) -> list[Piece]:
    return by_rows(specs, rows, range(len(specs)), first)


def _one_row_each(site: Site, specs: Sequence[Spec]) -> Rows:
    return [[1] * len(specs)] * site.layout.size


def _spread(site: Site, schedule: Schedule, chunk_bytes: int) -> Schedule:
    connections = site.tuning.connections_per_ring(len(site.layout.rings), chunk_bytes)
    return rewrites.spread(schedule, connections)
