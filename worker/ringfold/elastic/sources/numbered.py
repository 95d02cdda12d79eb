"""Batches that are fetched whole by their numbers: a sequence's, or a function's.

A fetch may draw from the global generators, so no other thread can do it. The loop's own thread
fetches ahead instead, whenever it would wait for its device or for the other workers.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ringfold.elastic.seeds import Generators, derive
from ringfold.elastic.sources.base import Batch, Piece, Source, Work, cursor_after
from ringfold.elastic.sources.fingerprints import fingerprint
from ringfold.state.position import Cursor, Terms

_FETCHED_AHEAD = 2


class Numbered(Source):
    """`batches` is None for a function, whose one epoch never ends."""

    def __init__(
        self, fetch: Callable[[int], Any], batches: int | None, generators: Generators
    ) -> None:
        self.batches, self.is_endless = batches, batches is None
        self.terms = Terms(
            batches or 0, 1, False, None, "function" if batches is None else "sequence"
        )
        self.meanwhile = self._fetch_ahead
        self._fetch, self._generators = fetch, generators
        self._fetched: dict[Piece, Any] = {}

    def take(self, cursor: Cursor, count: int) -> Work:
        if self.batches is not None:
            count = min(count, self.batches - cursor.batch)
        batches = [Batch(cursor.epoch, cursor.batch + offset, 1) for offset in range(count)]
        return Work(cursor, batches, cursor_after(cursor, count, self.batches))

    def load(self, piece: Piece) -> Any:
        if piece in self._fetched:
            return self._fetched.pop(piece)
        with self._generators.seeded(derive(piece.seed, "load")):
            return self._fetch(piece.batch.number)

    def close(self) -> None:
        self._fetched.clear()

    def _fetch_ahead(self) -> bool:
        wanted = list(itertools.islice(self._forecast(), _FETCHED_AHEAD))
        self._fetched = {piece: self._fetched[piece] for piece in wanted if piece in self._fetched}
        if missing := [piece for piece in wanted if piece not in self._fetched]:
            self._fetched[missing[0]] = self.load(missing[0])
        return bool(missing)


class Listed(Numbered):
    """Batches that are in memory. A fetch costs nothing, so each step's first is compared."""

    disagreement = "the workers' lists of batches differ"
    remedy = (
        "Every worker must have the same, so seed what makes them, and shuffle a fresh copy in "
        "each item of epochs(), and not the list itself"
    )

    def open(self, seed: int, forecast: Callable[[], Iterator[Piece]]) -> None:
        super().open(seed, forecast)
        self.meanwhile = None

    def take(self, cursor: Cursor, count: int) -> Work:
        work = super().take(cursor, count)
        digest = fingerprint(self._fetch(cursor.batch)) if work.batches else 0
        return replace(work, at=replace(cursor, digest=digest), digest=digest)
