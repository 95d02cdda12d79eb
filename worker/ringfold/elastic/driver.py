"""Takes one worker through its script: its items, and the loop inside each.

The thread that runs the script owns all of it.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from ringfold.api.communicator import Communicator
from ringfold.elastic import terms
from ringfold.elastic.boundary import Boundary
from ringfold.elastic.checks import Checks
from ringfold.elastic.entry import Entry, Standing
from ringfold.elastic.loop import Loop
from ringfold.elastic.machine import Event, Machine, Phase, Point
from ringfold.elastic.preemption import PreemptionNotice
from ringfold.elastic.saving import Saver
from ringfold.elastic.seeds import derive
from ringfold.elastic.sources.base import Source
from ringfold.elastic.trainee import Trainee
from ringfold.state.checkpoints import Checkpoints
from ringfold.state.position import Cursor, Options, Position
from ringfold.state.registry import Item, Placement
from ringfold_protos.errors import CallTimeoutError, CoordinatorLostError, WorkerLostError

logger = logging.getLogger("ringfold")

T = TypeVar("T")

_RUN_ENDINGS = CoordinatorLostError, WorkerLostError, CallTimeoutError
_END: Any = object()
_USE_EPOCHS = (
    "Give each loop an item of its own, as by writing `for epoch in elastic.epochs(n)` in place "
    "of `for epoch in range(n)`"
)


class Driver:
    def __init__(
        self,
        communicator: Communicator,
        trainee: Trainee,
        notice: PreemptionNotice,
        checkpoints: Checkpoints | None,
        checkpoint_every: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.communicator, self.trainee = communicator, trainee
        self.machine = machine = Machine(Position(trainee.default_seed))
        self._saver = saver = Saver(
            communicator, trainee, machine, checkpoints, checkpoint_every, clock
        )
        self._checks = checks = Checks(communicator, trainee, clock)
        self.entry = entry = Entry(communicator, trainee, machine, saver, checks, notice)
        self.boundary = Boundary(
            communicator, trainee, machine, saver, checks, entry, notice, clock
        )
        self.loop: Loop | None = None
        self._stages = 0
        """How many calls of `epochs`, and loops outside one, this script has begun."""
        self._is_in_epochs = False
        self._is_item_open = False
        """Whether the body of an item of `epochs` has begun, and has not run to its end."""
        self._calls_before_item = 0
        self._has_loop_ended = False
        """Whether this item's latest loop ran to its end."""
        self._has_left_step = self._is_cut_short = False
        """Whether the last loop was left within a step, and whether that step had been averaged."""

        def load(fields: dict[str, Any]) -> None:
            machine.position = Position.loaded(fields)

        position = Item("position", Placement.OWN, lambda: machine.position.saved(), load)
        trainee.registry.items.insert(0, position)
        trainee.gradients.connect(communicator)
        entry.begin()

    @property
    def epoch(self) -> int:
        position = self.machine.position
        if self.loop is not None and self.loop.epoch is not None:
            return self.loop.epoch
        if self._is_in_epochs:
            return position.first_epoch
        return position.cursor.epoch if self.entry.standing is Standing.ARRIVED else 0

    def epochs(self, items: Iterable[T]) -> Iterator[T]:
        machine = self.machine
        if self._is_in_epochs:
            raise RuntimeError("epochs() cannot be nested: list all the items in one call")
        machine.check(Event.BEGIN_ITEM)
        with self.rescuing():
            self._begin_stage()
        finished = 0 if self._has_arrived else machine.position.item
        left = itertools.islice(items, finished, None)
        item = next(left, _END)
        if machine.position.first_item and not self._has_arrived:
            # A script whose loops stood alone may have been given one call of epochs() since.
            is_joiner = self.entry.standing is Standing.JOINED
            if is_joiner or item is _END or machine.position.has_skipped_items:
                self._refuse_finished_loops()
        first_item = machine.position.item - finished
        self._is_in_epochs = True
        try:
            while self._begin_item(first_item, is_last=item is _END):
                yield item
                self._end_item()
                item = next(left, _END)
        finally:
            self._is_in_epochs = False

    @contextlib.contextmanager
    def running(self, source: Source, options: Options) -> Iterator[Loop]:
        """The script's loop over steps is inside this."""
        machine = self.machine
        machine.move(Event.BEGIN_LOOP)
        self._has_loop_ended = self._has_left_step = self._is_cut_short = False
        try:
            with self.rescuing():
                self.loop = loop = self._begin_loop(source, options)
            yield loop
            self._has_loop_ended = True
        finally:
            self._end_loop(source)

    def steps_left(self, source: Source, options: Options) -> int | None:
        """For a loop that is about to begin, or that is running. It makes no call."""
        if self.entry.standing is Standing.JOINING:
            return None
        position = self.machine.position
        cursor, first_epoch = position.cursor, position.first_epoch
        if self.loop is None and (self._has_arrived or position.terms is None):
            cursor = Cursor(first_epoch)
        bounds = [] if options.max_steps is None else [options.max_steps - position.step]
        if options.epochs is not None and not source.is_endless:
            if source.batches is None:
                return None
            whole, rest = (
                -(-(source.batches - done) // options.accumulate) for done in (0, cursor.batch)
            )
            later_epochs = first_epoch + options.epochs - cursor.epoch - 1
            bounds.append(rest + later_epochs * whole)
        return max(min(bounds), 0) if bounds else None

    @contextlib.contextmanager
    def rescuing(self) -> Iterator[None]:
        """Saves the last finished step if the run ends, before the script hears of that."""
        try:
            yield
        except _RUN_ENDINGS:
            self._rescue()
            raise

    def close(self, error: BaseException | None) -> None:
        machine = self.machine
        try:
            if isinstance(error, _RUN_ENDINGS):
                self._rescue()
            if self.loop is not None:
                self._end_loop(self.loop.source)
            if error is None and self._has_arrived:
                # After a `break` from epochs(), a resumed job must not repeat that item's end.
                if self._is_item_open and self._has_loop_ended:
                    machine.position = machine.position.in_next_item()
                self._saver.save()
        finally:
            machine.phase = Phase.CLOSED

    @property
    def _has_arrived(self) -> bool:
        return self.entry.standing is Standing.ARRIVED

    def _rescue(self) -> None:
        if self._has_arrived and not self._is_cut_short:
            self._saver.rescue(is_in_an_item=self._is_item_open, has_left_step=self._has_left_step)

    # Stages and items.

    def _begin_stage(self) -> None:
        self._stages += 1
        if self._stages == 2:
            logger.warning(
                "this is the script's second loop, so from here on no worker can join, and the job "
                "cannot resume. %s",
                _USE_EPOCHS,
            )
        self.entry.join()
        if self._has_arrived:
            position = self.machine.position
            if position.loops or self._is_item_open:
                position = position.in_next_item()
            has_skipped = position.has_skipped_items or self._is_item_open
            self.machine.position = replace(
                position, first_item=position.item, has_skipped_items=has_skipped
            )
            self._is_item_open, self.boundary.may_admit = False, True

    def _begin_item(self, first_item: int, *, is_last: bool) -> bool:
        """Returns False after the last, or raises `Preemption`."""
        machine = self.machine
        if self._has_arrived or is_last or machine.position.terms is None:
            with self.rescuing():
                self.entry.arrive()
                machine.position = replace(machine.position, first_item=first_item)
                self.boundary.may_admit = True
                self.boundary.cross(Point.END if is_last else Point.MORE)
        else:
            self.entry.note_state()  # The run is inside this item's loop.
        self._is_item_open, self._has_loop_ended = not is_last, False
        self._calls_before_item = self.communicator.script_calls()
        self._seed("item", machine.position.item)
        return not is_last

    def _end_item(self) -> None:
        self.machine.check(Event.BEGIN_ITEM)
        if not self._has_arrived:
            with self._leaving_on_error():
                raise ValueError("the run is in a loop of this item of epochs(), but this has none")
        self.machine.position = self.machine.position.in_next_item()
        self._is_item_open = self._has_left_step = self._is_cut_short = False
        self._checks.note_change(steps=0)
        self._checks.compares_plain = True

    def _seed(self, *place: int | str) -> None:
        self.trainee.generators.seed(derive(self.machine.position.seed, *place))

    # Loops.

    def _begin_loop(self, source: Source, options: Options) -> Loop:
        self.trainee.check_loop()
        if self.entry.standing is Standing.JOINING:
            source.warm_up(self.machine.position.seed)
        if self._is_in_epochs:
            self._check_loop_in_item()
        else:
            self._begin_stage()
        position, is_joiner = self.machine.position, self.entry.standing is Standing.JOINED
        is_in_later_loop = position.loops > 1 or (position.item and not self._is_in_epochs)
        if is_in_later_loop and not self._has_arrived:
            self._refuse_finished_loops()
        loop = Loop(self.communicator, self.trainee, self.machine, self.boundary, source, options)
        loop.point_after = Point.REST_OF_ITEM if self._is_in_epochs else Point.END
        if is_joiner:
            with self._leaving_on_error():
                terms.check_joiner(position, source.terms, options)
                self.entry.arrive()
                loop.join()
            return loop
        agreed = terms.agreed(self.communicator, source.terms, options)
        resumes = not self._has_arrived and position.terms is not None
        if resumes:
            terms.check_resumed(position, agreed)
        self.entry.arrive()
        loop.resume() if resumes else loop.begin(agreed)
        return loop

    def _check_loop_in_item(self) -> None:
        """A joiner enters an item at its top. If it could not get here, it waits for the next."""
        is_later_loop = self._has_arrived and self.machine.position.loops > 0
        if is_later_loop and self._saver.checkpoints is not None:
            raise RuntimeError(
                "a job could not resume from a second loop in one item of epochs(). Evaluate with "
                "map(), or give each loop an item of its own"
            )
        has_called = self.communicator.script_calls() != self._calls_before_item
        self.boundary.may_admit = not (is_later_loop or has_called)

    def _end_loop(self, source: Source) -> None:
        """Also after a `break`, or an exception, in which case the state may be half updated."""
        if self.loop is not None:
            self._has_left_step = self.machine.is_in_a_step
            self._is_cut_short = self.loop.leave()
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
                self._saver.give_up()
                self.communicator.leave(error)
            raise
