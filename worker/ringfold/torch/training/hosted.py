"""`Elastic` inside a framework's own loop. Each of the framework's epochs is an item of `epochs`.

An evaluation that a step calls for is put off until the next step begins, or the epoch's loop has
ended. The state is then that of a finished step, which a notice of preemption can save at once. So
an adapter keeps in its state whether an evaluation is due.
"""

import contextlib
import functools
import itertools
import logging
import math
import operator
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import nn

from ringfold.api.communicator import GroupCommunicator
from ringfold.api.group import Group
from ringfold.elastic.attaching import is_launched, lasting_group
from ringfold.elastic.base import check_options
from ringfold.elastic.entry import Standing
from ringfold.elastic.local.settings import Local
from ringfold.elastic.local.wishes import Topic
from ringfold.elastic.loop import Loop
from ringfold.elastic.machine import Phase, Point
from ringfold.elastic.mapping import SharedMap
from ringfold.elastic.noting import NotedLocalStep, NotedShare, NotedStep
from ringfold.elastic.sources.base import Batch, Piece, Work, checked_count
from ringfold.elastic.sources.loaders import check_can_be_shared
from ringfold.state import comparison, position
from ringfold.state.registry import Item, Placement
from ringfold.state.store import Location
from ringfold.torch.training.elastic import Elastic
from ringfold.torch.training.holders import registry_of
from ringfold.torch.training.trainee import TorchTrainee
from ringfold.values import portable

logger = logging.getLogger("ringfold")

_trainings: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Options:
    group: Group | None = None
    checkpoints: Location | None = None
    checkpoint_every: float = 600
    compress: str | None = None
    micro_batch: int | None = None
    local: Local | None = None

    def __post_init__(self) -> None:
        check_options(
            self.group, self.checkpoints, self.checkpoint_every, self.compress, self.local
        )
        if self.micro_batch is not None:
            checked_count("micro_batch", self.micro_batch, 1)

    def attach(self, held: contextlib.ExitStack) -> Group:
        """A framework asks for the rank long before it has an optimizer."""
        return self.group or lasting_group(held)


class Course(Protocol):
    """What the framework says of its training. All workers must answer alike."""

    def has_epoch(self, epoch: int) -> bool: ...

    def is_epoch_cut_short(self) -> bool: ...

    def is_at_limit(self) -> bool:
        """Whether it has taken its most steps. A job that is given more goes on from there."""


def rank_in(group: Group) -> int:
    """A joiner has none yet, but will not be rank 0."""
    return group.rank if GroupCommunicator(group).is_member else 1


def founders_barrier(group: Group) -> None:
    """Before there is an `Elastic`. Nobody waits for a joiner then."""
    if (communicator := GroupCommunicator(group)).is_member:
        communicator.gather_bytes("the founders' barrier", b"")


class _HostedTrainee(TorchTrainee):
    def adapted(self, loaded: position.Position) -> position.Position:
        """In a checkpoint of version 1, which has no options, all epochs are one loop."""
        is_version_1 = loaded.terms is not None and loaded.options is None
        return loaded.at_item(loaded.cursor.epoch) if is_version_1 else loaded


