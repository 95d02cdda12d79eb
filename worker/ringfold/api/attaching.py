"""`attach`, where every job begins."""

from collections.abc import Sequence

from ringfold.api.group import Group
from ringfold.member.attachment import Attachment
from ringfold.process import settings
from ringfold.process.settings import Network, Replica, Rings

lingering: list[Group] = []
"""The group that a framework's adapter has left open. This process would otherwise join its run."""


def attach(
    coordinator: str | None = None,
    *,
    job: str | None = None,
    workers: int | None = None,
    min_workers: int | None = None,
    on_loss: str = "continue",
    rank: int | None = None,
    name: str | None = None,
    task: int | None = None,
    devices: Sequence[int] | None = None,
    rings: Rings | None = None,
    network: Network | None = None,
    timeout: float | None = None,
    replica: Replica | None = None,
) -> Group:
    """Joins a job, and waits until its run starts. Under `ringfold run` it needs no arguments.

    An argument that is left out is read from its `RINGFOLD_*` variable, then from the launcher.

    Args:
        coordinator: `host`, `host:port` or `[v6]:port`. It may start later than this worker.
        job: One coordinator serves many jobs, by name.
        workers: How many start the run.
        min_workers: Makes the job elastic: it survives losses and admits joiners at `Group.sync`.
        on_loss: Whether an elastic job's `all_reduce` and `barrier` "continue" among the
            survivors, or "raise" `MembershipChangedError`.
        rank: The rank that this worker wants. It is ignored for a late joiner.
        name: This worker's label in errors and status.
        task: Its task in the topology.
        devices: The ordinals of its devices within that task.
        rings: The topology, and how the rings run through it.
        network: Transport, addresses and credentials.
        timeout: Seconds for attaching and for each call, 600 by default.
        replica: Makes it one of several workers that join and go together. It needs a `job`.

    Raises:
        AttachError: A setting is bad, the job refused this worker, or the run did not start.
    """
    resolved = settings.resolve(
        coordinator=coordinator,
        job=job,
        workers=workers,
        min_workers=min_workers,
        on_loss=on_loss,
        rank=rank,
        name=name,
        task=task,
        devices=devices,
        rings=rings,
        network=network,
        timeout=timeout,
        replica=replica,
    )
    while lingering:
        lingering.pop().close()
    return Group(Attachment.attach(resolved))
