"""The collectives that only move bytes. All the leaves travel together."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ringfold import _native
from ringfold.collectives import small
from ringfold.collectives.pieces import Rows, by_rows, require_axis, whole
from ringfold.collectives.requests import (
    Allocate,
    Collective,
    RankAndSize,
    Request,
    Round,
    SmallCall,
)
from ringfold.collectives.signatures import Signature
from ringfold.lowering.transfers import Piece, Transfer, Wiring, size_of
from ringfold.schedules import choice, direct
from ringfold.schedules.steps import Schedule
from ringfold.values.dtypes import Array, Spec
from ringfold.values.tree import Tree

_Move = Callable[[Wiring, list[int], list[int]], Schedule]
"""The schedule that sends pieces of the first lengths, and receives pieces of the second."""


@dataclass(frozen=True)
class Broadcast(Request):
    word = "broadcast"
    copies_values = True

    root: int

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        root, specs = place.checked_rank("root", self.root), tree.specs
        inputs = [whole(specs)] if place.rank == root else []
        output = whole(specs, first=len(specs))

        def transfers(wiring: Wiring) -> list[Transfer]:
            return [Transfer(broadcast_schedule(wiring, size_of(output), root), inputs, [output])]

        def deliver(starts: list[int]) -> list[Transfer]:
            return [small.copy(small.shares(starts, [output], 0), output)]

        signature = Signature.of(self.word, tree.describe(), root=root)
        return Collective(
            signature,
            specs,
            transfers,
            reads_input=place.rank == root,
            returns_input=place.rank == root,
            plain_bytes=size_of(output),
            small=lambda wiring: small.from_root(
                wiring, whole(specs), root, deliver, is_split=False
            ),
        )


@dataclass(frozen=True)
class Permute(Request):
    word = "permute"
    copies_values = True

    pairs: Any

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        targets, specs = _checked_pairs(self.pairs, place), tree.specs
        sources = {target: source for source, target in targets.items()}
        length = size_of(whole(specs))
        inputs = [whole(specs), [(_native.ZEROS, 0, length)]]

        def transfers(wiring: Wiring) -> list[Transfer]:
            ends = targets.get(place.rank), sources.get(place.rank)
            schedule = direct.permute(wiring.layout, length, *ends)
            return [Transfer(schedule, inputs, [whole(specs, first=len(specs))])]

        signature = Signature.of(self.word, tree.describe(), pairs=sorted(targets.items()))
        return Collective(signature, specs, transfers, plain_bytes=length)

    @staticmethod
    def hashable(pairs: Any) -> Any:
        """`pairs` as part of a cache key. What is wrong with it is found, and refused, later."""
        return tuple(map(AllToAll.hashable, pairs)) if isinstance(pairs, Iterable) else pairs


@dataclass(frozen=True)
class Scatter(Request):
    word = "scatter"

    root: int

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        root, specs = place.checked_rank("root", self.root), tree.specs
        require_axis(tree, place.size, f"there are {place.size} workers")
        results = [spec.row for spec in specs]
        pieces = by_rows(specs, _one_row_each(place, specs))
        inputs, output = pieces if place.rank == root else [], whole(results, first=len(specs))

        def deliver(starts: list[int]) -> list[Transfer]:
            return [small.copy(small.shares(starts, pieces, place.rank), output)]

        return Collective(
            Signature.of(self.word, tree.describe(), root=root),
            results,
            lambda s: [Transfer(direct.scatter(s.layout, size_of(output), root), inputs, [output])],
            reads_input=place.rank == root,
            plain_bytes=size_of(output) * place.size,
            small=lambda wiring: small.from_root(
                wiring, small.joined(pieces), root, deliver, is_split=True
            ),
        )


@dataclass(frozen=True)
class AllGather(Request):
    word = "all_gather"

    concat: bool = False

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        return _gather(self.word, tree, place, _to_all, bool(self.concat))


@dataclass(frozen=True)
class AllGatherRows(Request):
    """Joins rows whose numbers every worker knows, and so needs no round to find them out."""

    word = "all_gather"

    rows: Rows

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        specs = tree.specs
        for path, spec, rows in zip(tree.paths, specs, self.rows[place.rank], strict=True):
            if spec.shape[0] != rows:
                raise ValueError(f"{path} has {spec.shape[0]} rows, but its place takes {rows}")
        totals = map(sum, zip(*self.rows, strict=True))
        results = [spec.row.stacked(total) for spec, total in zip(specs, totals, strict=True)]
        received = by_rows(results, self.rows, first=len(specs))

        def transfers(wiring: Wiring) -> list[Transfer]:
            schedule = _to_all(wiring, [], list(map(size_of, received)))
            return [Transfer(schedule, [whole(specs)], received)]

        signature = Signature.of(self.word, tree.describe(any_rows=True), rows=self.rows)
        return Collective(signature, results, transfers, plain_bytes=max(map(size_of, received)))

    def for_leaves(self, indices: Sequence[int]) -> Request:
        return AllGatherRows(tuple(tuple(rows[i] for i in indices) for rows in self.rows))


@dataclass(frozen=True)
class Gather(Request):
    word = "gather"

    concat: bool
    root: int

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        root = place.checked_rank("root", self.root)

        def move(wiring: Wiring, sent: list[int], received: list[int]) -> Schedule:
            return direct.gather(wiring.layout, sent[0], received, root)

        return _gather(self.word, tree, place, move, bool(self.concat), root)


@dataclass(frozen=True)
class Split(AllGather):
    """Gathers each worker's colour and key."""

    word = "split"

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


