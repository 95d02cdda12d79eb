"""Measures the link to another host when the coordinator asks, on a short-lived thread.

Both ends send at once, as they do in a ring, and each reports what came in. Only filler is sent.
"""

import contextlib
import select
import socket
import struct
import threading
import time

from ringfold import _native
from ringfold.transport import descriptors, health, stepping
from ringfold.transport.connector import Connector, Coordinator
from ringfold.transport.handshake import MEASUREMENT_EPOCH, LinkName, Request
from ringfold.transport.listener import Listener
from ringfold.transport.stepping import Steps
from ringfold_protos.protocol.messages import Measure, Measured
from ringfold_protos.protocol.timing import LONGEST_MEASUREMENT_SECONDS, Timing

# One connection alone is held back by its socket's buffer.
_CONNECTIONS = 8
_SHORTEST_SECONDS = 0.2
# TCP doubles its speed with each round trip, and needs about half of these to reach a link's.
_ROUND_TRIPS = 14
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _Abandoned(Exception):
    """The peer is busy, or the group has closed. Neither says anything of the link."""


def _meet(links: list[socket.socket], check_abort: stepping.CheckAbort) -> None:
    """On a busy path, one end's links can open seconds before the other's. Neither starts alone."""
    answers = select.poll()
    for link in links:
        answers.register(link, select.POLLIN)
        with contextlib.suppress(ConnectionError):  # A peer that has given up leaves no rate.
            link.send(b"\0")
    while not answers.poll(stepping.POLL_SECONDS * 1000):
        check_abort()


class Meter:
    def __init__(
        self, member: int, listener: Listener, connector: Connector, coordinator: Coordinator
    ) -> None:
        self._member = member
        self._listener = listener
        self._connector = connector
        self._coordinator = coordinator
        self._is_closed = False

    def start(self, order: Measure) -> None:
        self._listener.admit(order.run_id, self._member, order.secret)
        threading.Thread(
            target=self._measure, args=[order], name="ringfold-measure", daemon=True
        ).start()

    def close(self) -> None:
        self._is_closed = True

    def _measure(self, order: Measure) -> None:
        timing, links = Timing(order.dead_after_seconds), list[socket.socket]()
        deadline = time.monotonic() + timing.link_opening

        def check_abort() -> None:
            if self._is_closed or time.monotonic() >= deadline:
                raise _Abandoned

        channels = range(order.number * _CONNECTIONS, (order.number + 1) * _CONNECTIONS)
        try:
            stepping.finish_all([self._open(order, each, links) for each in channels], check_abort)
            _meet(links, check_abort)
            round_trip = min(map(health.round_trip_seconds, links))
            seconds = min(
                max(_ROUND_TRIPS * round_trip, _SHORTEST_SECONDS), LONGEST_MEASUREMENT_SECONDS
            )
            rate = _native.measure_incoming_rate(
                [link.fileno() for link in links], seconds, LONGEST_MEASUREMENT_SECONDS
            )
            self._coordinator.send(Measured(order.number, rate, round_trip))
        except OSError as error:
            if not descriptors.ran_out(error):
                self._coordinator.send(Measured(order.number, is_unreachable=True))
        except _Abandoned:
            pass
        finally:
            for link in links:
                # Filler that is still queued would disturb the next measurement.
                with link, contextlib.suppress(OSError):
                    link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self._listener.discard(
                lambda name: (
                    (name.epoch, name.acceptor) == (MEASUREMENT_EPOCH, self._member)
                    and name.channel < channels.stop
                )
            )

    def _open(self, order: Measure, channel: int, links: list[socket.socket]) -> Steps[None]:
        ends = (self._member, order.peer.id) if order.dials else (order.peer.id, self._member)
        name = LinkName(order.run_id, MEASUREMENT_EPOCH, *ends, channel)
        if order.dials:
            timing = Timing(order.dead_after_seconds)
            opening = self._connector.open(order.peer.address, Request(name), order.secret, timing)
            links.append((yield from opening).socket)
            return
        while (connection := self._listener.take(name, stepping.POLL_SECONDS)) is None:
            yield None
        links.append(connection.socket)
