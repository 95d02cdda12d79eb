"""Reaching a peer's data port. Every wait calls `attend`, which raises to abort it."""

import contextlib
import errno
import hmac
import os
import select
import socket
import time
from collections.abc import Callable

from ringfold.forking import kept_from_children
from ringfold.links import handshake, health, segments
from ringfold.links.handshake import Connection, LinkName
from ringfold_protos.address import Address

Attend = Callable[[], None]

POLL_SECONDS = 0.02
# An acceptor gives up on a dialer that another thread keeps from the GIL.
_HANDSHAKE_ATTEMPTS = 3


def dial(
    address: str, name: LinkName, secret: bytes, segment_bytes: int, patience: float, attend: Attend
) -> Connection:
    """Raises `OSError` if the peer is unreachable for `patience`. A busy one is waited for."""
    for attempts_left in reversed(range(_HANDSHAKE_ATTEMPTS)):
        with contextlib.ExitStack() as unless_linked:
            connection = unless_linked.enter_context(
                connect(Address.parse(address), patience, attend)
            )
            offer = segments.create(segment_bytes) if segment_bytes else None
            if offer:
                unless_linked.callback(os.close, offer.descriptor)
            try:
                shared = _shake_hands(connection, name, secret, offer, patience, attend)
            except (ConnectionResetError, BrokenPipeError):
                if attempts_left:
                    continue
                raise
            segment = os.dup(offer.descriptor) if offer and shared else None
            return Connection(kept_from_children(connection.dup()), segment)
    raise AssertionError("unreachable")


def connect(address: Address, patience: float, attend: Attend) -> socket.socket:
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
                    status = _await_connection(connection, time.monotonic() + patience, attend)
                if status == 0 and connection.getsockname() == connection.getpeername():
                    status = errno.ECONNREFUSED  # TCP lets a socket meet itself on a free port.
                if status != 0:
                    raise OSError(status, os.strerror(status))
                unless_connected.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure


def knock(address: str, patience: float, attend: Attend = lambda: None) -> OSError | None:
    """What keeps a connection to a peer from opening, if anything does."""
    try:
        connect(Address.parse(address), patience, attend).close()
    except OSError as error:
        return error
    return None


def _await_connection(connection: socket.socket, deadline: float, attend: Attend) -> int:
    while not _is_ready(connection, select.POLLOUT):
        attend()
        if time.monotonic() >= deadline and not _is_ready(connection, select.POLLOUT):
            return errno.ETIMEDOUT
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)


def _shake_hands(
    connection: socket.socket,
    name: LinkName,
    secret: bytes,
    offer: segments.Offer | None,
    patience: float,
    attend: Attend,
) -> bool:
    """Returns whether the acceptor took the offered segment."""

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            while not _is_ready(connection, select.POLLIN):
                attend()
                if health.is_cut(connection, patience):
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
