"""Where a run stands in its script and in its data. Joiners and checkpoints carry it.

A script is a row of items. Each is one item of `epochs`, or one loop that stands outside `epochs`.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Terms:
    """What decides a source's batches. A joiner and a resumed job must be on the run's terms."""

    samples: int
    batch_size: int
    shuffle: bool
    seed: int | None
    """None until the run's seed takes its place, for a source that has none of its own."""
    source: str = "indices"


@dataclass(frozen=True)
class Options:
    """A loop's own arguments. A resumed job may change them, but a joiner may not."""

    epochs: int | None = 1
    max_steps: int | None = None
    accumulate: int = 1
    micro_batch: int | None = None


@dataclass(frozen=True)
class Cursor:
    """A place in a source."""

    epoch: int = 0
    """Epochs are counted over all of a script's loops."""
    batch: int = 0
    """The next, within `epoch`."""
    owed: tuple[int, ...] = ()
    """The indices of the samples that lost workers of `batches` or `shares` did not train on."""
    digest: int = 0
    """Of the epoch's order, or of a stream's next batch. It is 0 where there is none."""
    sizes: tuple[int, ...] = ()
    """Those of the next step's batches, for a worker that has yet to read a stream this far."""
    saved: bytes = b""
    """A stream's own state at this place."""


@dataclass(frozen=True)
class Position:
    seed: int
    """The run's."""
    founders: int = 0
    """How many replicas began the job's first run."""
    step: int = 0
    passes: int = 0
    """The most times that any step of `batches` or `shares` has averaged its gradients."""
    item: int = 0
    first_item: int = 0
    """Of the call of `epochs` that the run is in, or else `item` itself."""
    has_skipped_items: bool = False
    """Whether the script has left an earlier call of `epochs` before its last item."""
    first_epoch: int = 0
    """This item's loops begin there."""
    next_epoch: int = 0
    """The first that none of this item's earlier loops has begun."""
    loops: int = 0
    """How many this item has begun."""
    terms: Terms | None = None
    options: Options | None = None
    cursor: Cursor = Cursor()
    debts: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """What a checkpoint of version 1 owes to later loops, by their data sets' sizes."""

    def in_next_loop(self, terms: Terms, cursor: Cursor) -> "Position":
        loops, next_epoch = self.loops + 1, self._unused_epoch
        return replace(self, loops=loops, next_epoch=next_epoch, terms=terms, cursor=cursor)

    def in_next_item(self) -> "Position":
        epoch = max(self._unused_epoch, self.first_epoch + 1)
        moved = replace(self, item=self.item + 1, first_epoch=epoch, next_epoch=epoch)
        return replace(moved, loops=0, terms=None, options=None, cursor=Cursor(epoch))

    def with_debts_due(self) -> "Position":
        """Moves what is owed to this loop's data into its cursor."""
        assert self.terms is not None
        debts = dict(self.debts)
        owed = self.cursor.owed + debts.pop(self.terms.samples, ())
        return replace(self, cursor=replace(self.cursor, owed=owed), debts=tuple(debts.items()))

    @property
    def _unused_epoch(self) -> int:
        return max(self.next_epoch, self.cursor.epoch + (self.cursor.batch > 0))

    def saved(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def loaded(cls, fields: dict[str, Any]) -> "Position":
        nested = {"terms": Terms, "options": Options, "cursor": Cursor}
        made = {name: kind(**fields[name]) for name, kind in nested.items() if fields[name]}
        return cls(**fields | made)
