"""Opens a member's links from whichever end can dial.

The member that needs a link dials it. If that fails, as it does towards NAT or a one-way firewall,
it asks the peer through the coordinator to dial back. Only the TCP connection is then reversed:
the link keeps its name, and each end uses it as if it had been dialled as usual.

Any thread may use a connector. Each request to dial back is served by a short-lived thread.
"""

import errno
import itertools
import threading
import time
from typing import Protocol

from ringfold.transport import descriptors, dialing, stepping
from ringfold.transport.handshake import MESSAGE_EPOCH, Connection, LinkName, Request
from ringfold.transport.listener import Listener
from ringfold.transport.stepping import Steps
from ringfold_protos.address import Address
from ringfold_protos.protocol.messages import DialBack, DialBackFailed, WorkerMessage
from ringfold_protos.protocol.timing import Timing

# A request is lost if either stream to the coordinator breaks, so it is repeated.
_ASK_EVERY_SECONDS = 1.0
_MOST_SERVED_AT_ONCE = 256
_FIRST_WATCH_PAUSE_SECONDS, _LONGEST_WATCH_PAUSE_SECONDS = 0.2, 2.0


class Coordinator(Protocol):
    is_connected: bool

    def send(self, message: WorkerMessage) -> None: ...


class _NoAnswer(TimeoutError):
    """The peer was asked to dial back, and neither a link nor a reason came."""


class Connector:
    def __init__(self, member: int, listener: Listener, coordinator: Coordinator) -> None:
        self._member = member
        self._listener = listener
        self._coordinator = coordinator
        self._hidden: set[int] = set()
        """The peers that have had to dial back. They are asked to again, without a first try."""
        self._asked: dict[LinkName, str | None] = {}
        """The links that peers are to dial back, and for each that cannot, why."""
        self._serving: set[LinkName] = set()
        # Negative channels mark the connections that only show that a peer is alive.
        self._ping_channels = itertools.count(-1, -1)
        self._is_closed = False

    def open(
        self, address: str, request: Request, secret: bytes, timing: Timing, segment_bytes: int = 0
    ) -> Steps[Connection]:
        """Raises `OSError` if neither end reaches the other, which takes `timing.cut` at most."""

        def directly() -> Steps[Connection]:
            return dialing.dial(
                address,
                request,
                secret,
                connect_seconds=timing.cut / 4,
                cut_seconds=timing.cut,
                segment_bytes=segment_bytes,
            )

        peer, obstacle = request.name.acceptor, None
        if peer not in self._hidden:
            try:
                return (yield from directly())
            except OSError as error:
                if descriptors.ran_out(error) or isinstance(error, dialing.HandshakeCut):
                    raise
                obstacle = error
        is_refused = isinstance(obstacle, ConnectionRefusedError)
        try:
            return (yield from self._ask(request, timing, was_refused=is_refused))
        except OSError as error:
            obstacle_back = error.strerror
        try:
            if obstacle is not None and not isinstance(obstacle, TimeoutError):
                raise obstacle
            connection = yield from directly()  # The first try may have met a short outage.
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}, and {obstacle_back}") from None
        self._hidden.discard(peer)
        return connection

    def await_departure(self, run_id: str, peer: int, address: str, timing: Timing) -> Steps[None]:
        """For a member that waits to be dialled: returns once the peer's process has gone."""
        pause_seconds = _FIRST_WATCH_PAUSE_SECONDS
        while True:
            yield from stepping.pause(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _LONGEST_WATCH_PAUSE_SECONDS)
            if peer in self._hidden or not (yield from _is_refused_at(address)):
                continue
            # A firewall refuses just as a dead process does, but a live peer can dial back.
            ping = LinkName(run_id, MESSAGE_EPOCH, self._member, peer, next(self._ping_channels))
            try:
                (yield from self._ask(Request(ping), timing, was_refused=True)).close()
            except _NoAnswer:
                continue
            except OSError:
                return

    def receive(self, message: DialBack | DialBackFailed) -> None:
        run_id, epoch, channel = message.run_id, message.epoch, message.channel
        if isinstance(message, DialBackFailed):
            name = LinkName(run_id, epoch, self._member, message.peer, channel)
            if name in self._asked:
                self._asked[name] = message.reason
            return
        name = LinkName(run_id, epoch, message.peer, self._member, channel)
        if name not in self._serving and len(self._serving) < _MOST_SERVED_AT_ONCE:
            self._serving.add(name)
            threading.Thread(
                target=self._serve, args=[name, message], name="ringfold-dial", daemon=True
            ).start()

    def close(self) -> None:
        self._is_closed = True

    def _ask(self, request: Request, timing: Timing, *, was_refused: bool) -> Steps[Connection]:
        name, dial_seconds = request.name, timing.cut / 2
        # A collective can run again, but a message cannot, so its link waits out a busy peer.
        is_for_messages = name.epoch == MESSAGE_EPOCH
        wait_seconds = timing.dead_after + timing.backoff if is_for_messages else dial_seconds
        deadline, ask_at = time.monotonic() + wait_seconds, 0.0
        fields = name.run_id, name.epoch, name.channel, name.acceptor
        self._asked[name] = None
        try:
            with self._listener.expecting(name, request.protection):
                while (connection := self._listener.take(name, 0)) is None:
                    if reason := self._asked.get(name):
                        raise OSError(errno.EHOSTUNREACH, f"it could not dial back: {reason}")
                    if was_refused and not self._coordinator.is_connected:
                        raise OSError(
                            errno.EHOSTUNREACH, "no coordinator could ask it to dial back"
                        )
                    if is_for_messages and not self._coordinator.is_connected:
                        deadline = time.monotonic() + wait_seconds  # The peer has not been asked.
                    if (now := time.monotonic()) >= deadline:
                        raise _NoAnswer(errno.ETIMEDOUT, "it did not dial back")
                    if now >= ask_at:
                        self._coordinator.send(DialBack(*fields, request.protection, dial_seconds))
                        ask_at = now + _ASK_EVERY_SECONDS
                    yield None
        finally:
            self._asked.pop(name, None)
        self._hidden.add(name.acceptor)
        return connection

    def _serve(self, name: LinkName, asked: DialBack) -> None:
        def check_abort() -> None:
            if self._is_closed:
                raise ConnectionAbortedError(errno.ECONNABORTED, "it has left")

        try:
            # The request can overtake this member's own news of the run.
            if (secret := self._listener.await_secret(name, asked.timeout_seconds)) is None:
                return
            steps = dialing.dial(
                asked.address,
                Request(name, asked.protection, is_dialled_back=True),
                secret,
                connect_seconds=asked.timeout_seconds,
                cut_seconds=asked.timeout_seconds,
            )
            connection = stepping.finish(steps, check_abort)
            if name.channel < 0:
                connection.close()
            else:
                self._listener.deliver(name, connection)
        except OSError as error:
            fields = name.run_id, name.epoch, name.channel, name.dialer
            self._coordinator.send(DialBackFailed(*fields, str(error.strerror)))
        finally:
            self._serving.discard(name)


def _is_refused_at(address: str) -> Steps[bool]:
    try:
        (yield from dialing.connect(Address.parse(address), _FIRST_WATCH_PAUSE_SECONDS)).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
