"""What the two `Elastic`s have in common. It only names things, and `Driver` does them."""

import contextlib
import numbers
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Self, TypeVar, overload

from ringfold.api.communicator import GroupCommunicator
from ringfold.api.group import Group
from ringfold.elastic.answers import Answers
from ringfold.elastic.attaching import own_group
from ringfold.elastic.driver import Driver
from ringfold.elastic.local.merges import Merges
from ringfold.elastic.local.settings import Local
from ringfold.elastic.machine import Event, Phase
from ringfold.elastic.mapping import Maps, SharedMap
from ringfold.elastic.policies.averaging import AverageEveryStep
from ringfold.elastic.policies.local import MergeNowAndThen
from ringfold.elastic.preemption import SigtermNotice
from ringfold.elastic.shares import gathered_weights, weighted_mean
from ringfold.elastic.short_form import SharedStep, shared_batches
from ringfold.elastic.sources.base import Source, checked_count
from ringfold.elastic.sources.choice import Sources
from ringfold.elastic.sources.indices import Indices, Permutations
from ringfold.elastic.sources.streams import Stream
from ringfold.elastic.steps import Steps, checked_weight
from ringfold.elastic.trainee import Trainee
from ringfold.process import supervision
from ringfold.process.settings import Replica
from ringfold.state.checkpoints import Checkpoints
from ringfold.state.folder import Shard
from ringfold.state.position import Options
from ringfold.state.store import Location
from ringfold.values.dtypes import Array
from ringfold.values.portable import host_array
from ringfold.values.tree import Tree, flatten

T = TypeVar("T")


