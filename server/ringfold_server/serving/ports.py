"""Listening sockets that take both TLS and clear text, and tell them apart by the first byte."""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from ringfold_protos.address import Address
from ringfold_protos.errors import RingfoldError

# A record of this type opens every TLS connection. HTTP of any version opens with a letter.
_TLS_HANDSHAKE = b"\x16"
_FIRST_BYTE_SECONDS = 120.0
_RETRY_SECONDS = 0.1

Serve = Callable[[socket.socket, bool], Awaitable[None]]
"""Takes over a connection, and is told whether it speaks TLS."""


def free_port(address: Address) -> int:
    """The address's port, or one that is free if that is 0. Raises if it is taken."""
    with contextlib.ExitStack() as held:
        return int(listen(address, held)[0].getsockname()[1])


def listen(
    address: Address, held: contextlib.ExitStack, hosts: Sequence[str] = (), *, shared: bool = False
) -> list[socket.socket]:
    """At the address, or at its port on `hosts`. A `shared` port is also gRPC's, on a wildcard."""
    ports: list[socket.socket] = []
    port, failure = address.port, None
    try:
        found = [
            (family, target[0])
            for host in hosts or [address.host]
            for family, *_, target in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
        ]
        for family, ip in dict.fromkeys(found):
            try:
                opened = socket.create_server(
                    (ip, port), family=family, backlog=socket.SOMAXCONN, reuse_port=shared
                )
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                failure = error  # A name may stand for an IPv6 address on a host that has none.
            else:
                ports.append(held.enter_context(opened))
                port = opened.getsockname()[1]
        if failure and not ports:
            raise failure
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        raise RingfoldError(f"cannot listen on {address}: {cause}") from None
    return ports


async def accept(ports: Sequence[socket.socket], serve: Serve) -> None:
    """Until it is cancelled, and its connections with it."""

    async def accept_at(port: socket.socket) -> NoReturn:
        port.setblocking(False)
        while True:
            await _readable(port)
            try:
                connection, _ = port.accept()
            except OSError:  # The caller has gone again, or this process is out of descriptors.
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                tasks.create_task(_hand_over(connection, serve))

    async with asyncio.TaskGroup() as tasks:
        for port in ports:
            tasks.create_task(accept_at(port))


async def _hand_over(connection: socket.socket, serve: Serve) -> None:
    with connection, contextlib.suppress(OSError):
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_FIRST_BYTE_SECONDS):
            await _readable(connection)
        if first := connection.recv(1, socket.MSG_PEEK):
            await serve(connection, first == _TLS_HANDSHAKE)


async def _readable(source: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source)
