"""The store of a lone coordinator: a SQLite file in its state folder."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from ringfold_protos.limits import MAX_PAST_CHANGES, MAX_PAST_RUNS
from ringfold_protos.protocol.history import History
from ringfold_server.runs.steps import Write
from ringfold_server.storage import history, records, schema
from ringfold_server.storage.batches import Batch
from ringfold_server.storage.store import Store, StoreError
from ringfold_server.verdicts.records import RunRecord

FILE_NAME = "coordinator.sqlite"
LOCK_NAME = "coordinator.lock"

_ENVIRONMENT_FAULTS = tuple(
    f"SQLITE_{code}" for code in ("FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "BUSY")
)


class SqliteStore(Store):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._path = path = folder / FILE_NAME
        with contextlib.ExitStack() as opened, _explaining(path):
            opened.enter_context(locked(folder))
            path.touch(mode=0o600)  # It holds the runs' link secrets.
            database = sqlite3.connect(path, 1, isolation_level=None, check_same_thread=False)
            opened.callback(database.close)
            version = schema.check(database, str(path), "--state-dir")
            database.execute("PRAGMA journal_mode = WAL")
            # A verdict that a power cut could take back would let an epoch be used twice.
            database.execute("PRAGMA synchronous = FULL")
            schema.migrate(database, version)
            self._database, self._opened = database, opened.pop_all()

    def load(self) -> list[RunRecord]:
        with _explaining(self._path):
            return records.load(self._database)

    def commit(self, writes: Sequence[Write], time: float) -> None:
        with _explaining(self._path):
            Batch.of(writes, time).apply(self._database)

    def read_history(
        self,
        wanted: Callable[[str], bool],
        most_ended: int = MAX_PAST_RUNS,
        most_changes: int = MAX_PAST_CHANGES,
    ) -> History:
        with _reading(self._path) as database:
            return history.read(database, wanted, most_ended, most_changes)

    def close(self) -> None:
        super().close()
        self._opened.close()


def image_of(folder: Path) -> bytes:
    """All of a folder's store, which stays as it is."""
    if not (path := folder / FILE_NAME).is_file():
        raise StoreError(f"{folder} holds no store: give a coordinator's --state-dir")
    with locked(folder), _reading(path) as database:
        schema.check(database, str(path), "--state-dir")
        records.load(database)
        image = database.serialize()
    # These bytes of the header mark a write-ahead log, which a database in memory cannot have.
    return image[:18] + b"\1\1" + image[20:]


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Earlier releases lock only the folder, and NFS shows other hosts only a file's lock."""
    with contextlib.ExitStack() as opened:
        with _explaining(folder / FILE_NAME):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for path, flags in (folder, os.O_RDONLY), (folder / LOCK_NAME, os.O_RDWR | os.O_CREAT):
                descriptor = os.open(path, flags, 0o600)
                opened.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StoreError(
                        f"another coordinator is using {folder}: stop it, or give each its own "
                        "--state-dir"
                    ) from None
        yield


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    uri = f"{path.absolute().as_uri()}?mode=ro"
    with _explaining(path), contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
        database.execute("BEGIN")
        yield database


@contextlib.contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error, DecodeError) as error:
        code = getattr(error, "sqlite_errorname", "")
        if isinstance(error, OSError) or code.startswith(_ENVIRONMENT_FAULTS):
            raise StoreError(
                f"cannot write {path}: {getattr(error, 'strerror', error)}. Check that its disk "
                "is not full and is writable, then start the coordinator again"
            ) from None
        raise StoreError(
            f"{path} is damaged ({error}). Move it away to start afresh: running jobs then carry "
            "on until their first fault"
        ) from None
