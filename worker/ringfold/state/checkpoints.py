"""One worker's folder of checkpoints, which any of the others may share.

The run picks the worker that writes each, so the store has only to keep files. Workers find out
that they share a folder by its *label*, which is a file that one of them leaves there.
"""

import contextlib
import logging
import secrets
import threading
import time
from typing import NamedTuple

from ringfold.state import restoring
from ringfold.state.checkpoint_files import Damaged
from ringfold.state.folder import File, Folder, Key, Listing, Owner, Shard, with_all_shards
from ringfold.state.handover import Handover
from ringfold.state.ledger import Ledger
from ringfold.state.pruning import LABEL
from ringfold.state.registry import Registry
from ringfold.state.restoring import StoredShard, Unusable
from ringfold.state.snapshots import Snapshot
from ringfold.state.store import Location, Store, StoreError
from ringfold.state.writing import Attempt, Order

logger = logging.getLogger("ringfold")

_POLL_SECONDS = 0.05
# Whoever has not finished by then may be frozen, and two writers do each other no harm.
_OTHERS_WRITE_SECONDS = 20.0


class Findings(NamedTuple):
    """What a job that can resume from nothing must know, before it starts afresh."""

    has_met_damage: bool = False
    has_finished_files: bool = False
    """Other than the shards of a checkpoint that was cut short."""


