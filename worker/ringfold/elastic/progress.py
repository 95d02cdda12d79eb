"""Where a job stands in its data, and which samples come next. None of this communicates."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

import numpy as np

from ringfold.elastic.orders import Epoch, Order, Terms
from ringfold.values.dtypes import Array

# A batch grows by at most one sample in this many, to make up for a lost worker's.
_GROWTH = 4


@dataclass(frozen=True)
class Progress:
    """It is part of the state, so joiners and checkpoints carry it. Only ever add fields."""

    step: int = 0
    loop: int = 0
    """Counts a script's calls of `shares` and `batches`."""
    terms: Terms | None = None
    """The loop's, once it has begun."""
    first_epoch: int = 0
    """The loop's. Epochs are counted over all loops."""
    epoch: int = 0
    batch: int = 0
    """The next, within `epoch`."""
    owed: tuple[int, ...] = ()
    digest: int = 0
    """Of this epoch's order, or 0 at the end of the loop."""
    owed_elsewhere: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """What earlier loops left owed of other data, which is known by its number of samples."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Progress":
        fields = json.loads(data)
        terms = fields["terms"] and Terms(**fields["terms"])
        elsewhere = tuple((samples, tuple(owed)) for samples, owed in fields["owed_elsewhere"])
        return cls(
            **fields | {"terms": terms, "owed": tuple(fields["owed"]), "owed_elsewhere": elsewhere}
        )

    def in_next_loop(self, loop: int, terms: Terms) -> "Progress":
        epoch = self.epoch + (self.batch > 0)
        debts = dict(self.owed_elsewhere)
        if self.terms is not None and self.owed:
            debts[self.terms.samples] = self.owed
        owed = debts.pop(terms.samples, ())
        return Progress(self.step, loop, terms, epoch, epoch, 0, owed, 0, tuple(debts.items()))


class Loop:
    """The batches of one call of `shares` or `batches`."""

    def __init__(self, order: Order, start: Progress, epochs: int) -> None:
        assert start.terms is not None
        self._order = order
        self._seed = start.terms.seed
        self._end_epoch = start.first_epoch + epochs
        self._epochs: dict[int, Epoch] = {}

    def has_more(self, progress: Progress) -> bool:
        return progress.epoch < self._end_epoch

    def digest(self, progress: Progress) -> int:
        return self._epoch(progress.epoch).digest if self.has_more(progress) else 0

    def take(self, progress: Progress) -> tuple[Array, Progress]:
        """The next batch, with as many owed samples as it may take, and the progress after it."""
        batch, owed = self._epoch(progress.epoch).batch(progress.batch), progress.owed
        extra = -(-len(batch) // _GROWTH)
        epochs, following = divmod(progress.batch + 1, self._order.batches)
        after = replace(progress, epoch=progress.epoch + epochs, batch=following, owed=owed[extra:])
        return np.concatenate([batch, np.array(owed[:extra], np.int64)]), after

    def forecast(self, progress: Progress) -> Iterator[tuple[int, Array]]:
        """The batches to come, each with its epoch, if no worker is lost."""
        while self.has_more(progress):
            epoch = progress.epoch
            batch, progress = self.take(progress)
            yield epoch, batch

    def forget_before(self, progress: Progress) -> None:
        self._epochs = {n: epoch for n, epoch in self._epochs.items() if n >= progress.epoch}

    def _epoch(self, number: int) -> Epoch:
        if number not in self._epochs:
            self._epochs[number] = self._order.epoch(self._seed, number)
        return self._epochs[number]


def owing(progress: Progress, unused: Sequence[Array]) -> Progress:
    return replace(progress, owed=(*progress.owed, *(i for each in unused for i in each.tolist())))
