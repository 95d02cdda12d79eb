"""The coordinator's SQLite file. The event loop writes it, and any thread may read the history."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from ringfold_protos.errors import RingfoldError
from ringfold_protos.limits import MAX_PAST_CHANGES, MAX_PAST_RUNS
from ringfold_protos.protocol.history import History
from ringfold_server.runs.actions import Forget, NoteChange, NoteOutcome, RunRecord, Save, Write
from ringfold_server.storage import history, records, schema

FILE_NAME = "coordinator.sqlite"
LOCK_NAME = "coordinator.lock"


class StoreError(RingfoldError):
    """The store cannot be used, so the coordinator must not go on."""


class Store:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME
        with contextlib.ExitStack() as opened, self._explaining():
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock(directory, opened)
            self._path.touch(mode=0o600)  # It holds the runs' link secrets.
            self._database = sqlite3.connect(self._path, isolation_level=None, timeout=1)
            opened.callback(self._database.close)
            self._prepare()
            self._opened = opened.pop_all()

    def load(self) -> list[RunRecord]:
        with self._explaining():
            return records.load(self._database)

    def write(self, writes: Iterable[Write], time: float) -> None:
        """All or none of them, so that the history always agrees with the records."""
        with self._explaining(), self._database as database:
            database.execute("BEGIN")
            for write in writes:
                match write:
                    case Save(record):
                        records.save(database, record)
                    case Forget(run_id):
                        records.forget(database, run_id)
                    case NoteChange():
                        history.add_change(database, write, time)
                    case NoteOutcome():
                        history.set_outcome(database, write, time)

    def read_history(
        self,
        wanted: Callable[[str], bool],
        most_ended: int = MAX_PAST_RUNS,
        most_changes: int = MAX_PAST_CHANGES,
    ) -> History:
        """It has a connection of its own, so a long read holds up no write."""
        uri = f"{self._path.absolute().as_uri()}?mode=ro"
        with self._explaining(), contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            database.execute("BEGIN")
            return history.read(database, wanted, most_ended, most_changes)

    def close(self) -> None:
        self._opened.close()

    @staticmethod
    def _lock(directory: Path, opened: contextlib.ExitStack) -> None:
        """Earlier releases lock only the folder, and NFS shows other hosts only a file's lock."""
        locks = (directory, os.O_RDONLY), (directory / LOCK_NAME, os.O_RDWR | os.O_CREAT)
        for path, flags in locks:
            descriptor = os.open(path, flags, 0o600)
            opened.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreError(
                    f"another coordinator is using {directory}: give each its own --state-dir"
                ) from None

    def _prepare(self) -> None:
        (version,) = self._database.execute("PRAGMA user_version").fetchone()
        if version > schema.VERSION:
            raise StoreError(
                f"{self._path} has schema version {version}, and this release reads up to "
                f"{schema.VERSION}: upgrade Ringfold, or use another --state-dir"
            )
        (health,) = self._database.execute("PRAGMA quick_check(1)").fetchone()
        if health != "ok":
            raise sqlite3.DatabaseError(" ".join(health.split()))
        self._database.execute("PRAGMA journal_mode = WAL")
        # A verdict that a power cut could take back would let an epoch be used twice.
        self._database.execute("PRAGMA synchronous = FULL")
        self._database.execute("PRAGMA foreign_keys = ON")
        if version < schema.VERSION:
            schema.migrate(self._database, version)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, DecodeError) as error:
            code = getattr(error, "sqlite_errorname", "")
            if isinstance(error, OSError) or code.startswith(_ENVIRONMENT_FAULTS):
                raise StoreError(
                    f"cannot write {self._path}: {getattr(error, 'strerror', error)}. Check that "
                    "its disk is not full and is writable, then start the coordinator again"
                ) from None
            raise StoreError(
                f"{self._path} is damaged ({error}). Move it away to start afresh: running jobs "
                "then carry on until their first fault"
            ) from None


_ENVIRONMENT_FAULTS = tuple(
    f"SQLITE_{code}" for code in ("FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "BUSY")
)
