"""The clock, the network and the coordinator's process, and the faults that befall them."""

import math
import random
from collections import defaultdict

from ringfold_protos.protocol import messages
from ringfold_protos.protocol.messages import Answer
from ringfold_protos.protocol.timing import TICK_SECONDS
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.runs import steps
from tests.support.simulation.checks import DEAD_AFTER, TIMEOUT, Checks
from tests.support.simulation.member import Attempt
from tests.support.simulation.process import STEPS, Process

_LONGEST_LIFE = 20 * TIMEOUT


class World:
    def __init__(self, seed, *, skips_barrier=False, has_operator=False):
        self.random = dice = random.Random(seed)
        self.skips_barrier = skips_barrier
        self.kinds_of_fault = self.FAULTS + self.COMMANDS * 6 * has_operator
        size, min_workers = dice.randint(2, 4), dice.choice([None, 1, 1, 1, 2])
        self.settings = messages.JobSettings(
            size, min_workers, bool(min_workers) and self.chance(0.3)
        )
        self.step_of_split, self.step_of_message = (dice.randrange(2 * STEPS) for _ in range(2))
        self.small_calls = dice.sample(["all_reduce", "broadcast", "a mistake"], dice.randint(0, 3))
        self.has_proxy = self.chance(0.1)
        """It answers the coordinator's pings in a silent worker's place."""
        self.now = self.ticked_at = self.restarts_at = 0.0
        self.processes, self.members, self.cuts, self.store = [], {}, {}, {}
        self.attempts, self.steps, self.senders = defaultdict(Attempt), {}, set()
        self.coordinator, self.checks = None, Checks(self)
        self.has_lost_store, self.has_only_cuts = False, True
        self.faults = dice.randint(1, 4)
        self.history, self.at_next_tick = [], []
        for _ in range(size):
            Process(self, TIMEOUT)
        if self.chance(0.2):
            self.processes[0].is_behind_nat, self.has_only_cuts = True, False

    def chance(self, probability):
        return self.random.random() < probability

    def run(self):
        """Returns the kinds of outcome that the calls had."""
        while any(p.may_go_on and not p.is_dead for p in self.processes):
            assert self.now < _LONGEST_LIFE, "a call never ends"
            moves = self.moves()
            if self.faults and self.checks.plans and self.chance(0.012 if moves else 0.04):
                self.inflict(
                    self.random.choice(self.kinds_of_fault), self.random.choice(self.processes)
                )
            elif not moves:
                self.pass_time(self.ticked_at + TICK_SECONDS)
            elif self.chance(0.02):
                self.pass_time(self.now + 0.01)
            else:
                self.random.choice(moves)()
        self.checks.end()
        return {kind for kind, _ in self.checks.outcomes.values()}

    # The network.

    def carries(self, one, other):
        """Whether their kernels hear each other."""
        if one is other:
            return True
        is_offline = max(one.until["offline"], other.until["offline"]) > self.now
        return not is_offline and not (self.cuts and frozenset((one, other)) in self.cuts)

    def probe(self, prober, target):
        process = target.process
        if not self.carries(prober.process, process):
            return Answer.NONE
        if target.is_gone or process.is_behind_nat:
            return Answer.REFUSED
        if process.is_paused("stopped"):
            return Answer.NONE
        return Answer.BUSY if process.is_paused("gil") else Answer.RUNNING

    # What happens by itself, in any order.

    def moves(self):
        moves = []
        for process in self.processes:
            runs = process.runs_python
            if runs and process.may_go_on and process.may_go_on():
                moves.append(process.go_on)
            if process.until["unheard"] > self.now:
                continue
            for member in filter(self.has_coordinator, process.members):
                if not member.is_seated:
                    if runs and not member.has_left and not process.is_paused("redial"):
                        moves.append(lambda member=member: self.connect(member))
                elif runs and member.outbox:
                    moves.append(lambda member=member: self.deliver(member))
                elif process.is_dead or (runs and member.has_left):
                    moves.append(lambda member=member: self.close_stream(member))
                if runs and member.inbox and not member.has_left:
                    moves.append(member.hear)
        return moves

    def has_coordinator(self, member):
        return self.coordinator is not None

    def connect(self, member):
        member.outbox.reopen()
        member.is_seated = True
        self.tell(member, events.Opened(member.outbox.take()))

    def deliver(self, member):
        message = member.outbox.take()
        if isinstance(message, messages.Leave):
            self.take_leave(member, message)
        else:
            self.tell(member, events.Received(member.id, message))

    def take_leave(self, member, leave):
        self.checks.goodbye(member)
        self.tell(member, events.Received(member.id, leave))

    def close_stream(self, member):
        was_seated, member.is_seated, member.is_connected = member.is_seated, False, False
        member.inbox.clear()
        if was_seated:
            self.tell(member, events.Closed(member.id))

    def pass_time(self, until):
        self.now = until
        if self.now < self.ticked_at + TICK_SECONDS:
            return
        self.ticked_at += TICK_SECONDS
        while self.at_next_tick:
            self.at_next_tick.pop()()
        self.tick_coordinator()
        for process in self.processes:
            misses_pings = process.is_paused("stopped", "unheard") and not self.has_proxy
            if misses_pings and self.now >= process.until["pings"]:
                for member in process.members:
                    self.close_stream(member)
            if process.runs_python:
                process.clock += TICK_SECONDS
                for member in process.members:
                    if not member.has_left:
                        member.tick(process.clock)

    # The coordinator.

    def tick_coordinator(self):
        if self.coordinator:
            self.tell(None, events.Tick())
        elif self.now >= self.restarts_at:
            policy = Policy(DEAD_AFTER, may_lack_runs=bool(self.checks.plans))
            records = list(self.store.values())
            self.coordinator = Coordinator(policy, records, self.random.randbytes, self.now)

    def tell(self, member, event):
        """Returns the step, if there is a coordinator to take one."""
        if self.coordinator is None:
            return None
        step = self.coordinator.step(event, self.now)
        self.note_writes(step.writes)
        for message in step.messages:
            self.say(message)
        return step

    def note_writes(self, writes):
        for write in writes:
            match write:
                case steps.Save(record):
                    self.checks.record(record)
                    self.store[record.plan.run_id] = record
                case steps.Forget(run_id):
                    del self.store[run_id]

    def say(self, message):
        match message:
            case steps.Publish(plan):
                self.checks.publication(plan)
                if plan.members[-1].joined_at >= 0 and self.chance(0.03):
                    self.suspend_founders()
            case steps.Log(text):
                self.history.append((self.now, text))
            case steps.Send(ids, body):
                for member in map(self.members.get, ids):
                    member.inbox.extend([body] * member.is_seated)

    # Faults.

    def inflict(self, fault, process):
        self.faults = max(self.faults - 1, 0)
        fault(self, process)
        self.history.append((self.now, fault.__name__, process.name, dict(process.suffered)))

    def duration(self, limit):
        """As often just under the limit as anywhere below it, and sometimes beyond it."""
        return limit * self.random.uniform(*self.random.choice([(0, 1), (0.7, 1), (1, 2.5)]))

    def crash(self, process):
        process.is_dead = True

    def lose_power(self, process):
        process.is_dead = True
        self.go_offline(process, math.inf)

    def leave_early(self, process):
        if process.runs_python:
            process.suffered["left"] += 1
            process.exit()

    def be_late(self, process):
        process.pause("late", self.duration(TIMEOUT))

    def hold_gil(self, process):
        process.pause("gil", self.duration(TIMEOUT))

    def suspend(self, process, seconds=None):
        self.miss_pings(process)
        process.pause("stopped", seconds or self.duration(DEAD_AFTER))
        self.has_only_cuts = False

    def suspend_founders(self):
        for process in self.processes[: self.settings.workers]:
            self.suspend(process, 2 * DEAD_AFTER)

    def freeze_the_epoch_and_crash(self, process):
        """The others are computing, so afterwards nobody waits for the one that is suspended."""
        others = [each for each in self.processes if each is not process]
        for other in others:
            self.be_late(other)
        self.suspend(others[0], 2.5 * DEAD_AFTER)
        self.reset_links(process)
        self.at_next_tick.append(lambda: self.crash(process))

    def go_offline(self, process, seconds=None):
        """The stream stays silent for longer than the outage, since TCP backs off."""
        self.miss_pings(process)
        seconds = seconds or self.duration(DEAD_AFTER)
        process.pause("offline", seconds)
        process.suffered["backoff"] += (backoff := self.random.uniform(0, min(seconds, DEAD_AFTER)))
        process.until["unheard"] = max(process.until["unheard"], process.until["offline"] + backoff)
        self.has_only_cuts = False

    def lose_coordinator(self, process):
        self.miss_pings(process)
        process.until["unheard"] = math.inf
        process.suffered["lost coordinator"] += 1

    def miss_pings(self, process):
        if not process.is_paused("stopped", "unheard"):
            timing = Policy(DEAD_AFTER).timing
            next_ping = self.random.uniform(0, timing.ping_interval)
            process.until["pings"] = self.now + next_ping + timing.ping_timeout

    def reset_links(self, process):
        for member in process.members:
            if member.machine.plan:
                member.broken_epoch = member.neighbour(1).broken_epoch = member.machine.plan.epoch
        self.has_only_cuts = False

    def reset_connections(self, process):
        process.suffered["reset"] += 1
        process.until["redial"] = self.now + 0.1
        self.reset_links(process)
        for member in process.members:
            self.close_stream(member)

    def flush_nat(self, _):
        self.reset_connections(self.processes[0])

    def reset_under_gil(self, process):
        self.hold_gil(process)
        self.reset_connections(process)

    def cut(self, process, *others):
        self.has_only_cuts &= all(since == self.now for since in self.cuts.values())
        for other in others or [self.random.choice(self.processes)]:
            if other is not process:
                self.cuts.setdefault(frozenset((process, other)), self.now)

    def isolate(self, process):
        self.cut(process, *self.processes)

    def add_joiner(self, _):
        return Process(self, self.random.choice([TIMEOUT, 1.0]))

    def add_unreachable_joiners(self, _):
        """They share a host, which reaches only the coordinator."""
        veterans = list(self.processes)
        for _ in range(self.random.randint(1, 3)):
            self.cut(self.add_joiner(None), *veterans)

    def spoil_state(self, process):
        for each in self.processes:
            each.has_unsendable_state = True
        self.add_joiner(process)

    def restart_coordinator(self, _):
        self.coordinator, self.restarts_at = None, self.now + self.random.uniform(0, DEAD_AFTER)
        for member in self.members.values():
            self.close_stream(member)
        if self.chance(0.1):
            self.has_lost_store = True
            self.store.clear()

    def restart_under_gil(self, process):
        self.hold_gil(process)
        self.restart_coordinator(process)

    def evict(self, process):
        if self.command(events.EvictWorker("job", "an operator", process.name)):
            process.suffered["left"] += 1

    def stop(self, _):
        if self.command(events.StopJob("job", "an operator")):
            for process in self.processes:
                process.suffered["left"] += 1

    def command(self, command):
        """Returns whether it was carried out."""
        step = self.tell(None, command)
        return step is not None and isinstance(step.receipt, str)

    COMMANDS = (evict, stop)
    FAULTS = (
        *(crash, lose_power, leave_early, be_late, hold_gil, suspend, go_offline, go_offline),
        *(lose_coordinator, reset_links, reset_connections, reset_under_gil, cut, isolate),
        *(add_joiner, add_joiner, add_joiner, add_unreachable_joiners, spoil_state),
        *(restart_coordinator, restart_under_gil, flush_nat, freeze_the_epoch_and_crash),
    )
