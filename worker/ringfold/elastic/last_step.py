"""The last whole step that a worker could save, once its script has run on from there.

The script may have changed the state in place since. So the state is either shown to be as it was
when the step began, or else an earlier copy stands in for it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ringfold.elastic.budget import Budget
from ringfold.elastic.trainee import Trainee
from ringfold.state.folder import START, Place
from ringfold.state.snapshots import Snapshot

_SHARE_FOR_COPIES, _SHARE_FOR_MARKS = 0.005, 0.02
# With this credit, a small job can save any of its first few hundred steps.
_CREDIT_SECONDS = 0.25
_COPIED_BYTES_A_SECOND = 1 << 31
_SMALL_BYTES = 16 << 20


class Held(NamedTuple):
    place: Place
    snapshot: Snapshot


class LastStep:
    def __init__(self, trainee: Trainee, clock: Callable[[], float]) -> None:
        size = sum(spec.nbytes for spec in trainee.specs)
        self.is_small = size <= _SMALL_BYTES
        """Whether every worker can afford a copy. Otherwise only those that write hold one."""
        self.copies = Budget(clock, _SHARE_FOR_COPIES, _CREDIT_SECONDS)
        self.copies.charge(size / _COPIED_BYTES_A_SECOND)
        self._marks = Budget(clock, _SHARE_FOR_MARKS, _CREDIT_SECONDS)
        self._trainee = trainee
        self._held: Held | None = None
        self._marked: Place | None = None
        self._copying = threading.Lock()
        self._late_map_at: int | None = None
        self._next_late_maps: set[int] = set()

    @property
    def held_place(self) -> Place:
        return held.place if (held := self._held) else START

    def hold(self, place: Place, *, is_in_use: Callable[[], bool]) -> Held:
        """Copies the state, into the memory of the last copy unless a writer is using that."""
        with self._copying, self.copies.spending():
            spare = self._held.snapshot.copies if self._held and not is_in_use() else {}
            self._held = None
            self._held = Held(place, Snapshot.copy(self._trainee.registry, spare))
            return self._held

    def note_late_map(self, step: int) -> None:
        """The script evaluates after this step's update, which is too late to copy the state.

        Scripts do that at even intervals, which they count from 0 or from 1.
        """
        earlier = [-1, 0] if self._late_map_at is None else [self._late_map_at]
        if step != self._late_map_at:
            self._late_map_at, self._next_late_maps = step, {2 * step - each for each in earlier}

    def expects_map(self, step: int) -> bool:
        return step in self._next_late_maps

    def drop(self) -> None:
        self._held = None

    @contextlib.contextmanager
    def lending(self) -> Iterator[Held | None]:
        """A signal handler may call it, and gets None if it has interrupted `hold`."""
        if not self._copying.acquire(blocking=False):
            yield None
            return
        try:
            yield self._held
        finally:
            self._copying.release()

    def mark(self, place: Place) -> None:
        """A step begins."""
        self._marked = None
        if self.held_place != place and self._marks.has_time:
            with self._marks.spending():
                self._trainee.mark()
            self._marked = place

    def unmark(self) -> None:
        self._marked = None

    @contextlib.contextmanager
    def rewound(self, place: Place, *, may_be_updated: bool) -> Iterator[bool]:
        """Yields whether, inside it, the state is surely what it was at `place`."""
        if self._marked != place:
            yield False
            return
        with self._trainee.at_mark(may_be_updated=may_be_updated) as is_whole:
            yield is_whole
