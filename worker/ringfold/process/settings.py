"""A worker's settings, from `attach`'s arguments, then variables, then the launcher."""

import math
import numbers
import operator
import os
import re
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from ringfold.process import environment, launchers, supervision
from ringfold.process.environment import SettingError
from ringfold.process.launchers import Launch
from ringfold_protos.address import Address, Addresses
from ringfold_protos.limits import MAX_NAME_LENGTH, MAX_SUBCHUNKS, MAX_WORKERS
from ringfold_protos.permutations import checked_device_order
from ringfold_protos.protocol.messages import Encryption, JobSettings
from ringfold_protos.topology import Topology

T = TypeVar("T")

DEFAULT_TIMEOUT_SECONDS = 600.0
DEFAULT_SPIN_SECONDS = 1e-3
_LONGEST_SPIN_SECONDS = 1.0


@dataclass(frozen=True)
class Rings:
    """How a job's rings are laid. Every worker of the job must give the same.

    `subchunks` is the number of parallel rings, and `device_order` the order in which the first
    of them visits each task's devices. With `measure`, the hosts are ordered by the bandwidth that
    is measured between them. If it is left out, RINGFOLD_MEASURE is read.
    """

    topology: Topology | None = None
    subchunks: int = 1
    device_order: Sequence[int] | None = None
    measure: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.topology, Topology | None):
            raise SettingError(f"topology must be a ringfold.Topology, not {self.topology!r:.60}")
        _check_range("subchunks", self.subchunks, 1, MAX_SUBCHUNKS)
        _check_switch("measure", self.measure)
        if self.device_order is not None:
            try:
                object.__setattr__(
                    self, "device_order", tuple(checked_device_order(self.device_order))
                )
            except (TypeError, ValueError) as error:
                raise SettingError(str(error)) from None


@dataclass(frozen=True)
class Network:
    """How this worker reaches the coordinator and its peers. A field left out reads its variable.

    `transport` is "auto", which shares memory within a host, or "tcp". `advertise` is the address
    that peers dial, and `ports` a port or an inclusive range for it, such as "7500-7599".
    The `token` also vouches for the coordinator, unless `tls_ca` names a PEM file of authorities
    that do. Links between hosts are under TLS, and `encrypt` extends that to all TCP links or none.
    """

    transport: str | None = None
    advertise: str | None = None
    ports: str | int | range | tuple[int, int] | None = None
    token: str | None = field(default=None, repr=False)
    tls_ca: str | os.PathLike[str] | None = None
    encrypt: bool | None = None

    def __post_init__(self) -> None:
        if isinstance(self.transport, str):
            object.__setattr__(self, "transport", self.transport.lower())
        if self.transport not in (None, "auto", "tcp"):
            raise SettingError(
                f"transport (RINGFOLD_TRANSPORT) must be 'auto' or 'tcp', not {self.transport!r}"
            )
        if self.advertise is not None:
            _address("advertise (RINGFOLD_ADVERTISE)", self.advertise, Address.parse)
        if self.token:
            environment.checked_token(self.token, "the token")
        port_range(self.ports)
        _check_switch("encrypt", self.encrypt)


@dataclass(frozen=True)
class Replica:
    """Makes `size` workers one replica, which joins and goes whole. This one has `index`.

    Ranks and sizes then count replicas, and each collective runs among the workers of one index.
    """

    name: str
    index: int
    size: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", _name("a replica's name", self.name))
        object.__setattr__(
            self, "size", _check_range("a replica's size", self.size, 1, MAX_WORKERS)
        )
        index = _check_range("the index in a replica", self.index, 0, self.size - 1)
        object.__setattr__(self, "index", index)


@dataclass(frozen=True)
class Settings:
    coordinator: Addresses
    job: str
    name: str
    shared: JobSettings
    network: Network
    timeout: float
    rank: int | None
    task: int | None
    devices: tuple[int, ...]
    trace_folder: Path | None
    spin_seconds: float = DEFAULT_SPIN_SECONDS
    """How long a wait polls before it sleeps."""
    launch: str = ""
    """With `job`, it says which workers belong together."""
    replica: Replica | None = None


