"""Tells a cut link from a late peer, by asking the kernel.

A late peer stops reading, but its kernel goes on acknowledging. `TCP_USER_TIMEOUT` would call
its full socket a fault, so it is not used.
"""

import fcntl
import math
import select
import socket
import struct
import sys
import termios
import time

from ringfold_protos.protocol.timing import Timing

# From struct tcp_info: retransmits, probes and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB52xI")
# And min_rtt, in microseconds, which is all ones until there is a sample.
_MIN_RTT = struct.Struct("=148xi")
# Linux allows no more, and no longer pause.
_MOST_KEEPALIVES, _LONGEST_KEEPALIVE_SECONDS = 127, 32767


def keep_alive(connection: socket.socket, timing: Timing) -> None:
    """Gives an idle link something to leave unanswered, and keeps it in a NAT's table.

    The kernel itself gives up only much later, since an outage is harmless while nobody waits.
    """
    pause = min(math.ceil(timing.dead_after / 4), _LONGEST_KEEPALIVE_SECONDS)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, pause)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, pause)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _MOST_KEEPALIVES)


class CutDetector:
    """Ask it again and again. The kernel's own time since the last acknowledgement includes idle
    time, so this times the silence from when it first sees a packet repeated."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._since: float | None = None

    def is_cut(self, seconds: float) -> bool:
        """Whether what this end sends has gone unacknowledged, though repeated, for `seconds`."""
        now = time.monotonic()
        try:
            info = self.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        except OSError:
            return False  # Its owner has closed it.
        retransmits, unanswered_probes, unheard_ms = _TCP_INFO.unpack(info)
        repeats: int = max(retransmits, unanswered_probes)
        if not repeats or self._since is None or unheard_ms / 1000 < now - self._since:
            self._since = now if repeats else None
        return repeats >= 2 and self._since is not None and now - self._since >= seconds


def round_trip_seconds(connection: socket.socket) -> float:
    """The shortest that the kernel has seen, or 0 where it does not say, as under gVisor."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _MIN_RTT.size)
    microseconds: int = _MIN_RTT.unpack(info.ljust(_MIN_RTT.size, b"\0"))[0]
    return max(microseconds, 0) / 1e6


def has_hung_up(connection: socket.socket) -> bool:
    if (descriptor := connection.fileno()) < 0:
        return True
    poller = select.poll()
    poller.register(descriptor, select.POLLRDHUP)
    return bool(poller.poll(0))


def has_undelivered_bytes(connection: socket.socket) -> bool:
    """Whether a peer that is still there has yet to acknowledge some of what was sent."""
    unacknowledged = fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))
    return int.from_bytes(unacknowledged, sys.byteorder) > 0 and not has_hung_up(connection)
