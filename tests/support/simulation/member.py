"""One process's place in one run: the real state machines, inside a model of the engine.

The data plane is the weakest that any collective has. A worker can hold a call once its
predecessor's signature has matched, and return it once everyone holds it. It can return a small
call as soon as everyone has made it, whatever becomes of the others' frames. As in a real worker,
the machine hears of a call that passes the gate only if something goes wrong.
"""

from collections import deque
from dataclasses import dataclass, field

from ringfold.agreement.machine import Agreement
from ringfold.agreement.membership import KnownMembers, Outcome
from ringfold.agreement.outbox import Outbox
from ringfold.agreement.states import State
from ringfold.agreement.watch import Alarm, Sample, Watch
from ringfold.process.settings import Network, Settings
from ringfold_protos.address import Addresses
from ringfold_protos.protocol import messages
from ringfold_protos.protocol.messages import Answer, Cause, Failure, FailureKind

_COORDINATOR = Addresses.parse("127.0.0.1:1")


@dataclass(frozen=True)
class Call:
    label: str
    membership: int
    by_rank: bool = False
    is_sync: bool = False
    is_small: bool = False

    @property
    def signature(self):
        return self.label.encode()

    @property
    def description(self):
        return (self.label,)


@dataclass
class Attempt:
    signatures: dict = field(default_factory=dict)
    holders: set = field(default_factory=set)
    asks_for_verdict: bool = False
    sends_state: bool = False
    loses_last_frames: bool = False
    """Whether those of a worker that has gone never arrive."""


def result_of(plan, call):
    return f"call {call} of {plan.names}".encode()


