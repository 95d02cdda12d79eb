"""From torch's store to a `Group`. With no coordinator named, rank 0 starts one.

Anyone who reaches the store can read and write it, so no token goes through it. Each rank derives
that coordinator's token from the one that it has itself, and from a number in the store.
"""

import contextlib
import hmac
import json
import secrets
import subprocess
import time
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from ringfold.api.group import Group
from ringfold.control.private_coordinator import PrivateCoordinator, network_with
from ringfold.member.attachment import Attachment
from ringfold.process import environment, launchers, settings, user_files
from ringfold.transport import routes
from ringfold_protos.address import Address
from ringfold_protos.errors import AttachError, RingfoldError
from ringfold_protos.protocol import trust
from ringfold_protos.text import listed

_LONGEST_PAUSE_SECONDS = 0.1
_PARTING = timedelta(seconds=5)


class _Place(NamedTuple):
    """What a rank tells rank 0, so that it can start a coordinator that all can use."""

    host: str
    address: str | None
    token_hint: str


def attach(store: Any, rank: int, size: int, timeout: float, suffix: str = "") -> Group:
    """torchrun's store keeps its keys over restarts, and the nodes count those differently.

    So neither side trusts a key until it quotes a number that this side has just made up. Rank 0
    publishes its own, the others answer under it with theirs, and each gets its reply under that.
    """
    keys = dist.PrefixStore(f"ringfold{suffix}", store)
    place, key = None, b""
    if environment.text("RINGFOLD_COORDINATOR") is None:
        key = trust.digest(_token())
        place = _Place(routes.host_identity(), _address_towards(store), trust.hint(key).hex())
    if rank == 0:
        meeting = _host_meeting(keys, size, place, key, timeout, suffix)
    else:
        meeting = _await_meeting(keys, rank, place, timeout)
    if "error" in meeting:
        raise AttachError(meeting["error"])
    is_private = place is not None and "coordinator" in meeting
    resolved = settings.resolve(
        coordinator=meeting["coordinator"] if is_private else None,
        job=meeting["job"],
        workers=size,
        rank=rank,
        network=network_with(_derived(key, meeting["number"])) if is_private else None,
        timeout=timeout,
        # torch divides by the size that the group began with, so no worker may be left out.
        may_be_elastic=False,
    )
    return Group(Attachment.attach(resolved))


def _token() -> str:
    network = settings.resolve_network(None)
    if network.token or network.encrypt is False:
        return network.token or ""
    return environment.read_token(user_files.own_token_file())


def _derived(key: bytes, number: str) -> str:
    return hmac.digest(key, f"torch {number}".encode(), "sha256").hex()


def _host_meeting(
    keys: Any, size: int, place: _Place | None, key: bytes, timeout: float, suffix: str
) -> dict[str, str]:
    keys.set("host", own := secrets.token_hex(8))
    guests = [json.loads(keys.get(f"{own}/{rank}")) for rank in range(1, size)]
    job = environment.text("RINGFOLD_JOB") or launchers.launch().job
    meeting = {"job": (job or f"torch-{own[:8]}") + suffix}
    try:
        if place is not None:
            places = [place, *(_Place(*theirs) for _, theirs in guests if theirs)]
            _check_same_token(places)
            # It outlives rank 0, so that it can tell the others of that rank's death.
            coordinator = PrivateCoordinator.start(
                _listening_host(places),
                token=_derived(key, own),
                one_run_within=timeout,
                log=subprocess.DEVNULL,
            )
            meeting |= {"coordinator": str(coordinator.address), "number": own}
    except RingfoldError as error:
        meeting["error"] = f"attach: {error}"
    for number, _ in guests:
        keys.set(number, json.dumps(meeting))
    if "error" in meeting and guests:  # The store may end with this rank, so the others read first.
        with contextlib.suppress(dist.DistError):
            keys.wait([f"{number}/read" for number, _ in guests], _PARTING)
    return meeting


def _await_meeting(keys: Any, rank: int, place: _Place | None, timeout: float) -> dict[str, str]:
    own, answered, start = secrets.token_hex(8), None, time.monotonic()
    while not keys.check([own]):
        if keys.check(["host"]) and (host := keys.get("host").decode()) != answered:
            keys.set(f"{host}/{rank}", json.dumps([own, place]))
            answered = host
        if (waited := time.monotonic() - start) >= timeout:
            raise AttachError(f"attach: not every rank made the process group within {timeout:g} s")
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE_SECONDS))
    meeting: dict[str, str] = json.loads(keys.get(own))
    if "error" in meeting:
        keys.set(f"{own}/read", "")
    return meeting


def _check_same_token(places: list[_Place]) -> None:
    """So that every rank hears of it at once. The coordinator would turn away only the others."""
    odd = [str(rank) for rank, each in enumerate(places) if each.token_hint != places[0].token_hint]
    if odd:
        raise RingfoldError(
            f"rank 0 has another token than rank {listed(odd)}. Set RINGFOLD_TOKEN to the same "
            "long random text on every host, or RINGFOLD_ENCRYPT=0 to do without privacy"
        )


def _address_towards(store: Any) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return routes.address_towards(store.host)[0] if isinstance(store, dist.TCPStore) else None


def _listening_host(places: list[_Place]) -> str:
    """Loopback for a job on one host, and else the address that another host's route leads to."""
    others = [each.address for each in places if each.host != places[0].host]
    if not others:
        return "127.0.0.1"
    if reachable := [each for each in others if each and not Address(each, 0).is_loopback]:
        return routes.address_towards(reachable[0])[0]
    raise RingfoldError(
        "the job spans hosts, but its store shows no route between them. "
        "Start `ringfold coordinator`, and set RINGFOLD_COORDINATOR"
    )
