"""Drives the real state machines of the coordinator and the workers through seeded faults.

Only the shells are modelled. The data plane is the weakest that any collective has: a worker can
hold a call once its predecessor's signature has matched, and return it once everyone holds it. As
in a real worker, the machine hears of a call that passes the gate only if something goes wrong.
"""

import random
from collections import defaultdict, deque
from dataclasses import dataclass, replace

from ringfold.agreement.machine import ANY_MEMBERSHIP, Agreement, Outcome
from ringfold_protos.protocol import messages
from ringfold_protos.protocol.messages import STALE_SIGNATURE, Cause, FailureKind
from ringfold_server.runs import actions
from ringfold_server.runs.coordinator import Coordinator, Policy

CALLS = 7
DEAD_AFTER = 3.0
TIMEOUT = 30.0
# These say that a worker is no survivor, and nothing of the call.
UNBOUND = {FailureKind.EVICTED, FailureKind.COORDINATOR_LOST, FailureKind.REFUSED}


@dataclass(frozen=True)
class Call:
    label: str
    by_rank: bool = False
    is_sync: bool = False
    membership: int = 0

    @property
    def signature(self):
        return self.label.encode()

    @property
    def description(self):
        return (self.label,)


SYNC = Call("sync", is_sync=True)
ROUND = [Call("all_reduce"), SYNC, Call("broadcast", by_rank=True)]


class Worker:
    def __init__(self, world, number):
        self.world, self.id = world, number
        self.hello = messages.Hello(
            "job", number, f"w{number}", "host", f"127.0.0.1:{number}", world.settings, TIMEOUT
        )
        self.agreement = Agreement(world.settings, self.send)
        self.to_coordinator, self.from_coordinator = deque(), deque()
        self.standing = {}
        self.is_connected = self.is_gone = self.is_in_call = self.has_asked = False
        self.wakes_at = self.entered_at = 0.0
        self.acknowledged = 0
        # What native code keeps: its counters, and the call that it is running by itself.
        self.entered = self.finished = -1
        self.unwatched = None

    def send(self, message):
        if isinstance(message, messages.Report | messages.Join):
            self.standing[type(message)] = message
        if self.is_connected:
            self.to_coordinator.append(message)

    def watched(self):
        """The machine, after it has caught up with native code and taken over from it."""
        self.agreement.catch_up(self.finished)
        if call := self.unwatched:
            self.unwatched = None
            self.agreement.enter(call)
            assert self.agreement.begin() == call.signature
            if self.id in self.attempt().holders:
                self.agreement.hold()
        return self.agreement

    def hear(self):
        message, plan = self.from_coordinator.popleft(), self.watched().plan
        if isinstance(message, messages.Welcome):
            self.hello = replace(self.hello, run_id=message.joins_run or self.hello.run_id)
        elif isinstance(message, messages.Probe):
            lost = [each for each in message.suspects if not self.world.reaches(self.id, each)]
            if lost and plan and plan.epoch == message.epoch:
                self.agreement.freeze(Cause.LINK, lost)
        elif not isinstance(message, messages.Stall):
            self.agreement.receive(message)
            self.entered = self.agreement.entered
            if plan := getattr(message, "plan", None):
                self.hello = replace(self.hello, run_id=plan.run_id, epoch=plan.epoch)
                self.standing.pop(messages.Join, None)

    def next_move(self):
        """What this worker can do now, if anything."""
        agreement = self.agreement
        if self.unwatched:
            return self.data_move(self.unwatched)
        if self.is_in_call and agreement.call is None:
            return lambda: self.finish(agreement.take_outcome())
        if agreement.plan is None:
            if agreement.ending:
                return self.leave
            return self.ask if self.hello.run_id and not self.has_asked else None
        if not self.is_in_call:
            return self.enter if self.entered < CALLS else self.leave
        if agreement.is_running:
            return self.data_move(agreement.call)
        return None if agreement.is_frozen else self.begin

    def ask(self):
        self.has_asked = True
        self.agreement.ask_to_join(SYNC)

    def enter(self):
        self.entered = number = self.entered + 1
        call = ROUND[number % 3]
        if number and not call.is_sync and self.world.chance(0.02):
            call = Call("a mistake")
        self.is_in_call, self.entered_at = True, self.world.now
        membership = ANY_MEMBERSHIP if number == 0 or call.is_sync else self.acknowledged
        call, agreement = replace(call, membership=membership), self.agreement
        is_bound = number > 0 and not call.is_sync and self.world.chance(0.8)
        if is_bound and number <= agreement.last_unwatched_call and not agreement.is_stale(call):
            self.unwatched = call
            self.attempt().signatures[self.id] = call.signature
        else:
            self.watched().enter(call)

    def begin(self):
        if (signature := self.agreement.begin()) is not None:
            self.attempt().signatures[self.id] = signature
            self.attempt().asks_for_verdict |= self.agreement.sync_needs_verdict

    def attempt(self, plan=None):
        plan = plan or self.agreement.plan
        return self.world.attempts[plan.run_id, plan.epoch, self.entered]

    def neighbour(self, distance):
        plan = self.agreement.plan
        return plan.members[(plan.ranks[self.id] + distance) % len(plan.members)].id

    def data_move(self, call):
        agreement, attempt, world = self.agreement, self.attempt(), self.world
        size, mine, pred = (
            len(agreement.plan.members),
            attempt.signatures[self.id],
            self.neighbour(-1),
        )
        is_cut = {self.id, pred} in world.cuts
        if not is_cut and attempt.signatures.get(pred, mine) != mine:
            return lambda: self.watched().freeze(Cause.MISMATCH, [pred])
        if self.id in attempt.holders:
            if not is_cut and (len(attempt.holders) == size or world.skips_barrier):
                return self.complete
        elif not call.is_sync:
            if not is_cut and pred in attempt.signatures:
                return self.hold
        elif not is_cut and list(attempt.signatures.values()) == [mine] * size:
            return (lambda: agreement.freeze(Cause.JOIN)) if attempt.asks_for_verdict else self.hold
        return (
            None
            if world.reaches(self.id, pred)
            else lambda: self.watched().freeze(Cause.LINK, [pred])
        )

    def hold(self):
        if not self.unwatched:
            self.agreement.hold()
        self.attempt().holders.add(self.id)

    def complete(self):
        if not self.unwatched:
            self.finish(self.agreement.complete())
            return
        self.unwatched, self.finished = None, self.entered
        self.finish(Outcome(self.entered, self.agreement.plan))

    def finish(self, outcome):
        self.is_in_call = False
        kind = outcome.failure and outcome.failure.kind
        if kind not in UNBOUND:
            self.world.check(self, outcome, kind)
        acknowledges = outcome.call == 0 or ROUND[outcome.call % 3].is_sync
        if kind is FailureKind.MEMBERSHIP or (kind is None and acknowledges):
            self.acknowledged = outcome.plan.membership
        if kind not in (None, FailureKind.MEMBERSHIP, FailureKind.MISMATCH):
            self.leave()

    def leave(self):
        self.send(messages.Leave(self.watched().finished))
        self.is_gone = True


