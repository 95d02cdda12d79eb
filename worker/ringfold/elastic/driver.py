"""Takes one worker through its script: its items, and the loop inside each.

The thread that runs the script owns all of it.
"""

import contextlib
import enum
import inspect
import itertools
import logging
import math
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sized
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from ringfold.api.communicator import Communicator, Training
from ringfold.elastic import terms
from ringfold.elastic.boundary import Boundary
from ringfold.elastic.checks import Checks
from ringfold.elastic.entry import Entry, Standing
from ringfold.elastic.local.merges import Merges
from ringfold.elastic.loop import Loop
from ringfold.elastic.machine import Event, Machine, Phase, Point
from ringfold.elastic.preemption import PreemptionNotice
from ringfold.elastic.saving import Saver
from ringfold.elastic.seeds import derive
from ringfold.elastic.sources.base import Source
from ringfold.elastic.trainee import Trainee
from ringfold.state.checkpoints import Checkpoints
from ringfold.state.position import Options, Position
from ringfold.state.registry import Item, Placement
from ringfold_protos.errors import (
    CallTimeoutError,
    CoordinatorLostError,
    MismatchError,
    RingfoldError,
    WorkerLostError,
)

logger = logging.getLogger("ringfold")

T = TypeVar("T")

_RUN_ENDINGS = CoordinatorLostError, WorkerLostError, CallTimeoutError
_END: Any = object()
_USE_EPOCHS = (
    "Give each loop an item of its own, as by writing `for epoch in elastic.epochs(n)` in place "
    "of `for epoch in range(n)`"
)


class _Item(enum.Enum):
    """How far the script has come in the body of an item of `epochs`. A `break` leaves it there."""

    NONE = enum.auto()
    BEGUN = enum.auto()
    LOOP_HAS_ENDED = enum.auto()


