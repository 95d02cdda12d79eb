"""What a member needs to open links within its run."""

import socket
import threading
from dataclasses import dataclass

from ringfold.transport import congestion, health, routes
from ringfold.transport.connector import Connector
from ringfold.transport.handshake import Connection, LinkName, Request
from ringfold.transport.stepping import Steps
from ringfold_protos.protocol.messages import Encryption, Protection
from ringfold_protos.protocol.plan import Member
from ringfold_protos.protocol.timing import Timing


@dataclass(frozen=True)
class Credentials:
    run_id: str
    secret: bytes
    timing: Timing
    encryption: Encryption
    connector: Connector

    def dial(
        self, me: Member, peer: Member, epoch: int, channel: int, segment_bytes: int
    ) -> Steps[Connection]:
        """Offers shared memory if the peer could take it. Raises `OSError` if it is unreachable."""
        is_within_host = me.host == peer.host
        # Either end may be the one that is dialled.
        stays = is_within_host and routes.is_local(peer.address) and routes.is_local(me.address)
        protection = Protection.NONE if stays else Protection.CHECKSUMS
        if self.encryption.applies(between_hosts=not stays):
            protection = Protection.TLS
        request = Request(LinkName(self.run_id, epoch, me.id, peer.id, channel), protection)
        offered = segment_bytes if me.shares_memory and peer.shares_memory and is_within_host else 0
        return (
            yield from self.connector.open(peer.address, request, self.secret, self.timing, offered)
        )

    def watch_port(self, peer: Member) -> "PortWatch":
        return PortWatch(
            self.connector.await_departure(self.run_id, peer.id, peer.address, self.timing)
        )


class PortWatch:
    """For a worker that waits to be dialled. Any thread may ask it, and it never blocks."""

    def __init__(self, departure: Steps[None]) -> None:
        self._departure = departure
        self._lock = threading.Lock()

    def finds_peer_gone(self) -> bool:
        with self._lock:
            return next(self._departure, self) is self


def tune(link: socket.socket, timing: Timing, *, within_host: bool) -> None:
    health.keep_alive(link, timing)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if within_host:
        congestion.stop_pacing(link)
