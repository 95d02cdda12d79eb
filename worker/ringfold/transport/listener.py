"""A worker's one data port.

A native thread accepts connections and answers probes. This module's thread owns the handshakes
under way and never blocks on one, so a stray connection delays nobody. Finished links wait under a
lock until a call takes them. Those of `send` and `recv` are handed over at once, since a message
may come before its `recv`.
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

from ringfold import _native
from ringfold.process.forking import kept_from_children
from ringfold.transport import descriptors, handshake, segments
from ringfold.transport.handshake import Connection, LinkName

HANDSHAKE_SECONDS = 5.0
_MOST_HANDSHAKES = 1024
# A process may be out of descriptors for a moment without harm.
_STARVED_SECONDS = 1.0

_Steps = Generator[None, None, None]


@dataclass
class _Handshake:
    socket: socket.socket
    steps: _Steps
    deadline: float
    awaits_secret: bool = False


class Listener:
    def __init__(self, family: socket.AddressFamily, host: str, ports: Iterable[int]) -> None:
        self._socket = kept_from_children(_listen(family, host, ports))
        self.port: int = self._socket.getsockname()[1]
        self._wake_receiver, self._wake_sender = map(kept_from_children, socket.socketpair())
        self._changed = threading.Condition()
        self._secrets: dict[tuple[str, int], bytes] = {}
        self._ready: dict[LinkName, Connection] = {}
        self._message_receivers: dict[int, Callable[[int, Connection], None]] = {}
        self._handshakes: dict[int, _Handshake] = {}
        self.acceptor = _native.Acceptor(self._socket.fileno(), HANDSHAKE_SECONDS)
        kept_from_children(self)
        self._thread = threading.Thread(target=self._serve, name="ringfold-listener", daemon=True)
        self._thread.start()

    def admit(self, run_id: str, member: int, secret: bytes) -> None:
        """Accepts links to `member` from now on, and those that a quicker peer has begun."""
        with self._changed:
            self._secrets[run_id, member] = secret
        self._wake_sender.send(b"!")

    def on_message_link(self, member: int, receive: Callable[[int, Connection], None]) -> None:
        """`receive` gets the id and the link of each peer that begins to send to `member`."""
        with self._changed:
            self._message_receivers[member] = receive

    def take(self, name: LinkName, timeout: float) -> Connection | None:
        with self._changed:
            self._changed.wait_for(lambda: name in self._ready, timeout)
            return self._ready.pop(name, None)

    def discard(self, unwanted: Callable[[LinkName], bool]) -> None:
        with self._changed:
            for name in list(filter(unwanted, self._ready)):
                self._ready.pop(name).close()

    def check_descriptors(self) -> None:
        """For whoever waits for a link: raises if this process cannot accept one."""
        if self.acceptor.starved_seconds >= _STARVED_SECONDS:
            raise descriptors.OutOfDescriptorsError.create()

    def dismiss(self, member: int) -> None:
        self.acceptor.remove_member(member)
        with self._changed:
            self._secrets = {key: s for key, s in self._secrets.items() if key[1] != member}
            self._message_receivers.pop(member, None)
            self.discard(lambda name: name.acceptor == member)

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        self._wake_sender.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self.acceptor.stop()
        for descriptor in list(self._handshakes):
            self._drop(descriptor)
        self.discard(lambda _: True)
        for each in (self._socket, self._wake_receiver, self._wake_sender):
            each.close()

    def disown(self) -> None:
        self.acceptor.disown()

    def _serve(self) -> None:
        arrivals = self.acceptor.ready_descriptor
        while True:
            poller = select.poll()
            readers = [d for d, shake in self._handshakes.items() if not shake.awaits_secret]
            for descriptor in (arrivals, self._wake_receiver.fileno(), *readers):
                poller.register(descriptor, select.POLLIN)
            # Taken first, so that time spent waiting for the GIL counts against no dialer.
            now = time.monotonic()
            ready = {descriptor for descriptor, _ in poller.poll(500 if self._handshakes else None)}
            if self._wake_receiver.fileno() in ready and not self._wake_receiver.recv(4096):
                return
            for descriptor, shake in list(self._handshakes.items()):
                if descriptor in ready or shake.awaits_secret:
                    self._advance(descriptor)
                if shake.deadline <= now and descriptor in self._handshakes:
                    self._drop(descriptor)
            for descriptor in self.acceptor.take() if arrivals in ready else ():
                self._begin(kept_from_children(socket.socket(fileno=descriptor)))

    def _begin(self, connection: socket.socket) -> None:
        if len(self._handshakes) >= _MOST_HANDSHAKES:
            self._drop(next(iter(self._handshakes)))
        connection.setblocking(False)
        deadline = time.monotonic() + HANDSHAKE_SECONDS
        self._handshakes[connection.fileno()] = _Handshake(
            connection, self._shake_hands(connection), deadline
        )

    def _advance(self, descriptor: int) -> None:
        try:
            next(self._handshakes[descriptor].steps)
        except StopIteration:
            del self._handshakes[descriptor]
        except OSError:
            self._drop(descriptor)

    def _drop(self, descriptor: int) -> None:
        self._handshakes.pop(descriptor).socket.close()

    def _shake_hands(self, connection: socket.socket) -> _Steps:
        """The acceptor's side of the handshake. It yields whenever it has to wait."""
        shake = self._handshakes[connection.fileno()]
        if (yield from _read(connection, len(handshake.MAGIC))) != handshake.MAGIC:
            raise ConnectionError("a stray")
        rest = yield from _read(connection, handshake.REQUEST_BYTES - len(handshake.MAGIC))
        request = handshake.MAGIC + rest
        name, offer = handshake.read_request(request)

        shake.awaits_secret = True
        while (secret := self._secrets.get((name.run_id, name.acceptor))) is None:
            yield
        shake.awaits_secret = False

        nonce = secrets.token_bytes(handshake.NONCE_BYTES)
        connection.sendall(nonce + handshake.proof(secret, b"acceptor", request, nonce))
        shake.deadline = time.monotonic() + HANDSHAKE_SECONDS
        proof = yield from _read(connection, handshake.PROOF_BYTES)
        if not hmac.compare_digest(proof, handshake.proof(secret, b"dialer", request, nonce)):
            raise ConnectionError("a wrong secret")

        link = Connection(connection, segments.accept(offer) if offer else None)
        with self._changed:
            # A failed send shows when the link is first used.
            with contextlib.suppress(OSError):
                is_tcp = link.segment is None
                connection.sendall(handshake.OVER_TCP if is_tcp else handshake.OVER_SHARED_MEMORY)
            receive = self._message_receivers.get(name.acceptor)
            if name.epoch == handshake.MESSAGE_EPOCH and receive is not None:
                receive(name.dialer, link)
                return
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