def resolve_network(given: Network | None) -> Network:
    given = given or Network()
    return Network(
        _first(given.transport, environment.text("RINGFOLD_TRANSPORT"), "auto"),
        _first(given.advertise, environment.text("RINGFOLD_ADVERTISE")),
        _first(given.ports, environment.text("RINGFOLD_PORTS")),
        environment.token() if given.token is None else given.token,
        _first(given.tls_ca, environment.text("RINGFOLD_TLS_CA")),
        environment.switch("RINGFOLD_ENCRYPT") if given.encrypt is None else given.encrypt,
    )


def resolve(
    *,
    coordinator: str | None = None,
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
    may_be_elastic: bool = True,
) -> Settings:
    launch = launchers.launch()
    if replica is not None:
        _check_replica(replica, job)
        launch = Launch(None, None, None)  # A launcher's job is one replica, or counts processes.
    environment.allows_direct_kernels()  # A bad value is refused now, not at the first reduction.
    if coordinator is None and (coordinator := environment.text("RINGFOLD_COORDINATOR")) is None:
        raise SettingError(
            "no coordinator is named: pass its address, set RINGFOLD_COORDINATOR, "
            "or start the workers with `ringfold run`"
        )
    address = _address("coordinator (RINGFOLD_COORDINATOR)", coordinator, Addresses.parse)
    if any(each.port == 0 for each in address):
        raise SettingError(f"the coordinator's address {coordinator!r} needs its real port, not 0")
    if not isinstance(rings, Rings | None) or not isinstance(network, Network | None):
        raise SettingError("rings must be a ringfold.Rings, and network a ringfold.Network")

    if min_workers is None and may_be_elastic:
        min_workers = environment.integer("RINGFOLD_MIN_WORKERS")
    shared = _job_settings(workers, min_workers, on_loss, rings or Rings(), launch)
    network = resolve_network(network)
    shared = replace(
        shared, replica_size=replica.size if replica else 0, encryption=_encryption(network)
    )
    if rank is None and (rank := environment.integer("RINGFOLD_RANK")) is None:
        # `ringfold run` starts several workers in the one place that its own launcher has numbered.
        is_numbered = launch.workers in (None, shared.workers) and not supervision.is_supervised()
        rank = launch.rank if is_numbered else None
    if rank is not None and _check_range("rank", rank, 0, 2**31 - 1) >= shared.workers:
        is_optional = shared.elastic or replica
        rank = None if is_optional else _check_range("rank", rank, 0, shared.workers - 1)
    if replica and replica.index:
        rank = None  # The worker with index 0 asks for its replica.
    task = environment.integer("RINGFOLD_TASK") if task is None else task
    timeout = environment.number("RINGFOLD_TIMEOUT") if timeout is None else timeout
    default_name = f"{socket.gethostname()}:{os.getpid()}"
    job = _name("job", _first(job, environment.text("RINGFOLD_JOB"), launch.job, "default"))
    # A job that is elastic, or has a name or a size of its own, may span several launches.
    is_launch = job == (launch.job or "default") and launch.workers == shared.workers
    return Settings(
        address,
        job,
        _name("name", _first(name, environment.text("RINGFOLD_NAME"), default_name)),
        shared,
        network,
        _timeout(_first(timeout, DEFAULT_TIMEOUT_SECONDS)),
        None if rank is None else int(rank),
        None if task is None else _check_range("task", task, 0, 2**31 - 1),
        _devices(environment.integers("RINGFOLD_DEVICES") if devices is None else devices),
        environment.path("RINGFOLD_TRACE"),
        _spin_seconds(),
        launch.id[:MAX_NAME_LENGTH] if is_launch and not shared.elastic else "",
        replica,
    )


def port_range(ports: str | int | range | tuple[int, int] | None) -> range | None:
    if ports is None:
        return None
    found = ports if isinstance(ports, range) else range(0)
    written = "-".join(map(str, ports)) if isinstance(ports, tuple | list) else str(ports)
    if match := re.fullmatch(r"\s*([0-9]{1,5})\s*(?:[-:]\s*([0-9]{1,5})\s*)?", written):
        found = range(int(match[1]), int(match[2] or match[1]) + 1)
    if not found or not 0 < found[0] <= found[-1] <= 65535:
        raise SettingError(
            f"ports (RINGFOLD_PORTS) must be a port or a range such as 7500-7599, not {ports!r}"
        )
    return found


