"""`Elastic` inside a framework's own training loop, which it serves with the short form."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ringfold.api.communicator import GroupCommunicator
from ringfold.api.group import Group
from ringfold.elastic.attaching import own_group
from ringfold.elastic.base import check_options
from ringfold.elastic.shares import Share, Weights
from ringfold.elastic.short_form import SharedStep
from ringfold.elastic.sources.base import Source
from ringfold.state import position
from ringfold.state.store import Location
from ringfold.torch.training.elastic import Elastic
from ringfold.values import objects
from ringfold.values.dtypes import Array

Place = tuple[int, int]
"""An epoch, and a batch within it."""


@dataclass(frozen=True)
class Options:
    group: Group | None
    checkpoints: Location | None
    checkpoint_every: float
    compress: str | None

    def __post_init__(self) -> None:
        check_options(self.group, self.checkpoints, self.checkpoint_every, self.compress)

    def attach(self, held: contextlib.ExitStack) -> Group:
        """A framework asks for the rank long before it has an optimizer."""
        return self.group or own_group(None, held)


def rank_in(group: Group) -> int:
    """A joiner has none yet, but will not be rank 0."""
    return group.rank if GroupCommunicator(group).is_member else 1


class Hosted(Elastic):
    """`place` says where the framework's loop stands, since that may cut an epoch short.

    `on_rank` is told this worker's rank before each step, and whenever a duty changes hands.
    With `accumulation`, the framework fetches so many batches before it runs the first.
    """

    def __init__(
        self,
        model: nn.Module,
        stateful: Sequence[Any],
        group: Group,
        options: Options,
        place: Callable[[], Place],
        on_rank: Callable[[int], None],
        accumulation: int | None = None,
    ) -> None:
        super().__init__(
            model,
            *stateful,
            group=group,
            checkpoints=options.checkpoints,
            checkpoint_every=options.checkpoint_every,
            compress=options.compress,
        )
        self._communicator = self._driver.communicator
        self._place, self._on_rank, self._accumulation = place, on_rank, accumulation

    @property
    def shares_of_step(self) -> list[Share]:
        return self._step.shares

    def place(self, batches: int) -> Place:
        """Where this step began, if the framework takes that many batches of each epoch."""
        cursor = self._driver.machine.position.cursor
        return (cursor.epoch, cursor.batch) if cursor.batch < batches else (cursor.epoch + 1, 0)

    def tell_rank(self) -> None:
        self._on_rank(self._communicator.rank)

    def gather(self, name: str, row: Sequence[float]) -> Array:
        """Every worker's row, by rank."""
        rows = self._gather_bytes(name, np.array(row, np.float64).tobytes())
        self.tell_rank()
        if len(set(map(len, rows))) > 1:
            raise ValueError(f"{name}: the workers' tensors have different numbers of elements")
        return np.array(list(map(np.frombuffer, rows)))

    def from_first(self, value: Any) -> Any:
        """Rank 0's plain Python value, whoever has that rank by then."""
        return objects.decode(self._gather_bytes("value", objects.encode(value, "the value"))[0])

    def by_first(self, duty: Callable[[], object]) -> None:
        """Rank 0 does it while the others wait. If it is lost meanwhile, the next starts over."""
        while True:
            is_first = self._communicator.rank == 0
            self.tell_rank()
            if is_first:
                duty()
            if self.gather("a duty of rank 0", [is_first]).any():
                return

    def weights(self, share: Share, count: float) -> Weights:
        with self._driver.rescuing():
            return self._step.weights(share, count)

    @contextlib.contextmanager
    def running(self, share: Share, weights: Weights) -> Iterator[None]:
        """For a batch that was fetched ahead."""
        self._gradients.is_syncing = share is self.shares_of_step[-1]
        with self._step.running(share, weights):
            yield

    def _gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        with self._driver.rescuing():
            return [replica[0] for replica in self._communicator.gather_bytes(name, data).values()]

    def _shared(self, source: Source, epochs: int) -> Iterator[Any]:
        driver = self._driver
        with driver.running(source, position.Options(epochs)) as loop, driver.rescuing():
            while (work := loop.next_step(not_before=self._place())) is not None:
                self.tell_rank()
                loop.step = self._step = step = SharedStep(driver, loop, work)
                yield from step.batches() if self._accumulation is None else self._ahead(step)
                step.finish()
        self.tell_rank()

    def _ahead(self, step: SharedStep) -> Iterator[Any]:
        for _ in range(self._accumulation or 1):
            yield step.take()[1]
            if step.cursor.batch == 0:
                break
        step.settle()
