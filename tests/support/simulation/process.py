"""A worker's process: the program that its user wrote, and what has been done to it."""

from collections import Counter
from dataclasses import replace

from ringfold.agreement import splitting
from ringfold.agreement.membership import ANY_MEMBERSHIP
from ringfold.agreement.states import State
from ringfold.agreement.watch import Waits
from ringfold_protos.protocol.messages import FailureKind, Parent
from tests.support.simulation.member import Call, Member

STEPS = 3
_SURVIVABLE = (FailureKind.MEMBERSHIP, FailureKind.MISMATCH)


class Ended(Exception):
    """The group is of no more use."""


class Process:
    def __init__(self, world, timeout):
        self.world, self.number = world, len(world.processes) + 1
        self.name = f"w{self.number}"
        world.processes.append(self)
        self.clock = 0.0
        """It stands still while the process's Python threads do."""
        self.waits = Waits(lambda: world.now)
        self.is_dead = self.has_unsendable_state = self.is_behind_nat = False
        self.until = Counter()
        """When each kind of pause ends: stopped, offline, backoff, gil and late."""
        self.suffered = Counter()
        """The seconds of each kind of pause, and the number of each other kind of fault."""
        self.ending = None
        self.members = [Member(self, "job", world.settings, timeout)]
        self._program = self._run(self.members[0])
        self.may_go_on = lambda: True

    def is_paused(self, *kinds):
        return any(self.until[kind] > self.world.now for kind in kinds)

    @property
    def runs_python(self):
        until, now = self.until, self.world.now
        return not self.is_dead and until["stopped"] <= now and until["gil"] <= now

    def pause(self, kind, seconds):
        self.until[kind] = max(self.until[kind], self.world.now) + seconds
        self.suffered[kind] += seconds

    def go_on(self):
        self.may_go_on = next(self._program, None)

    def exit(self):
        self.may_go_on = None
        for member in self.members:
            member.leave()

    # The program. It yields each condition that it has to wait for.

    def _run(self, group):
        world = self.world
        try:
            yield from self._start(group)
            step = 0
            while step < STEPS:
                sync = yield from self._call(group, "sync", is_sync=True)
                if sync.failure is None:
                    step = world.steps.setdefault((sync.plan.run_id, sync.call), step)
                yield from self._call(group, "a mistake" if world.chance(0.02) else "all_reduce")
                if step == world.step_of_split:
                    yield from self._use_a_subgroup(group)
                if step == world.step_of_message:
                    yield from self._pass_a_message(group)
                yield from self._call(group, "broadcast", by_rank=True)
                step += 1
        except Ended as ended:
            (self.ending,) = ended.args
        self.exit()

    def _start(self, group):
        yield lambda: group.machine.state is not State.ATTACHING
        if group.machine.state is not State.JOINING:
            yield from self._call(group, "attach")

    def _compute(self, lateness=0.0):
        if self.world.faults and self.world.chance(lateness):
            self.world.inflict(type(self.world).be_late, self)
        yield lambda: not self.is_paused("late")

    def _call(self, group, label, *, by_rank=False, is_sync=False):
        yield from self._compute()
        acknowledges = is_sync or label == "attach"
        membership = ANY_MEMBERSHIP if acknowledges else group.known.acknowledged.membership
        is_small = label in self.world.small_calls
        outcome = yield from group.make(Call(label, membership, by_rank, is_sync, is_small))
        self.world.checks.outcome(group, outcome)
        group.known.note(outcome, acknowledges=acknowledges)
        if outcome.failure and outcome.failure.kind not in _SURVIVABLE:
            raise Ended(outcome.failure)
        return outcome

    def _use_a_subgroup(self, group):
        """Of all but rank 0, which then waits for them in the parent."""
        gather = yield from self._call(group, "split", by_rank=True)
        if gather.failure:
            return
        plan, child, has_succeeded = gather.plan, None, True
        rank = plan.ranks[group.id]
        for step in splitting.STEPS:
            if step is splitting.Step.VOTE:
                vote = yield from self._call(group, "vote" if has_succeeded else "refused")
                if not (has_succeeded := has_succeeded and vote.failure is None):
                    break
            elif rank and step is splitting.Step.ENROL:
                if has_succeeded := not self.world.chance(0.03):
                    child = self._enrol(group, plan, gather.call)
                    yield lambda m=child.machine: m.is_enrolled or m.ending
                    has_succeeded = not child.machine.ending
            elif rank:
                has_succeeded = yield from _succeeds(self._start(child))
        self.world.checks.split(plan.run_id, gather.call, has_succeeded)
        if child and has_succeeded:
            yield from self._compute(lateness=0.15)
            yield from _succeeds(self._call(child, "all_reduce"))
        if child:
            child.leave()

    def _enrol(self, group, plan, call):
        shared = replace(self.world.settings, workers=len(plan.members) - 1)
        shared = replace(shared, min_workers=1 if shared.elastic else None)
        parent = Parent(plan.run_id, tuple(member.id for member in plan.members[1:]), plan.job)
        job, rank = f"job/{plan.run_id}-{call}", plan.ranks[group.id] - 1
        self.members.append(Member(self, job, shared, group.machine.timeout, rank, parent))
        return self.members[-1]

    def _pass_a_message(self, group):
        """From the last rank to the first."""
        world, plan = self.world, group.known.seen
        receiver, sender = (world.members[plan.members[rank].id] for rank in (0, -1))
        if group is sender:
            yield from self._compute(lateness=0.15)
            world.senders.add(sender)
        elif group is receiver:
            group.awaited_peers, deadline = (sender.id,), self.clock + group.machine.timeout
            yield (
                lambda: (
                    sender in world.senders
                    or sender.is_gone
                    or sender.id in group.lost
                    or self.clock >= deadline
                )
            )
            group.awaited_peers = ()


def _succeeds(steps):
    try:
        yield from steps
    except Ended:
        return False
    return True
