"""Where this worker is, and the address at which its peers can reach it."""

import errno
import hashlib
import itertools
import logging
import os
import socket
import time
from pathlib import Path

from ringfold.process.settings import Network, port_range
from ringfold.transport import descriptors, dialing, stepping
from ringfold.transport.listener import Listener
from ringfold_protos.address import Address, Addresses
from ringfold_protos.errors import AttachError

logger = logging.getLogger("ringfold")

_RETRY_SECONDS = 0.1
_CONNECT_SECONDS = 3.0
# Of several coordinators, one whose host is gone must not hold up every attach.
_FIRST_CONNECT_SECONDS = 0.3
_WARN_AFTER_SECONDS = 5.0


def host_identity() -> str:
    """Names repeat across containers and clones. One kernel and one network namespace do not."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    digest = hashlib.sha256(boot + os.readlink("/proc/self/ns/net").encode()).hexdigest()
    return f"{socket.gethostname()[:64]}/{digest[:12]}"


def address_towards(peer: str) -> tuple[str, str]:
    """This end of the route to a host, and that. Connecting a datagram socket sends nothing."""
    family, *_, target = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0]), str(target[0])


def is_local(address: str) -> bool:
    """Whether packets for it stay on this host. Those for its address on a NAT do not."""
    near, far = address_towards(Address.parse(address).host)
    return near == far or Address(far, 0).is_loopback


def await_route(coordinator: Addresses, timeout: float) -> str:
    """Waits for a coordinator's port to open. Returns the IP address of this end."""
    start, has_warned, attempts = time.monotonic(), False, itertools.count()
    while True:
        rounds, turn = divmod(next(attempts), len(coordinator))
        seconds = _CONNECT_SECONDS if rounds or len(coordinator) == 1 else _FIRST_CONNECT_SECONDS
        try:
            with stepping.finish(
                dialing.connect(coordinator[turn], min(seconds, timeout))
            ) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            if descriptors.ran_out(error):
                cause = descriptors.OutOfDescriptorsError.create(error.errno)
                raise AttachError(f"attach: {cause.strerror}") from None
            waited = time.monotonic() - start
            if waited >= timeout:
                raise AttachError(
                    f"attach: no coordinator answered at {coordinator} within {timeout:g} s "
                    f"({error.strerror}). Start `ringfold coordinator`, or correct the address"
                ) from None
            if waited >= _WARN_AFTER_SECONDS and not has_warned:
                logger.warning(
                    "waiting for the coordinator at %s (%s)", coordinator, error.strerror
                )
                has_warned = True
        time.sleep(_RETRY_SECONDS if rounds else 0)


def open_data_port(network: Network, local_ip: str) -> tuple[Listener, Address]:
    """Listens where peers will dial. The host's own name is never resolved: it may be 127.x."""
    advertised = Address.parse(network.advertise or local_ip, default_port=0)
    setting = f"RINGFOLD_ADVERTISE (Network.advertise) is {network.advertise!r}"
    if advertised.is_wildcard:
        raise AttachError(f"attach: {setting}, which no peer can dial. Give one of this host's")
    try:
        family, *_, target = socket.getaddrinfo(advertised.host, 0, type=socket.SOCK_STREAM)[0]
    except socket.gaierror as error:
        raise AttachError(f"attach: {setting}, which does not resolve ({error.strerror})") from None

    ports = port_range(network.ports) or [advertised.port]
    try:
        try:
            listener = Listener(family, str(target[0]), ports)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
            listener = Listener(family, "", ports)  # The address is that of a NAT or a proxy.
    except OSError as error:
        raise AttachError(
            f"attach: cannot open a data port ({error.strerror}). Check RINGFOLD_PORTS "
            f"(Network.ports), which is {network.ports!r}"
        ) from None
    return listener, Address(advertised.host, advertised.port or listener.port)