class BaseElastic:
    def __init__(
        self,
        trainee: Trainee,
        find_replica: Callable[[], Replica | None],
        group: Group | None,
        checkpoints: Location | None,
        checkpoint_every: float,
        compress: str | None,
        local: Local | None,
    ) -> None:
        check_options(group, checkpoints, checkpoint_every, compress, local)
        self._compress = None if local else compress
        supervision.tell_launcher(has_trained=False)
        with contextlib.ExitStack() as held:
            replica = find_replica() if group is None else GroupCommunicator(group).replica
            # The first to be entered is the last to close, so the worker leaves before it waits
            # for a checkpoint, and takes SIGTERM as a notice until that is written.
            late = held.enter_context(contextlib.ExitStack())
            folder = None
            if checkpoints is not None:
                shard = Shard(replica.index, replica.size) if replica else Shard()
                folder = Checkpoints(checkpoints, trainee.registry, shard)
            self._group = group or own_group(replica, held)
            communicator = GroupCommunicator(self._group, self._compress)
            if folder is not None:
                folder.job = communicator.lasting_job_name
            notice = late.enter_context(contextlib.closing(SigtermNotice()))
            late.enter_context(communicator.serving_loop(notice.drain))
            merges = Merges(local, compress, communicator, trainee) if local else None
            driver = Driver(communicator, trainee, notice, folder, checkpoint_every, merges)
            late.callback(driver.saver.close)
            communicator.report_with(driver.report)
            self._serve(driver, held)

    def _serve(self, driver: Driver, held: contextlib.ExitStack) -> None:
        """The simulation enters here, with a driver of its own."""
        self._driver, self._policy = (
            driver,
            MergeNowAndThen() if driver.merges else AverageEveryStep(),
        )
        self._answers, self._maps = Answers(driver), Maps(driver)
        self._sources = held.enter_context(contextlib.closing(Sources(driver.trainee.generators)))
        self._held = held.pop_all()

    @property
    def group(self) -> Group:
        return self._group

    @property
    def step(self) -> int:
        """How many steps have finished. A joiner learns that when its loop begins."""
        return self._driver.machine.position.step

    @property
    def epoch(self) -> int:
        """That of the step in hand. After a loop, how many this script's loops have finished."""
        return self._driver.epoch

    def steps(
        self,
        source: Any,
        *,
        micro_batch: int | None = None,
        accumulate: int = 1,
        epochs: int | None = 1,
        max_steps: int | None = None,
    ) -> Steps:
        """Yields a `Step` for every `accumulate` batches. Iterate over that for its micro-batches.

        Args:
            source: A `DataLoader`, an `Indices`, a sequence or an iterable of batches, or a
                function of a batch's number. A batch counts the samples of all workers.
            micro_batch: The most samples that a worker computes at once. With it, the result does
                not depend on the number of workers. By default, it is a founder's even share.
            epochs: With None, the loop goes on to `max_steps`, or for ever.
            max_steps: The loop ends when `step` reaches it.
        """
        options = Options(
            None if epochs is None else checked_count("epochs", epochs, 0),
            None if max_steps is None else checked_count("max_steps", max_steps, 0),
            checked_count("accumulate", accumulate, 1),
            None if micro_batch is None else checked_count("micro_batch", micro_batch, 1),
        )
        found = self._sources.of(source)
        if micro_batch is not None and not found.is_cut:
            raise ValueError(
                f"the batches of a {type(source).__name__} are given out whole, so micro_batch "
                "cannot cut them. Make them that small, and set accumulate"
            )
        return Steps(self._driver, found, options, self._policy)

    @overload
    def epochs(self, count_or_items: int) -> Iterator[int]: ...
    @overload
    def epochs(self, count_or_items: Iterable[T]) -> Iterator[T]: ...
    def epochs(self, count_or_items: Any) -> Iterator[Any]:
        """Yields the numbers, or the items, that the run has not finished.

        One is finished when its body has ended. A joiner or a resumed job begins with the item
        that the run is in, so no script ever runs through a finished loop.
        """
        if isinstance(count_or_items, Iterable):
            return self._driver.epochs(count_or_items)
        return self._driver.epochs(range(checked_count("the number of epochs", count_or_items, 0)))

    def map(self, fn: Callable[[Any], T], source: Any) -> list[T]:
        """Calls `fn` on each batch of `source`, which the workers share. It takes no step.

        Every worker gets all the results, in the source's order. Each batch counts once, whoever
        dies. A result is made of arrays, numbers, strings, and lists and dicts of them.
        """

        def compute() -> list[T]:
            with self._mapping(source) as shared:
                return list(shared.results(lambda batch, _: fn(batch)))

        return self._answers.recall_or(compute)

    def shares(
        self, samples: int, batch_size: int, *, epochs: int = 1, shuffle: bool = True, seed: int = 0
    ) -> Iterator[Array]:
        """Yields this worker's indices for each batch. `batch_size` counts all workers' samples."""
        return self._shared(
            Permutations(Indices(samples, batch_size, shuffle=shuffle, seed=seed)), epochs
        )

    def mean(self, x: Any, *, weight: float | None = None) -> Any:
        """Takes each worker's mean over its share, and returns the mean over the batch's samples.

        `weight` replaces the share's count of samples, as for a mean over tokens. Where there is
        no share, the workers count alike by default. One that has yet to join gets `x` back.
        """
        driver = self._driver
        if _is_tracing():
            from ringfold.jax import weighted_mean as traced  # It imports JAX.

            return traced.weighted_mean(x, weight, self._group, self._own_weight, self._compress)
        driver.machine.check(Event.MEAN)
        weight = None if weight is None else checked_weight(weight)
        with driver.rescuing():
            if (step := self._shared_step) is not None:
                return step.mean(x, weight)
            if not driver.is_before_items_loop:
                return self._mean_of_workers(x, weight)
            leaves, structure = flatten(x)
            tree = Tree(leaves, structure)
            arrays = self._answers.recall_or(
                lambda: list(map(host_array, flatten(self._mean_of_workers(x, weight))[0]))
            )
            return tree.from_host(arrays, leaves, structure)

    def weigh(self, n: float) -> None:
        """Before `backward` or `add`: this loss is a mean over `n` things, such as tokens."""
        weight, loop = checked_weight(n), self._driver.loop
        if loop is None or loop.step is None:
            raise RuntimeError("weigh belongs inside the loop over steps(), batches() or shares()")
        with self._driver.rescuing():
            loop.step.weigh(weight)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._driver.machine.phase is not Phase.CLOSED:
            try:
                self._driver.close(error)
                supervision.tell_launcher(has_trained=error is None)
            finally:
                self._held.__exit__(kind, error, _)

    @property
    def _shared_step(self) -> SharedStep | None:
        step = self._driver.loop and self._driver.loop.step
        return step if isinstance(step, SharedStep) and step.share is not None else None

    def _shared(self, source: Source, epochs: int) -> Iterator[Any]:
        options = Options(checked_count("epochs", epochs, 0))
        return self._driver.closed_with_item(shared_batches(self._driver, source, options))

    @contextlib.contextmanager
    def _mapping(self, source: Any) -> Iterator[SharedMap]:
        driver, found = self._driver, self._sources.of(source, is_read_once=True)
        if found.is_endless:
            raise TypeError("map needs a source that ends: pass a list of the batches' numbers")
        if isinstance(found, Stream):
            found.sets_epoch = False
        with (
            driver.rescuing(),
            driver.trainee.keeping_generators(),
            self._maps.open(found) as shared,
        ):
            yield shared

    def _mean_of_workers(self, x: Any, weight: float | None) -> Any:
        driver, communicator = self._driver, self._driver.communicator
        if driver.entry.is_alone:
            communicator.compile_mean(x)
            return x
        weights = None if weight is None else gathered_weights(communicator, weight)
        return weighted_mean(communicator, driver.trainee.division, x, weights)[0]

    def _own_weight(self) -> float:
        """A compiled `mean` asks for it, on XLA's thread. Equal shares have exactly 1."""
        self._driver.machine.check(Event.MEAN)
        if (step := self._shared_step) is None or step.share is None:
            return 1.0
        return step.share.weights.factor(len(step.share.weights.by_member))


def check_options(
    group: Any, checkpoints: Any, checkpoint_every: Any, compress: Any, local: Any
) -> None:
    if not isinstance(group, Group | None):
        raise TypeError(f"group must be a ringfold.Group, not {type(group).__name__}")
    if not isinstance(checkpoints, str | os.PathLike | None) or checkpoints == "":
        raise TypeError(f"checkpoints must be a folder or a URL, not {checkpoints!r:.60}")
    if not isinstance(checkpoint_every, numbers.Real) or not float(checkpoint_every) >= 0:
        raise ValueError(
            f"checkpoint_every must be 0 or more seconds, not {checkpoint_every!r:.60}"
        )
    if not isinstance(local, Local | None):
        raise TypeError(f"local must be a ringfold.Local, not {local!r:.60}")
    if compress not in (None, "bf16", "int8") and not (compress == "int4" and local):
        raise ValueError(
            f"compress must be None, 'bf16' or 'int8', or with local= 'int4', not {compress!r:.60}"
        )


def _is_tracing() -> bool:
    if "jax" not in sys.modules:
        return False
    from ringfold.values.jax_arrays import is_tracing

    return is_tracing()
