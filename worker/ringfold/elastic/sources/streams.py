"""Data that can only be read in order. Every worker reads all of it, and keeps the current step.

A joiner or a resumed job goes to the run's place by the stream's own saved state, if it has one.
Otherwise it reads on from the start of the epoch. A joiner is then behind, and acts as a hot spare
until it has caught up. Either way, the batch that it finds there must be the one that the run read.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from ringfold.elastic.seeds import Generators, derive
from ringfold.elastic.sources.base import Batch, Piece, Source, Work, cursor_after
from ringfold.elastic.sources.fingerprints import fingerprint
from ringfold.state.position import Cursor, Terms
from ringfold.values import objects

logger = logging.getLogger("ringfold")

_END = object()
# In each step, so that a worker that is behind gains even if it never has to wait for the others.
_LEAST_STEPS_READ = 2


class Stream(Source):
    """`owner` is the object that may have `set_epoch` and `state_dict`. Batches are whole."""

    holds_batches = True
    disagreement = "the stream cannot be repeated: the workers have read different batches"
    remedy = (
        "Every worker must read the whole stream in one order, so give its shuffling and its "
        "augmentation a seed, and do not shard it by rank"
    )

    def __init__(self, iterable: Iterable[Any], owner: Any, generators: Generators) -> None:
        self.terms = Terms(0, 1, False, None, "stream")
        self.sets_epoch = True
        self._iterable, self._owner, self._generators = iterable, owner, generators
        self._iterator: Iterator[Any] | None = None
        self._epoch = self._batches_read = 0
        self._last_read: Any = _END
        self._held: Work | None = None
        self._wanted: tuple[Cursor, int] | None = None
        """The step that a worker which is behind is reading towards."""
        self._aim: tuple[Cursor, int] | None = None
        self._kept: dict[tuple[int, int], Batch] | None = None
        """Under local steps, the batches that a lost worker may leave unmerged."""
        # Hugging Face's leaves out its shuffle buffer, and nothing in it shows that it had one.
        is_exact = all(kind.__module__.split(".")[0] != "datasets" for kind in type(owner).__mro__)
        self.trusts_state_dict = is_exact and hasattr(owner, "load_state_dict")
        self._state_at_first = b""

    @property
    def is_behind(self) -> bool:
        return self._wanted is not None

    def take(self, cursor: Cursor, count: int) -> Work:
        self._aim_at(cursor, count)
        while self._read_on():
            pass
        assert self._held is not None
        return self._held

    def follow(self, cursor: Cursor, count: int) -> Work:
        self._aim_at(cursor, count)
        for _ in range(_LEAST_STEPS_READ * count):
            self._read_on()
        if self._held is not None:
            return self._held
        numbered = enumerate(cursor.sizes, cursor.batch)
        batches = [Batch(cursor.epoch, number, size, _END) for number, size in numbered]
        return Work(cursor, batches, cursor_after(cursor, len(batches), None))

    def load(self, piece: Piece) -> Any:
        if piece.batch.content is not _END:
            return self.prepared(piece.batch.content, piece)
        while self._read_on():  # All the workers that were ahead have been lost.
            pass
        assert self._held is not None
        batch = self._held.batches[piece.batch.number - self._held.at.batch]
        return self.prepared(batch.content, piece)

    def take_again(self, cursor: Cursor, count: int) -> list[Batch]:
        """A joiner or a resumed job may never have read them, and then has to go back."""
        assert self._kept is not None
        places, present = [(cursor.epoch, cursor.batch + n) for n in range(count)], self._aim
        if not self._kept.keys() >= set(places):
            self._stop_reading()
            while _place(cursor) <= places[-1] or (present and _place(cursor) < _place(present[0])):
                cursor = self.take(cursor, 1).after
            if present:
                self._held = None
                self.take(*present)
        return [self._kept[place] for place in places]

    def keep_from(self, epoch: int, number: int) -> None:
        kept = self._kept or {}
        self._kept = {place: batch for place, batch in kept.items() if place >= (epoch, number)}

    def load_any(self, piece: Piece) -> Any:
        if self.is_behind and self._last_read is not _END:
            return self.prepared(self._last_read, piece._replace(start=0, stop=piece.size))
        return self.load(piece)

    def check_is_repeatable(self, epoch: int) -> None:
        """Otherwise the first to find out would be a job that resumes, with its work at stake."""
        firsts = set()
        for _ in range(2):
            self._open(epoch, self._state_at_first)
            self._state_at_first = self._state_at_first or self._state_of_owner()
            firsts.add(fingerprint(self._next()))
        self._open(epoch, self._state_at_first)
        if len(firsts) > 1:
            raise ValueError(
                "the stream cannot be repeated: it began with another batch when it was read "
                f"again. {self.remedy}"
            )

    def close(self) -> None:
        self._stop_reading()
        self._aim = self._kept = None

    # A subclass may cut its batches.

    def iterate(self, seed: int) -> Iterator[Any]:
        return iter(self._iterable)

    def size_of(self, content: Any) -> int:
        return 1

    def prepared(self, content: Any, piece: Piece) -> Any:
        return content

    # Finding a place.

    def _stop_reading(self) -> None:
        if close := getattr(self._iterator, "close", None):
            close()
        self._iterator = self._held = self._wanted = self.meanwhile = None

    def _aim_at(self, cursor: Cursor, count: int) -> None:
        self._aim = cursor, count
        if self._held is not None and _place(self._held.at) == _place(cursor):
            return
        self._held, self._wanted, self.meanwhile = None, (cursor, count), self._read_on
        if self._iterator is None and cursor.saved:
            self._state_at_first = self._state_at_first or self._state_of_owner()
            self._open(cursor.epoch, cursor.saved)
            self._batches_read = cursor.batch
            if (work := self._read_step(cursor, count)).at.digest == cursor.digest:
                self._hold(work)
                return
            logger.warning("the stream's saved state is not exact, so it is read from its start")
            self._open(cursor.epoch, self._state_at_first)
        elif self._iterator is None or self._epoch != cursor.epoch:
            self._open(cursor.epoch)

    def _read_on(self) -> bool:
        """Passes over one batch, or reads the step that is wanted. Returns whether to go on."""
        if self._wanted is None:
            return False
        cursor, count = self._wanted
        if self._batches_read < cursor.batch:
            if self._next() is not _END:
                return True
        elif cursor.digest in (0, (work := self._read_step(cursor, count)).at.digest):
            self._hold(work)
            return False
        raise ValueError(
            f"the stream cannot be repeated: its batch {cursor.batch} of epoch {cursor.epoch} is "
            f"not the one that the run read. {self.remedy}"
        )

    def _hold(self, work: Work) -> None:
        self._held, self._wanted, self.meanwhile, self._last_read = work, None, None, _END
        if self._kept is not None:
            self._kept |= {(batch.epoch, batch.number): batch for batch in work.batches}

    # Reading.

    def _open(self, epoch: int, saved: bytes = b"") -> None:
        if close := getattr(self._iterator, "close", None):
            close()
        if self.sets_epoch and hasattr(self._owner, "set_epoch"):
            self._owner.set_epoch(epoch)
        if saved and self.trusts_state_dict:
            self._owner.load_state_dict(objects.decode(saved))
        seed = derive(self._seed, "stream", epoch)
        with self._generators.seeded(seed):
            self._iterator = iterator = self.iterate(seed)
        if saved and not self.trusts_state_dict and hasattr(iterator, "set_state"):
            iterator.set_state(objects.decode(saved))
        self._epoch, self._batches_read = epoch, 0

    def _next(self) -> Any:
        assert self._iterator is not None
        with self._generators.seeded(derive(self._seed, "stream", self._epoch, self._batches_read)):
            content = next(self._iterator, _END)
        if content is not _END:
            self._batches_read, self._last_read = self._batches_read + 1, content
        return content

    def _read_step(self, cursor: Cursor, count: int) -> Work:
        saved = self._state_of_owner() or _encoded(getattr(self._iterator, "get_state", None))
        contents = list(itertools.takewhile(_is_batch, (self._next() for _ in range(count))))
        if not contents:
            return Work(replace(cursor, digest=0), [], Cursor(cursor.epoch + 1))
        numbered = enumerate(contents, cursor.batch)
        batches = [Batch(cursor.epoch, n, self.size_of(each), each) for n, each in numbered]
        digests, sizes = list(map(fingerprint, contents)), tuple(each.size for each in batches)
        at = replace(cursor, digest=digests[0], sizes=sizes, saved=saved)
        return Work(at, batches, cursor_after(cursor, len(batches), None), fingerprint(digests))

    def _state_of_owner(self) -> bytes:
        return _encoded(self._owner.state_dict) if self.trusts_state_dict else b""


def _encoded(get_state: Any) -> bytes:
    """A state that is not made of plain values is as good as none."""
    with contextlib.suppress(TypeError, NotImplementedError):
        return objects.encode(get_state(), "the stream's state") if get_state else b""
    return b""


def _is_batch(content: Any) -> bool:
    return content is not _END


def _place(cursor: Cursor) -> tuple[int, int]:
    return cursor.epoch, cursor.batch
