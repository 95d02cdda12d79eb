"""Reaching a peer's data port. Every wait calls `check_abort`, which raises to end it."""

import contextlib
import errno
import hmac
import os
import select
import socket
import time
from collections.abc import Callable

from ringfold.process.forking import kept_from_children
from ringfold.transport import handshake, health, segments
from ringfold.transport.handshake import Connection, LinkName
from ringfold_protos.address import Address

CheckAbort = Callable[[], None]

POLL_SECONDS = 0.02
# An acceptor gives up on a dialer that another thread keeps from the GIL.
_HANDSHAKE_ATTEMPTS = 3


def dial(
    address: str,
    name: LinkName,
    secret: bytes,
    segment_bytes: int,
    timeout_seconds: float,
    check_abort: CheckAbort,
) -> Connection:
    """Raises `OSError` if the peer is unreachable for that long. A busy one is waited for."""
    for attempts_left in reversed(range(_HANDSHAKE_ATTEMPTS)):
        with contextlib.ExitStack() as unless_linked:
            connection = unless_linked.enter_context(
                connect(Address.parse(address), timeout_seconds, check_abort)
            )
            offer = segments.create(segment_bytes) if segment_bytes else None
            if offer:
                unless_linked.callback(os.close, offer.descriptor)
            try:
                shared = _shake_hands(connection, name, secret, offer, timeout_seconds, check_abort)
            except (ConnectionResetError, BrokenPipeError):
                if attempts_left:
                    continue
                raise
            segment = os.dup(offer.descriptor) if offer and shared else None
            return Connection(kept_from_children(connection.dup()), segment)
    raise AssertionError("unreachable")


def connect(address: Address, timeout_seconds: float, check_abort: CheckAbort) -> socket.socket:
    """A non-blocking connection to the first of the host's addresses that takes one."""
    candidates = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    failure = OSError(errno.EHOSTUNREACH, "the host has no address")
    for family, *_, target in candidates:
        try:
            with contextlib.ExitStack() as unless_connected:
                connection = unless_connected.enter_context(
                    kept_from_children(socket.socket(family))
                )
                connection.setblocking(False)
                status = connection.connect_ex(target)
                if status == errno.EINPROGRESS:
                    status = _await_connection(
                        connection, time.monotonic() + timeout_seconds, check_abort
                    )
                if status == 0 and connection.getsockname() == connection.getpeername():
                    status = errno.ECONNREFUSED  # TCP lets a socket meet itself on a free port.
                if status != 0:
                    raise OSError(status, os.strerror(status))
                unless_connected.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure


def obstacle_to(
    address: str, timeout_seconds: float, check_abort: CheckAbort = lambda: None
) -> OSError | None:
    """What keeps a connection to a peer from opening, if anything does."""
    try:
        connect(Address.parse(address), timeout_seconds, check_abort).close()
    except OSError as error:
        return error
    return None


class PortWatch:
    """For a worker that waits to be dialled: asks now and then if the dialer is still there."""

    _FIRST_PAUSE_SECONDS = 0.2
    _LONGEST_PAUSE_SECONDS = 2.0

    def __init__(self, address: str) -> None:
        self._address = address
        self._pause_seconds = self._FIRST_PAUSE_SECONDS
        self._due = time.monotonic() + self._pause_seconds

    def finds_port_closed(self, check_abort: CheckAbort = lambda: None) -> bool:
        if time.monotonic() < self._due:
            return False
        obstacle = obstacle_to(self._address, self._FIRST_PAUSE_SECONDS, check_abort)
        self._pause_seconds = min(2 * self._pause_seconds, self._LONGEST_PAUSE_SECONDS)
        self._due = time.monotonic() + self._pause_seconds
        return isinstance(obstacle, ConnectionRefusedError)


def _await_connection(connection: socket.socket, deadline: float, check_abort: CheckAbort) -> int:
    while not _is_ready(connection, select.POLLOUT):
        check_abort()
        if time.monotonic() >= deadline and not _is_ready(connection, select.POLLOUT):
            return errno.ETIMEDOUT
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def _shake_hands(
    connection: socket.socket,
    name: LinkName,
    secret: bytes,
    offer: segments.Offer | None,
    timeout_seconds: float,
    check_abort: CheckAbort,
) -> bool:
    """Returns whether the acceptor took the offered segment."""
    detector = health.CutDetector(connection)

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            while not _is_ready(connection, select.POLLIN):
                check_abort()
                if detector.is_cut(timeout_seconds):
                    raise TimeoutError(errno.ETIMEDOUT, "the peer stopped answering")
            if not (part := connection.recv(size - len(data))):
                raise ConnectionResetError(errno.ECONNRESET, "the peer hung up")
            data += part
        return data

    request = handshake.request(name, offer)
    connection.sendall(request)
    nonce, proof = read(handshake.NONCE_BYTES), read(handshake.PROOF_BYTES)
    if not hmac.compare_digest(proof, handshake.proof(secret, b"acceptor", request, nonce)):
        raise PermissionError(errno.EACCES, "the peer does not know the run's secret")
    connection.sendall(handshake.proof(secret, b"dialer", request, nonce))
    return read(1) == handshake.OVER_SHARED_MEMORY


def _is_ready(connection: socket.socket, events: int) -> bool:
    poller = select.poll()
    poller.register(connection, events)
    return bool(poller.poll(POLL_SECONDS * 1000))
