"""One loop over a source: finds each step's batches, and takes the machine from step to step."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Protocol

from ringfold.api.communicator import Communicator
from ringfold.elastic.boundary import Boundary
from ringfold.elastic.machine import Event, Machine, Phase, Point
from ringfold.elastic.seeds import derive
from ringfold.elastic.sources.base import Piece, Source, Work
from ringfold.elastic.trainee import Trainee
from ringfold.state.position import Cursor, Options, Position, Terms
from ringfold.values import objects

logger = logging.getLogger("ringfold")


class StepInHand(Protocol):
    def forecast(self) -> Iterator[Piece]:
        """The pieces that this worker will load next, unless something changes."""

    def cursor_if_left(self) -> Cursor | None:
        """Where the loop stands if it is left now, or None if the step would not count."""

    def weigh(self, weight: float) -> None: ...


def count_steps_left(
    source: Source, options: Options, position: Position, cursor: Cursor
) -> int | None:
    """From `cursor` on. None if that is not known."""
    bounds = [] if options.max_steps is None else [options.max_steps - position.step]
    if options.epochs is not None and not source.is_endless:
        if source.batches is None:
            return None
        whole, rest = (
            -(-(source.batches - done) // options.accumulate) for done in (0, cursor.batch)
        )
        later_epochs = position.first_epoch + options.epochs - cursor.epoch - 1
        bounds.append(rest + later_epochs * whole)
    return max(min(bounds), 0) if bounds else None


class Loop:
    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        machine: Machine,
        boundary: Boundary,
        source: Source,
        options: Options,
        most_batches: float = math.inf,
    ) -> None:
        self.communicator, self.trainee, self.machine = communicator, trainee, machine
        self.boundary, self.source, self.options = boundary, source, options
        self.point_after = Point.END
        self.epoch: int | None = None
        """That of the step in hand."""
        self.step: StepInHand | None = None
        self._most_batches = most_batches
        """Of an epoch, for a framework that takes only its first."""
        self._first_work: Work | None = None
        self._has_stepped = False
        self.is_ending = False
        """Whether its last local step is over, and the merged model has yet to be complete."""
        self._extra_step = contextlib.ExitStack()

    @property
    def end_epoch(self) -> float:
        epochs = self.options.epochs
        return math.inf if epochs is None else self.machine.position.first_epoch + epochs

    @property
    def steps_left(self) -> float:
        """The one in hand counts too."""
        position = self.machine.position
        left = count_steps_left(self.source, self.options, position, position.cursor)
        return math.inf if left is None else left

    def begin(self, terms: Terms) -> None:
        position = self.machine.position
        terms = replace(terms, seed=position.seed if terms.seed is None else terms.seed)
        # A function's batches are numbered over the whole run, so that no loop repeats them.
        batch = position.function_batches if self.source.is_endless else 0
        self.machine.position = position.in_next_loop(terms, Cursor(position.first_epoch, batch))
        self._open()
        if position.step == 0:
            self.source.check_is_repeatable(position.first_epoch)

    def resume(self) -> None:
        if self.boundary.merges is not None and self.communicator.replica is not None:
            self._follow_first_shard()
        self._open()
        if not self._finds_same_order(self.source.take):
            logger.warning(
                "the order of the data differs from that of the checkpoint, so this epoch will "
                "repeat some samples and skip others"
            )

    def join(self) -> None:
        self._open()
        if not self._finds_same_order(self.source.follow):
            raise ValueError(
                f"the order of the data differs from that of the run. {self.source.remedy}"
            )

    def has_more_at(self, cursor: Cursor) -> bool:
        """A stream may yet turn out to have ended."""
        return cursor.epoch < self.end_epoch and cursor.batch < self._most_batches

    def skip_to(self, epoch: int, batch: int) -> None:
        """For a framework that has resumed from a checkpoint of its own."""
        cursor, batches = self.machine.position.cursor, self.source.batches
        if (epoch, batch) > (cursor.epoch, cursor.batch):
            self._move_to(
                Cursor(epoch, batch) if batch < (batches or math.inf) else Cursor(epoch + 1)
            )
            self._first_work = None

    def next_step(self, *, ends: bool = False) -> Work | None:
        """Returns None after the last, or if the loop `ends` here. It may raise `Preemption`."""
        machine = self.machine
        self.epoch = self.step = None
        work = None if ends else self._find_work()
        if machine.position.step >= self._max_steps:
            work = None
        self.boundary.data_digest = work.digest if work else 0
        if work is None:
            work = self._extra_work()
        if work is None or not work.is_extra:
            self.boundary.cross(Point.MORE if work else self.point_after)
        if work is None:
            self.trainee.seed(self.seed("after the loop"))
            return None
        self.trainee.check_step()
        machine.move(Event.BEGIN_STEP)
        self.boundary.note_step(is_extra=work.is_extra)
        self.epoch, self._has_stepped = work.at.epoch, True
        self.trainee.generators.seed(self.seed("before the step"))
        return work

    def commit(self, cursor: Cursor, *, counts: bool = True) -> None:
        self.machine.commit(cursor, counts=counts)
        if counts and not self.is_ending:
            self.communicator.count_step()
        self._extra_step.close()
        if (merges := self.boundary.merges) is not None:
            merges.count_step()
            self.source.keep_from(*merges.backlog.oldest or (cursor.epoch, cursor.batch))

    def leave(self) -> Phase:
        """Returns the phase that it was left in. It makes no call."""
        self.trainee.gradients.abandon()
        cursor = self.step.cursor_if_left() if self.step and self.machine.is_in_a_step else None
        if cursor is not None:
            self.machine.move(Event.AVERAGE)
        phase = self.machine.phase if self.machine.is_in_a_step else Phase.OUTSIDE
        if cursor is not None:
            self.commit(cursor)
        if owed := self.machine.position.cursor.owed:
            logger.warning("the loop has been left with %d samples still owed", len(owed))
        return phase

    def seed(self, *place: int | str, step: int | None = None) -> int:
        position = self.machine.position
        assert position.terms is not None
        step = position.step if step is None else step
        return derive(position.seed, position.terms.seed, step, *place)

    def later_works(self, cursor: Cursor) -> Iterator[tuple[int, Work]]:
        """The steps that follow the one in hand, each with its number. Streams cannot tell."""
        step = self.machine.position.step + 1
        while (
            not self.source.holds_batches
            and cursor.epoch < self.end_epoch
            and step < self._max_steps
        ):
            work = self.source.take(cursor, self.options.accumulate)
            yield step, work
            step, cursor = step + 1, work.after

    @property
    def _max_steps(self) -> float:
        return math.inf if self.options.max_steps is None else self.options.max_steps

    def _open(self) -> None:
        position = replace(self.machine.position, options=self.options)
        assert position.terms is not None and position.terms.seed is not None
        self.machine.position = position
        if position.terms.source == "indices" and position.cursor.epoch < self.end_epoch:
            self.machine.position = position.with_debts_due()
        self.source.open(
            position.terms.seed, lambda: self.step.forecast() if self.step else iter(())
        )
        self.boundary.source = self.source
        self._take_over_unmerged()

    def _follow_first_shard(self) -> None:
        """One step's shards may be from before and after a merge, but siblings must work alike."""
        own = objects.encode(self.machine.position.saved(), "the position")
        (first, *_), *_ = self.communicator.gather_bytes("what is unmerged", own).values()
        unmerged = Position.loaded(objects.decode(first)).unmerged
        self.machine.position = replace(self.machine.position, unmerged=unmerged)

    def _take_over_unmerged(self) -> None:
        position, merges = self.machine.position, self.boundary.merges
        if merges is None and position.unmerged:
            raise ValueError(
                "this checkpoint was written between two merges, and only local steps can add the "
                "micro-batches that it lacks. Resume with local=. The checkpoint of a job that has "
                "finished opens without it"
            )
        if merges is not None:
            merges.backlog.begin(position.unmerged)
            self.machine.position = replace(position, unmerged=())
            self.source.keep_from(0, 0)

    def _extra_work(self) -> Work | None:
        """After the last local step, that step comes again with any micro-batches that are owed."""
        if (merges := self.boundary.merges) is None:
            return None
        self.is_ending = True
        self.boundary.merge_all()
        if not (owed := merges.backlog.owed):
            self.is_ending = False
            return None
        while not merges.sites.form():
            pass
        position = self.machine.position
        self.machine.position = replace(position, step=position.step - 1)
        self._extra_step.enter_context(self.trainee.stopping_schedules())
        batches = self.source.take_again(owed[0].at, owed[0].batches)
        return Work(owed[0].at, batches, position.cursor, is_extra=True)

    def _finds_same_order(self, take: Callable[[Cursor, int], Work]) -> bool:
        cursor = self.machine.position.cursor
        if not self.has_more_at(cursor):
            return True
        self._first_work = work = take(cursor, self._count_at(cursor))
        return len({cursor.digest, work.at.digest} - {0}) < 2

    def _find_work(self) -> Work | None:
        """The workers that are behind in a stream are told what the step holds."""
        communicator, votes = self.communicator, self.boundary.votes
        behind = {m for m, replica in votes.items() if any(vote.is_behind for vote in replica)}
        if not self._has_stepped or not behind:
            return self._take()
        work, outline = None, b""
        if communicator.id not in behind:
            work = self._take()
            outline = objects.encode(asdict(self.machine.position.cursor), "the cursor")
        # Under local steps, this is the only call in which a worker that is behind waits.
        meanwhile = self.source.meanwhile if self.boundary.merges else None
        outlines = communicator.gather_bytes("the stream's cursor", outline, meanwhile).values()
        if communicator.id not in behind:
            return work
        if not (outline := max(replica[0] for replica in outlines)):
            return self._take()
        self._move_to(cursor := Cursor(**objects.decode(outline)))
        return self.source.follow(cursor, self._count_at(cursor)) if cursor.sizes else None

    def _take(self) -> Work | None:
        cursor, work, self._first_work = self.machine.position.cursor, self._first_work, None
        while self.has_more_at(cursor):
            work = work or self.source.take(cursor, self._count_at(cursor))
            if work.batches:
                self._move_to(work.at)
                return work
            if cursor.batch == 0:
                raise ValueError(
                    f"the stream gave no batch in epoch {cursor.epoch}. It is empty, or it cannot "
                    "be repeated"
                )
            cursor, work = work.after, None
        self._move_to(cursor)
        return None

    def _count_at(self, cursor: Cursor) -> int:
        return int(min(self.options.accumulate, self._most_batches - cursor.batch))

    def _move_to(self, cursor: Cursor) -> None:
        self.machine.position = replace(self.machine.position, cursor=cursor)
