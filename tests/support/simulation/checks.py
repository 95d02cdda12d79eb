"""The invariants. They judge by what really happened, which the coordinator can only guess."""

from ringfold_protos.protocol.messages import STALE_SIGNATURE, FailureKind

DEAD_AFTER = 2.0
TIMEOUT = 8.0
# These say that a worker is no survivor, and nothing of the call.
_UNBOUND = {
    FailureKind.EVICTED,
    FailureKind.COORDINATOR_LOST,
    FailureKind.REFUSED,
    FailureKind.CLOSED,
}
# Ticks, and the other workers' own steps, make a late worker seem a little later.
_SLACK = 1.0


def is_at_fault(process, timeout=TIMEOUT):
    """Whether the rules would let it be evicted, cuts aside."""
    suffered = process.suffered
    unheard = suffered["stopped"] + suffered["offline"]
    # A port that never answers cannot vouch for a worker whose stream is closed.
    if process.is_behind_nat and (unheard or suffered["gil"]):
        return True
    delay = unheard + suffered["backoff"] + suffered["gil"] + suffered["late"]
    is_gone = process.is_dead or suffered["left"] or suffered["lost coordinator"]
    never_called_back = suffered["reset"] and unheard
    is_late = delay >= max(timeout - _SLACK, timeout / 2)
    return bool(is_gone or never_called_back or unheard >= DEAD_AFTER or is_late)


