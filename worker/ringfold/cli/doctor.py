"""`ringfold doctor`: tries what a worker on this host would do, and disturbs no job."""

import json
import logging
import multiprocessing
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import numpy as np
import typer

from ringfold import _native
from ringfold.cli import options, target
from ringfold.control.channel import NoAnswer
from ringfold.control.client import fetch_status
from ringfold.process.settings import Network, resolve_network
from ringfold.transport import dialing, routes, segments, stepping
from ringfold_protos.address import Address, Addresses
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.messages import PROTOCOL
from ringfold_protos.protocol.status import IN_THE_CLEAR, Status
from ringfold_protos.text import listed, printable

_PACKAGES = ("ringfold", "jax", "jaxlib", "numpy", "grpcio", "protobuf")
_TRIAL_SECONDS = 120
_CONNECT_SECONDS = 3.0
_MOST_PEERS = 128


@dataclass(frozen=True)
class _Finding:
    grade: Literal["ok", "note", "FAIL"]
    subject: str
    text: str


def doctor(coordinator: options.Coordinator = None) -> None:
    """Check the install, the coordinator and the links, and say what to change."""
    failed = False
    for finding in _examine(target.coordinator_if_any(coordinator)):
        print(f"{finding.grade:<5} {finding.subject:<14} {printable(finding.text)}", flush=True)
        failed |= finding.grade == "FAIL"
    raise typer.Exit(int(failed))


def _examine(coordinator: Addresses | None) -> Iterator[_Finding]:
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    yield _Finding("ok", "install", f"Python {platform.python_version()}, {versions}")
    yield _trial_job()
    yield _kernels()
    yield _shared_memory()
    subject = "settings"
    try:
        network = target.network(coordinator) if coordinator else resolve_network(None)
        yield _encryption(network)
        subject = "coordinator"
        if coordinator is None:
            advice = "none was found: give --coordinator or RINGFOLD_COORDINATOR to check the links"
            yield _Finding("note", subject, advice)
            return
        status = fetch_status(coordinator, network)
        yield from _coordinator(coordinator, status)
        if status.leader or len(coordinator) > 1:
            yield from _standbys(coordinator, network)
        subject = "data port"
        yield _data_port(coordinator, network)
        yield _links(status)
    except RingfoldError as error:
        yield _Finding("FAIL", subject, str(error).removeprefix("attach: "))


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not found"


