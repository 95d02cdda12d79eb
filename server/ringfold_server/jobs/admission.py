"""What a newcomer must satisfy, alone and beside the others of its job."""

import math
from collections.abc import Collection, Iterable, Mapping

from ringfold_protos import limits
from ringfold_protos.address import Address
from ringfold_protos.permutations import checked_device_order
from ringfold_protos.protocol.messages import PROTOCOL, Encryption, Hello, JobSettings
from ringfold_protos.protocol.plan import Member
from ringfold_protos.text import printable
from ringfold_server.planning.placement import Refusal, given_topology

_ENCRYPT_SETTINGS = {
    Encryption.NONE: False,
    Encryption.BETWEEN_HOSTS: "between hosts",
    Encryption.ALL: True,
}


def check_hello(hello: Hello) -> None:
    if hello.protocol != PROTOCOL:
        raise Refusal(
            f"this worker speaks protocol {hello.protocol} and the coordinator protocol "
            f"{PROTOCOL}: install the same Ringfold release on both"
        )
    job_limit = limits.MAX_SUBGROUP_NAME_LENGTH if hello.parent else limits.MAX_NAME_LENGTH
    _check_count("the length of the job's name", len(hello.job), job_limit)
    _check_count("the length of the worker's name", len(hello.name), limits.MAX_NAME_LENGTH)
    _check_count("the length of the host's name", len(hello.host), limits.MAX_NAME_LENGTH)
    _check_count("the length of the address", len(hello.address), 2 * limits.MAX_NAME_LENGTH)
    if len(hello.launch) > limits.MAX_NAME_LENGTH:
        raise Refusal(f"the launch's id is over the limit of {limits.MAX_NAME_LENGTH} characters")
    if not 0 < hello.timeout_seconds < math.inf:
        raise Refusal(f"timeout must be a positive number of seconds, not {hello.timeout_seconds}")
    if hello.parent and len(hello.parent.siblings) != hello.settings.workers:
        raise Refusal("a subgroup must list each of its workers")
    if hello.parent and not hello.job.startswith(f"{hello.root_job}/"):
        raise Refusal("a subgroup's name must extend that of its job")
    if hello.replica or hello.settings.replica_size or hello.index:
        _check_count("the length of the replica's name", len(hello.replica), limits.MAX_NAME_LENGTH)
        _check_count("the replica's size", hello.settings.replica_size, limits.MAX_WORKERS)
        if hello.index >= hello.settings.replica_size or (hello.index and hello.rank is not None):
            raise Refusal(f"a worker with index {hello.index} does not fit its replica")
    try:
        Address.parse(hello.address)
        _check_settings(hello.settings)
    except ValueError as error:
        raise Refusal(str(error)) from None
    check_together([hello])


def check_same_job(hello: Hello, settings: JobSettings, *, founding: bool) -> None:
    """A late joiner may differ on `workers`, which only counts the founders."""
    if hello.settings == settings:
        return
    mine, theirs = _described(hello.settings), _described(settings)
    for setting in mine:
        if mine[setting] != theirs[setting] and (founding or setting != "workers"):
            shown = [repr(value)[:100] for value in (mine[setting], theirs[setting])]
            if shown[0] == shown[1]:
                shown[1] = "another"
            raise Refusal(
                f"this worker has {setting}={shown[0]}, but the job has {shown[1]}: "
                "give every worker the same settings, or use another job name"
            )


def check_index_is_free(hello: Hello, siblings: Mapping[int, Hello]) -> None:
    for other in siblings.values() if hello.replica else ():
        if other.index == hello.index and other.id != hello.id:
            raise Refusal(
                f"index {hello.index} of the replica {printable(hello.replica)} is already held by "
                f"{printable(other.name)}: give each replica a name of its own"
            )


def check_reachable(hello: Hello, others: Iterable[Hello | Member]) -> None:
    """A loopback address serves only while the whole job is on one host."""
    for other in others:
        if other.host == hello.host:
            continue
        for worker, peer in ((hello, other), (other, hello)):
            if Address.parse(worker.address).is_loopback:
                raise Refusal(
                    f"{printable(worker.name)} advertises {worker.address}, which "
                    f"{printable(peer.name)} cannot reach from another host: on the former, name "
                    "the coordinator by an address that all hosts use, or set RINGFOLD_ADVERTISE"
                )
        return  # Those already admitted passed this check, so one of them speaks for the rest.


def check_together(workers: Collection[Hello]) -> None:
    """What depends on the hosts that a job has."""
    if any(worker.settings.measure for worker in workers):
        hosts = {worker.host for worker in workers}
        _check_count("with measure=True, hosts", len(hosts), limits.MAX_MEASURED_HOSTS)


def _described(settings: JobSettings) -> dict[str, object]:
    topology = given_topology(settings)
    width = topology.devices_per_task if topology else 0
    return {
        "min_workers": settings.min_workers,
        "workers": settings.workers,
        "a replica of size": settings.replica_size or None,
        "on_loss": "raise" if settings.raise_on_loss else "continue",
        "topology": topology,
        "subchunks": settings.subchunks,
        "device_order": list(settings.device_order or range(width)) or None,
        "measure": settings.measure,
        "encrypt": _ENCRYPT_SETTINGS[settings.encryption],
    }


def _check_settings(settings: JobSettings) -> None:
    _check_count("workers", settings.founders, limits.MAX_WORKERS)
    if settings.min_workers is not None:
        _check_count("min_workers", settings.min_workers, settings.workers)
    _check_count("subchunks", settings.subchunks, limits.MAX_SUBCHUNKS)
    if len(settings.device_order) > limits.MAX_WORKERS:
        raise Refusal(f"device_order is longer than the limit of {limits.MAX_WORKERS}")
    order = checked_device_order(settings.device_order)
    if topology := given_topology(settings):
        width, devices = topology.devices_per_task, topology.num_tasks * topology.devices_per_task
        _check_count("with this topology, subchunks", settings.subchunks, width)
        _check_count("with this topology, workers", settings.founders, devices)
        _check_count(
            "devices times subchunks", devices * settings.subchunks, limits.MAX_RING_ENTRIES
        )
        if order and len(order) != width:
            raise Refusal(f"device_order has {len(order)} entries, but a task has {width} devices")


def _check_count(what: str, count: int, limit: int) -> None:
    if not 1 <= count <= limit:
        raise Refusal(f"{what} must be from 1 to {limit}, but is {count}")
