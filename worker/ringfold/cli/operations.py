"""`ringfold drain`, `ringfold evict` and `ringfold stop`."""

from typing import Annotated

import typer

from ringfold.cli import options, target
from ringfold.control.client import give_command
from ringfold_protos.address import Addresses
from ringfold_protos.text import printable

Job = Annotated[str, typer.Option("--job", metavar="JOB", help="As `ringfold status` names it.")]
Worker = Annotated[
    str, typer.Argument(metavar="WORKER", help="A worker's name or address, or a replica's name.")
]


def drain(worker: Worker, job: Job, coordinator: options.Coordinator = None) -> None:
    """Give a worker a preemption notice: it finishes its step, and leaves."""
    _command(coordinator, "DrainWorker", job, worker)


def evict(worker: Worker, job: Job, coordinator: options.Coordinator = None) -> None:
    """Remove a worker from its run now, even if it is frozen."""
    _command(coordinator, "EvictWorker", job, worker)


def stop(job: Job, coordinator: options.Coordinator = None) -> None:
    """End a job's run now."""
    _command(coordinator, "StopJob", job)


def _command(coordinator: Addresses | None, method: str, *names: str) -> None:
    address = target.coordinator(coordinator)
    network = target.network(address)
    print(printable(give_command(address, network, method, *map(options.name, names))))
