"""A folder of checkpoints, which other workers may share.

Every worker offers to write each checkpoint, and a lock in the folder lets one of them do it. So a
shared folder gets one copy, and each private disk gets its own. A file is written aside and then
renamed, so whatever has a checkpoint's name is whole.
"""

import collections
import contextlib
import errno
import fcntl
import logging
import os
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ringfold.state import checkpoint_files
from ringfold.state.packing import Packed
from ringfold.values.dtypes import Array

logger = logging.getLogger("ringfold")

_KEPT = 3
_NAME = re.compile(
    r"step-(\d{9,15})(?:-item-(\d{1,15}))?-run-([0-9a-f]{12})(?:-shard-(\d+)-of-(\d+))?"
    r"\.safetensors"
)
# Whoever holds the lock for longer may be frozen, and two writers do each other no harm.
_LOCK_SECONDS = 20.0

Export = Callable[[], Packed]


class Key(NamedTuple):
    """Later ones sort last."""

    step: int
    item: int
    run: int


class Checkpoints:
    """The loop's thread owns it, and lends the lock to the thread that writes."""

    def __init__(
        self, folder: str | os.PathLike[str], lines: Sequence[str], shard: int, shards: int
    ) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._lines = lines
        self._shard, self._shards = shard, shards
        self._writer: threading.Thread | None = None
        self._is_locked = False
        self.written = Key(0, 0, 0)
        """The last one that this worker wrote."""
        self._whole: tuple[Key, ...] = ()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock_file = os.open(self.folder / f".lock-{shard}", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            problem = f"checkpoints cannot be written to {self.folder}: {error.strerror}"
            raise OSError(error.errno, problem) from None

    @property
    def is_busy(self) -> bool:
        return self._writer is not None and self._writer.is_alive()

    def keys(self) -> list[Key]:
        """Those of which this worker's shard is here."""
        found = self._listing()
        if other := next((shards for _, _, shards in found if shards != self._shards), None):
            raise ValueError(
                f"{self.folder} has checkpoints of {other} workers a replica, but this job has "
                f"{self._shards}: use another folder"
            )
        return [key for key, shard, _ in found if shard == self._shard]

    def path(self, key: Key) -> Path:
        shard = f"-shard-{self._shard}-of-{self._shards}" if self._shards > 1 else ""
        item = f"-item-{key.item}" if key.item else ""
        return self.folder / f"step-{key.step:09}{item}-run-{key.run:012x}{shard}.safetensors"

    def read(self, key: Key, allocate: Callable[[bytes], list[Array]]) -> list[Array]:
        return checkpoint_files.read(self.path(key), self._lines, allocate)

    def start_writing(self, key: Key, export: Export) -> None:
        """Copies the state, and writes it in the background, unless another worker does."""
        with contextlib.ExitStack() as unless_started:
            if self.is_busy or not self._try_lock():
                return
            unless_started.callback(self._unlock)
            if self.path(key).exists():
                return
            packed = export()
            manifest, copies = packed.manifest, {n: a.copy() for n, a in packed.by_name().items()}
            locked = unless_started.pop_all()

        def write() -> None:
            with locked:
                self._write(key, manifest, copies)

        self._writer = threading.Thread(target=write, name="ringfold-checkpoint")
        self._writer.start()

    def write(self, key: Key, export: Export, *, replaces: bool = False) -> None:
        """Returns once the checkpoint is there, whoever wrote it, or once writing it has failed."""
        self._await_writer()
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            while not self._try_lock() and time.monotonic() < deadline:
                time.sleep(0.01)
            if replaces or not self.path(key).exists():
                packed = export()
                self._write(key, packed.manifest, packed.by_name())
        finally:
            self._unlock()

    def note_whole(self, key: Key) -> None:
        """Every shard of it is on some worker's disk."""
        self._whole = tuple(sorted({*self._whole, key})[-_KEPT:])

    def close(self) -> None:
        self._await_writer()
        os.close(self._lock_file)

    def _write(self, key: Key, manifest: bytes, arrays: dict[str, Array]) -> None:
        path, prefix = self.path(key), f".partial-{self._shard}-"
        aside = self.folder / f"{prefix}{secrets.token_hex(4)}"
        try:
            for leftover in self.folder.glob(f"{prefix}*"):
                if self._is_locked:
                    shutil.rmtree(leftover, ignore_errors=True)
            aside.mkdir()
            checkpoint_files.write(aside / "file", self._lines, manifest, arrays)
            (aside / "file").rename(path)
            checkpoint_files.flush(self.folder)
            self.written = key
            self._prune(key.run)
        except OSError as error:
            logger.error("the checkpoint %s was not written: %s", path, error)
        finally:
            shutil.rmtree(aside, ignore_errors=True)

    def _prune(self, run: int) -> None:
        """Only this run's go, and only those older than a few of which every shard exists."""
        shards = collections.Counter(key for key, _, _ in self._listing() if key.run == run)
        here = {key for key, count in shards.items() if count == self._shards}
        whole = sorted(here.union(self._whole))
        for key in shards if len(whole) >= _KEPT else ():
            if key < whole[-_KEPT]:
                self.path(key).unlink(missing_ok=True)

    def _listing(self) -> list[tuple[Key, int, int]]:
        """Each file's key, its shard, and how many shards there are."""
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self.folder)))
        return [
            (Key(int(m[1]), int(m[2] or 0), int(m[3], 16)), int(m[4] or 0), int(m[5] or 1))
            for m in matches
        ]

    def _await_writer(self) -> None:
        if self._writer is not None:
            self._writer.join()

    def _try_lock(self) -> bool:
        """This kind of lock works over NFS, goes with its process, and passes to no child."""
        self._is_locked = False
        try:
            fcntl.lockf(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Where the file system has no locks, every worker writes.
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        self._is_locked = True
        return True

    def _unlock(self) -> None:
        if self._is_locked:
            fcntl.lockf(self._lock_file, fcntl.LOCK_UN)
