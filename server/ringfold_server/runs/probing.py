"""Asks workers to probe the data ports of a run's members. `presence` keeps what they find."""

import heapq
from collections.abc import Iterable, Sequence

from ringfold_protos.protocol.messages import Hello, Probe, Target
from ringfold_protos.protocol.plan import Plan
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts import eviction
from ringfold_server.verdicts.presence import NEVER, Presence
from ringfold_server.verdicts.records import RunRecord

_PROBERS = 3


def probe(
    plan: Plan, presence: Presence, probers: Iterable[int], workers: Iterable[int], step: Step
) -> None:
    step.send(probers, Probe(step.now, _targets(plan, workers), presence.timing.probe))


def probe_suspects(
    plan: Plan, presence: Presence, probers: Iterable[int], suspects: Sequence[int], step: Step
) -> None:
    for worker in suspects:
        presence[worker].probes.asked_at = step.now
    if suspects:
        probe(plan, presence, probers, suspects, step)


def probe_unproved_ports(plan: Plan, presence: Presence, step: Step) -> None:
    """Once a member's port has answered, its refusal will show at once that the member died."""
    members = plan.members
    for neighbour, member in zip((members[-1], *members), members, strict=False):
        if member is not neighbour and member.id not in presence.accepting:
            probe(plan, presence, [neighbour.id], [member.id], step)


def time_round_trip(plan: Plan, presence: Presence, joiner: Hello, step: Step) -> None:
    if presence.connected and joiner.host not in plan.hosts:
        accepting = filter(presence.accepting.__contains__, presence.connected)
        target = next(accepting, next(iter(presence.connected)))
        # Dated so, a failure of this probe is no evidence against the member.
        step.send([joiner.id], Probe(NEVER, _targets(plan, [target]), presence.timing.probe))


def best_probers(record: RunRecord, presence: Presence, now: float) -> list[int]:
    """A few of the members that can answer. The newest joiners serve only if no other can."""
    committed, plan = record.verdict.committed, record.plan

    def unfitness(worker: int) -> tuple[bool, bool]:
        is_new = not eviction.holds_state(plan.member(worker), committed)
        return presence.is_quiet(worker, now), is_new

    best = heapq.nsmallest(_PROBERS, presence.connected, lambda w: (unfitness(w), plan.ranks[w]))
    return [worker for worker in best if unfitness(worker) == unfitness(best[0])]


def _targets(plan: Plan, workers: Iterable[int]) -> tuple[Target, ...]:
    return tuple(Target(worker, plan.member(worker).address) for worker in workers)
