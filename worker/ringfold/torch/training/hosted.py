"""`Elastic` inside a framework's own training loop."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from ringfold.api.group import Group, attachment_of
from ringfold.elastic.attaching import own_group
from ringfold.elastic.base import Folder, check_options
from ringfold.elastic.shares import Share, Weights
from ringfold.torch.training.loop import Elastic
from ringfold.values.dtypes import Array

Position = tuple[int, int]
"""An epoch, and a batch within it."""


@dataclass(frozen=True)
class Options:
    group: Group | None
    checkpoints: Folder | None
    checkpoint_every: float
    compress: str | None

    def __post_init__(self) -> None:
        check_options(self.group, self.checkpoints, self.checkpoint_every, self.compress)

    def attach(self, held: contextlib.ExitStack) -> Group:
        """A framework asks for the rank long before it has an optimizer."""
        return self.group or own_group(None, held)


def rank_in(group: Group) -> int:
    """A joiner has none yet, but will not be rank 0."""
    return group.rank if attachment_of(group).dispatcher.is_member else 1


class Hosted(Elastic):
    """`position` says where the framework's loop stands, since that may cut an epoch short.

    `on_rank` is told this worker's rank before each step, and whenever a duty changes hands.
    """

    def __init__(
        self,
        model: nn.Module,
        stateful: Sequence[Any],
        group: Group,
        options: Options,
        position: Callable[[], Position],
        on_rank: Callable[[int], None],
    ) -> None:
        super().__init__(
            model,
            *stateful,
            group=group,
            checkpoints=options.checkpoints,
            checkpoint_every=options.checkpoint_every,
            compress=options.compress,
        )
        self._position = position
        self._on_rank = on_rank

    def position(self, batches: int) -> Position:
        """Where this step began, if the framework takes that many batches of each epoch."""
        epoch, batch = self._steps.run_progress.epoch, self._steps.run_progress.batch
        return (epoch, batch) if batch < batches else (epoch + 1, 0)

    def tell_rank(self) -> None:
        self._on_rank(self._steps.exchange.rank)

    def gather(self, name: str, row: Sequence[float]) -> Array:
        """Every worker's row, by rank."""
        with self._steps.rescuing():
            table = self._steps.exchange.poll(name, row)[0][:, 0]
        self.tell_rank()
        return table

    def from_first(self, value: Any) -> Any:
        with self._steps.rescuing():
            return self._steps.exchange.from_first(value)

    def by_first(self, duty: Callable[[], object]) -> None:
        """Rank 0 does it while the others wait. If it is lost meanwhile, the next starts over."""
        while True:
            is_first = self._steps.exchange.rank == 0
            self.tell_rank()
            if is_first:
                duty()
            if self.gather("a duty of rank 0", [is_first]).any():
                return

    def _begin_step(self) -> bool:
        self._steps.skip_to(*self._position())
        has_step = super()._begin_step()
        self.tell_rank()
        return has_step


class HostedAhead(Hosted):
    """For a framework that fetches all the batches of a step before it runs the first."""

    accumulation = 1
    shares_of_step: list[Share]

    def weights(self, share: Share, count: float) -> Weights:
        with self._steps.rescuing():
            return self._steps.exchange.weigh(0.0 if share.is_empty else count)

    @contextlib.contextmanager
    def running(self, share: Share, weights: Weights) -> Iterator[None]:
        self._reducer.begin_batch(share)
        self._reducer.weigh(weights)
        self._reducer.is_syncing = share is self.shares_of_step[-1]
        try:
            yield
        finally:
            self._reducer.end_batch()

    def _step(self) -> Iterator[Share]:
        self._state.check_optimizers()
        self._reducer.begin_step()
        self.shares_of_step = []
        for _ in range(self.accumulation):
            self._share = self._steps.take()
            self.shares_of_step.append(self._share)
            yield self._share
            if self._steps.next_batch == 0:
                return
