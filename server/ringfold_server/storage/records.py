"""The table of runs: one checksummed record for each run that a restart must not forget."""

import sqlite3
import zlib

from ringfold_protos.protocol import wire
from ringfold_protos.v1 import store_pb2
from ringfold_server.verdicts.records import RunRecord


def load(database: sqlite3.Connection) -> list[RunRecord]:
    rows = database.execute("SELECT record, crc32 FROM runs ORDER BY rowid").fetchall()
    if any(not isinstance(data, bytes) or zlib.crc32(data) != crc for data, crc in rows):
        raise sqlite3.DatabaseError("a run's record fails its checksum")
    return [wire.decode(data, store_pb2.RunRecord, RunRecord) for data, _ in rows]


def encode(record: RunRecord) -> bytes:
    return wire.encode(record, store_pb2.RunRecord)


def save(database: sqlite3.Connection, run_id: str, data: bytes) -> None:
    row = (run_id, data, zlib.crc32(data))
    database.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, ?)", row)


def forget(database: sqlite3.Connection, run_id: str) -> None:
    database.execute("DELETE FROM runs WHERE id = ?", (run_id,))
