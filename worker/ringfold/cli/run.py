"""`ringfold run`."""

from typing import Annotated

import typer

from ringfold.cli import options
from ringfold.cli.launch.supervisor import Job, supervise
from ringfold_protos.address import Address
from ringfold_protos.limits import MAX_WORKERS


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="SCRIPT_OR_COMMAND...", help="A .py file runs in this Python."),
    ],
    workers: Annotated[
        int, typer.Option("-n", "--workers", min=1, max=MAX_WORKERS, help="How many to start.")
    ],
    min_workers: Annotated[
        int | None, typer.Option(min=1, help="Make the job elastic: carry on past dead workers.")
    ] = None,
    restarts: Annotated[
        int, typer.Option(min=0, help="Replace up to this many dead workers of an elastic job.")
    ] = 0,
    coordinator: Annotated[
        Address | None,
        typer.Option(parser=options.address, metavar="ADDR", help="Use this one, and start none."),
    ] = None,
) -> None:
    """Start workers on this machine, with a coordinator of their own unless one is named."""
    if min_workers is not None and min_workers > workers:
        raise typer.BadParameter(f"--min-workers is {min_workers}, but -n is only {workers}")
    raise typer.Exit(supervise(Job(command, workers, min_workers, restarts, coordinator)))
