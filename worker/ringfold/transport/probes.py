"""Asks other workers' data ports whether their members are alive. native/links/acceptor.h answers.

One thread runs all of a group's probes side by side, and lasts only while there are any.
"""

import errno
import select
import socket
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass

from ringfold import _native
from ringfold.process.forking import kept_from_children
from ringfold.transport import descriptors, health, stepping
from ringfold_protos.address import Address
from ringfold_protos.protocol.messages import Answer, Probe, Probed, Target

_MOST_AT_ONCE = 128
# A process that is being killed can still take a connection, and then resets it.
_ATTEMPTS = 3

_Steps = Generator[tuple[socket.socket, int], None, tuple[Answer, float]]
"""Yields a socket and the events that it waits for. Returns the answer and the round trip."""


@dataclass
class _Running:
    target: Target
    probe: Probe
    steps: _Steps
    events: int = 0
    deadline: float = 0.0


class Prober:
    """`report` is called on the prober's thread, once for each target."""

    def __init__(self, report: Callable[[Probed], None]) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._queued: dict[Target, Probe] = {}
        """A newer request replaces an older, which bounds it."""
        self._is_running = False

    def start(self, probe: Probe) -> None:
        with self._lock:
            self._queued.update(dict.fromkeys(probe.targets, probe))
            if not self._is_running:
                threading.Thread(target=self._serve, name="ringfold-probe", daemon=True).start()
                self._is_running = True

    def close(self) -> None:
        """Drops `report`, so that its owner needs no garbage collection to be freed."""
        self._report = lambda *_: None

    def _serve(self) -> None:
        running: dict[int, _Running] = {}
        while True:
            with self._lock:
                targets = list(self._queued)[: _MOST_AT_ONCE - len(running)]
                new = [_Running(each, self._queued.pop(each), _ask(each)) for each in targets]
                self._is_running = bool(running or new)
                if not self._is_running:
                    return
            for each in new:
                self._advance(each, running)
            poller = select.poll()
            for descriptor, each in running.items():
                poller.register(descriptor, each.events)
            # Taken first, so that time spent waiting for the GIL counts against no target.
            now = time.monotonic()
            ready = dict(poller.poll(stepping.POLL_SECONDS * 1000 if running else 0))
            for descriptor, each in list(running.items()):
                if descriptor in ready:
                    self._advance(running.pop(descriptor), running)
                elif each.deadline <= now:
                    running.pop(descriptor).steps.close()
                    self._report(Probed(each.probe.asked_at, each.target.id, Answer.NONE))

    def _advance(self, each: _Running, running: dict[int, _Running]) -> None:
        try:
            connection, each.events = next(each.steps)
        except StopIteration as end:
            self._report(Probed(each.probe.asked_at, each.target.id, *end.value))
        else:
            each.deadline = time.monotonic() + each.probe.timeout_seconds
            running[connection.fileno()] = each


def _ask(target: Target) -> _Steps:
    address, answer, round_trip = Address.parse(target.address), Answer.NONE, 0.0
    try:
        candidates = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return Answer.UNTRIED, round_trip
    for family, *_, destination in candidates:
        for _attempt in range(_ATTEMPTS):
            try:
                with kept_from_children(socket.socket(family)) as connection:
                    answer, round_trip = yield from _converse(connection, destination, target.id)
            except ConnectionRefusedError:
                answer = Answer.REFUSED
            except (ConnectionResetError, BrokenPipeError):
                continue
            except OSError as error:
                answer = Answer.UNTRIED if descriptors.ran_out(error) else Answer.NONE
            break
        if answer.shows_life:
            break
    return answer, round_trip


def _converse(connection: socket.socket, destination: tuple[object, ...], member: int) -> _Steps:
    connection.setblocking(False)
    if (status := connection.connect_ex(destination)) == errno.EINPROGRESS:
        yield connection, select.POLLOUT
        status = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if status:
        raise OSError(status, "the probe did not connect")
    connection.send(_native.PROBE_MAGIC + member.to_bytes(8, "little"), socket.MSG_NOSIGNAL)
    yield connection, select.POLLIN
    if not (reply := connection.recv(1)):
        raise ConnectionResetError
    answer = Answer(reply[0]) if Answer.REFUSED <= reply[0] <= Answer.RUNNING else Answer.NONE
    return answer, health.round_trip_seconds(connection)
