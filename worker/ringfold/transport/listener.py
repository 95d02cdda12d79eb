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
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ringfold import _native
from ringfold.process.forking import kept_from_children
from ringfold.transport import congestion, descriptors, handshake, segments
from ringfold.transport.handshake import Connection, LinkName, Request
from ringfold.transport.stepping import Steps
from ringfold_protos.protocol.messages import Protection

HANDSHAKE_SECONDS = 5.0
_MOST_HANDSHAKES = 1024
# A process may be out of descriptors for a moment without harm.
_STARVED_SECONDS = 1.0


@dataclass
class _Handshake:
    socket: socket.socket
    steps: Steps[None]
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
        self._expected: dict[LinkName, Protection] = {}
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
            self._changed.notify_all()
        self._wake_sender.send(b"!")

    def await_secret(self, name: LinkName, timeout: float) -> bytes | None:
        with self._changed:
            return self._changed.wait_for(
                lambda: self._secrets.get((name.run_id, name.acceptor)), timeout
            )

    @contextlib.contextmanager
    def expecting(self, name: LinkName, protection: Protection) -> Iterator[None]:
        """A peer may dial this link back only within the block, and only once.

        So the two ends never settle on different connections for one link.
        """
        with self._changed:
            self._expected[name] = protection
        try:
            yield
        finally:
            with self._changed:
                self._expected.pop(name, None)
                if late := self._ready.pop(name, None):
                    late.close()

    def deliver(self, name: LinkName, link: Connection) -> None:
        """Takes a link of which a member here is the acceptor, whichever end dialled it."""
        with self._changed:
            receive = self._message_receivers.get(name.acceptor)
            if (name.run_id, name.acceptor) not in self._secrets:
                link.close()  # The member has left.
            elif name.epoch == handshake.MESSAGE_EPOCH and receive is not None:
                receive(name.dialer, link)
            else:
                self._keep(name, link)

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

    def _keep(self, name: LinkName, link: Connection) -> None:
        if earlier := self._ready.get(name):
            earlier.close()
        self._ready[name] = link
        self._changed.notify_all()

    def _shake_hands(self, connection: socket.socket) -> Steps[None]:
        """The acceptor's side of the handshake."""
        shake = self._handshakes[connection.fileno()]
        if (yield from handshake.read(connection, len(handshake.MAGIC))) != handshake.MAGIC:
            raise ConnectionError("a stray")
        rest = yield from handshake.read(connection, handshake.REQUEST_BYTES - len(handshake.MAGIC))
        request = Request.parse(received := handshake.MAGIC + rest)
        name, protection = request.name, request.protection

        shake.awaits_secret = True
        while (secret := self._secrets.get((name.run_id, request.addressee))) is None:
            yield None
        shake.awaits_secret = False

        nonce = secrets.token_bytes(handshake.NONCE_BYTES)
        connection.sendall(nonce + handshake.proof(secret, b"acceptor", received, nonce))
        shake.deadline = time.monotonic() + HANDSHAKE_SECONDS
        proof = yield from handshake.read(connection, handshake.PROOF_BYTES)
        if not hmac.compare_digest(proof, handshake.proof(secret, b"dialer", received, nonce)):
            raise ConnectionError("a wrong secret")
        tls = None
        if protection is Protection.TLS:
            tls = yield from handshake.start_tls(connection, secret, received, nonce, dials=False)

        with self._changed:
            if request.is_dialled_back and self._expected.pop(name, None) is not protection:
                raise ConnectionError("nobody is waiting for it")
            segment = segments.accept(request.offer) if request.offer else None
            # A failed send shows when the link is first used.
            with contextlib.suppress(OSError):
                is_tcp = segment is None
                connection.sendall(handshake.OVER_TCP if is_tcp else handshake.OVER_SHARED_MEMORY)
            keep = self._keep if request.is_dialled_back else self.deliver
            keep(name, Connection(connection, protection, tls, segment))


def _listen(family: socket.AddressFamily, host: str, ports: Iterable[int]) -> socket.socket:
    for port in ports:
        try:
            listening = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            listening.setblocking(False)
            congestion.never_pace_on_loopback(listening, listening.getsockname()[0])
            return listening
    raise OSError(errno.EADDRINUSE, "every port is in use")
