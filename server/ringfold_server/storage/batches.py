"""Writes that become durable together, in the form that either store takes."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass

from ringfold_server.runs.steps import Forget, NoteChange, NoteOutcome, Save, Write
from ringfold_server.storage import history, records
from ringfold_server.verdicts.records import RunRecord


@dataclass(frozen=True)
class Row:
    run_id: str
    record: bytes
    """Empty if the run is forgotten."""


@dataclass(frozen=True)
class Note:
    change: NoteChange | None = None
    outcome: NoteOutcome | None = None


@dataclass(frozen=True)
class Batch:
    time: float
    rows: tuple[Row, ...]
    notes: tuple[Note, ...]

    @classmethod
    def of(cls, writes: Iterable[Write], time: float) -> "Batch":
        """Only the last record of each run is encoded, since a large run's takes long."""
        latest: dict[str, RunRecord | None] = {}
        notes = []
        for write in writes:
            match write:
                case Save(record):
                    latest[record.plan.run_id] = record
                case Forget(run_id):
                    latest[run_id] = None
                case NoteChange():
                    notes.append(Note(change=write))
                case NoteOutcome():
                    notes.append(Note(outcome=write))
        rows = (Row(id, records.encode(each) if each else b"") for id, each in latest.items())
        return cls(time, tuple(rows), tuple(notes))

    def apply(self, database: sqlite3.Connection) -> None:
        with database:
            database.execute("BEGIN")
            for row in self.rows:
                if row.record:
                    records.save(database, row.run_id, row.record)
                else:
                    records.forget(database, row.run_id)
            for note in self.notes:
                if note.change:
                    history.add_change(database, note.change, self.time)
                if note.outcome:
                    history.set_outcome(database, note.outcome, self.time)
