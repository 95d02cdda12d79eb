"""`ringfold run`."""

from typing import Annotated

import typer

from ringfold.cli import options
from ringfold.cli.launch.supervisor import Job, supervise
from ringfold_protos.limits import MAX_WORKERS


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT_OR_COMMAND...", help="A .py file runs in this Python."),
    ],
    workers: Annotated[
        int, typer.Option("-n", "--workers", min=1, max=MAX_WORKERS, help="How many to start.")
    ],
    hosts: Annotated[
        int, typer.Option(min=1, help="How many launchers start the job together, each with -n.")
    ] = 1,
    min_workers: Annotated[
        int | None,
        typer.Option(min=1, help="Make the job elastic: carry on while it has so many in all."),
    ] = None,
    restarts: Annotated[
        int, typer.Option(min=0, help="Replace up to this many dead workers of an elastic job.")
    ] = 0,
    coordinator: options.Coordinator = None,
) -> None:
    """Start workers on this machine, with a coordinator of their own unless one is named."""
    job = Job(
        command, workers, min_workers, restarts, options.named_coordinator(coordinator), hosts
    )
    if job.coordinator is None and hosts > 1:
        raise typer.BadParameter("--hosts needs --coordinator or RINGFOLD_COORDINATOR")
    if job.coordinator is None and job.founders > workers:
        raise typer.BadParameter(f"--min-workers is {min_workers}, but -n is only {workers}")
    if job.founders > MAX_WORKERS:
        raise typer.BadParameter(f"{job.founders} workers are over the limit of {MAX_WORKERS}")
    raise typer.Exit(supervise(job))
