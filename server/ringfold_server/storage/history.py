"""The tables of the history. Each write drops whatever it has pushed past the limits."""

import sqlite3
from collections.abc import Callable

from ringfold_protos.limits import MAX_PAST_CHANGES, MAX_PAST_RUNS, MAX_REASON_LENGTH
from ringfold_protos.protocol.history import RUNNING, History, MemberChange, RunHistory
from ringfold_protos.protocol.status import ON_ONE_HOST
from ringfold_protos.text import clipped
from ringfold_server.runs.steps import NoteChange, NoteOutcome
from ringfold_server.verdicts.records import RunRecord

# Runs and changes are numbered as they come, since the wall clock can step back.
TABLES = (
    """CREATE TABLE history_runs (
        number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, job TEXT NOT NULL,
        outcome TEXT NOT NULL, reason TEXT NOT NULL DEFAULT '', started_at REAL, ended_at REAL,
        end_number INTEGER UNIQUE, changes INTEGER NOT NULL DEFAULT 0)""",
    """CREATE TABLE history_changes (
        number INTEGER PRIMARY KEY,
        run INTEGER NOT NULL REFERENCES history_runs ON DELETE CASCADE,
        epoch INTEGER NOT NULL, reason TEXT NOT NULL, workers INTEGER, time REAL)""",
    "CREATE INDEX history_changes_by_run ON history_changes (run)",
)


def add_change(database: sqlite3.Connection, note: NoteChange, time: float) -> None:
    run = _number_of(database, note.job, note.run_id, time if note.epoch == 1 else None)
    _insert_change(database, run, MemberChange(note.epoch, note.reason, note.workers, time))
    # Bytes that have crossed a network stay on record when the run shrinks to one host.
    database.execute(
        "UPDATE history_runs SET encryption = ? WHERE number = ? AND encryption IN ('', ?)",
        (note.encryption, run, ON_ONE_HOST),
    )


def add_untimed(database: sqlite3.Connection, record: RunRecord) -> None:
    """For a run of a version 1 store, whose record has its latest changes and no times."""
    run = _number_of(database, record.plan.job, record.plan.run_id)
    for change in record.changes:
        _insert_change(database, run, MemberChange(change.epoch, change.reason))


def set_outcome(database: sqlite3.Connection, note: NoteOutcome, time: float) -> None:
    """A restarted coordinator sees a run's end again, and the first account of it stands."""
    run = _number_of(database, note.job, note.run_id)
    if note.outcome == RUNNING:
        database.execute(
            """UPDATE history_runs SET outcome = ?, reason = '', ended_at = NULL, end_number = NULL
            WHERE number = ? AND end_number IS NOT NULL""",
            (RUNNING, run),
        )
        return
    (latest,) = database.execute("SELECT ifnull(max(end_number), 0) FROM history_runs").fetchone()
    ending = database.execute(
        """UPDATE history_runs SET outcome = ?, reason = ?, ended_at = ?, end_number = ?
        WHERE number = ? AND end_number IS NULL""",
        (note.outcome, clipped(note.reason, MAX_REASON_LENGTH), time, latest + 1, run),
    )
    oldest = latest + ending.rowcount - MAX_PAST_RUNS
    database.execute("DELETE FROM history_runs WHERE end_number <= ?", (oldest,))


def read(
    database: sqlite3.Connection, wanted: Callable[[str], bool], most_ended: int, most_changes: int
) -> History:
    """The runs of the `wanted` jobs: all that are running, and those that ended last."""
    rows = database.execute(
        """SELECT number, changes, job, id, outcome, reason, started_at, ended_at, encryption
        FROM history_runs ORDER BY end_number IS NULL DESC, end_number DESC"""
    )
    runs = {}
    for number, count, job, run_id, outcome, *ending in rows:
        if not wanted(job):
            continue
        if outcome != RUNNING and (most_ended := most_ended - 1) < 0:
            break
        latest = database.execute(
            """SELECT epoch, reason, workers, time FROM history_changes
            WHERE run = ? ORDER BY number DESC LIMIT ?""",
            (number, most_changes),
        ).fetchall()
        changes = tuple(MemberChange(*row) for row in reversed(latest))
        reason, started_at, ended_at, encryption = ending
        runs[number] = RunHistory(
            job,
            run_id,
            outcome,
            reason,
            started_at,
            ended_at,
            changes,
            count - len(changes),
            encryption,
        )
    return History(tuple(runs[number] for number in sorted(runs)))


def _number_of(
    database: sqlite3.Connection, job: str, run_id: str, started_at: float | None = None
) -> int:
    """Adds the run if the history lacks it."""
    database.execute(
        "INSERT OR IGNORE INTO history_runs (id, job, outcome, started_at) VALUES (?, ?, ?, ?)",
        (run_id, job, RUNNING, started_at),
    )
    found = database.execute("SELECT number FROM history_runs WHERE id = ?", (run_id,))
    return int(found.fetchone()[0])


def _insert_change(database: sqlite3.Connection, run: int, change: MemberChange) -> None:
    row = run, change.epoch, clipped(change.reason, MAX_REASON_LENGTH), change.workers, change.time
    added = database.execute("INSERT INTO history_changes VALUES (NULL, ?, ?, ?, ?, ?)", row)
    database.execute("UPDATE history_runs SET changes = changes + 1 WHERE number = ?", (run,))
    oldest = (added.lastrowid or 0) - MAX_PAST_CHANGES
    database.execute("DELETE FROM history_changes WHERE number <= ?", (oldest,))
