"""What the two `Elastic`s have in common."""

import contextlib
import numbers
import os
from collections.abc import Callable, Generator, Iterator
from types import TracebackType
from typing import Any, Self

from ringfold.api.group import Group, attachment_of
from ringfold.elastic.attaching import own_group
from ringfold.elastic.checkpoints import Checkpoints
from ringfold.elastic.exchange import checked_weight
from ringfold.elastic.handover import Stateful
from ringfold.elastic.orders import Order, Permutations, checked_count
from ringfold.elastic.preemption import Notice
from ringfold.elastic.shares import Share, Split
from ringfold.elastic.steps import Steps
from ringfold.process.settings import Replica
from ringfold.values.dtypes import Array

Folder = str | os.PathLike[str]


class BaseElastic:
    def __init__(
        self,
        stateful: Stateful,
        split: Split,
        find_replica: Callable[[], Replica | None],
        group: Group | None,
        checkpoints: Folder | None,
        checkpoint_every: float,
        compress: str | None,
    ) -> None:
        check_options(group, checkpoints, checkpoint_every, compress)
        self._share: Share | None = None
        self._is_open = True
        with contextlib.ExitStack() as held:
            replica = find_replica() if group is None else attachment_of(group).settings.replica
            # The first to be entered is the last to close, so the worker leaves before it waits
            # for a checkpoint, and takes SIGTERM as a notice until that is written.
            late = held.enter_context(contextlib.ExitStack())
            folder = None
            if checkpoints is not None:
                shard = (replica.index, replica.size) if replica else (0, 1)
                folder = Checkpoints(checkpoints, stateful.lines, *shard)
                held.callback(folder.close)
            self._group = group or own_group(replica, held)
            notice = late.enter_context(contextlib.closing(Notice()))
            engine = attachment_of(self._group).engine
            late.callback(setattr, engine, "on_drain", engine.on_drain)
            engine.on_drain = notice.give
            self._steps = Steps(
                self._group, stateful, split, notice, folder, checkpoint_every, compress
            )
            self._held = held.pop_all()

    @property
    def group(self) -> Group:
        return self._group

    @property
    def step(self) -> int:
        """How many steps have finished. A joiner learns that when its loop begins."""
        return self._steps.run_progress.step

    @property
    def epoch(self) -> int:
        """That of the batch in hand. Outside a loop, how many this script's loops have finished."""
        return self._steps.progress.epoch if self._share is None else self._share.epoch

    def shares(
        self, samples: int, batch_size: int, *, epochs: int = 1, shuffle: bool = True, seed: int = 0
    ) -> Iterator[Array]:
        """Yields this worker's indices for each batch. `batch_size` counts all workers' samples."""
        order = Permutations(samples, batch_size, shuffle, seed)
        return self._indices(order, checked_count("epochs", epochs, 0))

    def mean(self, x: Any, *, weight: float | None = None) -> Any:
        """Takes each worker's mean over its share, and returns the mean over the batch's samples.

        `weight` replaces the share's count of samples, as for a mean over tokens. Outside a loop,
        the workers count alike by default. One that has yet to join gets its own `x` back.
        """
        self._check_open()
        steps, share = self._steps, self._share
        own = 1.0 if weight is None else checked_weight(weight)
        if not steps.is_in_step_with_run:
            steps.exchange.compile_mean(x)
            return x
        with steps.rescuing():
            if share is not None and weight is None:
                weights = share.weights
            else:
                weights = steps.exchange.weigh(0.0 if share and share.is_empty else own)
            mean = steps.exchange.mean(x, weights)
        if share is not None:
            share.contributors = share.contributors or steps.exchange.members
        return mean

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._is_open:
            self._is_open = False
            try:
                self._steps.close(error)
            finally:
                self._held.__exit__(kind, error, _)

    def _indices(self, order: Order, epochs: int) -> Iterator[Array]:
        with contextlib.closing(self._loop(order, epochs)) as shares:
            yield from (share.indices for share in shares)

    def _loop(self, order: Order, epochs: int) -> Generator[Share, None, None]:
        self._check_open()
        if not self._steps.begin_loop(order, epochs):
            return
        try:
            while self._begin_step():
                yield from self._step()
                self._share = None
                self._check_open()
                self._steps.finish_step()
        finally:
            self._share = None
            self._steps.end_loop()

    def _begin_step(self) -> bool:
        return self._steps.next_step()

    def _step(self) -> Iterator[Share]:
        self._share = self._steps.take()
        yield self._share

    def _check_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("this Elastic is closed: use it inside its `with` block")


def check_options(group: Any, checkpoints: Any, checkpoint_every: Any, compress: Any) -> None:
    if not isinstance(group, Group | None):
        raise TypeError(f"group must be a ringfold.Group, not {type(group).__name__}")
    if not isinstance(checkpoints, str | os.PathLike | None) or checkpoints == "":
        raise TypeError(f"checkpoints must be the path of a folder, not {checkpoints!r:.60}")
    if not isinstance(checkpoint_every, numbers.Real) or not float(checkpoint_every) >= 0:
        raise ValueError(
            f"checkpoint_every must be 0 or more seconds, not {checkpoint_every!r:.60}"
        )
    if compress not in (None, "bf16", "int8"):
        raise ValueError(f"compress must be None, 'bf16' or 'int8', not {compress!r:.60}")
