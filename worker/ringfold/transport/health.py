"""Tells a cut link from a late peer, by asking the kernel.

A late peer stops reading, but its kernel goes on acknowledging. `TCP_USER_TIMEOUT` would call
its full socket a fault, so it is not used.
"""

import fcntl
import select
import socket
import struct
import sys
import termios

# From struct tcp_info: retransmits, probes and last_ack_recv.
_TCP_INFO = struct.Struct("=2xBB52xI")


def is_cut(connection: socket.socket, seconds: float) -> bool:
    """Whether what this end sends has gone unacknowledged, though repeated, for `seconds`."""
    try:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    except OSError:
        return False  # Its owner has closed it.
    retransmits, unanswered_probes, unheard_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, unanswered_probes) >= 2 and unheard_ms >= seconds * 1000)


def has_hung_up(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLRDHUP)
    return bool(poller.poll(0))


def has_undelivered_bytes(connection: socket.socket) -> bool:
    """Whether a peer that is still there has yet to acknowledge some of what was sent."""
    unacknowledged = fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))
    return int.from_bytes(unacknowledged, sys.byteorder) > 0 and not has_hung_up(connection)
