"""How `Elastic` gets a group when it is given none."""

import contextlib
import secrets
import subprocess
import sys

import numpy as np

from ringfold.api.attaching import attach, lingering
from ringfold.api.communicator import GroupCommunicator
from ringfold.api.group import Group
from ringfold.control.private_coordinator import PrivateCoordinator
from ringfold.process import environment, launchers
from ringfold.process.settings import Replica


def is_launched() -> bool:
    """False for a script that runs alone."""
    workers = environment.integer("RINGFOLD_WORKERS") or launchers.launch().workers or 1
    return workers > 1 or environment.text("RINGFOLD_COORDINATOR") is not None


def lasting_group(held: contextlib.ExitStack) -> Group:
    """For a framework, whose script may evaluate or train again after it has trained.

    A second run would wait for workers that the first has lost. So the group stays open until the
    process ends, or attaches again.
    """
    if not is_launched():
        return own_group(None, held)
    if not lingering or GroupCommunicator(lingering[0]).has_ended:
        lingering.append(own_group(None, contextlib.ExitStack()))
    return lingering[0]


def own_group(replica: Replica | None, held: contextlib.ExitStack) -> Group:
    """`held` closes it."""
    if not is_launched() and replica is None:
        own = PrivateCoordinator.start(log=subprocess.DEVNULL)
        held.callback(own.close)
        return held.enter_context(
            attach(str(own.address), workers=1, min_workers=1, network=own.network)
        )
    if environment.text("RINGFOLD_COORDINATOR") is None and replica is not None:
        raise environment.SettingError(
            "a sharded model needs a coordinator, even for one replica. Start `ringfold "
            "coordinator`, and set RINGFOLD_COORDINATOR, RINGFOLD_JOB and RINGFOLD_WORKERS, which "
            "counts the replicas"
        )
    min_workers = environment.integer("RINGFOLD_MIN_WORKERS")
    return held.enter_context(
        attach(min_workers=1 if min_workers is None else min_workers, replica=replica)
    )


def replica_named(number: int, index: int, size: int) -> Replica:
    """`number` is the `new_replica_number` of one of its workers, which has told the others."""
    return Replica(f"replica-{number:08x}", index, size)


def new_replica_number() -> int:
    """Not from a seeded generator, which would give every replica the same."""
    return secrets.randbits(31)


def jax_replica() -> Replica | None:
    jax = sys.modules.get("jax")
    if jax is None or not jax.distributed.is_initialized() or jax.process_count() == 1:
        return None
    from jax.experimental.multihost_utils import broadcast_one_to_all

    number = int(broadcast_one_to_all(np.int32(new_replica_number())))
    return replica_named(number, jax.process_index(), jax.process_count())