class Checkpoints:
    """The loop's thread owns it. Making one tries a real write, and raises `OSError`."""

    def __init__(self, location: Location, registry: Registry, shard: Shard) -> None:
        self.job = ""
        """Its name, which is known only once the worker has attached."""
        self.label = secrets.randbits(32) + 1
        """Equal on the workers that are known to share this folder."""
        self._folder, self._registry, self._shard = Folder(Store(location)), registry, shard
        self._store = store = self._folder.store
        self.url = store.url
        try:
            store.put(trial := f".trial-{secrets.token_hex(8)}", b"trial")
            store.read(trial, 0, 1)
            store.remove(trial)
            self._listing = self._found = self._folder.list()
            self._jobs(self._found)  # A joiner needs these headers while the others wait for it.
        except StoreError as error:
            raise OSError(f"checkpoints cannot be written to {store.url}: {error}") from error
        self.findings, self._has_touched_state = Findings(), False
        self.time_of_resumed = 0.0
        """When the checkpoint that this worker has read was written, if that is known."""

    def find_label(self, run: int) -> None:
        """A folder that was copied from host to host holds no label of this run."""
        prefix = f"{LABEL}{run:08x}-"
        with contextlib.suppress(OSError, ValueError):  # Then this worker writes its own copies.
            labels = [name for name in self._store.names() if name.startswith(prefix)]
            if not labels:
                self._store.put(f"{prefix}{self.label:x}", self.job.encode())
            self.label = int(min(labels, default=f"{self.label:x}").removeprefix(prefix), 16)

    def note_join(self, key: Key) -> None:
        """The others wait meanwhile, so this touches the store only in the background."""
        others = self._other_jobs(self._found)
        threading.Thread(target=self.find_label, args=[key.run], daemon=True).start()
        own = (file for file in self._found.finished_steps if file.key not in others)
        further = (file for file in own if file.key.step > key.step)
        if newest := next((file for file in further if file.key.run != key.run), None):
            logger.error(
                "this worker has joined a run at step %d, though it holds the newer checkpoint %s. "
                "To resume from that, stop the job, and start it with this worker among the first",
                key.step,
                self._store.url_of(newest.name),
            )

    # Reading.

    def keys(self) -> list[Key]:
        """Those of which all that this worker needs is here."""
        self._listing = listing = self._folder.list()
        others = self._other_jobs(listing)
        for key in sorted(others):
            if all(file.key in others or file.key < key for file in listing.steps):
                logger.warning(
                    "the checkpoint %s is skipped: it is another job's", self.url_of(key)
                )
        finished = (f for f in listing.steps if f.key not in others and self.is_finished(f.key))
        self.findings = Findings(has_finished_files=any(finished))
        own = {file.key for file in listing.steps if file.shard == self._shard}
        return list((own | with_all_shards(listing.steps)) - others)

    def is_finished(self, key: Key) -> bool:
        """False if a writer of some shard was cut off, as far as this folder shows."""
        return all(file.key != key for file in self._listing.unfinished)

    def url_of(self, key: Key) -> str:
        files = [file for file in self._listing.steps if file.key == key]
        return self._store.url_of(min(files, key=lambda file: file.shard != self._shard).name)

    def read(self, key: Key, handover: Handover) -> bool:
        """Into `handover`, or else into the state itself. Returns False if it cannot be read.

        Raises `ValueError` for a whole checkpoint that this job cannot use.
        """
        try:
            self._read(key, handover)
        except Unusable as problem:
            raise ValueError(f"the checkpoint {self.url_of(key)} {problem}") from None
        except Damaged as damage:
            if not self.is_finished(key) and not self._has_touched_state:
                logger.warning("the checkpoint %s is skipped: it is unfinished", self.url_of(key))
            else:
                logger.error("the checkpoint %s is damaged: %s", self.url_of(key), damage)
                self.findings = self.findings._replace(has_met_damage=True)
            return False
        return True

    def _read(self, key: Key, handover: Handover) -> None:
        registry, total = self._registry, self._files(key)[0].shard.total
        first = self._open(key, Shard(self._shard.number % total, total))
        self.time_of_resumed = first.contents.time
        if total == self._shard.total and first.fits(registry, own := registry.pack().by_name()):
            first.read(handover, own)
            return
        if first.contents.version > 1:
            restoring.check_structure(first.contents.whole_lines, registry.whole_lines)
        elif total == self._shard.total:
            restoring.check_structure(first.contents.lines, registry.lines)
        shards = [self._open(key, Shard(number, total)) for number in range(total)]
        self._has_touched_state = True
        restoring.reshard(shards, self._shard.number, registry)

    def _open(self, key: Key, shard: Shard) -> StoredShard:
        """A shard has several files if a writer was lost, or was taken for lost."""
        files = [file for file in self._files(key) if file.shard == shard]
        if not files:
            raise Unusable(
                f"is sharded in another way than this job, and its shard {shard.number} is not "
                "in this folder. Gather all its shards there"
            )
        readable = (file for file in files if self._folder.contents_of(file))
        return StoredShard(self._folder, self._folder.open(next(readable, files[0]).name))

    def _files(self, key: Key) -> list[File]:
        files = (file for file in self._listing.steps if file.key == key)
        return sorted(files, key=lambda file: file in self._listing.unfinished)

    def _other_jobs(self, listing: Listing) -> set[Key]:
        """A job that has checkpoints here resumes only from those. Version 1 names no job."""
        jobs = self._jobs(listing)
        return {key for key, job in jobs.items() if job != self.job and self.job in jobs.values()}

    def _jobs(self, listing: Listing) -> dict[Key, str]:
        samples = {file.key: file for file in listing.finished_steps}
        contents = {key: self._folder.contents_of(file) for key, file in samples.items()}
        return {key: each.job for key, each in contents.items() if each and each.job}

    # Writing.

    def start(
        self,
        key: Key,
        snapshot: Snapshot,
        ledger: Ledger,
        *,
        replaces: bool = False,
        tries: int = 1,
    ) -> Attempt:
        owner, registry = Owner(self.job, ledger.lineage), self._registry
        lines = registry.lines, registry.whole_lines
        order = Order(key, self._shard, owner, *lines, ledger.whole, replaces, tries)
        return Attempt(self._folder, order, snapshot, self._found.names)

    def await_other_writer(self, key: Key, seconds_to_begin: float) -> bool:
        """Returns whether this worker's shard has appeared."""
        began_at, seconds = time.monotonic(), seconds_to_begin
        with contextlib.suppress(OSError):
            while time.monotonic() - began_at < seconds:
                listing, wanted = self._folder.list(), (key, self._shard)
                if any(file[:2] == wanted for file in listing.finished_steps):
                    return True
                is_begun = any(file[:2] == wanted for file in listing.unfinished)
                seconds = seconds_to_begin + is_begun * _OTHERS_WRITE_SECONDS
                self.pause(_POLL_SECONDS)
        return False

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)
