"""A worker's one data port.

Its thread owns the handshakes under way and never blocks on one, so a stray connection delays
nobody. Finished links wait under a lock until a call takes them.
"""

import contextlib
import errno
import hmac
import secrets
import select
import socket
import threading
import time
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass

from ringfold.forking import kept_from_children
from ringfold.links import handshake, segments
from ringfold.links.handshake import Connection, LinkName

HANDSHAKE_SECONDS = 5.0
_MOST_HANDSHAKES = 256

Greeting = Generator[None, None, None]


@dataclass
class _Caller:
    socket: socket.socket
    steps: Greeting
    deadline: float
    awaits_secret: bool = False


class Listener:
    def __init__(self, family: socket.AddressFamily, host: str, ports: Iterable[int]) -> None:
        self._socket = kept_from_children(_listen(family, host, ports))
        self.port: int = self._socket.getsockname()[1]
        self._bell, self._bell_pull = map(kept_from_children, socket.socketpair())
        self._changed = threading.Condition()
        self._secrets: dict[tuple[str, int], bytes] = {}
        self._ready: dict[LinkName, Connection] = {}
        self._callers: dict[int, _Caller] = {}
        self._thread = threading.Thread(target=self._serve, name="ringfold-listener", daemon=True)
        self._thread.start()

    def admit(self, run_id: str, member: int, secret: bytes) -> None:
        """Accepts links to `member` from now on, and those that a quicker peer has begun."""
        with self._changed:
            self._secrets[run_id, member] = secret
        self._bell_pull.send(b"!")

    def take(self, name: LinkName, timeout: float) -> Connection | None:
        with self._changed:
            self._changed.wait_for(lambda: name in self._ready, timeout)
            return self._ready.pop(name, None)

    def discard(self, unwanted: Callable[[LinkName], bool]) -> None:
        with self._changed:
            for name in list(filter(unwanted, self._ready)):
                self._ready.pop(name).close()

    def dismiss(self, member: int) -> None:
        with self._changed:
            self._secrets = {key: s for key, s in self._secrets.items() if key[1] != member}
            self.discard(lambda name: name.acceptor == member)

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        self._bell_pull.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for descriptor in list(self._callers):
            self._drop(descriptor)
        self.discard(lambda _: True)
        for each in (self._socket, self._bell, self._bell_pull):
            each.close()

    def _serve(self) -> None:
        while True:
            poller = select.poll()
            readers = [d for d, caller in self._callers.items() if not caller.awaits_secret]
            for descriptor in (self._socket.fileno(), self._bell.fileno(), *readers):
                poller.register(descriptor, select.POLLIN)
            # Taken first, so that time spent waiting for the GIL counts against no caller.
            now = time.monotonic()
            ready = {descriptor for descriptor, _ in poller.poll(500 if self._callers else None)}
            if self._bell.fileno() in ready and not self._bell.recv(4096):
                return
            for descriptor, caller in list(self._callers.items()):
                if descriptor in ready or caller.awaits_secret:
                    self._advance(descriptor)
                if caller.deadline <= now and descriptor in self._callers:
                    self._drop(descriptor)
            if self._socket.fileno() in ready:
                self._accept()

    def _accept(self) -> None:
        try:
            connection = kept_from_children(self._socket.accept()[0])
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(0.05)  # The port stays readable until a descriptor is free.
            return
        if len(self._callers) >= _MOST_HANDSHAKES:
            self._drop(next(iter(self._callers)))
        connection.setblocking(False)
        deadline = time.monotonic() + HANDSHAKE_SECONDS
        self._callers[connection.fileno()] = _Caller(connection, self._greet(connection), deadline)

    def _advance(self, descriptor: int) -> None:
        try:
            next(self._callers[descriptor].steps)
        except StopIteration:
            del self._callers[descriptor]
        except OSError:
            self._drop(descriptor)

    def _drop(self, descriptor: int) -> None:
        self._callers.pop(descriptor).socket.close()

    def _greet(self, connection: socket.socket) -> Greeting:
        """The acceptor's side of the handshake. It yields whenever it has to wait."""
        caller = self._callers[connection.fileno()]
        if (yield from _read(connection, len(handshake.MAGIC))) != handshake.MAGIC:
            raise ConnectionError("a stray")
        rest = yield from _read(connection, handshake.REQUEST_BYTES - len(handshake.MAGIC))
        request = handshake.MAGIC + rest
        name, offer = handshake.read_request(request)

        caller.awaits_secret = True
        while (secret := self._secrets.get((name.run_id, name.acceptor))) is None:
            yield
        caller.awaits_secret = False

        nonce = secrets.token_bytes(handshake.NONCE_BYTES)
        connection.sendall(nonce + handshake.proof(secret, b"acceptor", request, nonce))
        caller.deadline = time.monotonic() + HANDSHAKE_SECONDS
        proof = yield from _read(connection, handshake.PROOF_BYTES)
        if not hmac.compare_digest(proof, handshake.proof(secret, b"dialer", request, nonce)):
            raise ConnectionError("a wrong secret")

        link = Connection(connection, segments.accept(offer) if offer else None)
        with self._changed:
            # A failed send shows when the link is first used.
            with contextlib.suppress(OSError):
                is_tcp = link.segment is None
                connection.sendall(handshake.OVER_TCP if is_tcp else handshake.OVER_SHARED_MEMORY)
            self.discard(lambda earlier: earlier == name)
            self._ready[name] = link
            self._changed.notify_all()


def _read(connection: socket.socket, size: int) -> Generator[None, None, bytes]:
    data = b""
    while len(data) < size:
        try:
            if not (part := connection.recv(size - len(data))):
                raise ConnectionError("it hung up")
            data += part
        except BlockingIOError:
            yield
    return data


def _listen(family: socket.AddressFamily, host: str, ports: Iterable[int]) -> socket.socket:
    for port in ports:
        try:
            listening = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            listening.setblocking(False)
            return listening
    raise OSError(errno.EADDRINUSE, "every port is in use")
