"""`ringfold history`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

import typer

from ringfold.cli import options, target
from ringfold.control.client import fetch_history
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.history import RunHistory, local_time
from ringfold_protos.text import printable


def history(
    coordinator: options.Coordinator = None,
    job: Annotated[str, typer.Option("--job", metavar="JOB", help="Only this job's runs.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, on one line.")] = False,
) -> None:
    """Show how each run ended, and every change of its members."""
    address = target.coordinator(coordinator)
    found = fetch_history(address, target.network(address), options.name(job))
    if job and not found.runs:
        raise RingfoldError(f"the coordinator at {address} has no history of a job named {job!r}")
    if as_json:
        print(json.dumps(asdict(found)))
    else:
        runs = ("\n".join(map(printable, _lines(run))) for run in found.runs)
        print("\n\n".join(runs) or "no runs")


def _lines(run: RunHistory) -> Iterator[str]:
    links = run.encryption and f", links {run.encryption}"
    yield f"job {run.job}, run {run.run_id[:8]}: {run.outcome}{links}"
    if run.earlier_changes:
        yield f"  {run.earlier_changes} earlier changes are no longer kept"
    for change in run.changes:
        size = "" if not change.workers else f", {change.workers} in the run"
        yield f"  {local_time(change.time)}  epoch {change.epoch}{size}: {change.reason}"
    if run.ended_at is not None:
        yield f"  {local_time(run.ended_at)}  {run.outcome}: {run.reason}"
