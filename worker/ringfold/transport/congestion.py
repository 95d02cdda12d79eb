"""Nothing is congested within a host, where an algorithm that paces, such as BBR, only delays."""

import contextlib
import ipaddress
import socket


def stop_pacing(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def never_pace_on_loopback(unconnected: socket.socket, ip: str) -> None:
    """A connection that began under BBR keeps its pacing timer under any later algorithm."""
    if ipaddress.ip_address(ip).is_loopback:
        stop_pacing(unconnected)
