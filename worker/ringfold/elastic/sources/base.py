"""What a loop asks of its data."""

import abc
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ringfold.api.communicator import Meanwhile
from ringfold.state.position import Cursor, Terms

# The samples that stand in for an empty share. One would not do for BatchNorm.
STAND_INS = 2


class Batch(NamedTuple):
    epoch: int
    number: int
    size: int
    """Its samples, or 1 if it is given out whole."""
    content: Any = None
    """Whatever its source needs in order to load it, such as the samples' indices."""


class Piece(NamedTuple):
    """The samples of a batch from `start` to `stop`."""

    batch: Batch
    start: int
    stop: int
    seed: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Work:
    """The batches of one step. A stream whose epoch has ended gives none."""

    at: Cursor
    """Where they begin, with all that another worker needs to find and to check that place."""
    batches: list[Batch]
    after: Cursor
    digest: int = 0
    """Workers that have the same hold the same batches. It is 0 where that cannot be in doubt."""
    is_extra: bool = False
    """Whether it only repeats a lost worker's micro-batches, after a loop's last local step."""


class Source(abc.ABC):
    terms: Terms
    batches: int | None = None
    """In each epoch, if that is known."""
    is_cut = False
    """Whether it can load a part of a batch."""
    is_endless = False
    holds_batches = False
    """Whether a `Work` holds the data itself, and so should be small."""
    meanwhile: Meanwhile | None = None
    """What this source can do for later steps while the worker would otherwise wait."""
    disagreement = "the workers' samplers give different orders"
    remedy = "A sampler must depend only on its seed and its epoch"

    def open(self, seed: int, forecast: Callable[[], Iterator[Piece]]) -> None:
        """`forecast` yields the pieces that this worker is likely to load next."""
        self._seed, self._forecast = seed, forecast

    @abc.abstractmethod
    def take(self, cursor: Cursor, count: int) -> Work:
        """Up to `count` batches, all of one epoch."""

    @abc.abstractmethod
    def load(self, piece: Piece) -> Any: ...

    def load_any(self, piece: Piece) -> Any:
        """Anything that is like `piece` will do, since it will have no weight."""
        return self.load(piece)

    def load_aside(self, piece: Piece) -> Any:
        """One that no forecast has held. What is being loaded ahead stays."""
        return self.load(piece)

    def take_again(self, cursor: Cursor, count: int) -> list[Batch]:
        """The batches of an earlier step, for `load_aside`."""
        return self.take(cursor, count).batches

    def keep_from(self, epoch: int, number: int) -> None:  # noqa: B027
        """That batch and those after it may be taken again."""

    def follow(self, cursor: Cursor, count: int) -> Work:
        """As `take`, for a cursor that another worker has taken. It may leave this one behind."""
        return self.take(cursor, count)

    @property
    def is_behind(self) -> bool:
        return False

    def check_is_repeatable(self, epoch: int) -> None:  # noqa: B027
        """Before the run's first step."""

    def warm_up(self, seed: int) -> None:  # noqa: B027
        """For a joiner, whom nobody waits for yet."""

    def close(self) -> None:  # noqa: B027
        """It may be opened again."""


def cursor_after(cursor: Cursor, count: int, batches: int | None) -> Cursor:
    """`batches` are those of an epoch."""
    if cursor.batch + count == batches:
        return Cursor(cursor.epoch + 1, 0, cursor.owed)
    return Cursor(cursor.epoch, cursor.batch + count, cursor.owed)


def checked_count(name: str, value: Any, lowest: int, highest: int = 2**53) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be from {lowest} to {highest}, not {value}")
    return int(value)