@dataclass(frozen=True)
class AllToAll(Request):
    word = "all_to_all"

    sizes: Any = None

    def compile(self, tree: Tree, place: RankAndSize) -> Collective:
        rows_vary = self.sizes is not None
        if rows_vary:
            sizes = _checked_sizes(self.sizes, place.size)
            require_axis(tree, sum(sizes), f"sizes adds up to {sum(sizes)}")
        else:
            sizes = [1] * place.size
            require_axis(tree, place.size, f"there are {place.size} workers")
        return _joining(
            Signature.of(
                self.word, tree.describe(any_rows=rows_vary), sizes="uneven" if rows_vary else None
            ),
            tree.specs,
            place,
            lambda wiring, sent, received: direct.all_to_all(wiring.layout, sent, received),
            parts=[spec.row for spec in tree.specs],
            rows_sent=[[rows] * len(tree.specs) for rows in sizes],
            rows_vary=rows_vary,
        )

    @staticmethod
    def hashable(sizes: Any) -> Any:
        """`sizes` as part of a cache key. What is wrong with it is found, and refused, later."""
        plain = sizes.tolist() if hasattr(sizes, "tolist") else sizes
        if not isinstance(plain, list | tuple):
            return plain
        # Other numbers stay in a list, which is never cached: (1.0,) would find the entry of (1,).
        return tuple(plain) if all(type(rows) is int for rows in plain) else list(plain)


def broadcast_schedule(wiring: Wiring, nbytes: int, root: int) -> Schedule:
    algorithm = choice.broadcast(wiring.layout, wiring.tuning.costs)
    return wiring.spread(algorithm(wiring.layout, nbytes, root), nbytes)


def _gather(
    word: str, tree: Tree, place: RankAndSize, move: _Move, concat: bool, root: int | None = None
) -> Collective:
    if concat:
        require_axis(tree)
    return _joining(
        Signature.of(word, tree.describe(any_rows=concat), root=root, concat=concat or None),
        tree.specs,
        place,
        move,
        parts=[spec.row if concat else spec for spec in tree.specs],
        rows_vary=concat,
        root=root,
    )