class Hosted(Elastic):
    """`on_rank` is told this worker's rank after each call that may have changed it."""

    def __init__(
        self,
        model: nn.Module,
        stateful: Sequence[Any],
        group: Group,
        options: Options,
        on_rank: Callable[[int], None],
    ) -> None:
        self._training = _trainings[group] = _trainings.get(group, 0) + bool(stateful)
        self._runs_training = self._training
        self._is_joiner = not GroupCommunicator(group).is_member
        super().__init__(
            model,
            *stateful,
            group=group,
            checkpoints=options.checkpoints,
            checkpoint_every=options.checkpoint_every,
            compress=options.compress,
            local=options.local,
        )
        self._communicator, self._machine = self._driver.communicator, self._driver.machine
        self._options, self._on_rank = options, on_rank
        self._first_place = 0, 0
        self._is_item_left_open = self.is_on_its_own = False
        """The second says that it runs code of which each worker has its own amount."""
        self._held.push(self._leave_after_error)
        self._tell_rank()

    @property
    def is_afresh(self) -> bool:
        """Whether this worker founds a run, and no checkpoint of Ringfold's was there."""
        return self._driver.entry.standing is Standing.FOUNDED

    @property
    def is_local(self) -> bool:
        return self._driver.merges is not None

    @property
    def is_unmerged(self) -> bool:
        """Whether the workers have taken local steps since they last had the same model."""
        return self._driver.merges is not None and not self._driver.merges.is_merged

    @property
    def is_in_mid_epoch(self) -> bool:
        now = self._machine.position
        return max((now.cursor.epoch, now.cursor.batch), self._first_place) > (now.item, 0)

    # The loops.

    def start_at(self, epoch: int, batch: int) -> None:
        """For a run that begins afresh from one of the framework's own checkpoints."""
        self._first_place = epoch, batch
        self._machine.position = self._machine.position.at_item(epoch)

    def items_of(self, count_or_items: Any) -> Generator[Any, None, None]:
        """As `epochs`."""
        items: Any = self.epochs(count_or_items)
        with contextlib.closing(items):
            for item in items:
                self._tell_rank()
                yield item
                if self._is_item_left_open:
                    break
        self._tell_rank()

    def epochs_of(self, course: Course) -> Iterator[int]:
        def is_due(epoch: int) -> bool:
            item = self._machine.position.item
            is_begun = epoch < item or (epoch == item and self.is_in_mid_epoch)
            return is_begun or course.has_epoch(epoch)

        return self.items_of(itertools.takewhile(is_due, itertools.count()))

    def steps_of(
        self,
        course: Course | None,
        loader: Any,
        accumulate: int,
        most_batches: float = math.inf,
        first_batch: int = 0,
    ) -> Generator[NotedStep, None, None]:
        def begin(loop: Loop, work: Work) -> NotedStep:
            kind = NotedLocalStep if self.is_local else NotedStep
            loop.step = step = kind(loop, work, self._policy)
            return step

        options = position.Options(accumulate=accumulate, micro_batch=self._options.micro_batch)
        steps = self._loop(course, loader, options, (first_batch, most_batches), begin)
        return self._driver.closed_with_item(steps)

    def shares_of(
        self, course: Course, loader: Any, most_batches: float
    ) -> Generator[NotedShare, None, None]:
        check_can_be_shared(loader)
        begin = functools.partial(NotedShare, self._driver)
        steps = self._loop(course, loader, position.Options(), (0, most_batches), begin)
        return self._driver.closed_with_item(steps)

    def micro_batches(self, step: NotedStep | NotedShare) -> Generator[Any, None, None]:
        with self._driver.rescuing():
            for batch in step.micro_batches():
                with self.on_its_own():
                    yield batch
        self._tell_rank()

    def whole(self, batch: Batch) -> Any:
        """Loads all of one of the step's batches, on this worker too."""
        loop = self._driver.loop
        assert loop is not None
        return loop.source.load_aside(Piece(batch, 0, batch.size, loop.seed("whole", batch.number)))

    @property
    def cuts_batches(self) -> bool:
        return self._driver.loop is not None and self._driver.loop.source.is_cut

    def before_evaluation(self) -> None:
        """At the very start of a step."""
        if self.is_unmerged:
            with self._driver.rescuing():
                self._driver.boundary.align()
            self._driver.saver.note_better_state()
        self._driver.saver.hold_start_of_step()

    def evaluating(self, loader: Any) -> contextlib.AbstractContextManager[SharedMap]:
        return self._mapping(loader)

    def seed(self, seed: int) -> None:
        self._driver.trainee.seed(seed)

    def begin_sums(self) -> None:
        self._gradients.begin_sums()

    def hiding_gradients(self) -> contextlib.AbstractContextManager[None]:
        return self._gradients.suspended()

    def before_update(self) -> contextlib.AbstractContextManager[None]:
        """For hooks that run between a step's micro-batches and its update."""
        merges = self._driver.merges
        return merges.before_update() if merges else contextlib.nullcontext()

    def merge_after_break(self) -> None:
        self._driver.merge_after_break()

    def save_after_break(self) -> None:
        if cause := self._driver.saver.save_alone():
            logger.error("%s", self._driver.saver.loss(cause))

    @contextlib.contextmanager
    def on_its_own(self) -> Iterator[None]:
        before, self.is_on_its_own = self.is_on_its_own, True
        try:
            yield
        finally:
            self.is_on_its_own = before

    # Calls. A worker that nobody would answer gets its own value back.

    def gather(self, name: str, value: Any = None) -> list[Any]:
        """Every worker's, by rank."""
        if self.is_on_its_own or self._driver.entry.is_alone or self._machine.phase is Phase.CLOSED:
            return [value]
        with self._driver.rescuing():
            gathered = self._communicator.gather_bytes(name, portable.encode(value, name))
        self._tell_rank()
        return [portable.decode(replica[0]) for replica in gathered.values()]

    def any_of(self, name: str, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some worker has it."""
        return list(map(any, zip(*self.gather(name, list(map(bool, flags))), strict=True)))

    def decide(
        self, topic: Topic, flags: Sequence[bool], expected: Sequence[bool] = ()
    ) -> list[bool]:
        """As `any_of`, for what is asked in every step. An `expected` flag is the same on all.

        Local steps cannot wait for a call. Any other flag then travels with a merge, and comes
        back a few steps later.
        """
        flags, merges = list(map(bool, flags)), self._driver.merges
        granted = merges.wishes.take(topic, len(flags)) if merges else flags
        if merges is None or merges.is_merged:
            return self.any_of("the callbacks' decisions", list(map(max, granted, flags)))
        sure = list(map(min, flags, itertools.chain(expected, itertools.repeat(False))))
        merges.wishes.make(topic, map(operator.gt, flags, sure))
        return list(map(max, granted, sure))

    def by_first(self, duty: Callable[[], object]) -> None:
        """Rank 0 does it while the others wait. If it is lost meanwhile, the next starts over."""
        self._merge()
        while not self._driver.entry.is_alone:
            if is_first := self._communicator.rank == 0:
                with self.on_its_own():
                    duty()
            if self.is_on_its_own or any(self.gather("a duty of rank 0", is_first)):
                return

    def follow_first(self, name: str, save: Callable[[], Any], load: Callable[[Any], None]) -> None:
        """Under local steps: merges, and gives all workers what rank 0 saves."""
        if self.is_local and not self._driver.entry.is_alone:
            self._merge()
            items = [Item(name, Placement.RANK_0, save, load)]
            registry = replace(self._driver.trainee.registry, items=items)
            with self._driver.rescuing():
                comparison.follow_rank_0(self._communicator, registry)

    def _merge(self) -> None:
        if self.is_unmerged and not self.is_on_its_own:
            with self._driver.rescuing():
                self._driver.boundary.align()

    def _loop(
        self,
        course: Course | None,
        loader: Any,
        options: position.Options,
        batches: tuple[int, float],
        begin: Callable[[Loop, Work], Any],
    ) -> Generator[Any, None, None]:
        driver, source = self._driver, self._sources.of(loader)
        if options.micro_batch is not None and not source.is_cut:
            raise ValueError(
                f"the batches of this {type(loader).__name__} are given out whole, so micro_batch "
                "cannot cut them. Make them that small, and accumulate their gradients"
            )
        with driver.running(source, options, batches[1]) as loop, driver.rescuing():
            loop.skip_to(*max(self._first_place, (self._machine.position.first_epoch, batches[0])))
            while True:
                is_cut_short = course is not None and course.is_epoch_cut_short()
                is_at_limit = course is not None and course.is_at_limit()
                if (
                    is_at_limit
                    and not is_cut_short
                    and loop.has_more_at(self._machine.position.cursor)
                ):
                    loop.point_after, self._is_item_left_open = Point.END, True
                work = loop.next_step(ends=is_cut_short or is_at_limit)
                self._tell_rank()
                if work is None:
                    return
                yield (step := begin(loop, work))
                step.finish()

    def _make_trainee(self, model: nn.Module, stateful: Sequence[Any]) -> TorchTrainee:
        """The state says which of the script's trainings it is of. A joiner is in its first."""

        def load(number: int) -> None:
            self._runs_training = number

        trainee = _HostedTrainee(model, stateful)
        if stateful:
            trainee.registry.items.append(
                Item("training", Placement.OWN, lambda: self._training, load)
            )
        return trainee

    def _tell_rank(self) -> None:
        if self._is_joiner and self._runs_training != self._training:
            raise ValueError("the run is in a later training of this script, which none can join")
        if self._driver.entry.standing is not Standing.JOINING:
            self._on_rank(self._communicator.rank)

    def _leave_after_error(self, _: object, error: BaseException | None, __: object) -> None:
        """A lasting group would otherwise keep the others waiting for this worker."""
        if error is not None and self._options.group is None:
            self._communicator.leave(error)


@contextlib.contextmanager
def evaluating_apart_from_training(options: Options, model: nn.Module) -> Iterator[Hosted | None]:
    """Yields None if this worker must evaluate alone: it has no peers, or their models differ."""
    with contextlib.ExitStack() as held:
        group = options.attach(held) if options.group or is_launched() else None
        if group is None or not GroupCommunicator(group).is_member:
            yield None
            return
        options = replace(options, checkpoints=None, compress=None, local=None)
        elastic = held.enter_context(Hosted(nn.Module(), [], group, options, lambda _: None))
        digest = comparison.digest(registry_of([model], is_for_checkpoints=True), [Placement.SAME])
        yield elastic if len(set(elastic.gather("the model's digest", digest))) == 1 else None
