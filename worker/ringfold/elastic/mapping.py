"""`Elastic.map`: the workers share out a source's batches, and all get every result.

It goes through the source in stretches. After each, the workers gather their results, and share out
again any batches that a lost worker had.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from typing import Any

from ringfold.elastic.assignment import Turn, deal
from ringfold.elastic.checks import IN_MAP
from ringfold.elastic.driver import Driver
from ringfold.elastic.seeds import derive
from ringfold.elastic.sources.base import Batch, Piece, Source, Work
from ringfold.state.position import Cursor
from ringfold.values import portable
from ringfold_protos.errors import MismatchError

Function = Callable[[Any, int], Any]
"""Takes a batch, and its number."""

# A stretch has so many batches for each worker. Every worker holds all those of a stream.
_BATCHES_A_WORKER = 32
_STREAMED_BATCHES_A_WORKER = 4


class Maps:
    """Runs each `map` under a seed of its own."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._place: Hashable = None
        self._count = 0
        """Maps are counted from the last boundary, since a joiner has made all of those too."""

    @contextlib.contextmanager
    def open(self, source: Source) -> Iterator["SharedMap"]:
        driver, position = self._driver, self._driver.machine.position
        driver.merge_after_break()
        driver.boundary.begin_map()
        with driver.machine.mapping(), driver.trainee.gradients.suspended():
            place = position.step, position.item, position.loops, driver.loop is None
            self._place, self._count = place, self._count + 1 if place == self._place else 0
            shared = SharedMap(driver, source, derive(position.seed, "map", *place, self._count))
            with contextlib.closing(source):
                seed = position.seed if source.terms.seed is None else source.terms.seed
                source.open(seed, shared.forecast)
                yield shared


class SharedMap:
    def __init__(self, driver: Driver, source: Source, seed: int) -> None:
        self._driver, self._source, self._seed = driver, source, seed
        self._communicator, self._division = driver.communicator, driver.trainee.division
        self._is_alone = driver.entry.is_alone
        self._count, self._stop = 1, math.inf
        """The batches of a stretch, and the number of the first that is not wanted."""
        self._own_turns: Sequence[Turn] = ()
        """Those that this worker has yet to begin in this stretch."""
        self._next = Cursor()
        self.awaited: list[int] = []
        """In a turn of `turns`: the numbers of its batches."""
        self._has_told_of_notice = False

    def results(
        self, function: Function, stop: float = math.inf, batches_a_worker: int | None = None
    ) -> Iterator[Any]:
        """Goes on from the last batch that was taken, up to the one with the number `stop`."""
        usual = _STREAMED_BATCHES_A_WORKER if self._source.holds_batches else _BATCHES_A_WORKER
        count = (batches_a_worker or usual) * len(self._costs()) * self._division.parts
        for work in self._stretches(count, stop):
            yield from self._run_stretch(function, work)

    def batches(self, stop: float = math.inf) -> Iterator[tuple[Batch, Any]]:
        """As `results`, but each worker gets every batch, under its seed, and no call is made."""
        was_alone, self._is_alone = self._is_alone, True
        try:
            for work in self._stretches(1, stop):
                yield from ((piece.batch, self._load(piece)) for piece in self._pieces(work))
        finally:
            self._is_alone = was_alone

    def turns(self, used: Callable[[], Set[int] | None]) -> Iterator[tuple[Batch | None, Any]]:
        """For a script that gathers its results itself. All workers get a batch in every turn.

        A stand-in comes with None. After a turn, `used` gives the numbers of the batches whose
        results the script has got, or None if it has asked for none. The others come again.
        """
        for work in self._stretches(len(self._costs()), math.inf):
            missing = self._pieces(work)
            while missing:
                self.awaited = [piece.batch.number for piece in missing]
                own = missing[0 if self._is_alone else self._communicator.rank :][:1]
                yield own[0].batch if own else None, self._load([*own, *missing][0])
                reports = list(self._gather({piece.batch.number: None for piece in own}, work))
                if (done := used()) is None:
                    done = {number for report in reports for number in report["results"]}
                if any(report["has notice"] for report in reports):
                    self._driver.boundary.interrupt_map()
                missing = [piece for piece in missing if piece.batch.number not in done]

    def _stretches(self, count: int, stop: float) -> Iterator[Work]:
        self._count, self._stop = count, stop
        for work in self._works(self._next):
            self._next = work.after
            yield work

    def _works(self, cursor: Cursor) -> Iterator[Work]:
        while cursor.epoch == 0 and cursor.batch < self._stop:
            yield (
                work := self._source.take(cursor, int(min(self._count, self._stop - cursor.batch)))
            )
            cursor = work.after

    def _run_stretch(self, function: Function, work: Work) -> list[Any]:
        found: dict[int, Any] = {}
        missing = self._pieces(work)
        while True:
            turns = deal(self._division.turns(missing), self._costs())[self._communicator.id]
            with self._driver.checks.guarding(IN_MAP) if turns else contextlib.nullcontext():
                own = self._compute(function, turns)
            reports = list(self._gather(own, work))
            for report in reports:
                found |= report["results"]
            if any(report["has notice"] for report in reports):
                self._driver.boundary.interrupt_map()
            if not (missing := [piece for piece in missing if piece.batch.number not in found]):
                return [found[batch.number] for batch in work.batches]

    def _compute(self, function: Function, turns: Sequence[Turn]) -> dict[int, Any]:
        results = {}
        for number, turn in enumerate(turns, 1):
            # The workers of a replica must all make the same number of forward passes.
            if self._has_news_of_notice and self._communicator.replica is None:
                break
            self._own_turns = turns[number:]
            piece, counts = self._division.own(turn)
            result = function(self._load(piece), piece.batch.number)
            if counts:
                results[piece.batch.number] = result
        return results

    def _load(self, piece: Piece) -> Any:
        batch = self._source.load(piece)
        self._driver.trainee.seed(piece.seed)
        return batch

    def _gather(self, results: dict[int, Any], work: Work) -> Iterator[dict[str, Any]]:
        """Each worker decodes its own too, so that all return the same kinds of value."""
        terms = self._source.terms
        seen = [terms.samples, terms.batch_size, terms.seed, len(work.batches), work.digest]
        has_news = self._has_news_of_notice
        self._has_told_of_notice |= has_news
        own = portable.encode({"seen": seen, "results": results, "has notice": has_news}, "map's")
        gathered = {0: [own]} if self._is_alone else self._communicator.gather_bytes("map", own)
        for data in itertools.chain.from_iterable(gathered.values()):
            theirs = portable.decode(data)
            if theirs["seen"] != seen:
                raise MismatchError(
                    "the workers' sources for map() differ. Every worker must pass the whole of "
                    "the data, in one order"
                )
            yield theirs

    @property
    def _has_news_of_notice(self) -> bool:
        """After its last loop, a script runs on to its end."""
        driver = self._driver
        return driver.boundary.has_notice and driver.has_more and not self._has_told_of_notice

    def _pieces(self, work: Work) -> list[Piece]:
        return [Piece(each, 0, each.size, derive(self._seed, each.number)) for each in work.batches]

    def _costs(self) -> dict[int, float]:
        if self._is_alone:
            return {self._communicator.id: 1.0}
        return {member: replica[0].cost for member, replica in self._driver.boundary.votes.items()}

    def forecast(self) -> Iterator[Piece]:
        division, costs, own = self._division, self._costs(), self._communicator.id
        later = (
            turn
            for work in self._works(self._next)
            for turn in deal(division.turns(self._pieces(work)), costs)[own]
        )
        return (division.own(turn)[0] for turn in itertools.chain(self._own_turns, later))
