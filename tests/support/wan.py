"""Hosts whose every packet passes through this process, which delays, counts or damages it."""

import collections
import contextlib
import ctypes
import fcntl
import heapq
import itertools
import math
import os
import select
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from tests.support.hosts import Hosts

SECRET = b"private gradient"

# Large packets keep their number within what Python can carry at 1 Gbit/s.
_MTU = 16000
_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
_LEAST_BUFFER_SECONDS = 0.05
_LONGEST_SLEEP_SECONDS = 0.05
_PACKETS_A_TURN = 32
_TCP_CHECKSUM_AT = 20 + 16


@dataclass
class Line:
    """One direction of a cable, behind a router that holds a round trip's worth, or 50 ms."""

    bits_per_second: float = math.inf
    delay_seconds: float = 0.0
    _busy_until: float = 0.0

    def arrival(self, nbytes, now):
        """When a packet that is sent now comes out, or None if the router drops it."""
        if self._busy_until - now > max(2 * self.delay_seconds, _LEAST_BUFFER_SECONDS):
            return None
        self._busy_until = max(self._busy_until, now) + 8 * nbytes / self.bits_per_second
        return self._busy_until + self.delay_seconds


class Wan(Hosts):
    """`line_of(source, target)` is asked once for each direction. Pairs may share a `Line`.

    Set `tap(source, target, packet)` to see each packet between hosts. It returns the packet to
    pass on, or None. The coordinator's traffic is neither slowed nor shown.
    """

    def __init__(self, count, line_of=lambda source, target: Line()):
        super().__init__(count)
        self.tap = None
        self.carried = collections.Counter()
        """Bytes, by source and target."""
        self._lines = {pair: line_of(*pair) for pair in itertools.permutations(range(count), 2)}
        self._devices = []
        self._switching = threading.Thread(target=self._switch, daemon=True)
        self._is_closed = False

    def __exit__(self, *_):
        self._is_closed = True
        if self._switching.is_alive():
            self._switching.join()
        for device in self._devices:
            os.close(device)
        super().__exit__()

    def _wire(self):
        with ThreadPoolExecutor(1) as visitor:  # Entering a namespace moves the whole thread.
            self._devices += visitor.map(_open_tun_in, self._namespaces)
        for name in self._namespaces:
            self._ip(name, f"link set eth0 mtu {_MTU} txqueuelen 10000")
        self._switching.start()

    def _switch(self):
        targets = {socket.inet_aton(each): i for i, each in enumerate(self._namespaces.values())}
        on_the_way, numbers = [], itertools.count()
        while not self._is_closed:
            sleep = on_the_way[0][0] - time.monotonic() if on_the_way else _LONGEST_SLEEP_SECONDS
            readable, _, _ = select.select(self._devices, [], [], max(sleep, 0))
            for device in readable:
                source = self._devices.index(device)
                for packet in _waiting_packets(device):
                    target = targets.get(packet[16:20]) if packet[0] >> 4 == 4 else None
                    if target is not None and (sent := self._send(source, target, packet)):
                        heapq.heappush(on_the_way, (sent[0], next(numbers), target, sent[1]))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                *_, target, packet = heapq.heappop(on_the_way)
                with contextlib.suppress(OSError):  # The device may be down.
                    os.write(self._devices[target], packet)

    def _send(self, source, target, packet):
        """When the packet arrives and what it then holds, unless it is lost."""
        if (line := self._lines.get((source, target))) is None:
            return 0.0, packet
        if self.tap and not (packet := self.tap(source, target, packet)):
            return None
        if (arrival := line.arrival(len(packet), time.monotonic())) is None:
            return None
        self.carried[source, target] += len(packet)
        return arrival, packet


def record(wan):
    """A list that gets each packet from now on."""
    packets = []
    wan.tap = lambda source, target, packet: packets.append(packet) or packet
    return packets


def shows_in_the_clear(wan, team):
    def exchange(group):
        x = np.frombuffer(SECRET * 2**16, np.uint8)
        results = [group.broadcast(x), group.broadcast(x[:64])]
        results.append(group.recv(x, 0) if group.rank else group.send(x, 1) or x)
        group.barrier()
        return all(bytes(result).startswith(SECRET) for result in results)

    packets = record(wan)
    assert all(team.run(exchange)) and sum(map(len, packets)) > len(SECRET) * 2**16
    return any(SECRET in packet for packet in packets)


def with_a_bit_flipped(packet, index):
    """Mends TCP's checksum too, as a faulty device does that computes it after the damage."""
    damaged, word_at = bytearray(packet), index % len(packet) & ~1
    (old,) = struct.unpack_from("!H", packet, word_at)
    (checksum,) = struct.unpack_from("!H", packet, _TCP_CHECKSUM_AT)
    struct.pack_into("!H", damaged, word_at, old ^ 0x40)
    struct.pack_into("!H", damaged, _TCP_CHECKSUM_AT, (checksum + old - (old ^ 0x40)) % 0xFFFF)
    return bytes(damaged)


def _open_tun_in(namespace):
    with open(f"/run/netns/{namespace}") as file:
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _IFF_TUN | _IFF_NO_PI))
    return device


def _waiting_packets(device):
    with contextlib.suppress(BlockingIOError):
        for _ in range(_PACKETS_A_TURN):
            yield os.read(device, _MTU)