def _trial_job() -> _Finding:
    """In other processes, so that even a crash of the pump or of XLA becomes a finding."""
    options = ["-n", "2", "--min-bytes", "1M", "--max-bytes", "1M", "--json"]
    defaults = {
        key: value
        for key, value in os.environ.items()
        if not key.startswith("RINGFOLD_") or key == "RINGFOLD_DIRECT_KERNELS"
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "ringfold", "bench", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=defaults,
        errors="replace",
    ) as trial:
        try:
            output, errors = trial.communicate(timeout=_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            output, errors = "", f"no result in {_TRIAL_SECONDS} s"
        finally:
            trial.terminate()  # Unlike a kill, this is passed on to its workers.
    if trial.returncode == 0 and output:
        microseconds = json.loads(output)[0]["time_us"]
        return _Finding("ok", "all_reduce", f"2 workers here sum 1 MiB in {microseconds:.0f} us")
    lines = errors.strip().splitlines()
    cause = next((line for line in reversed(lines) if "Error" in line), "".join(lines[-1:]))
    advice = "Run `ringfold bench -n 2` to see more, and reinstall Ringfold and JAX"
    return _Finding("FAIL", "all_reduce", f"2 workers here failed ({cause}). {advice}")


def _kernels() -> _Finding:
    """In another process too, since the check of a kernel runs XLA's machine code directly."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            obstacle = pool.submit(_obstacle_to_direct_kernels).result()
    except Exception as error:
        advice = "If only this line fails, set RINGFOLD_DIRECT_KERNELS=0"
        return _Finding("FAIL", "kernels", f"none could be built ({error}). {advice}")
    if obstacle is None:
        return _Finding("ok", "kernels", "direct: the pump calls XLA's machine code itself")
    cost = "It is slower, and flushes subnormal values to zero"
    return _Finding("note", "kernels", f"through XLA's runtime, since {obstacle}. {cost}")


def _obstacle_to_direct_kernels() -> str | None:
    from ringfold.fold.table import fold_for

    logging.getLogger("ringfold").setLevel(logging.ERROR)  # The finding says the same.
    return fold_for("mean", np.dtype(np.float32), None).obstacle


def _shared_memory() -> _Finding:
    if offer := segments.create(2**20):
        shared = segments.accept(offer)
        os.close(offer.descriptor)
        if shared is not None:
            os.close(shared)
            return _Finding("ok", "shared memory", "workers of this host can use it")
    advice = "none, so workers of this host use TCP: allow memfd_create, and mount /proc"
    return _Finding("note", "shared memory", advice)


def _encryption(network: Network) -> _Finding:
    if network.encrypt is False:
        text = "links between hosts are in the clear, since RINGFOLD_ENCRYPT is 0"
        return _Finding("note", "encryption", text)
    links = "all TCP links" if network.encrypt else "links between hosts"
    return _Finding("ok", "encryption", f"{links} are encrypted, by {_native.OPENSSL_VERSION}")


def _coordinator(address: Addresses, status: Status) -> Iterator[_Finding]:
    if status.protocol != PROTOCOL:
        raise RingfoldError(
            f"{address} speaks protocol {status.protocol} and this host protocol {PROTOCOL}: "
            "install the same Ringfold release on both"
        )
    answering = f"{status.leader} leads, and" if status.leader else address
    yield _Finding("ok", "coordinator", f"{answering} answers over TLS, in protocol {PROTOCOL}")
    if status.problem:
        yield _Finding("FAIL", "store", status.problem)
    for job in status.jobs:
        if job.state not in ("running", "ended"):
            yield _Finding("note", "job", f"{job.job} is {job.state}: {job.summary}")
        if job.encryption == IN_THE_CLEAR:
            yield _Finding("note", "job", f"{job.job} has its links {IN_THE_CLEAR}")


def _standbys(coordinator: Addresses, network: Network) -> Iterator[_Finding]:
    if len(coordinator) == 1:
        yield _Finding("note", "standby", "none is named, so workers could not follow a failover")
    for address in coordinator:
        try:
            fetch_status(Addresses([address]), network)
        except RingfoldError as error:
            if isinstance(error, NoAnswer) and error.is_from_standby:
                yield _Finding("ok", "standby", f"{address} stands by")
            else:
                yield _Finding("FAIL", "standby", str(error))


def _data_port(coordinator: Addresses, network: Network) -> _Finding:
    local_ip = routes.await_route(coordinator, _CONNECT_SECONDS)
    listener, address = routes.open_data_port(network, local_ip)
    try:
        obstacle = _obstacle_to(str(address))
    finally:
        listener.close()
    if obstacle:
        raise RingfoldError(
            f"peers would dial {address}, which fails even from here ({obstacle.strerror}). "
            "Check RINGFOLD_ADVERTISE, RINGFOLD_PORTS and this host's firewall"
        )
    if address.is_loopback:
        advice = "for other hosts, name the coordinator by an address that they use too"
        return _Finding("note", "data port", f"peers would dial {address}, on loopback: {advice}")
    return _Finding("ok", "data port", f"peers would dial {address}")


def _links(status: Status) -> _Finding:
    """Connects to the data ports of live workers, which drop such a connection unharmed."""
    here = routes.host_identity()
    names = {
        worker.address: worker.name
        for job in status.jobs
        for worker in job.workers
        if worker.state not in ("silent", "gone")
        and (worker.host == here or not Address.parse(worker.address).is_loopback)
    }
    addresses = list(names)[:_MOST_PEERS]
    if not addresses:
        return _Finding("note", "links", "no worker to dial: check again while a job is attached")
    with ThreadPoolExecutor(len(addresses)) as pool:
        obstacles = list(pool.map(_obstacle_to, addresses))
    failures = [
        f"{names[address]} at {address} ({obstacle.strerror})"
        for address, obstacle in zip(addresses, obstacles, strict=True)
        if obstacle
    ]
    if failures:
        advice = (
            "A job then works only if they can dial this host. "
            "Open their ports (RINGFOLD_PORTS fixes them), or correct their RINGFOLD_ADVERTISE"
        )
        return _Finding("FAIL", "links", f"cannot reach {listed(failures)}. {advice}")
    return _Finding("ok", "links", f"reached {len(addresses)} of {len(names)} workers")


def _obstacle_to(address: str) -> OSError | None:
    try:
        stepping.finish(dialing.connect(Address.parse(address), _CONNECT_SECONDS)).close()
    except OSError as error:
        return error
    return None
