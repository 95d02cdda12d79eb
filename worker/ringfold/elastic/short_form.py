"""A step of `batches` or `shares`, whose body runs once for each batch on every worker.

The body cannot run again within a step, so a lost worker's samples are owed, and later batches take
them on. The step's gradients decide who was lost. Where the loop does not average those itself,
they are taken to be the largest thing that the script reduces.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ringfold.api.communicator import Members
from ringfold.elastic.driver import Driver
from ringfold.elastic.loop import Loop
from ringfold.elastic.machine import Event
from ringfold.elastic.policies.closing import close_round
from ringfold.elastic.shares import Share, Weights, correction, gathered_weights, weighted_mean
from ringfold.elastic.sources.base import Batch, Piece, Source, Work
from ringfold.state.position import Cursor, Options
from ringfold_protos.errors import RingfoldError

SHORT_FORM_AVERAGES = (
    "batches(), shares() and Lightning's manual optimization average in every step, so they cannot "
    "take local=. Use steps(), or automatic optimization"
)


class SharedStep:
    """One batch, or several whose gradients are accumulated."""

    def __init__(self, driver: Driver, loop: Loop, work: Work) -> None:
        if driver.merges is not None:
            raise ValueError(SHORT_FORM_AVERAGES)
        self.cursor = work.at
        """It stands after the batches that have been taken."""
        self.share: Share | None = None
        """The one in hand."""
        self.shares: list[Share] = []
        """Those since the script last updated its state."""
        self._driver, self._loop, self._work = driver, loop, work
        self._communicator, self._trainee = loop.communicator, loop.trainee
        self._roster = loop.communicator.members, loop.communicator.rank
        self._seeds: dict[Share, int] = {}
        self._extra_batches = 0
        self._back_to_schedules: Callable[[], None] = lambda: None
        self._weights: Weights | None = None
        """Those that were given for the next backward pass."""
        self._passes: list[tuple[Share, Weights]] = []
        """Those that have yet to be averaged."""
        self._size = 0
        """How many members they were scaled for."""
        self._averagings = self._backward_averagings = 0
        self._counts = True
        self._communicator.take_largest_reduction()

    def batches(self) -> Iterator[Any]:
        """What is still owed after the loop's last batch comes as more batches of this step."""
        yield from self._run(self._take())
        while self._trainee.gradients.is_accumulating and self._has_more:
            yield from self._run(self._take())
        count = len(self.shares)
        self._settle()
        while self.cursor.owed and not self._has_more:
            self._loop.boundary.forget_votes()
            for batch in self._owed_batches(count):
                self._back_to_schedules()
                yield from self._run(self._share_out(batch, is_owed=True))
            self._settle()

    def _take(self) -> tuple[Share, Any]:
        """Adds the source's next batch to this step, and loads this worker's share of it."""
        work = self._loop.source.take(self.cursor, 1) if self._seeds else self._work
        self.cursor, self._loop.epoch = work.after, work.at.epoch
        if not self._has_more:
            self._back_to_schedules = self._trainee.hold_schedules()
        return self._share_out(work.batches[0], is_owed=False)

    def weigh(self, weight: float) -> None:
        assert self.share is not None
        self._weights = self._weights_for(self.share, weight)

    def _weights_for(self, share: Share, weight: float) -> Weights:
        return gathered_weights(self._communicator, 0.0 if share.is_empty else weight)

    def mean(self, x: Any, weight: float | None) -> Any:
        assert self.share is not None
        trainee, boundary = self._trainee, self._loop.boundary
        weights = self.share.weights if weight is None else self._weights_for(self.share, weight)
        # In a loop that has backward passes, those bring the buffers and the common seed.
        is_update_next = not self._loop.machine.position.passes
        buffers = trainee.buffers.to_send() if is_update_next else None
        mean, exchanged = weighted_mean(
            self._communicator, trainee.division, x, weights, copied=buffers, record=boundary.vote()
        )
        boundary.hear(exchanged.records)
        if is_update_next:
            trainee.buffers.take(exchanged.copied)
            self._note_averaging(is_last=True)
        return mean

    def _settle(self) -> None:
        """Adds to what is owed the samples that did not count in the latest update."""
        communicator, boundary = self._communicator, self._loop.boundary
        if self._trainee.gradients.is_accumulating:
            # The script may step its optimizer after the loop, and all must then have one gradient.
            self._average()
            self._counts &= self._extra_batches > 0
        largest = communicator.take_largest_reduction()
        if largest is not None and not set(communicator.members) <= set(largest):
            boundary.forget_votes()  # The script's own call has met a loss since they came.
        boundary.poll_unless_heard()
        self.cursor, self.shares = self._owing(largest), []
        self._roster, self._backward_averagings = (communicator.members, communicator.rank), 0

    def finish(self) -> None:
        self._loop.commit(self.cursor, counts=self._counts)

    def cursor_if_left(self) -> Cursor | None:
        machine, largest = self._loop.machine, None
        if not machine.position.passes:
            with contextlib.suppress(RingfoldError):
                largest = self._communicator.take_largest_reduction()
        return self._owing(largest) if largest or machine.may_have_updated else None

    def forecast(self) -> Iterator[Piece]:
        cursor, source = self.cursor, self._loop.source
        while cursor.epoch < self._loop.end_epoch:
            work = source.take(cursor, 1)
            yield self._piece(work.batches[0], is_owed=False)[1]
            cursor = work.after

    # Batches.

    @property
    def _has_more(self) -> bool:
        return self._loop.has_more_at(self.cursor)

    def _run(self, taken: tuple[Share, Any]) -> Iterator[Any]:
        (share, batch), trainee = taken, self._trainee
        self.share, self._weights = share, None
        if share.is_empty:
            trainee.buffers.hold()
        trainee.seed(self._seeds[share])
        try:
            with trainee.gradients.computing(self):
                yield batch
        finally:
            trainee.buffers.release()

    def _share_out(self, batch: Batch, *, is_owed: bool) -> tuple[Share, Any]:
        share, piece = self._piece(batch, is_owed=is_owed)
        self._seeds[share] = piece.seed
        self.shares.append(share)
        return share, self._loop.source.load(piece)

    def _piece(self, batch: Batch, *, is_owed: bool) -> tuple[Share, Piece]:
        division = self._trainee.division
        stand_ins = batch.content if batch.size else self._work.batches[0].content
        share = Share(batch.content, *self._roster, division, stand_ins)
        rows = share.indices
        if is_owed and len(rows) < division.least:
            rows = np.resize(rows, division.least)  # That leaves their mean as it is.
        # A forecast cannot know a batch's step, so its place in the data stands for that.
        place = self._loop.machine.position.loops, batch.epoch, batch.number, share.place
        seed = self._loop.seed(*place, step=0)
        return share, Piece(batch._replace(size=len(rows), content=rows), 0, len(rows), seed)

    def _owed_batches(self, count: int) -> Iterator[Batch]:
        """As many as the last update took, since the script may update only after that many."""
        most = count * (self._loop.source.terms.batch_size or self._work.batches[0].size)
        owed, self.cursor = (
            self.cursor.owed[:most],
            replace(self.cursor, owed=self.cursor.owed[most:]),
        )
        assert self._loop.epoch is not None
        for rows in np.array_split(np.array(owed, np.int64), count):
            self._extra_batches += 1
            yield Batch(self._loop.epoch, -self._extra_batches, len(rows), rows)

    def _owing(self, largest: Members | None) -> Cursor:
        survivors = largest or self._communicator.members
        unused = (row for share in self.shares for row in share.unused(survivors))
        return replace(self.cursor, owed=(*self.cursor.owed, *unused))

    # Backward passes.

    def begin_pass(self) -> float:
        assert self.share is not None
        members = self._communicator.members
        weights = self._weights or self.share.weights.among(members)
        if not self._passes:
            self._size = len(members)
        self._passes.append((self.share, weights))
        self._weights = None
        return weights.factor(self._size)

    def is_last(self) -> bool:
        return self._trainee.gradients.is_syncing

    def end_pass(self) -> None:
        if self.is_last():
            with self._driver.rescuing():
                self._average()

    def _average(self) -> None:
        loop, closed = self._loop, None
        while closed is None:
            closed = close_round(loop, self._communicator, loop.boundary.vote())
        members = self._communicator.members
        scale = correction([weights for _, weights in self._passes], self._size, members)
        self._trainee.gradients.take(closed.last_bucket, closed.flags, scale)
        for share, _ in self._passes:
            share.contributors = members
        self._passes = []
        # A GAN draws noise between its backward passes, and that must not be the same on all.
        position, self._backward_averagings = loop.machine.position, self._backward_averagings + 1
        if self._backward_averagings > position.passes:
            loop.machine.position = replace(position, passes=self._backward_averagings)
        self._note_averaging(is_last=self._backward_averagings >= position.passes)

    def _note_averaging(self, *, is_last: bool) -> None:
        self._averagings += 1
        self._loop.machine.move(Event.AVERAGE)
        if is_last:
            self._trainee.seed(self._loop.seed("averaged", self._averagings))


def shared_batches(driver: Driver, source: Source, options: Options) -> Generator[Any, None, None]:
    with driver.running(source, options) as loop, driver.rescuing():
        while (work := loop.next_step()) is not None:
            loop.step = step = SharedStep(driver, loop, work)
            yield from step.batches()
            step.finish()