class Attempt:
    def __init__(self):
        self.signatures, self.holders, self.asks_for_verdict = {}, set(), False


class World:
    def __init__(self, seed, *, skips_barrier=False):
        self.random = random.Random(seed)
        self.skips_barrier = skips_barrier
        size = self.random.randint(2, 4)
        min_workers = self.random.choice([None, 1, 1, 2])
        self.settings = messages.JobSettings(
            size, min_workers, bool(min_workers) and self.chance(0.3)
        )
        self.workers = {number: Worker(self, number) for number in range(1, size + 1)}
        self.attempts = defaultdict(Attempt)
        self.cuts, self.store, self.plans, self.outcomes = [], {}, {}, {}
        self.now = self.restarts_at = 0.0
        self.coordinator = None
        self.faults = self.random.randint(1, 4)

    def chance(self, probability):
        return self.random.random() < probability

    def run(self):
        """Returns the kinds of outcome that the calls had."""
        while not self.is_over():
            assert self.now < 4 * TIMEOUT, "the workers are stuck"
            if self.faults and self.plans and self.chance(0.025):
                self.faults -= 1
                self.random.choice(self.FAULTS)(self, self.random.choice([*self.workers.values()]))
            elif (moves := self.moves()) and self.chance(0.97):
                self.random.choice(moves)()
            else:
                self.pass_time(0.05 if moves else 1.0)
        return {kind for kind, _ in self.outcomes.values()}

    def is_over(self):
        """A worker that came after its run's end rightly waits for another to start."""
        lobby = self.coordinator and self.plans and self.coordinator.lobbies.get("job")
        return all(w.is_gone or (lobby and w.id in lobby.waiting) for w in self.workers.values())

    def check(self, worker, outcome, kind):
        contributors = outcome.plan.names if kind is None else None
        agreed = self.outcomes.setdefault((outcome.plan.run_id, outcome.call), (kind, contributors))
        assert (kind, contributors) == agreed, f"the workers differ on call {outcome.call}"
        if kind is None and not self.skips_barrier:
            passed = worker.attempt(outcome.plan).signatures
            signatures = {passed[each] for each in passed if not self.workers[each].is_gone}
            assert len(signatures) == 1 and STALE_SIGNATURE not in signatures

    def reaches(self, worker, peer):
        return not self.workers[peer].is_gone and {worker, peer} not in self.cuts

    # What happens by itself, in any order and after any delay.

    def moves(self):
        moves = []
        for worker in self.workers.values():
            if worker.to_coordinator:
                moves.append(lambda worker=worker: self.deliver(worker))
            elif worker.is_gone and worker.is_connected:
                moves.append(lambda worker=worker: self.break_stream(worker))
            if worker.is_gone or worker.wakes_at > self.now:
                continue
            if worker.from_coordinator:
                moves.append(worker.hear)
            elif self.coordinator and not worker.is_connected and not worker.agreement.ending:
                moves.append(lambda worker=worker: self.connect(worker))
            if move := worker.next_move():
                moves.append(move)
        return moves

    def connect(self, worker):
        worker.is_connected = True
        worker.to_coordinator.extend(worker.standing.values())
        self.perform(self.coordinator.connect(worker.hello, self.now))

    def deliver(self, worker):
        self.perform(self.coordinator.receive(worker.id, worker.to_coordinator.popleft(), self.now))

    def pass_time(self, seconds):
        self.now += seconds
        if self.coordinator:
            self.perform(self.coordinator.tick(self.now))
        elif self.now >= self.restarts_at:
            policy = Policy(DEAD_AFTER, has_predecessor=bool(self.plans))
            records = list(self.store.values())
            self.coordinator = Coordinator(policy, records, self.random.randbytes, self.now)
        for worker in self.workers.values():
            if worker.is_in_call and not worker.is_gone and self.now - worker.entered_at >= 1:
                waited = self.now - worker.entered_at
                worker.send(messages.Progress(worker.entered, stalled_seconds=waited))

    def perform(self, todo):
        for action in todo:
            match action:
                case actions.Save(record):
                    self.store[record.plan.run_id] = record
                case actions.Forget(run_id):
                    del self.store[run_id]
                case actions.Publish(plan):
                    assert (plan.run_id, plan.epoch) not in self.plans, "an epoch is reused"
                    self.plans[plan.run_id, plan.epoch] = plan
                case actions.Send(ids, message):
                    for worker in map(self.workers.get, ids):
                        worker.from_coordinator.extend([message] * worker.is_connected)

    # Faults.

    def break_stream(self, worker):
        was_connected, worker.is_connected = worker.is_connected, False
        worker.to_coordinator.clear()
        worker.from_coordinator.clear()
        if was_connected and self.coordinator:
            self.perform(self.coordinator.disconnect(worker.id, self.now, self.now))

    def crash(self, worker):
        worker.is_gone = True

    def leave_early(self, worker):
        if not worker.is_gone:
            worker.leave()

    def suspend(self, worker):
        worker.wakes_at = self.now + self.random.uniform(0, 3 * DEAD_AFTER)
        self.break_stream(worker)

    def break_link(self, worker):
        if worker.agreement.plan and not worker.is_gone and worker.neighbour(1) != worker.id:
            worker.watched().freeze(Cause.LINK, [worker.neighbour(1)])

    def cut_link(self, worker):
        if worker.agreement.plan and worker.neighbour(1) != worker.id:
            self.cuts.append({worker.id, worker.neighbour(1)})

    def add_joiner(self, _):
        number = len(self.workers) + 1
        self.workers[number] = Worker(self, number)

    def restart_coordinator(self, _):
        self.coordinator, self.restarts_at = None, self.now + self.random.uniform(0, 2 * DEAD_AFTER)
        for worker in self.workers.values():
            self.break_stream(worker)
        if self.chance(0.1):
            self.store.clear()

    FAULTS = (
        *(crash, leave_early, suspend, break_link, cut_link, break_stream),
        *(add_joiner, restart_coordinator) * 2,
    )
