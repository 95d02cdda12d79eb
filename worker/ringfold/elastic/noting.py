"""Steps for a framework's own loop, which must learn what each micro-batch found.

A framework logs losses and updates metrics once for each batch, wherever that was computed. So each
micro-batch leaves a *note*, and every worker ends the step with all of them. The notes are gathered
just before the call that ends the averaging, so they are those of exactly the samples that counted.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ringfold.api.communicator import Team
from ringfold.elastic.assignment import Turn
from ringfold.elastic.driver import Driver
from ringfold.elastic.loop import Loop
from ringfold.elastic.policies.averaging import AveragedStep, AverageEveryStep
from ringfold.elastic.policies.local import LocalStep
from ringfold.elastic.short_form import SharedStep
from ringfold.elastic.sources.base import Piece, Work
from ringfold.values import portable


class Note(NamedTuple):
    size: int
    """The micro-batch's samples, or 1 if it was given out whole."""
    value: Any


class NotedStep(AveragedStep):
    """Its batches count alike, as frameworks have it, even if the last is short."""

    needs_micro_batch = False
    """Whether a hot spare gets a stand-in, for a script whose update is in its inner loop."""
    piece: Piece
    """The micro-batch in hand."""

    def __init__(self, loop: Loop, work: Work, policy: AverageEveryStep) -> None:
        super().__init__(loop, work, policy)
        self.work = work
        self.notes: list[list[Note]] = []
        """After the iteration: for each batch, those of its micro-batches in order."""
        self._own_notes: list[tuple[int, int, int, Any]] = []
        self._has_had_micro_batch = False

    @property
    def counts(self) -> bool:
        """False for a stand-in."""
        return self._current("counts").counts

    @property
    def weight(self) -> float:
        return self._current("weight").weight

    def note(self, value: Any) -> None:
        if self.counts and not self.is_repeated(self.piece):
            piece = self.piece
            self._own_notes.append((piece.batch.number, piece.start, piece.size, value))

    def _begin_sums(self) -> None:
        super()._begin_sums()
        self._own_notes = []

    def _compute(self, turns: Sequence[Turn], *, is_timed: bool) -> Iterator[Any]:
        if self.needs_micro_batch and not (turns or self._has_had_micro_batch):
            loaded = self.loop.source.load_any(piece := self._stand_in)
            with self._computing(piece, counts=False, is_last=False):
                yield loaded
        self._has_had_micro_batch = True
        yield from super()._compute(turns, is_timed=is_timed)

    @contextlib.contextmanager
    def _computing(self, piece: Piece, *, counts: bool, is_last: bool) -> Iterator[None]:
        self.piece, largest = piece, max(batch.size for batch in self.work.batches)
        with super()._computing(piece, counts=counts, is_last=is_last):
            self._current("a batch").weight *= largest / piece.batch.size
            yield

    def _before_closing(self) -> None:
        found = sorted(_gathered(self.team, self._own_notes), key=lambda each: each[:2])
        self.notes = [
            [Note(size, value) for number, _, size, value in found if number == batch.number]
            for batch in self.work.batches
        ]


class NotedLocalStep(NotedStep, LocalStep):
    """Its notes are those of this worker's own site."""


class NotedShare:
    """The same for a step that updates the model itself, and so cannot be computed again."""

    def __init__(self, driver: Driver, loop: Loop, work: Work) -> None:
        self.work, self.notes = work, list[list[Note]]()
        self._loop, self._own_notes = loop, list[tuple[int, Any]]()
        loop.step = self._step = SharedStep(driver, loop, work)

    def micro_batches(self) -> Iterator[Any]:
        yield from self._step.batches()
        self.notes = [[Note(*each) for each in _gathered(self._loop.communicator, self._own_notes)]]

    @property
    def size(self) -> int:
        """Of the share in hand."""
        return 0 if self._step.share is None else len(self._step.share.indices)

    def note(self, value: Any) -> None:
        if (share := self._step.share) is not None and not share.is_empty:
            self._own_notes.append((self.size, value))

    def finish(self) -> None:
        self._step.finish()


def _gathered(team: Team, own: list[Any]) -> list[Any]:
    """Each worker decodes its own too, so that all have the same kinds of value."""
    gathered = team.gather_bytes("the step's notes", portable.encode(own, "the notes"))
    return [each for replica in gathered.values() for each in portable.decode(replica[0])]
