"""The links of one epoch, opened as schedules first need them.

The thread that owns the pump owns the set. Any thread may call `cut_peers`.
"""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass

from ringfold import _native
from ringfold.links import dialing, health
from ringfold.links.handshake import Connection, LinkName
from ringfold.links.listener import Listener
from ringfold_protos.plan import Member

# How often a worker that waits to be dialled checks that the dialer is still there.
_KNOCK_SECONDS = 0.2
_MOST_KNOCK_SECONDS = 2.0


def link_key(rank: int, channel: int) -> int:
    return rank << 16 | channel


def rank_of(key: int) -> int:
    return key >> 16


class Unreachable(Exception):
    def __init__(self, peer: Member) -> None:
        self.peer = peer


@dataclass(frozen=True)
class Credentials:
    """What a member needs to open links within its run."""

    listener: Listener
    run_id: str
    secret: bytes
    patience: float
    """The seconds for which a peer's kernel may be silent before the link counts as cut."""


class LinkSet:
    """Of two members, the one that stands earlier in `members` dials."""

    def __init__(
        self,
        pump: _native.Pump,
        credentials: Credentials,
        members: tuple[Member, ...],
        rank: int,
        *,
        epoch: int,
        first_channel: int = 0,
        segment_shape: _native.SegmentShape | None = None,
    ) -> None:
        self.members = members
        self._pump = pump
        self._credentials = credentials
        self._rank = rank
        self._epoch = epoch
        self._first_channel = first_channel
        self._segment_shape = segment_shape
        self._sockets: dict[int, socket.socket] = {}

    def open(self, keys: Iterable[int], attend: dialing.Attend) -> None:
        # Dialling needs only the peer's listener thread, so it comes before any waiting.
        for key in sorted(set(keys) - self._sockets.keys(), key=lambda k: rank_of(k) < self._rank):
            dials = self._rank < rank_of(key)
            self._add(key, (self._dial if dials else self._await)(key, attend), side=dials)

    def cut_peers(self) -> set[int]:
        """The ids of the members whose links have stopped carrying anything."""
        patience = self._credentials.patience
        links = list(self._sockets.items())
        return {self._peer(key).id for key, link in links if health.is_cut(link, patience)}

    def hung_up_peers(self) -> set[int]:
        links = self._sockets.items()
        return {self._peer(key).id for key, link in links if health.has_hung_up(link)}

    def close(self) -> None:
        self._pump.reset()
        sockets, self._sockets = self._sockets, {}
        for link in sockets.values():
            link.close()

    def _peer(self, key: int) -> Member:
        return self.members[rank_of(key)]

    def _name(self, key: int) -> LinkName:
        dialer, acceptor = (self.members[rank].id for rank in sorted((self._rank, rank_of(key))))
        channel = self._first_channel + key - link_key(rank_of(key), 0)
        return LinkName(self._credentials.run_id, self._epoch, dialer, acceptor, channel)

    def _dial(self, key: int, attend: dialing.Attend) -> Connection:
        me, peer, credentials = self.members[self._rank], self._peer(key), self._credentials
        may_share = me.shares_memory and peer.shares_memory and me.host == peer.host
        size = self._segment_shape.bytes if may_share and self._segment_shape else 0
        try:
            return dialing.dial(
                peer.address,
                self._name(key),
                credentials.secret,
                size,
                credentials.patience,
                attend,
            )
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise  # The fault is this process's, and its user must hear of it.
            raise Unreachable(peer) from error

    def _await(self, key: int, attend: dialing.Attend) -> Connection:
        listener, name = self._credentials.listener, self._name(key)
        pause, has_gone = _KNOCK_SECONDS, False
        knock_at = time.monotonic() + pause
        while (connection := listener.take(name, dialing.POLL_SECONDS)) is None:
            if has_gone:
                raise Unreachable(self._peer(key))
            attend()
            if time.monotonic() >= knock_at:
                obstacle = dialing.knock(self._peer(key).address, _KNOCK_SECONDS, attend)
                has_gone = isinstance(obstacle, ConnectionRefusedError)
                pause = min(2 * pause, _MOST_KNOCK_SECONDS)
                knock_at = time.monotonic() + pause
        return connection

    def _add(self, key: int, connection: Connection, *, side: bool) -> None:
        link = self._sockets[key] = connection.socket
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._peer(key).host == self.members[self._rank].host:
            # Nothing is congested within a host, where a pacing algorithm such as BBR only delays.
            with contextlib.suppress(OSError):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        if connection.segment is None or self._segment_shape is None:
            self._pump.add_link(key, link.fileno())
            return
        try:
            shape = self._segment_shape
            self._pump.add_shared_link(key, link.fileno(), connection.segment, shape, side)
        finally:
            os.close(connection.segment)
