"""Registers the backend "ringfold", and makes its groups."""

import hashlib
from typing import Any

import torch.distributed as dist

from ringfold.api.group import Group, attachment_of
from ringfold.process import environment
from ringfold.torch.backend import compat, rendezvous
from ringfold.torch.backend.collectives import NAME, Collectives
from ringfold.torch.backend.process_group import ProcessGroup


class Backend(Collectives, compat.DeviceBackend):  # type: ignore[misc]
    """Serves some devices of a process group, whose others can have another backend."""

    def __init__(self, group: Group) -> None:
        compat.DeviceBackend.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group)


def register() -> None:
    """It is also the entry point through which newer releases of torch find the backend."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
        if not compat.HAS_PYTHON_BACKENDS:
            compat.allow_monitored_barrier(ProcessGroup)


def _create(options: Any, _: Any) -> Collectives:
    if compat.HAS_PYTHON_BACKENDS:
        return Backend(_attach(options))
    by_device = compat.backends_asked_for()
    if others := sorted(set(by_device.values()) - {NAME}):
        raise ValueError(
            f"this release of torch cannot put {NAME} and {others[0]} in one process group. "
            f'Upgrade it, or make a second group with new_group(backend="{NAME}")'
        )
    return ProcessGroup(_attach(options), options.group_id, list(by_device) or ["cpu"])


def _attach(options: Any) -> Group:
    rank, size, seconds = options.group_rank, options.group_size, options.timeout.total_seconds()
    if options.timeout == dist.default_pg_timeout:
        seconds = environment.number("RINGFOLD_TIMEOUT") or seconds
    if not dist.is_initialized():
        return rendezvous.attach(options.store, rank, size, seconds)
    ranks = list(options.global_ranks_in_group or range(size))
    # Groups of different ranks can have one name.
    key = f"{options.group_id}-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:8]}"
    if (world := _world()) is None:
        return rendezvous.attach(options.store, rank, size, seconds, f"/{key}")
    return Group(attachment_of(world).subgroup(key, ranks, seconds))


def _world() -> Group | None:
    """The default group's, if that is on this backend. Its subgroups are then child runs."""
    world: Any = dist.group.WORLD
    backends = (world._get_backend(device) for device in world._device_types)
    return next((each.group for each in backends if isinstance(each, Collectives)), None)
