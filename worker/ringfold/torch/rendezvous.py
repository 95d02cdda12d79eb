"""From torch's store to a `Group`. With no coordinator named, rank 0 starts one."""

import collections
import json
import os
import secrets
import socket
import subprocess
import sys
import threading
from typing import Any

import torch.distributed as dist

import ringfold
from ringfold import environment
from ringfold.links import routes
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError

_attempts: collections.Counter[str] = collections.Counter()


def attach(store: Any, rank: int, size: int, timeout: float, suffix: str = "") -> ringfold.Group:
    # torchrun's store outlives both a process group and a restart, and keeps their keys.
    _attempts[suffix] += 1
    restart = environment.text("TORCHELASTIC_RESTART_COUNT")
    keys = dist.PrefixStore(f"ringfold/{restart}/{_attempts[suffix]}", store)
    is_named = environment.text("RINGFOLD_COORDINATOR") is not None
    if not is_named:
        keys.set(f"place/{rank}", json.dumps([routes.host_identity(), _address_towards(store)]))
    if rank == 0:
        job = environment.text("RINGFOLD_JOB") or environment.launch().job
        meeting = {"job": (job or f"torch-{secrets.token_hex(4)}") + suffix}
        try:
            if not is_named:
                places = [json.loads(keys.get(f"place/{each}")) for each in range(size)]
                meeting |= _start_coordinator(_listening_host(places), timeout)
        except AttachError as error:
            meeting["error"] = str(error)
        keys.set("meeting", json.dumps(meeting))
    meeting = json.loads(keys.get("meeting"))
    if "error" in meeting:
        raise AttachError(meeting["error"])
    return ringfold.attach(
        meeting.get("coordinator"),
        job=meeting["job"],
        workers=size,
        rank=rank,
        network=ringfold.Network(token=meeting.get("token")),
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
    raise AttachError(
        "attach: the job spans hosts, but its store shows no route between them. "
        "Start `ringfold coordinator`, and set RINGFOLD_COORDINATOR"
    )


def _start_coordinator(host: str, patience: float) -> dict[str, str]:
    """It outlives rank 0, so that it can tell the others of its death, and exits after them."""
    token = secrets.token_urlsafe(32)
    options = [f"--listen={Address(host, 0)}", f"--one-run-within={patience}", "--quiet"]
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "ringfold", "coordinator", *options],
        env=os.environ | {"RINGFOLD_TOKEN": token},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        text=True,
    )
    threading.Thread(target=process.wait, name="ringfold-reaper", daemon=True).start()
    assert process.stdout is not None
    line = ""
    with process.stdout as lines:
        for line in lines:
            if line.startswith("listening on "):
                return {"coordinator": line.split()[-1], "token": token}
    raise AttachError(f"attach: rank 0 could not start a coordinator: {line.strip()}")