def _check_replica(replica: object, job: str | None) -> None:
    if not isinstance(replica, Replica):
        raise SettingError(f"replica must be a ringfold.Replica, not {replica!r:.60}")
    if job is None and environment.text("RINGFOLD_JOB") is None:
        raise SettingError(
            "replicas are launched apart, so their job needs a name: pass job=, or set RINGFOLD_JOB"
        )


def _job_settings(
    workers: int | None,
    min_workers: int | None,
    on_loss: str,
    rings: Rings,
    launch: Launch,
) -> JobSettings:
    if min_workers is not None:
        min_workers = _check_range("min_workers", min_workers, 1, MAX_WORKERS)
    if workers is None:
        workers = _first(environment.integer("RINGFOLD_WORKERS"), launch.workers, min_workers)
    if workers is None:
        raise SettingError("how many workers start the job? Pass workers=, or set RINGFOLD_WORKERS")
    workers = _check_range("workers", workers, 1, MAX_WORKERS)
    if min_workers is not None and min_workers > workers:
        raise SettingError(
            f"min_workers is {min_workers}, but only {workers} workers start the job"
        )
    if on_loss not in ("continue", "raise"):
        raise SettingError(f"on_loss must be 'continue' or 'raise', not {on_loss!r}")
    return JobSettings(
        workers,
        min_workers,
        on_loss == "raise" and min_workers is not None,
        rings.topology.serialized() if rings.topology else b"",
        int(rings.subchunks),
        tuple(rings.device_order or ()),
        measure=bool(
            environment.switch("RINGFOLD_MEASURE") if rings.measure is None else rings.measure
        ),
    )


def _encryption(network: Network) -> Encryption:
    if network.encrypt is None:
        return Encryption.BETWEEN_HOSTS
    return Encryption.ALL if network.encrypt else Encryption.NONE


def _first(*values: T | None) -> T | None:
    return next((value for value in values if value is not None), None)


def _address(setting: str, value: object, parse: Callable[[str], T]) -> T:
    if not isinstance(value, str):
        raise SettingError(f"{setting} must be a string such as 'host:7470', not {value!r}")
    try:
        return parse(value)
    except ValueError as error:
        raise SettingError(f"{setting}: {error}") from None


def _check_range(setting: str, value: Any, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SettingError(f"{setting} must be an integer, not {value!r}")
    if not lowest <= operator.index(value) <= highest:
        raise SettingError(f"{setting} must be from {lowest} to {highest}, not {value}")
    return operator.index(value)


def _check_switch(setting: str, value: object) -> None:
    if not isinstance(value, bool | None):
        raise SettingError(f"{setting} must be True, False or None, not {value!r}")


def _name(setting: str, value: object) -> str:
    if not isinstance(value, str) or not 1 <= len(value) <= MAX_NAME_LENGTH:
        raise SettingError(f"{setting} must be a string of 1 to {MAX_NAME_LENGTH} characters")
    return value.encode(errors="backslashreplace").decode()


def _timeout(value: Any) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not 0 < float(value) < math.inf
    ):
        raise SettingError(f"timeout must be a positive, finite number of seconds, not {value!r}")
    return float(value)


def _spin_seconds() -> float:
    seconds = environment.number("RINGFOLD_SPIN")
    if seconds is not None and not 0 <= seconds <= _LONGEST_SPIN_SECONDS:
        raise SettingError(
            f"RINGFOLD_SPIN must be from 0 to {_LONGEST_SPIN_SECONDS:g} seconds, not {seconds:g}"
        )
    return DEFAULT_SPIN_SECONDS if seconds is None else seconds


def _devices(ordinals: Any) -> tuple[int, ...]:
    if ordinals is None:
        return ()
    if isinstance(ordinals, str) or not hasattr(ordinals, "__len__") or len(ordinals) == 0:
        raise SettingError(f"devices must be a list of ordinals, such as [0, 1], not {ordinals!r}")
    return tuple(_check_range("a device's ordinal", each, 0, 2**31 - 1) for each in ordinals)
