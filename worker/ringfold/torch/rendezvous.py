"""From torch's store to a `Group`. With no coordinator named, rank 0 starts one."""

import collections
import json
import secrets
import socket
import subprocess
from typing import Any

import torch.distributed as dist

from ringfold.api.attaching import attach as attach_group
from ringfold.api.group import Group
from ringfold.control.private_coordinator import PrivateCoordinator
from ringfold.process import environment, launchers
from ringfold.process.settings import Network
from ringfold.transport import routes
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError, RingfoldError

_attempts: collections.Counter[str] = collections.Counter()


def attach(store: Any, rank: int, size: int, timeout: float, suffix: str = "") -> Group:
    # torchrun's store outlives both a process group and a restart, and keeps their keys.
    _attempts[suffix] += 1
    restart = environment.text("TORCHELASTIC_RESTART_COUNT")
    keys = dist.PrefixStore(f"ringfold/{restart}/{_attempts[suffix]}", store)
    is_named = environment.text("RINGFOLD_COORDINATOR") is not None
    if not is_named:
        keys.set(f"place/{rank}", json.dumps([routes.host_identity(), _address_towards(store)]))
    if rank == 0:
        job = environment.text("RINGFOLD_JOB") or launchers.launch().job
        meeting = {"job": (job or f"torch-{secrets.token_hex(4)}") + suffix}
        try:
            if not is_named:
                places = [json.loads(keys.get(f"place/{each}")) for each in range(size)]
                # It outlives rank 0, so that it can tell the others of that rank's death.
                coordinator = PrivateCoordinator.start(
                    _listening_host(places), one_run_within=timeout, log=subprocess.DEVNULL
                )
                meeting |= {"coordinator": str(coordinator.address), "token": coordinator.token}
        except RingfoldError as error:
            meeting["error"] = f"attach: {error}"
        keys.set("meeting", json.dumps(meeting))
    meeting = json.loads(keys.get("meeting"))
    if "error" in meeting:
        raise AttachError(meeting["error"])
    return attach_group(
        meeting.get("coordinator"),
        job=meeting["job"],
        workers=size,
        rank=rank,
        network=Network(token=meeting.get("token")),
        timeout=environment.number("RINGFOLD_TIMEOUT") or timeout,
    )


def _address_towards(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return _own_address(store.host) if isinstance(store, dist.TCPStore) else None


def _own_address(peer: str) -> str:
    """This host's end of its route to `peer`. Connecting a datagram socket sends nothing."""
    family, *_, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _listening_host(places: list[tuple[str, str | None]]) -> str:
    """Loopback for a job on one host, and else the address that another host's route leads to."""
    others = [address for host, address in places if host != places[0][0]]
    if not others:
        return "127.0.0.1"
    if reachable := [each for each in others if each and not Address(each, 0).is_loopback]:
        return _own_address(reachable[0])
    raise RingfoldError(
        "the job spans hosts, but its store shows no route between them. "
        "Start `ringfold coordinator`, and set RINGFOLD_COORDINATOR"
    )
