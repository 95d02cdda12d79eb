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
    local: str | None = None
    """Describes the merges, under local steps."""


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
class Lot:
    """Micro-batches of one step, under local steps."""

    at: Cursor
    batches: int
    """Where the step's batches begin, and how many it has."""
    pieces: tuple[tuple[int, int, int, int], ...]
    """For each, its batch's place among those, its start and its stop in that, and its seed."""
    fragments: tuple[bool, ...]
    """Those of the model in which they count."""

    @property
    def size(self) -> int:
        return len(self.pieces) * sum(self.fragments)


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
    item_count: int | None = None
    """Of that call, if it is known."""
    has_skipped_items: bool = False
    """Whether the script has left an earlier call of `epochs` before its last item."""
    first_epoch: int = 0
    """This item's loops begin there."""
    next_epoch: int = 0
    """The first that none of this item's earlier loops has begun."""
    loops: int = 0
    """How many this item has begun."""
    answers: tuple[bytes, ...] = ()
    """What `map` and `mean` returned in this item before its loop."""
    earlier_function_batches: int = 0
    terms: Terms | None = None
    options: Options | None = None
    cursor: Cursor = Cursor()
    debts: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """What a checkpoint of version 1 owes to later loops, by their data sets' sizes."""
    unmerged: tuple[Lot, ...] = ()
    """What the model that goes with this position lacks, from before `cursor`."""

    @property
    def function_batches(self) -> int:
        """How many batches the script's loops have taken from functions."""
        is_function = self.terms is not None and self.terms.source == "function"
        return self.cursor.batch if is_function else self.earlier_function_batches

    def in_next_loop(self, terms: Terms, cursor: Cursor) -> "Position":
        return replace(self._past_loop(), loops=self.loops + 1, terms=terms, cursor=cursor)

    def in_next_item(self) -> "Position":
        past = self._past_loop()
        epoch = max(past.next_epoch, self.first_epoch + 1)
        moved = replace(past, item=self.item + 1, first_epoch=epoch, next_epoch=epoch)
        return replace(moved, loops=0, answers=(), terms=None, options=None, cursor=Cursor(epoch))

    def at_item(self, item: int) -> "Position":
        """For a script whose items are its epochs."""
        cursor = max(self.cursor, Cursor(item), key=lambda each: each.epoch)
        return replace(self, item=item, first_epoch=item, next_epoch=item, cursor=cursor)

    def with_debts_due(self) -> "Position":
        """Moves what is owed to this loop's data into its cursor."""
        assert self.terms is not None
        debts = dict(self.debts)
        owed = self.cursor.owed + debts.pop(self.terms.samples, ())
        return replace(self, cursor=replace(self.cursor, owed=owed), debts=tuple(debts.items()))

    def _past_loop(self) -> "Position":
        epoch = max(self.next_epoch, self.cursor.epoch + (self.cursor.batch > 0))
        return replace(self, next_epoch=epoch, earlier_function_batches=self.function_batches)

    def saved(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def loaded(cls, fields: dict[str, Any]) -> "Position":
        nested = {"terms": Terms, "options": Options, "cursor": Cursor}
        made = {name: kind(**fields[name]) for name, kind in nested.items() if fields[name]}
        lots = (Lot(**lot | {"at": Cursor(**lot["at"])}) for lot in fields.get("unmerged", ()))
        return replace(cls(**fields | made), unmerged=tuple(lots))