class Member:
    """It is also its machine's `Stream`."""

    def __init__(self, process, job, shared, timeout, rank=None, parent=None):
        self.process, self.world = process, process.world
        self.id = len(self.world.members) + 1
        self.world.members[self.id] = self
        address, name = f"127.0.0.1:{process.number}", process.name
        hello = messages.Hello(
            job, self.id, name, "host", address, shared, timeout, rank=rank, parent=parent
        )
        settings = Settings(
            _COORDINATOR, job, name, shared, Network(), timeout, rank, None, (), None
        )
        self.outbox, self.inbox = Outbox(hello), deque()
        self.machine = Agreement(settings, self, process.waits, timeout, self.kept)
        self.watch, self.known = Watch(process.waits), KnownMembers()
        self.is_connected = self.has_connected = False
        self.last_error = ""
        self.is_seated = False
        """Whether the coordinator takes its stream for open."""
        self.has_left = self.is_in_call = False
        self.awaited_peers, self.lost, self.probes, self.waited_at = (), (), [], -100
        self.broken_epoch = self.unanswered_since = None
        # What native code keeps: its counters, and the call that it is running by itself.
        self.entered = self.finished = -1
        self.unwatched = None
        self.last_small = None
        """The plan and the number of the last call that it returned without a closing barrier."""

    @property
    def is_gone(self):
        return self.has_left or self.process.is_dead

    def send(self, message):
        self.outbox.put(message)

    def kept(self, call):
        if self.last_small == (self.machine.plan, call):
            return messages.Kept(call, result_of(*self.last_small))
        return None

    # The engine's events.

    def caught_up(self):
        """The machine, after it has taken over from native code."""
        self.machine.catch_up(self.finished)
        if call := self.unwatched:
            self.unwatched = None
            self.machine.enter(call)
            assert self.machine.begin() == call.signature
            if self.id in self.attempt().holders:
                self.machine.hold()
        return self.machine

    def hear(self):
        message = self.outbox.note(self.inbox.popleft())
        if isinstance(message, messages.Verdict) and (plan := message.plan):
            assert plan == self.world.checks.plans.get((plan.run_id, plan.epoch), plan)
        self.is_connected = self.has_connected = True
        if isinstance(message, messages.Probe):
            for target in message.targets:
                answer = self.world.probe(self, self.world.members[target.id])
                due = self.world.now + message.timeout_seconds * (answer is Answer.NONE)
                self.probes.append((due, messages.Probed(message.asked_at, target.id, answer)))
            self.report_probes()
        elif not isinstance(message, messages.Stall):
            self.caught_up().receive(message)
            self.lost = getattr(message, "lost", self.lost)
            if self.machine.ending:
                self.leave()

    def report_probes(self):
        for due, probed in self.probes:
            if due <= self.world.now:
                self.send(probed)
        self.probes = [each for each in self.probes if each[0] > self.world.now]

    def tick(self, now):
        machine = self.machine
        self.report_probes()
        if self.is_in_call or self.awaited_peers:
            self.waited_at = self.world.now
        epoch = machine.plan.epoch if machine.plan else 0
        sample = Sample(epoch, self.entered, self.finished, awaited_peers=self.awaited_peers)
        for due in self.watch.look(sample, machine.timeout, machine.timing, now):
            self.caught_up().receive(due) if isinstance(due, Alarm) else self.send(due)
        if machine.state in (State.ATTACHING, State.APPLYING, State.AWAITING_VERDICT):
            self.process.waits.note()
            machine.tick(now)
        if machine.ending:
            self.leave()

    def leave(self):
        if not self.has_left:
            self.caught_up().end(Failure(FailureKind.CLOSED, "closed"))
            self.send(self.machine.goodbye(""))
            self.has_left = True

    # A call. It yields each condition that it has to wait for.

    def make(self, call):
        machine = self.machine
        if machine.state is State.JOINING:
            machine.apply(call)
            yield lambda: machine.state is not State.APPLYING
            self.entered = self.finished = machine.entered
        self.entered, self.is_in_call = self.entered + 1, True
        is_bound = self.entered > 0 and not call.is_sync and self.world.chance(0.8)
        if is_bound and self.entered <= machine.last_unwatched_call and not machine.is_stale(call):
            self.unwatched = call
            self.begin(call.signature)
        else:
            self.caught_up().enter(call)
        outcome = None
        while not outcome and (self.unwatched or machine.call):
            if machine.state is State.READY:
                self.begin(machine.begin())
            yield lambda: self.data_move(call) or not self.is_busy()
            if move := self.data_move(call):
                outcome = move()
        if not outcome and not (outcome := machine.take_outcome()).failure:
            has_result = self.id in self.attempt(outcome.plan).holders
            handed_on = outcome.handed_on and outcome.handed_on.sealed
            is_right = has_result or handed_on == result_of(outcome.plan, outcome.call)
            assert is_right, f"call {outcome.call} returns without its result"
        self.finished, self.is_in_call = max(self.finished, machine.finished), False
        return outcome

    def is_busy(self):
        machine = self.machine
        return self.unwatched or machine.is_attempting or machine.state is State.AWAITING_VERDICT

    # The data plane.

    def attempt(self, plan=None):
        plan = plan or self.machine.plan
        return self.world.attempts[plan.run_id, plan.epoch, self.entered]

    def neighbour(self, distance):
        plan = self.machine.plan
        rank = (plan.ranks[self.id] + distance) % len(plan.members)
        return self.world.members[plan.members[rank].id]

    def begin(self, signature):
        attempt, self.unanswered_since = self.attempt(), None
        attempt.signatures[self.id] = signature
        attempt.loses_last_frames = self.world.chance(0.5)
        attempt.asks_for_verdict |= self.machine.sync_needs_verdict
        attempt.sends_state |= self.machine.plan.members[-1].joined_at == self.entered

    def data_move(self, call):
        """What the pump could do now, if anything."""
        machine, world = self.machine, self.world
        if not (self.unwatched or machine.is_attempting):
            return None
        attempt, pred, size = self.attempt(), self.neighbour(-1), len(machine.plan.members)
        if self.broken_epoch == machine.plan.epoch and size > 1:
            return self.freezing(Cause.LINK, pred)
        if not world.carries(self.process, pred.process):
            if self.unanswered_since is None:
                self.unanswered_since = world.now
            is_cut = world.now - self.unanswered_since >= machine.timing.cut
            return self.freezing(Cause.LINK, pred) if is_cut else None
        self.unanswered_since, mine = None, attempt.signatures[self.id]
        if attempt.signatures.get(pred.id, mine) != mine:
            return self.freezing(Cause.MISMATCH, pred)
        if call.is_small and mine == call.signature and size > 1:
            has_heard_all = list(attempt.signatures.values()) == [mine] * size
            if has_heard_all and not (pred.is_gone and attempt.loses_last_frames):
                return self.complete_small
        elif self.id in attempt.holders:
            if len(attempt.holders) == size or world.skips_barrier:
                return self.complete
        elif not call.is_sync:
            if pred.id in attempt.signatures:
                return self.hold
        elif list(attempt.signatures.values()) == [mine] * size:
            source = world.members[machine.plan.members[0].id]
            if attempt.asks_for_verdict:
                return self.freezing(Cause.JOIN)
            if not (attempt.sends_state and source.process.has_unsendable_state):
                if not attempt.sends_state or source is self or source.id in attempt.holders:
                    return self.hold
            elif source is self:
                return self.freezing(Cause.UNSENDABLE)
        return self.freezing(Cause.LINK, pred) if pred.is_gone else None

    def freezing(self, cause, *suspects):
        return lambda: self.caught_up().freeze(cause, [each.id for each in suspects])

    def hold(self):
        if not self.unwatched:
            self.machine.hold()
        self.attempt().holders.add(self.id)

    def complete_small(self):
        self.last_small = self.machine.plan, self.entered
        return self.complete()

    def complete(self):
        if not self.unwatched:
            return self.machine.complete()
        self.unwatched, self.finished = None, self.entered
        return Outcome(self.entered, self.machine.plan)
