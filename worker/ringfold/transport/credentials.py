"""What a member needs to open links within its run."""

import contextlib
import socket
from dataclasses import dataclass

from ringfold.transport import dialing, health
from ringfold.transport.handshake import Connection, LinkName
from ringfold_protos.protocol.plan import Member
from ringfold_protos.protocol.timing import Timing


@dataclass(frozen=True)
class Credentials:
    run_id: str
    secret: bytes
    timing: Timing

    def dial(
        self,
        me: Member,
        peer: Member,
        epoch: int,
        channel: int,
        segment_bytes: int,
        check_abort: dialing.CheckAbort,
    ) -> Connection:
        """Offers shared memory if the peer could take it. Raises `OSError` if it is unreachable."""
        may_share = me.shares_memory and peer.shares_memory and me.host == peer.host
        name = LinkName(self.run_id, epoch, me.id, peer.id, channel)
        offered = segment_bytes if may_share else 0
        return dialing.dial(peer.address, name, self.secret, offered, self.timing.cut, check_abort)


def tune(link: socket.socket, timing: Timing, *, within_host: bool) -> None:
    health.keep_alive(link, timing)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if within_host:
        # Nothing is congested within a host, where a pacing algorithm such as BBR only delays.
        with contextlib.suppress(OSError):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
