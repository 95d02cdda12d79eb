"""One attempt to write one shard of a checkpoint, on a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from ringfold.state import pruning
from ringfold.state.checkpoint_files import MANIFEST, Contents, Stored, layout
from ringfold.state.constants import digest
from ringfold.state.folder import File, Folder, Key, Listing, Owner, Place, Shard
from ringfold.state.packing import Leaf
from ringfold.state.snapshots import Snapshot
from ringfold.state.store import CHUNK_BYTES, Chunk, StoreError
from ringfold.values.dtypes import bytes_of

logger = logging.getLogger("ringfold")

_STALLED_SECONDS = 30.0
_PAUSE_SECONDS = 0.5


class Stale(StoreError):
    """The state has changed under the writer. That is no fault of the store's."""


class Superseded(StoreError):
    """Another run of this job writes to the same folder, and is further."""


@dataclass(frozen=True)
class Order:
    key: Key
    shard: Shard
    owner: Owner
    lines: Sequence[str]
    whole_lines: Sequence[str]
    whole: Sequence[Place]
    """The newest checkpoints of which every shard is in some worker's folder."""
    replaces: bool = False
    """Whether another worker's file of this step must give way."""
    tries: int = 1
    """More are for when the loop's thread is busy with the script, and cannot try again itself."""


class Attempt:
    """`found` has the names that the folder held before this worker began."""

    def __init__(self, folder: Folder, order: Order, snapshot: Snapshot, found: set[str]) -> None:
        self.place = order.key.place
        self.error: Exception | None = None
        self._folder, self._order, self._found = folder, order, found
        self._moved_at = time.monotonic()
        self._is_cancelled = False
        # A daemon, since one that hangs in its store must not keep the process alive.
        self._thread = threading.Thread(
            target=self._run, args=[snapshot], name="ringfold-checkpoint", daemon=True
        )
        self._thread.start()

    @property
    def has_ended(self) -> bool:
        return not self._thread.is_alive()

    @property
    def stall(self) -> StoreError | None:
        """It may still succeed, but another worker should try."""
        if (seconds := time.monotonic() - self._moved_at) < _STALLED_SECONDS:
            return None
        return StoreError(f"{self._folder.store.url} has taken no data for {seconds:.0f} s")

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def cancel(self) -> None:
        """Whatever becomes of the snapshot's memory from now on cannot get into a checkpoint."""
        self._is_cancelled = True

    def _run(self, snapshot: Snapshot) -> None:
        for tries_left in reversed(range(self._order.tries)):
            try:
                self._save(snapshot)
                self.error = None
            except Exception as error:
                self.error = error.with_traceback(None)  # Its frames keep the snapshot alive.
            if not tries_left or isinstance(self.error, Stale | Superseded | None):
                return
            logger.warning(
                "the checkpoint of step %d is tried again: %s", self.place[0], self.error
            )
            time.sleep(_PAUSE_SECONDS)

    def _save(self, snapshot: Snapshot) -> None:
        folder, order, listing = self._folder, self._order, self._folder.list()
        self._check_for_rival(listing)
        twins = [file for file in listing.finished_steps if file[:2] == (order.key, order.shard)]
        if order.replaces or not twins:
            self._write_checkpoint(snapshot, listing)
        try:
            for twin in twins if order.replaces else ():
                folder.store.remove(twin.name)
            pruning.prune(folder, order.owner, order.key, order.shard, order.whole)
        except OSError as error:
            logger.warning("older checkpoints are left in place, since %s", error)

    def _check_for_rival(self, listing: Listing) -> None:
        """Runs that have different coordinators can meet only here."""
        own, store = self._order.key, self._folder.store
        for file in listing.finished_steps:
            is_further = file.key.run != own.run and file.key.step > own.step
            is_new = file.name not in self._found
            contents = self._folder.contents_of(file) if is_further and is_new else None
            if contents is not None and contents.job == self._order.owner.job:
                raise Superseded(
                    f"another run of this job has written {store.url_of(file.name)}, and is "
                    f"further than this one, which stops at step {own.step}"
                )

    def _write_checkpoint(self, snapshot: Snapshot, listing: Listing) -> None:
        order, frozen = self._order, snapshot.frozen
        frozen_file = self._frozen_file(snapshot, listing) if frozen else ""
        manifest = Leaf.of(np.frombuffer(snapshot.manifest, np.uint8))
        leaves = snapshot.leaves | {MANIFEST: manifest}
        own = {n: Leaf.of(x.fetch()) for n, x in leaves.items() if n not in frozen}
        arrays = {
            name: Stored(frozen.get(name) or self._digest(own[name]), leaf.part, name in frozen)
            for name, leaf in leaves.items()
        }
        lines = order.lines, order.whole_lines
        contents = Contents(arrays, *order.owner, *lines, frozen_file, time.time())
        self._write("step", contents, own, self._chunks)

    def _frozen_file(self, snapshot: Snapshot, listing: Listing) -> str:
        """Returns the name of one that holds the constants, having verified that they still are."""
        folder, owner, frozen = self._folder, self._order.owner, snapshot.frozen
        leaves = {name: snapshot.leaves[name] for name in frozen}
        for file in listing.frozen:
            is_finished = file.shard == self._order.shard and file not in listing.unfinished
            if is_finished and folder.belongs_to(owner, file):
                held = folder.open(file.name).contents.arrays
                if frozen.items() <= {name: each.digest for name, each in held.items()}.items():
                    if any(self._digest(leaves[name]) != frozen[name] for name in frozen):
                        raise Stale("an array that had been constant has changed")
                    return file.name
        arrays = {name: Stored(frozen[name], leaf.part) for name, leaf in leaves.items()}
        return self._write("frozen", Contents(arrays, *owner), leaves, self._verified_chunks)

    def _write(
        self,
        kind: str,
        contents: Contents,
        leaves: Mapping[str, Leaf],
        chunks_of: Callable[[Leaf, Stored], Iterator[Chunk]],
    ) -> str:
        def chunks() -> Iterator[Chunk]:
            self._note_progress()
            yield header
            for name in names:
                yield from chunks_of(leaves[name], contents.arrays[name])
            self._note_progress()

        header, names = layout(contents, leaves)
        size = len(header) + sum(leaf.heading.spec.nbytes for leaf in leaves.values())
        file = File.new(kind, self._order.key, self._order.shard)
        with self._folder.marking(file, self._order.owner):
            self._folder.store.write(file.name, size, chunks())
        return file.name

    def _chunks(self, leaf: Leaf, _: Stored) -> Iterator[Chunk]:
        memory = bytes_of(leaf.fetch()).data
        for start in range(0, len(memory), CHUNK_BYTES):
            self._note_progress()
            yield memory[start : start + CHUNK_BYTES]

    def _verified_chunks(self, leaf: Leaf, stored: Stored) -> Iterator[Chunk]:
        """For a leaf that training could change meanwhile."""
        hashed = xxhash.xxh3_128()
        for chunk in map(bytes, self._chunks(leaf, stored)):
            hashed.update(chunk)
            yield chunk
        if hashed.hexdigest() != stored.digest:
            raise Stale("an array that had been constant has changed")

    def _digest(self, leaf: Leaf) -> str:
        self._note_progress()
        return digest(leaf.fetch())

    def _note_progress(self) -> None:
        if self._is_cancelled:
            raise Stale("training has gone on")
        self._moved_at = time.monotonic()
