"""The coordinator's SQLite store: one checksummed record for each live run."""

import contextlib
import fcntl
import os
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol import wire
from ringfold_protos.v1 import store_pb2
from ringfold_server.runs.actions import RunRecord

SCHEMA_VERSION = 1
FILE_NAME = "coordinator.sqlite"
LOCK_NAME = "coordinator.lock"

_SCHEMA = f"""
BEGIN;
CREATE TABLE runs (id TEXT PRIMARY KEY, record BLOB NOT NULL, crc32 INTEGER NOT NULL);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class StoreError(RingfoldError):
    """The store cannot be used, so the coordinator must not go on."""


def default_state_dir() -> Path:
    state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state_home) / "ringfold"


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
            rows = self._database.execute(
                "SELECT record, crc32 FROM runs ORDER BY rowid"
            ).fetchall()
            if any(not isinstance(data, bytes) or zlib.crc32(data) != crc for data, crc in rows):
                raise sqlite3.DatabaseError("a run's record fails its checksum")
            return [wire.decode(data, store_pb2.RunRecord, RunRecord) for data, _ in rows]

    def save(self, record: RunRecord) -> None:
        data = wire.encode(record, store_pb2.RunRecord)
        row = (record.plan.run_id, data, zlib.crc32(data))
        with self._explaining():
            self._database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", row)

    def forget(self, run_id: str) -> None:
        with self._explaining():
            self._database.execute("DELETE FROM runs WHERE id = ?", (run_id,))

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
        if version > SCHEMA_VERSION:
            raise StoreError(
                f"{self._path} has schema version {version}, and this release reads up to "
                f"{SCHEMA_VERSION}: upgrade Ringfold, or use another --state-dir"
            )
        (health,) = self._database.execute("PRAGMA quick_check(1)").fetchone()
        if health != "ok":
            raise sqlite3.DatabaseError(" ".join(health.split()))
        self._database.execute("PRAGMA journal_mode = WAL")
        # A verdict that a power cut could take back would let an epoch be used twice.
        self._database.execute("PRAGMA synchronous = FULL")
        if version == 0:
            self._database.executescript(_SCHEMA)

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
