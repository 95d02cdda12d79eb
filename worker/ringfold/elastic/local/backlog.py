"""Which micro-batches the merged model lacks, and in which fragments. Nothing here does any I/O.

Every worker keeps the same account of all the sites. When a site is lost, what it has trained on
since a fragment's last merge is *owed* to that fragment. Later steps take it on, and its gradient
then counts only there. So each sample reaches each fragment exactly once.
"""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ringfold.state.position import Lot

Dealt = Mapping[int, Sequence[Lot]]
"""One step's micro-batches, by site."""


class Backlog:
    def __init__(self, fragments: int) -> None:
        self.owed: list[Lot] = []
        self.clock = 0
        """Counts the steps that this worker has noted. Only differences mean anything to others."""
        self.merged_until = [0] * fragments
        self.size = 0
        """Of all that is `unmerged`."""
        self._dealt: collections.deque[tuple[int, dict[int, Sequence[Lot]]]] = collections.deque()

    @property
    def is_merged(self) -> bool:
        return not self._dealt

    @property
    def oldest(self) -> tuple[int, int] | None:
        """The epoch and the number of the first batch that may yet be trained on again."""
        dealt = (lot for _, step in self._dealt for lots in step.values() for lot in lots)
        return min(((lot.at.epoch, lot.at.batch) for lot in (*self.owed, *dealt)), default=None)

    def unmerged(self) -> tuple[Lot, ...]:
        """What would be owed if all the sites were lost now."""
        return tuple(_joined([*self.owed, *self._lots_of(None)]))

    def begin(self, owed: Iterable[Lot]) -> None:
        """The lots may be from a run that had another number of fragments."""
        count = len(self.merged_until)

        def fitted(fragments: Sequence[bool]) -> tuple[bool, ...]:
            if count % len(fragments) and not all(fragments):
                raise ValueError(
                    f"this checkpoint was written between the merges of {len(fragments)} "
                    f"fragments, and {count} could not add just what each of those lacks. Resume "
                    f"with fragments={len(fragments)}, or a multiple of that"
                )
            return tuple(fragments[each * len(fragments) // count] for each in range(count))

        self.owed = [replace(lot, fragments=fitted(lot.fragments)) for lot in owed]
        self.merged_until = [self.clock] * count
        self._dealt.clear()
        self.size = self._count()

    def due(self, steps_left: float) -> list[Lot]:
        """What the next step takes on: one lost step's worth, or more if the loop ends soon.

        Each is owed to all the fragments that the one before it is. A worker can then clear the
        others after each micro-batch, and takes nothing away that it should keep.
        """
        due = self.owed[:1]
        for lot in self.owed[1 : math.ceil(len(self.owed) / max(steps_left, 1))]:
            if any(a > b for a, b in zip(due[-1].fragments, lot.fragments, strict=True)):
                break
            due.append(lot)
        return due

    def note_step(self, dealt: Dealt, paid: Collection[Lot]) -> None:
        if paid:  # A merge inside the step may have joined more to them.
            settled = set(_singly(paid))
            self.owed = _joined(lot for lot in _singly(self.owed) if lot not in settled)
        self._dealt.append((self.clock, dict(dealt)))
        self.clock += 1
        taken_on = itertools.chain(*dealt.values())
        self.size += sum(lot.size for lot in taken_on) - sum(lot.size for lot in paid)

    def note_merge(self, fragments: Iterable[int], until: int, sites: Collection[int]) -> None:
        """`sites` took part. Calls run in order, so any other is in no later merge either."""
        if lost := {site for _, dealt in self._dealt for site in dealt}.difference(sites):
            self.owed = _joined([*self.owed, *self._lots_of(lost)])
            for _, dealt in self._dealt:
                for site in lost:
                    dealt.pop(site, None)
        for fragment in fragments:
            self.merged_until[fragment] = until
        while self._dealt and self._dealt[0][0] < min(self.merged_until):
            self._dealt.popleft()
        self.size = self._count()

    def _count(self) -> int:
        """This follows every merge, so it counts what `unmerged` would list without building it."""
        size = sum(lot.size for lot in self.owed)
        for tick, dealt in self._dealt:
            lacking = [tick >= until for until in self.merged_until]
            for lot in itertools.chain(*dealt.values()):
                size += len(lot.pieces) * sum(itertools.compress(lot.fragments, lacking))
        return size

    def _lots_of(self, sites: Collection[int] | None) -> Iterable[Lot]:
        for tick, dealt in self._dealt:
            lacking = [tick >= until for until in self.merged_until]
            for site in dealt.keys() if sites is None else sorted(dealt.keys() & sites):
                for lot in dealt[site]:
                    if any(fragments := tuple(map(min, lot.fragments, lacking))):
                        yield replace(lot, fragments=fragments)


def _singly(lots: Iterable[Lot]) -> Iterable[Lot]:
    return (replace(lot, pieces=(piece,)) for lot in lots for piece in lot.pieces)


def _joined(lots: Iterable[Lot]) -> list[Lot]:
    """One for each step's micro-batches that are owed to the same fragments."""
    pieces: dict[Lot, list[tuple[int, int, int, int]]] = {}
    for lot in lots:
        pieces.setdefault(replace(lot, pieces=()), []).extend(lot.pieces)
    return [replace(lot, pieces=tuple(sorted(each))) for lot, each in pieces.items()]