class Driver:
    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        notice: PreemptionNotice,
        checkpoints: Checkpoints | None,
        checkpoint_every: float,
        merges: Merges | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.communicator, self.trainee, self.merges = communicator, trainee, merges
        self.machine = machine = Machine(Position(trainee.default_seed))
        backlog = merges.backlog if merges else None
        self.saver = saver = Saver(
            communicator, trainee, machine, checkpoints, checkpoint_every, backlog, clock
        )
        self.checks = checks = Checks(communicator, trainee, clock)
        self.entry = entry = Entry(communicator, trainee, machine, saver, checks, notice)
        self.boundary = Boundary(
            communicator, trainee, machine, saver, checks, entry, notice, merges, clock
        )
        self.loop: Loop | None = None
        self._stages = 0
        """How many calls of `epochs`, and loops outside one, this script has begun."""
        self._is_in_epochs = False
        self._items: tuple[int, int | None] = 0, None
        """The number of the first item of that call, and how many it has."""
        self._item = _Item.NONE
        self._left_in = Phase.OUTSIDE
        """The phase in which the script left its last loop, until it begins anything else."""
        self._calls_before_item = 0
        self._iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()

        def load(fields: dict[str, Any]) -> None:
            machine.position = trainee.adapted(Position.loaded(fields))

        def save() -> dict[str, Any]:
            position = machine.position
            unmerged = position.unmerged + (merges.backlog.unmerged() if merges else ())
            return replace(position, unmerged=unmerged).saved()

        trainee.registry.items.insert(0, Item("position", Placement.OWN, save, load))
        trainee.gradients.connect(merges.sites.team if merges else communicator)
        entry.begin()
        notice.on_preemption = self._save_unless_stepping

    @property
    def has_arrived(self) -> bool:
        return self.entry.standing is Standing.ARRIVED

    @property
    def has_more(self) -> bool:
        """Whether this worker is in a loop or in `epochs`, and so will come to a boundary."""
        return self.has_arrived and (self.loop is not None or self._is_in_epochs)

    @property
    def epoch(self) -> int:
        position = self.machine.position
        if self.loop is not None and self.loop.epoch is not None:
            return self.loop.epoch
        if self._is_in_epochs:
            return position.first_epoch
        return position.cursor.epoch if self.has_arrived else 0

    def epochs(self, items: Iterable[T]) -> Generator[T, None, None]:
        machine = self.machine
        if self._is_in_epochs:
            raise RuntimeError("epochs() cannot be nested: list all the items in one call")
        machine.check(Event.BEGIN_ITEM)
        with self.rescuing():
            self._begin_stage()
        count = len(items) if isinstance(items, Sized) else None
        finished = 0 if self.has_arrived else machine.position.item
        left = itertools.islice(items, finished, None)
        item = next(left, _END)
        if not self.has_arrived:
            self._check_can_enter_items(count, has_item=item is not _END)
        first_item = machine.position.item - finished
        self._items = first_item, count
        self._is_in_epochs = True
        try:
            while self._begin_item(is_last=item is _END):
                yield item
                self._end_item()
                item = next(left, _END)
        finally:
            self._is_in_epochs = False

    @contextlib.contextmanager
    def running(
        self, source: Source, options: Options, most_batches: float = math.inf
    ) -> Iterator[Loop]:
        """The script's loop over steps is inside this."""
        machine = self.machine
        self.merge_after_break()
        machine.move(Event.BEGIN_LOOP)
        options = replace(options, local=self.merges.terms if self.merges else None)
        self._left_in = Phase.OUTSIDE
        self._note_in_item(_Item.BEGUN)
        try:
            with self.rescuing():
                self.loop = loop = self._begin_loop(source, options, most_batches)
            yield loop
            if loop.point_after is Point.REST_OF_ITEM:  # Otherwise it has saved, and may go on.
                self._note_in_item(_Item.LOOP_HAS_ENDED)
        finally:
            self._end_loop(source)
        if self.boundary.has_notice:  # It came after the last vote.
            self.saver.save_held()

    def merge_after_break(self) -> None:
        """Under local steps. No step is left in which to repeat a lost worker's micro-batches."""
        merges = self.merges
        if merges is None or self.loop or not merges.outer.is_apart or merges.is_leaving:
            return
        merges.is_leaving = True
        merges.sites.leave()  # Its other workers may have gone on, and be waiting for this one.
        try:
            with self.rescuing():
                self.boundary.merge_all()
        except MismatchError:
            logger.warning("this worker has left its loop before the others, and so leaves the job")
            self.communicator.leave(None)
            return
        merges.is_leaving = False
        with self.rescuing():
            self.checks.check(is_thorough=False)
        self.saver.note_better_state()
        if count := sum(len(lot.pieces) for lot in merges.backlog.owed):
            logger.warning("the loop has been left with %d micro-batches still owed", count)
        merges.backlog.begin(())

    def report(self) -> Training:
        """For the coordinator. Any thread may call it."""
        share = self.merges.waiting.share if self.merges else None
        return replace(self.saver.report(), merge_waiting_share=share)

    def closed_with_item(self, iterator: Generator[T, None, None]) -> Generator[T, None, None]:
        """A `break` does not end a loop while something, like a progress bar, refers to it."""
        self._iterators.add(iterator)
        return iterator

    @property
    def is_before_items_loop(self) -> bool:
        is_under_way = self.has_arrived and self.machine.position.loops > 0
        return self._is_in_epochs and self.machine.phase is Phase.OUTSIDE and not is_under_way

    @contextlib.contextmanager
    def rescuing(self) -> Iterator[None]:
        """Saves the last finished step if the run ends, before the script hears of that."""
        try:
            yield
        except _RUN_ENDINGS as ending:
            self._rescue_before(ending)
            raise

    def close(self, error: BaseException | None) -> None:
        machine = self.machine
        try:
            if isinstance(error, (*_RUN_ENDINGS, KeyboardInterrupt)):
                self._rescue_before(error)
            self._close_iterators()
            if self.loop is not None:
                self._end_loop(self.loop.source)
            is_exit = isinstance(error, SystemExit) and not error.code
            if is_exit and self._left_in is not Phase.OUTSIDE:  # It may come between two writes.
                if problem := self._rescue():
                    raise RingfoldError(problem)
            elif (error is None or is_exit) and self.has_arrived:
                self.merge_after_break()
                # After a `break` from epochs(), a resumed job must not repeat that item's end.
                if self._item is _Item.LOOP_HAS_ENDED:
                    machine.position = machine.position.in_next_item()
                if cause := self.saver.save_alone():
                    raise self.saver.loss(cause)
        finally:
            self.entry.close()
            if self.merges is not None:
                self.merges.sites.leave()
            machine.phase = Phase.CLOSED

    def _arrive(self) -> None:
        self.entry.arrive()
        if self._is_in_epochs:
            first, count = self._items
            self.machine.position = replace(
                self.machine.position, first_item=first, item_count=count
            )

    def _rescue(self) -> str:
        """Saves the last whole step. Returns what went wrong, if that could not be written."""
        if not self.has_arrived or self.saver.checkpoints is None:
            return ""
        phase = self.machine.phase
        if self.loop is None and phase is not Phase.MAPPING:  # It may be about to begin one.
            phase = self._left_in
        if self.merges and (self.merges.is_landing or (self.loop and self.loop.is_ending)):
            phase = Phase.UPDATING
        cause = self.saver.rescue(phase, is_in_an_item=self._item is not _Item.NONE)
        saved, finished = self.saver.ledger.newest[0], self.machine.position.step
        if saved < finished and not cause:
            logger.error(
                "the job has finished %d steps, but this worker could save only %d: the script may "
                "have changed the state in place since the last one ended",
                finished,
                saved,
            )
        self.saver.announce()
        self.saver.give_up()
        return cause and str(self.saver.loss(cause))

    def _rescue_before(self, ending: BaseException) -> None:
        if problem := self._rescue():
            ending.add_note(problem)

    def _save_unless_stepping(self) -> None:
        """A step ends soon, at a boundary. An evaluation may outlast the notice."""
        if self.machine.phase in (Phase.OUTSIDE, Phase.MAPPING):
            self.saver.save_held()

    # Stages and items.

    def _begin_stage(self) -> None:
        self.merge_after_break()
        self._stages += 1
        if self._stages == 2:
            logger.warning(
                "this is the script's second loop, so from here on no worker can join, and the job "
                "cannot resume. %s",
                _USE_EPOCHS,
            )
        self.entry.join()
        if self.has_arrived:
            position, has_broken_out = self.machine.position, self._item is not _Item.NONE
            if position.loops or has_broken_out:
                position = position.in_next_item()
            has_skipped = position.has_skipped_items or has_broken_out
            self.machine.position = replace(
                position, first_item=position.item, item_count=None, has_skipped_items=has_skipped
            )
            self._item, self.boundary.may_admit = _Item.NONE, True

    def _check_can_enter_items(self, count: int | None, *, has_item: bool) -> None:
        position, is_joiner = self.machine.position, self.entry.standing is Standing.JOINED
        # A resumed script may have been given this one call in place of its several loops.
        may_have_merged = not is_joiner and has_item and not position.has_skipped_items
        if position.first_item and not may_have_merged:
            self._refuse_finished_loops()
        if is_joiner and position.item_count != count:
            with self._leaving_on_error():
                raise ValueError(
                    f"epochs() has {count} items here, but {position.item_count} in the run"
                )

    def _begin_item(self, *, is_last: bool) -> bool:
        """Returns False after the last, or raises `Preemption`."""
        machine = self.machine
        if self.has_arrived or is_last or machine.position.terms is None:
            with self.rescuing():
                self._arrive()
                self.boundary.may_admit = True
                self.boundary.cross(Point.END if is_last else Point.MORE)
        else:
            self.entry.note_state()  # The run is inside this item's loop.
        self._item = _Item.NONE if is_last else _Item.BEGUN
        self._calls_before_item = self.communicator.script_calls()
        self.trainee.generators.seed(derive(machine.position.seed, "item", machine.position.item))
        return not is_last

    def _end_item(self) -> None:
        self._close_iterators()
        self.machine.check(Event.BEGIN_ITEM)
        self.merge_after_break()
        if not self.has_arrived:
            with self._leaving_on_error():
                raise ValueError("the run is in a loop of this item of epochs(), but this has none")
        self.machine.position = self.machine.position.in_next_item()
        self._item, self._left_in = _Item.NONE, Phase.OUTSIDE
        self.checks.note_change(steps=0)
        self.checks.compares_plain = self.merges is None

    def _note_in_item(self, how_far: _Item) -> None:
        if self._is_in_epochs:
            self._item = how_far

    def _close_iterators(self) -> None:
        for each in list(self._iterators):
            if inspect.getgeneratorstate(each) == inspect.GEN_SUSPENDED:
                each.close()

    # Loops.

    def _begin_loop(self, source: Source, options: Options, most_batches: float) -> Loop:
        self.trainee.check_loop()
        if self.entry.standing is Standing.JOINING:
            source.warm_up(self.machine.position.seed)
        if self._is_in_epochs:
            self._check_loop_in_item()
        else:
            self._begin_stage()
        position, is_joiner = self.machine.position, self.entry.standing is Standing.JOINED
        is_in_later_loop = position.loops > 1 or (position.item and not self._is_in_epochs)
        if is_in_later_loop and not self.has_arrived:
            self._refuse_finished_loops()
        loop = Loop(
            self.communicator,
            self.trainee,
            self.machine,
            self.boundary,
            source,
            options,
            most_batches,
        )
        loop.point_after = Point.REST_OF_ITEM if self._is_in_epochs else Point.END
        if is_joiner:
            with self._leaving_on_error():
                terms.check_joiner(position, source.terms, options)
                self._arrive()
                loop.join()
            return loop
        agreed = terms.agreed(self.communicator, source.terms, options)
        resumes = not self.has_arrived and position.terms is not None
        if resumes:
            terms.check_resumed(position, agreed)
        self._arrive()
        loop.resume() if resumes else loop.begin(agreed)
        return loop

    def _check_loop_in_item(self) -> None:
        """A joiner enters an item at its top. If it could not get here, it waits for the next."""
        is_later_loop = self.has_arrived and self.machine.position.loops > 0
        if is_later_loop and self.saver.checkpoints is not None:
            raise RuntimeError(
                "a job could not resume from a second loop in one item of epochs(). Evaluate with "
                "map(), or give each loop an item of its own"
            )
        has_called = self.communicator.script_calls() != self._calls_before_item
        self.boundary.may_admit = not (is_later_loop or has_called)

    def _end_loop(self, source: Source) -> None:
        """Also after a `break`, or an exception, in which case the state may be half updated."""
        if self.loop is not None:
            self._left_in = self.loop.leave()
        self.loop = self.boundary.source = None
        self.boundary.forget_votes()
        source.close()
        if self.machine.phase not in (Phase.OUTSIDE, Phase.CLOSED):
            self.machine.move(Event.END_LOOP)

    def _refuse_finished_loops(self) -> NoReturn:
        whose = "the run" if self.entry.standing is Standing.JOINED else "the checkpoint"
        with self._leaving_on_error():
            raise ValueError(
                f"{whose} is past this loop, so the code that follows it would run again with a "
                f"later state. {_USE_EPOCHS}"
            )

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """The others are waiting for a joiner, and must not do so until they time out."""
        is_joiner = self.entry.standing is Standing.JOINED
        try:
            yield
        except Exception as error:
            if is_joiner:
                self.saver.give_up()
                self.communicator.leave(error)
            raise
