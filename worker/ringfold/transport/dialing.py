"""Reaching a peer's data port, and the dialer's side of the handshake."""

import contextlib
import errno
import hmac
import os
import select
import socket
import time
from dataclasses import replace
from typing import TypeVar

from ringfold.process.forking import kept_from_children
from ringfold.transport import congestion, handshake, health, segments
from ringfold.transport.handshake import Connection, Request
from ringfold.transport.stepping import Steps
from ringfold_protos.address import Address
from ringfold_protos.protocol.messages import Protection

T = TypeVar("T")

# An acceptor gives up on a dialer that another thread keeps from the GIL.
_HANDSHAKE_ATTEMPTS = 3


class HandshakeCut(TimeoutError):
    """The connection opened, and then the network stopped carrying it."""


def dial(
    address: str,
    request: Request,
    secret: bytes,
    *,
    connect_seconds: float,
    cut_seconds: float,
    segment_bytes: int = 0,
) -> Steps[Connection]:
    """Raises `OSError` if the peer is unreachable for that long. A busy one is waited for."""
    for attempts_left in reversed(range(_HANDSHAKE_ATTEMPTS)):
        with contextlib.ExitStack() as unless_linked:
            link = yield from connect(Address.parse(address), connect_seconds)
            unless_linked.enter_context(link)
            offer = segments.create(segment_bytes) if segment_bytes else None
            if offer:
                unless_linked.callback(os.close, offer.descriptor)
            steps = _shake_hands(link, replace(request, offer=offer), secret)
            try:
                connection = yield from _unless_cut(steps, link, cut_seconds)
            except (ConnectionResetError, BrokenPipeError):
                if attempts_left:
                    continue
                raise
            unless_linked.pop_all()
            if offer and connection.segment is None:
                os.close(offer.descriptor)
            return connection
    raise AssertionError("unreachable")


def connect(address: Address, timeout_seconds: float) -> Steps[socket.socket]:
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
                congestion.never_pace_on_loopback(connection, str(target[0]))
                status = connection.connect_ex(target)
                if status == errno.EINPROGRESS:
                    status = yield from _await_connection(connection, timeout_seconds)
                if status == 0 and connection.getsockname() == connection.getpeername():
                    status = errno.ECONNREFUSED  # TCP lets a socket meet itself on a free port.
                if status != 0:
                    raise OSError(status, os.strerror(status))
                unless_connected.pop_all()
                return connection
        except OSError as error:
            failure = error
    raise failure


def _await_connection(connection: socket.socket, timeout_seconds: float) -> Steps[int]:
    poller, deadline = select.poll(), time.monotonic() + timeout_seconds
    poller.register(connection, select.POLLOUT)
    while True:
        # Taken first, so that time spent waiting for the GIL counts against no peer.
        is_overdue = time.monotonic() >= deadline
        if poller.poll(0):
            return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if is_overdue:
            return errno.ETIMEDOUT
        yield connection, select.POLLOUT


def _shake_hands(link: socket.socket, request: Request, secret: bytes) -> Steps[Connection]:
    link.sendall(sent := request.with_nonce())
    nonce = yield from handshake.read(link, handshake.NONCE_BYTES)
    proof = yield from handshake.read(link, handshake.PROOF_BYTES)
    if not hmac.compare_digest(proof, handshake.proof(secret, b"acceptor", sent, nonce)):
        raise PermissionError(errno.EACCES, "the peer does not know the run's secret")
    link.sendall(handshake.proof(secret, b"dialer", sent, nonce))
    tls = None
    if request.protection is Protection.TLS:
        tls = yield from handshake.start_tls(link, secret, sent, nonce, dials=True)
    is_shared = (yield from handshake.read(link, 1)) == handshake.OVER_SHARED_MEMORY
    segment = request.offer.descriptor if request.offer and is_shared else None
    return Connection(link, request.protection, tls, segment)


def _unless_cut(steps: Steps[T], link: socket.socket, cut_seconds: float) -> Steps[T]:
    detector = health.CutDetector(link)
    try:
        while True:
            wait = next(steps)
            if detector.is_cut(cut_seconds):
                raise HandshakeCut(errno.ETIMEDOUT, "the peer stopped answering")
            yield wait
    except StopIteration as end:
        result: T = end.value
        return result
