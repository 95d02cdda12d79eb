"""From torch's store to a `Group`. With no coordinator named, rank 0 starts one."""

import json
import secrets
import socket
import subprocess
import time
from typing import Any

import torch.distributed as dist

from ringfold.api.group import Group
from ringfold.control.private_coordinator import PrivateCoordinator
from ringfold.member.attachment import Attachment
from ringfold.process import environment, launchers, settings
from ringfold.process.settings import Network
from ringfold.transport import routes
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError, RingfoldError

_LONGEST_PAUSE_SECONDS = 0.1


def attach(store: Any, rank: int, size: int, timeout: float, suffix: str = "") -> Group:
    """torchrun's store keeps its keys over restarts, and the nodes count those differently.

    So neither side trusts a key until it quotes a number that this side has just made up. Rank 0
    publishes its own, the others answer under it with theirs, and each gets its reply under that.
    """
    keys = dist.PrefixStore(f"ringfold{suffix}", store)
    is_named = environment.text("RINGFOLD_COORDINATOR") is not None
    place = None if is_named else (routes.host_identity(), _address_towards(store))
    if rank == 0:
        meeting = _host_meeting(keys, size, place, timeout, suffix)
    else:
        meeting = _await_meeting(keys, rank, place, timeout)
    if "error" in meeting:
        raise AttachError(meeting["error"])
    resolved = settings.resolve(
        coordinator=meeting.get("coordinator"),
        job=meeting["job"],
        workers=size,
        rank=rank,
        network=Network(token=meeting.get("token")),
        timeout=timeout,
        # torch divides by the size that the group began with, so no worker may be left out.
        may_be_elastic=False,
    )
    return Group(Attachment.attach(resolved))


def _host_meeting(keys: Any, size: int, place: Any, timeout: float, suffix: str) -> dict[str, str]:
    keys.set("host", own := secrets.token_hex(8))
    guests = [json.loads(keys.get(f"{own}/{rank}")) for rank in range(1, size)]
    job = environment.text("RINGFOLD_JOB") or launchers.launch().job
    meeting = {"job": (job or f"torch-{own[:8]}") + suffix}
    try:
        if place is not None:
            host = _listening_host([place, *(theirs or place for _, theirs in guests)])
            # It outlives rank 0, so that it can tell the others of that rank's death.
            coordinator = PrivateCoordinator.start(
                host, one_run_within=timeout, log=subprocess.DEVNULL
            )
            meeting |= {"coordinator": str(coordinator.address), "token": coordinator.token}
    except RingfoldError as error:
        meeting["error"] = f"attach: {error}"
    for number, _ in guests:
        keys.set(number, json.dumps(meeting))
    return meeting


def _await_meeting(keys: Any, rank: int, place: Any, timeout: float) -> dict[str, str]:
    own, answered, start = secrets.token_hex(8), None, time.monotonic()
    while not keys.check([own]):
        if keys.check(["host"]) and (host := keys.get("host").decode()) != answered:
            keys.set(f"{host}/{rank}", json.dumps([own, place]))
            answered = host
        if (waited := time.monotonic() - start) >= timeout:
            raise AttachError(f"attach: not every rank made the process group within {timeout:g} s")
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE_SECONDS))
    meeting: dict[str, str] = json.loads(keys.get(own))
    return meeting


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