def _joining(
    signature: Signature,
    specs: Sequence[Spec],
    place: RankAndSize,
    move: _Move,
    *,
    parts: Sequence[Spec],
    rows_vary: bool,
    rows_sent: Rows | None = None,
    root: int | None = None,
) -> Collective:
    """A collective whose results are joined on axis 0 from rows like `parts`, some from each rank.

    The input goes as a whole, unless `rows_sent` splits it. Where the numbers of rows vary, a
    first round moves those numbers the same way as the data. With a `root`, only that rank gets a
    result.
    """
    receives = root in (None, place.rank)

    def transfer(wiring: Wiring, sent: list[Piece], received: list[Piece]) -> list[Transfer]:
        received = received if receives else []
        schedule = move(wiring, list(map(size_of, sent)), list(map(size_of, received)))
        return [Transfer(schedule, sent, received)]

    given = [whole(specs)] if rows_sent is None else by_rows(specs, rows_sent)

    def places(rows: Rows) -> list[Piece]:
        return by_rows([part.stacked(0) for part in parts], rows, first=len(specs))

    def data(wiring: Wiring, rows: Rows) -> list[Transfer]:
        return transfer(wiring, given, places(rows))

    def small_form(wiring: Wiring) -> SmallCall | None:
        def deliver(starts: list[int]) -> list[Transfer]:
            own = small.shares(starts, given, 0 if rows_sent is None else place.rank)
            result = small.joined(places(_one_row_each(place, specs)))
            return [small.copy(own, result)] if receives else []

        return small.from_all(
            wiring, small.joined(given), deliver, is_split=rows_sent is not None or root is not None
        )

    def rounds(wiring: Wiring, allocate: Allocate) -> Iterator[Round]:
        mine = np.array(rows_sent or [[spec.shape[0] for spec in specs]], np.int64)
        theirs = np.zeros((place.size, len(specs)), np.int64)
        line = len(specs) * mine.itemsize
        sent: list[Piece] = [[(0, j * line, line)] for j in range(len(mine))]
        received: list[Piece] = [[(1, j * line, line)] for j in range(place.size)]
        yield Round(lambda: transfer(wiring, sent, received), [mine, theirs], key="rows")

        rows = tuple(map(tuple, theirs.tolist()))
        results = [part.stacked(n) for part, n in zip(parts, theirs.sum(0).tolist(), strict=True)]
        arrays = allocate(results if receives else None, rows)
        yield Round(lambda: data(wiring, rows), arrays, key=rows, is_last=True)

    results = [part.stacked(place.size) for part in parts] if receives else None
    if rows_vary:
        return Collective(signature, results, rounds=rounds, rows_vary=True)
    return Collective(
        signature,
        results,
        lambda wiring: [
            replace(each, hears_every_rank=root is None and size_of(whole(specs)) > 0)
            for each in data(wiring, _one_row_each(place, specs))
        ],
        plain_bytes=size_of(whole(specs)),
        small=small_form,
    )


def _checked_sizes(sizes: Any, size: int) -> list[int]:
    try:
        rows = [operator.index(count) for count in sizes]
    except TypeError:
        raise TypeError(f"sizes must be a list of integers, not {sizes!r:.80}") from None
    if len(rows) != size or min(rows) < 0:
        raise ValueError(f"sizes must give 0 or more rows for each of {size} ranks, not {rows}")
    return rows


def _checked_pairs(pairs: Any, place: RankAndSize) -> dict[int, int]:
    """Each source's target."""
    is_list = isinstance(pairs, tuple | list)
    if not is_list or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
        raise TypeError(f"pairs must be a list of (source, target) ranks, not {pairs!r:.80}")
    targets = {
        place.checked_rank("a source", s): place.checked_rank("a target", t) for s, t in pairs
    }
    if len(set(targets.values())) != len(pairs):
        raise ValueError(f"a rank may be a source once and a target once, not as in {pairs!r:.80}")
    return targets


def _one_row_each(place: RankAndSize, specs: Sequence[Spec]) -> Rows:
    return [[1] * len(specs)] * place.size


def _to_all(wiring: Wiring, sent: list[int], received: list[int]) -> Schedule:
    algorithm = choice.all_gather(wiring.layout, sum(received), wiring.tuning.costs)
    channels = choice.channels_per_ring(wiring.layout, sum(received))
    return wiring.spread(algorithm(wiring.layout, received), max(received), channels)
