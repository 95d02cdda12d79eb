"""The links that `send` and `recv` use, and the native messenger that drives them.

A message is never sent again, so it cannot share a link with collectives, whose links are thrown
away at every fault. Each pair of workers has one more link for each direction, of the same kinds,
which outlives epochs and carries all tags. If it is lost, the next message opens another.

Any thread may call these methods, and `lock` guards what they share. A short-lived thread dials
each new peer.
"""

import socket
import threading
from collections.abc import Callable
from typing import Any

from ringfold import _native
from ringfold.calls.engine import CLOSED
from ringfold.calls.snapshot import Snapshot
from ringfold.messages.addressing import Channel, Route
from ringfold.transport import descriptors, health, stepping
from ringfold.transport.credentials import tune
from ringfold.transport.handshake import MESSAGE_EPOCH, Connection
from ringfold_protos.errors import RingfoldError
from ringfold_protos.protocol.messages import Failure, FailureKind
from ringfold_protos.protocol.timing import Timing
from ringfold_protos.text import printable

STOP_SECONDS = 5.0
_SEGMENT = _native.SegmentShape(16, _native.SHORT_MESSAGE_FRAME_BYTES)


class MessageLinks:
    """`collect` runs on a thread of its own, which starts with the messenger."""

    def __init__(
        self,
        snapshot: Callable[[], Snapshot],
        spin_seconds: float,
        collect: Callable[[_native.Messenger], None],
    ) -> None:
        self.lock = threading.RLock()
        self.messenger: _native.Messenger | None = None
        self.threads: list[threading.Thread] = []
        self.peers: dict[int, float | None] = {}
        """Those for which anything is kept, and since when no caller can name each."""
        self.dialled: set[int] = set()
        self.sockets: dict[Channel, list[socket.socket]] = {}
        """The last is the channel's link. Any before it are lost, and native code will say so."""
        self.failures: dict[Channel, Failure] = {}
        """Why a channel was closed by this end."""
        self.is_closed = False
        self._snapshot = snapshot
        self._spin_seconds = spin_seconds
        self._collect = collect

    def accept(self, sender: int, connection: Connection) -> None:
        """On the listener's thread, or on one that has dialled back."""
        self._connect((sender, False), connection, within_host=False)

    def close_channel(self, route: Route, failure: Failure) -> None:
        with self.lock:
            self.failures.setdefault(route.channel, failure)
            if self.messenger is not None:
                self.messenger.close(*route.channel)

    def forget(self, peer: int) -> None:
        assert self.messenger is not None
        self.messenger.forget(peer)
        self.failures = {
            channel: why for channel, why in self.failures.items() if channel[0] != peer
        }
        self.dialled.discard(peer)
        del self.peers[peer]

    def close(self) -> None:
        with self.lock:
            self.is_closed = True
        if self.messenger is not None:
            self.messenger.stop()
        for thread in self.threads:
            if thread is not threading.current_thread():
                thread.join(STOP_SECONDS)  # A signal's handler may be holding the lock.
        with self.lock:
            while self.sockets:
                self.close_oldest_socket(next(iter(self.sockets)))
            self.messenger = None
        self._collect = lambda _: None  # Its owner then needs no garbage collection to be freed.

    def open(self, route: Route) -> _native.Messenger:
        with self.lock:
            messenger = self.started_messenger()
            self.peers.setdefault(route.peer.id)
            if route.sends and route.peer.id not in self.dialled:
                self._start_thread("ringfold-dial", self._dial, route)
                self.dialled.add(route.peer.id)
            return messenger

    def started_messenger(self) -> _native.Messenger:
        if self.is_closed:
            raise RingfoldError(CLOSED.message)
        if self.messenger is None:
            self.messenger = _native.Messenger(self._spin_seconds)
            self._start_thread("ringfold-messages", self._collect, self.messenger)
        return self.messenger

    def _start_thread(self, name: str, target: Callable[[Any], None], argument: Any) -> None:
        thread = threading.Thread(target=target, args=[argument], name=name, daemon=True)
        thread.start()
        self.threads = [each for each in self.threads if each.is_alive()] + [thread]

    def _dial(self, route: Route) -> None:
        def check_abort() -> None:
            if self.is_closed or route.channel in self.failures:
                raise ConnectionAbortedError

        credentials, me, peer = self._snapshot().credentials, route.me, route.peer
        assert credentials is not None
        try:
            dialling = credentials.dial(me, peer, MESSAGE_EPOCH, 0, _SEGMENT.bytes)
            connection = stepping.finish(dialling, check_abort)
        except OSError as error:
            cause = f"{printable(me.name)} at {me.address} dialled {peer.address}: {error.strerror}"
            failure = route.lost(f"has died, left or been cut off ({cause})")
            if descriptors.ran_out(error):
                cause = str(descriptors.OutOfDescriptorsError.create(error.errno))
                failure = Failure(FailureKind.CLOSED, cause)
            self.close_channel(route, CLOSED if self.is_closed else failure)
        else:
            self._connect(route.channel, connection, within_host=me.host == peer.host)

    def _connect(self, channel: Channel, connection: Connection, *, within_host: bool) -> None:
        link, credentials = connection.socket, self._snapshot().credentials
        with self.lock, connection.native_end(_SEGMENT, dials=channel[1]) as end:
            try:
                self.peers.setdefault(channel[0])
                tune(link, credentials.timing if credentials else Timing(), within_host=within_host)
                self.started_messenger().connect(*channel, end)
                self.sockets.setdefault(channel, []).append(link)
            except (OSError, RuntimeError, ValueError, RingfoldError) as error:
                link.close()  # The peer then sees a lost link, and so does this end.
                failure = Failure(FailureKind.CLOSED, f"the link could not be used: {error}")
                self.failures.setdefault(channel, CLOSED if self.is_closed else failure)
                if self.messenger is not None:
                    self.messenger.close(*channel)

    def close_oldest_socket(self, channel: Channel) -> None:
        self.sockets[channel].pop(0).close()
        if not self.sockets[channel]:
            del self.sockets[channel]
            if channel[1]:
                self.dialled.discard(channel[0])

    def has_undelivered_bytes(self) -> bool:
        with self.lock:
            links = [links[-1] for (_, sends), links in self.sockets.items() if sends]
            return any(map(health.has_undelivered_bytes, links))
