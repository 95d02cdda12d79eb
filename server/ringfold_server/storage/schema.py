"""The store's tables, and the steps from each released version of them to the next."""

import sqlite3
from collections.abc import Callable

from ringfold_server.storage import history, records
from ringfold_server.storage.store import StoreError


def _add_runs(database: sqlite3.Connection) -> None:
    database.execute(
        "CREATE TABLE runs (id TEXT PRIMARY KEY, record BLOB NOT NULL, crc32 INTEGER NOT NULL)"
    )


def _add_history(database: sqlite3.Connection) -> None:
    for statement in history.TABLES:
        database.execute(statement)
    for record in records.load(database):
        if not (record.is_over or record.is_subgroup):
            history.add_untimed(database, record)


def _add_encryption(database: sqlite3.Connection) -> None:
    database.execute("ALTER TABLE history_runs ADD COLUMN encryption TEXT NOT NULL DEFAULT ''")


_STEPS: list[Callable[[sqlite3.Connection], None]] = [_add_runs, _add_history, _add_encryption]
VERSION = len(_STEPS)


def check(database: sqlite3.Connection, name: str, option: str) -> int:
    """Returns the version, and changes nothing. `option` is the one that names the store."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise StoreError(
            f"{name} has schema version {version}, and this release reads up to {VERSION}: "
            f"upgrade Ringfold, or use another {option}"
        )
    (health,) = database.execute("PRAGMA quick_check(1)").fetchone()
    if health != "ok":
        raise sqlite3.DatabaseError(" ".join(health.split()))
    return int(version)


def migrate(database: sqlite3.Connection, version: int) -> None:
    """Takes one transaction, so a kill leaves the store as its own release wrote it."""
    database.execute("PRAGMA foreign_keys = ON")
    if version == VERSION:
        return
    with database:
        database.execute("BEGIN IMMEDIATE")
        for step in _STEPS[version:]:
            step(database)
        database.execute(f"PRAGMA user_version = {VERSION}")
