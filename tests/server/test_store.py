"""Stores that an earlier release wrote, and stores that are damaged."""

import contextlib
import itertools
import os
import signal
import sqlite3
from unittest import mock

import pytest

from ringfold_protos.protocol.history import MemberChange
from ringfold_server.storage.sqlite import FILE_NAME, SqliteStore
from tests.support import ROOT
from tests.support.commands import assert_one_line_refusal, serve_from


@pytest.fixture
def stored(tmp_path):
    """A store as the first schema version wrote it."""
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.executescript((ROOT / "tests/data/store_v1.sql").read_text())
    return tmp_path / FILE_NAME


def assert_opens_whole(stored):
    with contextlib.closing(SqliteStore(stored.parent)) as store:
        (record,) = store.load()
        (run,) = store.read_history(lambda job: True).runs
    assert (record.plan.job, record.plan.epoch, record.plan.names) == ("kept", 2, ("w0", "w1"))
    assert (record.settings.min_workers, record.verdict.closes) == (1, 1)
    assert [departure.name for departure in record.evicted] == ["w2"]
    assert (run.job, run.run_id, run.outcome) == ("kept", record.plan.run_id, "running")
    assert run.changes == (MemberChange(2, "w2 died, or was cut off"),)


def contents(stored):
    with contextlib.closing(sqlite3.connect(stored)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0], list(database.iterdump())


def test_a_store_of_the_first_version_opens_whole(stored):
    records = [line for line in contents(stored)[1] if line.startswith('INSERT INTO "runs"')]
    assert_opens_whole(stored)
    assert_opens_whole(stored)
    version, lines = contents(stored)
    assert version == 3 and len(records) == 1 and records[0] in lines


def test_a_store_of_the_second_version_opens_whole(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as database:
        database.executescript((ROOT / "tests/data/store_v2.sql").read_text())
    with contextlib.closing(SqliteStore(tmp_path)) as store:
        records = {record.plan.job: record for record in store.load()}
        done, kept = store.read_history(lambda job: True).runs
    assert (records["kept"].plan.names, records["done"].is_over) == (("w0", "w1"), True)
    assert (done.outcome, done.reason) == ("finished", "w0, w1 left after call 1")
    assert done.started_at < done.ended_at < kept.started_at and kept.outcome == "running"
    for run in (done, kept):
        changes = [(change.reason, change.workers) for change in run.changes]
        assert changes == [("started with w0, w1, w2", 3), ("w2 died", 2)] and not run.encryption


def test_a_kill_at_any_statement_of_the_migration_leaves_the_old_store(cluster, stored):
    def open_and_die(_, statement):
        def connect(*arguments, **options):
            database = real(*arguments, **options)
            database.set_trace_callback(count)
            return database

        def count(sql):
            if next(numbers) == statement:
                (stored.parent / "last").write_text(sql)
                os.kill(os.getpid(), signal.SIGKILL)

        real, numbers = sqlite3.connect, itertools.count()
        with mock.patch("sqlite3.connect", connect):
            SqliteStore(stored.parent)
        os._exit(0)

    before = contents(stored)
    for statement in itertools.count():
        process = cluster.worker().start(open_and_die, statement).process
        process.join(60)
        if process.exitcode != -signal.SIGKILL:
            break
        assert contents(stored) == before
    assert (process.exitcode, (stored.parent / "last").read_text()) == (0, "COMMIT")
    assert_opens_whole(stored)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: b"no database" * 500, "is damaged"),
        (lambda data: data[:5000], "is damaged"),
        (lambda data: data.replace(b"kept", b"kapt"), "fails its checksum"),
        (lambda data: data[:63] + b"\x09" + data[64:], "schema version 9"),
    ],
)
def test_a_store_that_cannot_be_read_is_named_and_left_alone(stored, change, cause):
    stored.write_bytes(change(stored.read_bytes()))
    assert_one_line_refusal(serve_from(stored.parent), cause)
    assert stored.exists()
