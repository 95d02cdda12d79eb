"""The store in etcd: a snapshot of SQLite's tables, and a log of the batches since.

The leader keeps the tables in memory. So both stores have one schema, one history and one set of
migrations, and a batch of any size is atomic.
"""

import contextlib
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence

from google.protobuf.message import DecodeError

from ringfold_protos.limits import MAX_PAST_CHANGES, MAX_PAST_RUNS
from ringfold_protos.protocol import wire
from ringfold_protos.protocol.history import History
from ringfold_protos.v1 import store_pb2
from ringfold_server.runs.steps import Write
from ringfold_server.storage import history, records, schema
from ringfold_server.storage.batches import Batch
from ringfold_server.storage.etcd.keys import Keys
from ringfold_server.storage.etcd.log import Log
from ringfold_server.storage.store import Store, StoreError
from ringfold_server.verdicts.records import RunRecord

# These bound what a standby must read before it can lead.
_MOST_BATCHES = 512
_LEAST_LOG_BYTES = 4 << 20


class EtcdStore(Store):
    """For one term. It closes `keys`."""

    def __init__(self, keys: Keys, term: int) -> None:
        super().__init__()
        self._keys, self._log = keys, Log(keys, term)
        self._database = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._lock = threading.Lock()
        """Guards the database from the history's readers."""
        self._sizes: list[int] = []
        """Of the entries in the log."""

    @property
    def problem(self) -> str:
        return self._keys.problem

    def load(self) -> list[RunRecord]:
        with self._explaining():
            entries = self._log.read()
            self._sizes = list(map(len, entries))
            parsed = (store_pb2.Entry.FromString(zlib.decompress(entry)) for entry in entries)
            if first := next(parsed, None):
                if not first.snapshot:
                    raise ValueError("its snapshot is missing")
                self._database.deserialize(first.snapshot)
            was_current = self._migrate()
            for entry in parsed:
                wire.from_message(entry.batch, Batch).apply(self._database)
            if not was_current:  # An earlier release must now refuse the store, batches and all.
                self._take_snapshot()
            return records.load(self._database)

    def fill(self, image: bytes) -> None:
        """With a database of any released version, if it holds nothing yet."""
        if self.load() or self.read_history(lambda _: True, 1, 0).runs:
            raise StoreError(f"{self._keys.name} already holds runs: use another prefix")
        self._database.deserialize(image)
        self._migrate()
        self._take_snapshot()

    def commit(self, writes: Sequence[Write], time: float) -> None:
        batch = Batch.of(writes, time)
        snapshot_bytes, *batches = self._sizes
        if len(batches) >= _MOST_BATCHES or sum(batches) >= max(snapshot_bytes, _LEAST_LOG_BYTES):
            self._take_snapshot()
        entry = _deflated(store_pb2.Entry(batch=wire.to_message(batch, store_pb2.Batch)))
        self._log.append(entry)
        self._sizes.append(len(entry))
        with self._lock:
            batch.apply(self._database)

    def read_history(
        self,
        wanted: Callable[[str], bool],
        most_ended: int = MAX_PAST_RUNS,
        most_changes: int = MAX_PAST_CHANGES,
    ) -> History:
        with contextlib.closing(sqlite3.connect(":memory:")) as copy:
            with self._lock:
                self._database.backup(copy)
            return history.read(copy, wanted, most_ended, most_changes)

    def close(self) -> None:
        """The database goes with its last reader."""
        self._keys.close()
        super().close()

    def _migrate(self) -> bool:
        """Returns whether there was no need to."""
        version = schema.check(self._database, self._keys.name, "--store")
        schema.migrate(self._database, version)
        return version == schema.VERSION

    def _take_snapshot(self) -> None:
        with self._lock:
            self._database.execute("VACUUM")  # Free pages still hold the secrets of former runs.
            image = self._database.serialize()
        entry = _deflated(store_pb2.Entry(snapshot=image))
        self._log.append(entry, replaces_all=True)
        self._sizes = [len(entry)]

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, zlib.error, sqlite3.Error, DecodeError) as error:
            raise StoreError(
                f"{self._keys.name} is damaged ({error}). Use another prefix to start afresh: "
                "running jobs then carry on until their first fault"
            ) from None


def _deflated(entry: store_pb2.Entry) -> bytes:
    """zlib's checksum also covers the entry's parts."""
    return zlib.compress(entry.SerializeToString(), level=1)
