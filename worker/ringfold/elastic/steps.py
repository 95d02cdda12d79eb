"""What `Elastic.steps` gives the script."""

import logging
import math
from collections.abc import Generator, Iterator
from typing import Any

from ringfold.elastic.driver import Driver
from ringfold.elastic.entry import Standing
from ringfold.elastic.leaving import ScriptsLoop
from ringfold.elastic.loop import count_steps_left
from ringfold.elastic.policies.averaging import AveragedStep, AverageEveryStep
from ringfold.elastic.sources.base import Source
from ringfold.state.position import Cursor, Options

logger = logging.getLogger("ringfold")


class Step:
    """A fixed list of micro-batches, of which iterating yields those that fall to this worker.

    The iteration ends once the whole step has been averaged. It may yield nothing.
    """

    def __init__(self, driver: Driver, averaged: AveragedStep) -> None:
        self._driver, self._averaged = driver, averaged

    def __iter__(self) -> Iterator[Any]:
        with self._driver.rescuing():
            yield from self._averaged.micro_batches()

    @property
    def seed(self) -> int:
        """Of the micro-batch in hand. Outside the iteration, it is one that all workers share."""
        return self._averaged.seed

    def add(self, x: Any, *, weight: float | None = None) -> None:
        """Takes this micro-batch's mean of a pytree. `weight` replaces its number of samples."""
        self._averaged.add(x, None if weight is None else checked_weight(weight))

    def mean(self) -> Any:
        """After the iteration: the mean over the whole step of what was added, on every worker."""
        return self._averaged.mean()


class Steps:
    """An iterable of `Step`s. Where it is known how many are left, that is its `len`."""

    def __init__(
        self, driver: Driver, source: Source, options: Options, policy: AverageEveryStep
    ) -> None:
        self._driver, self._source, self._options, self._policy = driver, source, options, policy
        self._has_ended = False

    def __iter__(self) -> Iterator[Step]:
        return self._driver.closed_with_item(self._steps())

    def _steps(self) -> Generator[Step, None, None]:
        driver, self._has_ended = self._driver, False
        scripts_loop = ScriptsLoop()
        try:
            with driver.running(self._source, self._options) as loop, driver.rescuing():
                is_warned = self._source.is_cut
                while (work := loop.next_step()) is not None:
                    is_warned = is_warned or self._warn_of_idle_workers()
                    loop.step = averaged = self._policy.step(loop, work)
                    yield Step(driver, averaged)
                    averaged.finish()
        except GeneratorExit:
            if driver.merges is not None and scripts_loop.has_broken_out():
                driver.merge_after_break()
            raise
        self._has_ended = True

    def __len__(self) -> int:
        if self._has_ended:
            return 0
        if (left := self._count_left()) is None:
            raise TypeError("the number of steps that are left is not known")
        return left

    def __bool__(self) -> bool:
        return True

    def _count_left(self) -> int | None:
        """For a loop that is about to begin, or that is running. It makes no call."""
        driver = self._driver
        if driver.entry.standing is Standing.JOINING:
            return None
        position = driver.machine.position
        is_new = driver.loop is None and (driver.has_arrived or position.terms is None)
        cursor = Cursor(position.first_epoch) if is_new else position.cursor
        return count_steps_left(self._source, self._options, position, cursor)

    def _warn_of_idle_workers(self) -> bool:
        communicator, count = self._driver.communicator, self._options.accumulate
        takers = len(communicator.members) * self._driver.trainee.division.parts
        if count < takers and communicator.rank == 0:
            logger.warning(
                "this source's batches are given out whole, and a step has %d of them for %d "
                "workers, so the others are hot spares. To use all, raise accumulate",
                count,
                takers,
            )
        return count < takers


def checked_weight(weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"a weight must be one number, not {weight!r:.60}") from None
    if not 0 <= number < math.inf:
        raise ValueError(f"a weight must be finite and not negative, but is {number}")
    return number