class Checks:
    def __init__(self, world):
        self.world = world
        self.outcomes, self.splits, self.plans, self.closed = {}, {}, {}, set()
        self.lost, self.removed, self.said_goodbye = set(), set(), set()
        self.returned_early, self.lost_from = [], {}

    def outcome(self, member, outcome):
        kind = outcome.failure and outcome.failure.kind
        if kind in _UNBOUND or outcome.plan is None:  # A run that never started had no calls.
            return
        if kind is FailureKind.STOPPED and (member.id in self.lost or self._is_run_forgotten()):
            return  # It was sent away without a verdict, as an evicted worker is.
        contributors = outcome.plan.names if kind is None else None
        key, found = (outcome.plan.run_id, outcome.call), (kind, contributors)
        if member.last_small == (outcome.plan, outcome.call):
            self.returned_early.append((member.id, outcome.plan, key, found))
        else:
            self._compare(key, found)
        if kind is None and not self.world.skips_barrier:
            passed, members = member.attempt(outcome.plan).signatures, self.world.members
            signatures = {passed[w] for w in passed.keys() - self.lost if not members[w].is_gone}
            assert len(signatures) <= 1 and STALE_SIGNATURE not in signatures

    def goodbye(self, member):
        if member.id not in self.lost | self.removed:
            self.said_goodbye.add(member.id)

    def _compare(self, key, found):
        assert self.outcomes.setdefault(key, found) == found, f"the workers differ on call {key[1]}"

    def split(self, run_id, call, has_succeeded):
        agreed = self.splits.setdefault((run_id, call), has_succeeded)
        assert has_succeeded == agreed, "the workers differ on a split"

    def publication(self, plan):
        assert (plan.run_id, plan.epoch) not in self.plans, "an epoch is reused"
        self.plans[plan.run_id, plan.epoch] = plan

    def record(self, record):
        verdict, key = record.verdict, (record.plan.run_id, record.verdict.closes)
        self.removed.update(each.id for each in record.leavers if "operator" in each.reason)
        if key in self.closed or key not in self.plans:
            return
        self.closed.add(key)
        self.lost.update(verdict.lost)
        self.lost_from[key] = verdict.lost
        plan, members = self.plans[key], self.world.members
        holders = {m.id for m in plan.members if m.joined_at <= verdict.committed}
        for lost in map(members.get, verdict.lost):
            # A joiner that the run cannot serve is turned away, as one that does not fit is.
            is_turned_away = lost.id not in holders and self._cannot_serve(holders)
            if lost.is_gone or is_turned_away or lost.id in self.removed or record.stopped_by:
                continue
            name = lost.process.name
            # Impatient newcomers can found a run of their own, which has their timeout.
            has_fault = is_at_fault(lost.process, record.timeout_seconds)
            is_guilty = has_fault or self._pays_for_a_cut(lost, plan, holders)
            assert is_guilty, f"an innocent worker is evicted: {verdict.reason}"
            others = (members[m.id] for m in plan.members if m.id != lost.id)
            # One whose stream is reset while it is frozen cannot be told from a dead one.
            seems_dead = lost.process.suffered["reset"] and f"{name} died, or" in verdict.reason
            assert seems_dead or any(map(self._is_waiting, others)), (
                f"nobody was waiting for {name}"
            )
            assert holders - set(verdict.lost), f"the state is lost, though {name} lives"

    def end(self):
        """A healthy founder finishes its program, unless its job cannot do without a worker."""
        world = self.world
        # Only a worker that the very next verdict lost, unheard, may have seen another result.
        for worker, plan, key, found in self.returned_early:
            is_lost = worker in self.lost_from.get((plan.run_id, plan.epoch), ())
            if not is_lost or worker in self.said_goodbye:
                self._compare(key, found)
        # One that leaves while the coordinator is down counts as dead, and takes its copy along.
        unheard = (m for m in world.members.values() if m.id in self.lost - self.said_goodbye)
        has_taken_a_copy = any(m.has_left and m.kept(m.finished) for m in unheard)
        has_culprit = world.cuts or has_taken_a_copy or any(map(is_at_fault, world.processes))
        # A fixed job ends at its timeout, even if no one worker was late for that long.
        if sum(each.suffered["late"] for each in world.processes) >= TIMEOUT - _SLACK:
            has_culprit = has_culprit or not world.settings.elastic
        for process in world.processes[: world.settings.workers]:
            is_cut = any(process in ends for ends in world.cuts)
            if process.ending is None or is_at_fault(process) or is_cut or world.has_lost_store:
                continue
            is_fixed, message = not world.settings.elastic, process.ending.message
            is_excused = has_culprit and (is_fixed or "below min_workers" in message)
            assert is_excused, f"the state is lost, though {process.name} is healthy: {message}"

    def _is_run_forgotten(self):
        """With the store, or because all its members were unheard for too long."""
        told = (event[1] for event in self.world.history)
        return self.world.has_lost_store or any("lost its record" in line for line in told)

    def _cannot_serve(self, holders):
        processes = [self.world.members[each].process for each in holders]
        return any(is_at_fault(each) or each.has_unsendable_state for each in processes)

    def _is_waiting(self, member):
        is_heard_waiting = member.is_in_call and member.is_seated
        return is_heard_waiting or member.waited_at >= self.world.now - 2 * _SLACK

    def _pays_for_a_cut(self, lost, plan, holders):
        world = self.world
        ids = {world.members[m.id].process: m.id for m in plan.members}
        cuts = {
            frozenset(map(ids.get, ends)): since
            for ends, since in world.cuts.items()
            if ends <= ids.keys()
        }

        def blame(worker):
            own = [ends for ends in cuts if worker in ends]
            count = sum(worker not in holders or ends <= holders for ends in own)
            # Other faults of the network make sound links fail too, and so blur the count.
            tie_breaks = (count, plan.ranks[worker]) if world.has_only_cuts else ()
            return worker not in holders, *tie_breaks

        own = {ends: since for ends, since in cuts.items() if lost.id in ends}
        if lost.id not in holders and any(ends & holders for ends in own):
            return True
        # An end that cannot report either is just a worker that nobody can reach.
        is_unheard = any(lost.process.suffered[kind] for kind in ("gil", "stopped", "offline"))
        lasting = [ends for ends, since in own.items() if world.now - since >= DEAD_AFTER]
        is_blamed = any(blame(lost.id) == max(map(blame, ends)) for ends in lasting)
        return is_blamed or (is_unheard and any(ends <= holders for ends in own))
