"""The same world with two coordinators, which elect a leader and share a store in etcd.

Their `Election`, `Journal` and `EtcdStore` are the product's. A write takes a move of its own, so a
fault can fall between a decision, its write and its messages.
"""

import math
from collections import Counter

from ringfold_protos.protocol.timing import TICK_SECONDS
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.leadership.election import LEASE_SECONDS, Election
from ringfold_server.leadership.journal import Journal
from ringfold_server.runs import steps
from ringfold_server.storage.etcd.store import EtcdStore
from ringfold_server.storage.store import Deposed
from tests.support.simulation.checks import DEAD_AFTER
from tests.support.simulation.etcd import Etcd
from tests.support.simulation.member import Member
from tests.support.simulation.world import World


class Host:
    """One coordinator's process."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.until = Counter()
        """When each of its states ends: down, frozen, and cut from etcd."""
        self.at_write = {}
        """The fault that befalls it "before" or "after" its next write."""
        self.streams = {}
        """Each seated member, with a token for its stream."""
        self.restart()

    def restart(self):
        self.election = Election(self.world.etcd, self.name)
        self.stand_by()

    def stand_by(self):
        self.term, self.coordinator, self.writes = 0, None, None
        for member in list(self.streams):
            self.world.close_stream(member)

    @property
    def runs(self):
        return max(self.until["down"], self.until["frozen"]) <= self.world.now

    @property
    def reaches_etcd(self):
        return self.runs and max(self.until["cut"], self.world.quorum_at) <= self.world.now

    @property
    def is_sure(self):
        return self.world.now - self.sure_at < LEASE_SECONDS

    def tick(self):
        # The lease has a thread of its own, which after a pause may run before a write or after it.
        if (
            self.reaches_etcd
            and self.coordinator
            and self.journal.is_writing
            and self.world.chance(0.5)
        ):
            self._end_write()
        if self.reaches_etcd:
            was_unseen, self.sure_at = not self.election.leader, self.world.now
            self.election.take_part()
            if self.election.term != self.term:
                self.stand_by()
                if self.election.term:
                    self._lead(may_lack_runs=was_unseen and bool(self.world.checks.plans))
        if self.runs and self.coordinator:
            self.now += TICK_SECONDS * (self.journal.is_settled and self.is_sure)
            self.step(events.Tick())

    def step(self, event):
        step = self.coordinator.step(event, self.now)
        self.journal.add(step.writes, ((each, dict(self.streams)) for each in step.messages))
        self.speak()
        return step

    def moves(self):
        if not (self.coordinator and self.runs):
            return []
        if self.journal.is_writing:
            return [self._end_write] * self.reaches_etcd
        return [self._begin_write] * bool(self.journal.unwritten)

    def _lead(self, may_lack_runs):
        self.term, self.now, self.journal = self.election.term, self.world.now, Journal()
        self.store = EtcdStore(self.world.etcd, self.term)
        records = self.store.load()
        assert {each.plan.run_id: each for each in records} == self.world.store, "a write is lost"
        policy = Policy(DEAD_AFTER, may_lack_runs=may_lack_runs)
        self.coordinator = Coordinator(policy, records, self.world.random.randbytes, self.now)

    def _begin_write(self):
        self.writes = self.journal.begin_write()
        self.at_write.pop("before", lambda: None)()

    def _end_write(self):
        try:
            self.store.commit(self.writes, 0)
        except Deposed:
            self.world.fenced_writes += 1
            self.stand_by()
            return
        self.world.note_writes(self.writes)
        self.journal.end_write()
        self.at_write.pop("after", lambda: None)()
        if self.coordinator:
            self.speak()

    def speak(self):
        for message, streams in self.journal.release() if self.runs and self.is_sure else ():
            if isinstance(message, Member):
                self.world.checks.goodbye(message)
            elif isinstance(message, steps.Send):
                same = (m.id for m, stream in streams.items() if self.streams.get(m) is stream)
                message = steps.Send(tuple(set(same) & set(message.workers)), message.message)
            self.world.say(message)


class WorldWithStandby(World):
    def __init__(self, seed):
        super().__init__(seed)
        self.etcd, self.quorum_at, self.fenced_writes = Etcd(self), 0.0, 0
        self.hosts = [Host(self, name) for name in "ab"]
        self.verdicts = {}
        restarts = World.restart_coordinator, World.restart_under_gil
        self.kinds_of_fault = [each for each in self.FAULTS if each not in restarts]
        self.kinds_of_fault += [World.crash, World.add_joiner, World.reset_links] * 4
        # More would keep the workers without a coordinator for longer than their timeout.
        self.upset_at = self.random.choice([0, self.random.uniform(0, 3), None, None])

    def moves(self):
        moves = super().moves()
        for host in self.hosts:
            moves += host.moves()
            if host.runs and host.term and host is self._leader():
                strays = (m for other in self.hosts if other is not host for m in other.streams)
                moves += [lambda m=m: self.close_stream(m) for m in strays if self._hears(m)]
        return moves

    def inflict(self, fault, process):
        if self.upset_at is None:
            self._upset_leader(self.random.choice(["now", "before", "before", "after"]))
        super().inflict(fault, process)

    def has_coordinator(self, member):
        host = self._host_of(member) or self._leader()
        return host is not None and host.runs

    def connect(self, member):
        self._leader().streams[member] = object()
        super().connect(member)

    def take_leave(self, member, leave):
        """It counts once the leader answers it. This worker does not try the next one."""
        host = self._host_of(member)
        self.tell(member, events.Received(member.id, leave))
        host.journal.add((), [(member, {})])
        host.speak()

    def tell(self, member, event):
        host = self._host_of(member)
        if isinstance(event, events.Closed):
            del host.streams[member]
        return host.step(event) if host.coordinator else None

    def tick_coordinator(self):
        if self.quorum_at > self.now:
            self.etcd.extend_leases()
        else:
            self.etcd.tick()
        for host in self.random.sample(self.hosts, 2):
            host.tick()
        if self.upset_at is not None and self.now >= self.upset_at:
            self._upset_leader(self.random.choice(["now", "before", "after"]))

    def note_writes(self, writes):
        for record in (write.record for write in writes if isinstance(write, steps.Save)):
            run_id, closes = record.plan.run_id, record.verdict.closes
            if not record.is_over:
                verdict = record.verdict, record.plan
                first = self.verdicts.setdefault((run_id, closes), verdict)
                assert first == verdict, "an epoch is issued twice"
            assert (run_id, closes + 1) not in self.verdicts, "an epoch goes back"
            self.checks.plans.setdefault((run_id, record.plan.epoch), record.plan)
        super().note_writes(writes)

    def say(self, message):
        """A plan counts from its write, since its leader may be lost before publishing it."""
        if isinstance(message, steps.Publish):
            plan = message.plan
            assert self.checks.plans.pop((plan.run_id, plan.epoch), None) == plan, (
                "it is not stored"
            )
        super().say(message)

    def _leader(self):
        """To a worker, which believes whichever claims the latest term."""
        return max((host for host in self.hosts if host.term), key=lambda h: h.term, default=None)

    def _host_of(self, member):
        return next((host for host in self.hosts if member in host.streams), None)

    def _hears(self, member):
        process = member.process
        return process.runs_python and process.until["unheard"] <= self.now

    # Faults.

    def _upset_leader(self, moment):
        if (host := self._leader()) is None:
            return
        self.upset_at, seconds = math.inf, self.duration(LEASE_SECONDS)
        fault = self.random.choice([self._kill, self._freeze, self._cut, self._stop, self._split])

        def befall():
            self.history.append((self.now, fault.__name__, host.name, moment, seconds))
            fault(host, seconds)

        if moment == "now":
            befall()
        else:
            host.at_write[moment] = befall

    def _kill(self, host, seconds):
        host.until["down"] = self.now + seconds
        host.restart()

    def _stop(self, host, seconds):
        host.election.resign()
        self._kill(host, seconds)

    def _freeze(self, host, seconds):
        host.until["frozen"] = self.now + seconds

    def _cut(self, host, seconds):
        host.until["cut"] = self.now + seconds

    def _split(self, _, seconds):
        """etcd loses its quorum."""
        self.quorum_at = self.now + min(seconds, LEASE_SECONDS + 1)
