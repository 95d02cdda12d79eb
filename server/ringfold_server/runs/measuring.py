"""Has a run's workers measure the links between their hosts, and keeps what they find.

One worker speaks for each host. Many pairs are measured at once, but a host is in only one.
"""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from ringfold_protos.protocol.links import MeasuredLink
from ringfold_protos.protocol.messages import Hello, Measure, Measured, Target
from ringfold_protos.protocol.plan import Member
from ringfold_protos.protocol.timing import LONGEST_MEASUREMENT_SECONDS, Timing
from ringfold_server.planning import candidates
from ringfold_server.planning.candidates import Pair
from ringfold_server.runs.steps import Step

Worker = Hello | Member

# A host that lets this many measurements in a row time out is left unmeasured, so that a busy
# worker cannot hold up the start for long.
_MOST_TIMEOUTS = 2


@dataclass
class _Measurement:
    number: int
    ends: tuple[Worker, Worker]
    deadline: float
    answered: set[int] = field(default_factory=set)


class Measuring:
    def __init__(
        self,
        run_id: str,
        secret: bytes,
        links: Iterable[MeasuredLink],
        timing: Timing,
    ) -> None:
        self.run_id = run_id
        self.secret = secret
        self.links = {(link.source, link.target): link for link in links}
        self._timing = timing
        self._agents: dict[str, Worker] = {}
        self._accepting: Collection[int] = ()
        self._batches: Iterator[list[Pair]] = iter(())
        self._queued: dict[str, dict[str, None]] = collections.defaultdict(dict)
        """For each host, the others that it has yet to be measured with, in order."""
        self._running: dict[str, _Measurement] = {}
        """Each is here under both its hosts."""
        self._timeouts = collections.Counter[str]()
        self._numbers = itertools.count()

    @property
    def is_idle(self) -> bool:
        return not self._running

    def is_measuring(self, host: str) -> bool:
        return host in self._running or host in self._queued

    def measure_founders(
        self, founders: Iterable[Worker], accepting: Collection[int], step: Step
    ) -> None:
        """`accepting` has the workers whose data ports are known to take connections."""
        ordered = sorted(founders, key=lambda worker: candidates.address_order(worker.address))
        agents = {worker.host: worker for worker in ordered}
        self._agents |= agents
        self._accepting = accepting
        self._batches = candidates.among_founders(list(agents), self.links.values)
        self._advance((), step)

    def measure_joiner(self, joiner: Worker, others: Iterable[Worker], step: Step) -> None:
        """`others` are the members in ring order, and then those who wait to join."""
        agents = {worker.host: worker for worker in others}
        if joiner.host not in agents:
            self._agents |= agents | {joiner.host: joiner}
            pairs = candidates.for_joiner(joiner.host, list(agents))
            for pair in pairs:  # An earlier joiner there may have met a firewall that has gone.
                self.links.pop(pair, None)
                self.links.pop(pair[::-1], None)
            self._queue(pairs)
            self._advance([joiner.host], step)

    def note(self, worker: Worker, measured: Measured, step: Step) -> None:
        running = self._running.get(worker.host)
        if running is None or running.number != measured.number:
            return
        peer = next(end.host for end in running.ends if end.host != worker.host)
        running.answered.add(worker.id)
        self._timeouts.pop(worker.host, None)
        if measured.is_unreachable:
            for pair in ((peer, worker.host), (worker.host, peer)):
                self.links[pair] = MeasuredLink(*pair, 0.0)
        elif measured.bytes_per_second:
            self.links[peer, worker.host] = MeasuredLink(
                peer, worker.host, measured.bytes_per_second, measured.round_trip_seconds
            )
        if measured.is_unreachable or len(running.answered) == 2:
            self._end(running, step)

    def drop(self, worker: Worker, step: Step) -> None:
        """A worker has gone. What it had yet to measure stays unknown."""
        if (agent := self._agents.get(worker.host)) and agent.id == worker.id:
            self._give_up_on(worker.host)
        running = self._running.get(worker.host)
        if running and any(end.id == worker.id for end in running.ends):
            self._end(running, step)

    def tick(self, step: Step) -> None:
        overdue = {
            each.number: each for each in self._running.values() if each.deadline <= step.now
        }
        for running in overdue.values():
            for end in running.ends:
                self._timeouts[end.host] += end.id not in running.answered
                if self._timeouts[end.host] >= _MOST_TIMEOUTS:
                    self._give_up_on(end.host)
            self._end(running, step)

    def keep_only(self, hosts: Collection[str]) -> tuple[MeasuredLink, ...]:
        """Forgets the links of every other host, and returns the rest."""
        for pair in [pair for pair in self.links if not all(host in hosts for host in pair)]:
            del self.links[pair]
        for host in self._agents.keys() - hosts:
            self._give_up_on(host)
        return tuple(self.links.values())

    def _queue(self, pairs: Iterable[Pair]) -> None:
        for one, other in pairs:
            is_known = (one, other) in self.links or (other, one) in self.links
            if not is_known and one in self._agents and other in self._agents:
                self._queued[one][other] = self._queued[other][one] = None

    def _unqueue(self, *pair: str) -> None:
        for host, other in (pair, pair[::-1]):
            del self._queued[host][other]
            if not self._queued[host]:
                del self._queued[host]

    def _give_up_on(self, host: str) -> None:
        self._agents.pop(host, None)
        self._timeouts.pop(host, None)
        for other in list(self._queued.get(host, ())):
            self._unqueue(host, other)

    def _end(self, measurement: _Measurement, step: Step) -> None:
        for end in measurement.ends:
            del self._running[end.host]
        self._advance([end.host for end in measurement.ends], step)

    def _advance(self, freed: Iterable[str], step: Step) -> None:
        for host in freed:
            self._start_one_for(host, step)
        while self.is_idle and (batch := next(self._batches, None)) is not None:
            self._queue(batch)
            for host in list(self._queued):
                self._start_one_for(host, step)

    def _start_one_for(self, host: str, step: Step) -> None:
        idle = [other for other in self._queued.get(host, ()) if other not in self._running]
        if host in self._running or not idle:
            return
        # Serving the host with the most left to do keeps the last rounds as full as the first.
        other = max(idle, key=lambda each: len(self._queued[each]))
        self._unqueue(host, other)
        dialer, acceptor = self._agents[host], self._agents[other]
        if dialer.id in self._accepting and acceptor.id not in self._accepting:
            dialer, acceptor = acceptor, dialer  # This saves a dial that would probably fail.
        deadline = step.now + self._timing.link_opening + LONGEST_MEASUREMENT_SECONDS + 1
        measurement = _Measurement(next(self._numbers), (dialer, acceptor), deadline)
        self._running[host] = self._running[other] = measurement
        for worker, peer in ((dialer, acceptor), (acceptor, dialer)):
            order = Measure(
                self.run_id,
                self.secret,
                measurement.number,
                Target(peer.id, peer.address),
                dials=worker is dialer,
                dead_after_seconds=self._timing.dead_after,
            )
            step.send([worker.id], order)
