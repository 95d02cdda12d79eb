"""Lets one port take gRPC both under TLS and in clear text, which a gRPC server cannot.

Ringfold's own clients use TLS even on loopback, where another user could have taken the port.
Tools such as grpcurl may use clear text there. So gRPC listens on two Unix sockets, one of each
kind, and the relay passes each connection's bytes to the right one unread. Connections from other
hosts go straight to gRPC.

The relay has a thread of its own, so that gRPC's pings pass while the event loop plans or writes.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator, Sequence

import grpc
import uvloop

from ringfold_protos.address import Address
from ringfold_server.serving import ports

_CHUNK_BYTES = 64 << 10


def to_grpc(
    listening: Sequence[socket.socket], server: grpc.aio.Server, tls: grpc.ServerCredentials
) -> contextlib.AbstractContextManager[None]:
    """Call it before the server starts, and enter its result after.

    The Unix sockets are named after the address. So of two coordinators that start at once on a
    shared port, one gets `RuntimeError` here.
    """
    address = Address(*listening[0].getsockname()[:2])
    names = {True: f"ringfold/{address}/tls", False: f"ringfold/{address}/clear"}
    server.add_secure_port(f"unix-abstract:{names[True]}", tls)
    server.add_insecure_port(f"unix-abstract:{names[False]}")

    async def relay(outer: socket.socket, is_tls: bool) -> None:
        with socket.socket(socket.AF_UNIX) as inner:
            inner.connect(f"\0{names[is_tls]}")  # It blocks only while gRPC's backlog is full.
            inner.setblocking(False)
            async with asyncio.TaskGroup() as directions:
                directions.create_task(_copy(outer, inner))
                directions.create_task(_copy(inner, outer))

    return _in_thread(listening, relay)


@contextlib.contextmanager
def _in_thread(listening: Sequence[socket.socket], relay: ports.Serve) -> Iterator[None]:
    def run() -> None:
        with contextlib.closing(loop), contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(accepting)

    loop = uvloop.new_event_loop()
    accepting = loop.create_task(ports.accept(listening, relay))
    thread = threading.Thread(target=run, name="ringfold-relay", daemon=True)
    thread.start()
    try:
        yield
    finally:
        loop.call_soon_threadsafe(accepting.cancel)
        thread.join()


async def _copy(source: socket.socket, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await loop.sock_recv(source, _CHUNK_BYTES):
            await loop.sock_sendall(target, data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)  # The other direction copies what has come, and ends.
