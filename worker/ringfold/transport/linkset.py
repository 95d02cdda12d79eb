"""The links of one epoch's collectives, opened as programs first need them.

The thread that owns the pump owns the set. Any thread may call `has_intact_link`,
and one other `cut_peers`.
"""

import socket
import struct
import time
from collections.abc import Iterable

from ringfold import _native
from ringfold.transport import descriptors, health, stepping
from ringfold.transport.credentials import Credentials, tune
from ringfold.transport.handshake import Connection, LinkName
from ringfold.transport.listener import Listener
from ringfold.transport.stepping import CheckAbort, Steps
from ringfold_protos.protocol.plan import Member, Plan

_CHANNEL_BITS = 16
_NO_LINGERING = struct.pack("ii", 1, 0)
_DELIVERY_POLL_SECONDS = 0.002


def link_key(rank: int, channel: int) -> int:
    return rank << _CHANNEL_BITS | channel


def rank_of(key: int) -> int:
    return key >> _CHANNEL_BITS


def _channel_of(key: int) -> int:
    return key % (1 << _CHANNEL_BITS)


class Unreachable(Exception):
    def __init__(self, rank: int) -> None:
        self.rank = rank


class LinkSet:
    """Of two members, the lower rank dials."""

    def __init__(
        self,
        pump: _native.Pump,
        listener: Listener,
        credentials: Credentials,
        plan: Plan,
        rank: int,
        segment_shape: _native.SegmentShape,
    ) -> None:
        self._pump = pump
        self._listener = listener
        self._credentials = credentials
        self._plan = plan
        self._rank = rank
        self._me = plan.members[rank]
        self._segment_shape = segment_shape
        self._sockets: dict[int, socket.socket] = {}
        """It is replaced and never changed, so that other threads can read it."""
        self._detectors: dict[int, health.CutDetector] = {}

    def open(self, keys: Iterable[int], check_abort: CheckAbort) -> None:
        # Dialling needs only the peer's listener thread, so it comes before any waiting. The dials
        # run side by side, since each takes several round trips.
        missing = sorted(set(keys) - self._sockets.keys())
        dials = [self._dial(key) for key in missing if rank_of(key) > self._rank]
        stepping.finish_all(dials, check_abort)
        for key in missing:
            if rank_of(key) < self._rank:
                self._add(key, self._await(key, check_abort))

    def cut_peers(self) -> tuple[int, ...]:
        """The ids of the members whose links have stopped carrying anything."""
        cut = set()
        for key, link in self._sockets.items():
            detector = self._detectors.setdefault(key, health.CutDetector(link))
            if detector.is_cut(self._credentials.timing.cut):
                cut.add(self._peer(key).id)
        return tuple(cut)

    def has_intact_link(self, member: int) -> bool:
        links = (link for key, link in self._sockets.items() if self._peer(key).id == member)
        return not all(map(health.has_hung_up, links))

    def await_delivery(self, seconds: float) -> None:
        """Once a socket is closed, any frame from the peer would discard what it still holds."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and any(
            map(health.has_undelivered_bytes, self._sockets.values())
        ):
            time.sleep(_DELIVERY_POLL_SECONDS)

    def close(self, *, resets: bool) -> None:
        """After a reset, a peer's next send fails. An evicted worker could otherwise finish a small
        call from the frames that were left for it."""
        self._pump.drop_links()
        sockets, self._sockets = self._sockets, {}
        for link in sockets.values():
            if resets:
                link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGERING)
            link.close()

    def _peer(self, key: int) -> Member:
        return self._plan.members[rank_of(key)]

    def _add(self, key: int, connection: Connection) -> None:
        self._sockets = self._sockets | {key: connection.socket}
        with connection.native_end(self._segment_shape, dials=self._rank < rank_of(key)) as end:
            within_host = self._peer(key).host == self._me.host
            tune(connection.socket, self._credentials.timing, within_host=within_host)
            self._pump.add_link(key, end)

    def _dial(self, key: int) -> Steps[None]:
        epoch, offered = self._plan.epoch, self._segment_shape.bytes
        try:
            connection = yield from self._credentials.dial(
                self._me, self._peer(key), epoch, _channel_of(key), offered
            )
        except OSError as error:
            if descriptors.ran_out(error):
                raise descriptors.OutOfDescriptorsError.create(error.errno) from None
            raise Unreachable(rank_of(key)) from error
        self._add(key, connection)

    def _await(self, key: int, check_abort: CheckAbort) -> Connection:
        peer, run_id = self._peer(key), self._credentials.run_id
        name = LinkName(run_id, self._plan.epoch, peer.id, self._me.id, _channel_of(key))
        port, has_gone = self._credentials.watch_port(peer), False
        # It looks once more after a refusal, since the peer may have dialled just before it went.
        while (connection := self._listener.take(name, stepping.POLL_SECONDS)) is None:
            if has_gone:
                raise Unreachable(rank_of(key))
            check_abort()
            self._listener.check_descriptors()
            has_gone = port.finds_peer_gone()
        return connection
