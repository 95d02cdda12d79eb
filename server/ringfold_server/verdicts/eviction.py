"""The rules on who is evicted, as pure functions of the evidence. `decision` applies them.

1. A member is evicted only for its own fault: it is dead, or it has been unreachable or late for
   the whole stated time while others wait for it.
2. Broken connections alone are not death.
3. Members that hold the state outrank joiners.
4. A lasting cut costs a joiner first, then the end with more cuts, then the higher rank.
5. A replica goes whole.
"""

import enum
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ringfold_protos.protocol.messages import Report
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.protocol.timing import Timing
from ringfold_protos.text import listed, printable
from ringfold_server.verdicts.freeze import Freeze, Link
from ringfold_server.verdicts.presence import Contact, Presence
from ringfold_server.verdicts.retries import Retries

CALLBACK_SECONDS = 1.0
"""A live worker whose stream was reset is back well within this."""
_FEWEST_EXCUSES = 2
_REPORT_SECONDS = 2.0
_FAILURES_OF_A_CUT = 3


class Fault(enum.Enum):
    LEFT = enum.auto()
    DEAD = enum.auto()
    UNREACHABLE = enum.auto()
    LATE = enum.auto()
    MISFIT = enum.auto()
    """A joiner that the run cannot take."""
    SIBLING = enum.auto()
    """Another worker of its replica is lost."""
    STOPPED = enum.auto()
    """It had not reported when an operator's stop could wait no longer."""


@dataclass(frozen=True)
class Loss:
    fault: Fault
    reason: str
    """Completes a sentence that starts with the member's name."""

    @property
    def is_gone(self) -> bool:
        """Any other member is evicted only when somebody is waiting for it."""
        return self.fault in (Fault.LEFT, Fault.DEAD)


def holds_state(member: Member, committed: int) -> bool:
    return member.joined_at <= committed


def with_siblings(losses: Mapping[int, Loss], plan: Plan) -> dict[int, Loss]:
    """They may be stuck in their own backend, so nobody waits for their reports."""
    broken = {m.replica: m for m in plan.members if m.replica and m.id in losses}
    siblings = {
        member.id: Loss(Fault.SIBLING, f"is of one replica with {lost.name}, which was lost")
        for member in plan.members
        if member.id not in losses and (lost := broken.get(member.replica))
    }
    return {**losses, **siblings}


# Members that the coordinator cannot hear.


def absence_of(worker: int, presence: Presence, *, link_broke: bool, now: float) -> Loss | None:
    contact, dead_after = presence[worker], presence.timing.dead_after
    has_accepted = worker in presence.accepting
    if _port_has_closed(contact, has_accepted):
        return Loss(Fault.DEAD, "died")
    if link_broke and _never_called_back(contact, now):
        return Loss(Fault.DEAD, "died, or was cut off")
    # The port of a member behind NAT never answers, so only its stream can speak for it.
    if (has_accepted or not contact.is_connected) and _is_silent(contact, dead_after):
        return Loss(Fault.UNREACHABLE, f"was silent for {dead_after:g} s (frozen or cut off)")
    return None


def _port_has_closed(contact: Contact, has_accepted: bool) -> bool:
    probes = contact.probes
    return has_accepted and not contact.is_connected and probes.refused_at > probes.answered_at


def _never_called_back(contact: Contact, now: float) -> bool:
    if contact.closed_at is None or not contact.closed_cleanly:
        return False
    probes = contact.probes
    is_unanswered = probes.answered_at < contact.closed_at <= probes.failed_at
    return is_unanswered and now - contact.closed_at >= CALLBACK_SECONDS


def _is_silent(contact: Contact, dead_after: float) -> bool:
    """Only a probe that was asked for after the whole time can show that an outage has lasted."""
    since = contact.probes.silent_since
    return since is not None and contact.probes.failed_at - since >= dead_after


# Members that keep the others waiting.


def missing_report_of(
    worker: int, presence: Presence, freeze: Freeze, waited: float, timeout: float, now: float
) -> Loss | None:
    """`waited` is how long another member has been in a call since the epoch froze."""
    contact, timing = presence[worker], presence.timing
    probes = contact.probes
    if probes.running_since is not None:
        if probes.answered_at - probes.running_since >= timing.backoff:
            return Loss(Fault.UNREACHABLE, "could not reach the coordinator")
    elif not presence.is_quiet(worker, now) or probes.busy_at > probes.failed_at:
        # The network is not to blame. After a timeout, the wait began before the freeze did.
        is_overdue = freeze.timed_out_call is not None and now - contact.heard_at >= timeout
        if waited >= timeout or (is_overdue and waited >= _REPORT_SECONDS):
            return late(timeout)
    # Evidence that keeps changing, or never comes, must not hold the others for ever.
    return late(timeout) if waited >= timeout + timing.dead_after + timing.backoff else None


def late(timeout: float) -> Loss:
    return Loss(Fault.LATE, f"did not make the call within {timeout:g} s")


def was_kept_waiting(report: Report, timeout: float) -> bool:
    """Whether some of the time for which it is late went on waiting for another worker."""
    return report.away_seconds < timeout


def most_excuses(timeout: float, timing: Timing) -> int:
    """The timeouts that a member which was kept waiting may outlast.

    They cover the eviction of a silent worker that it waits for. There is a limit because workers
    that wait for each other in different groups would otherwise wait for ever.
    """
    return _FEWEST_EXCUSES + int((timing.dead_after + timing.backoff) / timeout)


# Links between members that are both alive.


def lasting_cuts(
    failed: Collection[Link], retries: Retries, freeze: Freeze, timing: Timing
) -> set[Link]:
    """Those of the links that have just `failed` which have been down for all of `dead_after`."""

    def has_lasted(link: Link) -> bool:
        # A dial that began during an outage can fail after its end, so only its start counts.
        seen_down_at = freeze.since if link in freeze.failed_probes else retries.retried_at
        return seen_down_at - retries.links[link].unbroken_since >= timing.dead_after

    return set(filter(has_lasted, often_failed(retries).intersection(failed)))


def often_failed(retries: Retries) -> set[Link]:
    return {link for link, each in retries.links.items() if each.count >= _FAILURES_OF_A_CUT}


def losses_for_cuts(
    lasting: Collection[Link],
    suspect: Collection[Link],
    never_crossed: Collection[Link],
    plan: Plan,
    committed: int,
) -> dict[int, Loss]:
    """`suspect` are all the links that have failed, or that a probe could not cross."""
    joiners = {member.id for member in plan.members if not holds_state(member, committed)}
    culprits = {_culprit(lasting, suspect, plan, joiners)}
    if culprits <= joiners:  # The others that are cut from holders would each cost another wait.
        culprits.update(*(link & joiners for link in {*lasting, *never_crossed} if link - joiners))

    def loss(worker: int) -> Loss:
        peers = {peer for link in suspect if worker in link for peer in link} - {worker}
        own, *ends = (plan.member(each) for each in (worker, *sorted(peers)))
        to = listed(f"{member.name} at {member.address}" for member in ends)
        advice = (
            f"{printable(own.name)} is at {own.address}: check firewalls and RINGFOLD_ADVERTISE"
        )
        return Loss(Fault.UNREACHABLE, f"kept losing its link to {to} ({advice})")

    return {worker: loss(worker) for worker in sorted(culprits, key=plan.ranks.__getitem__)}


def _culprit(
    lasting: Collection[Link], suspect: Collection[Link], plan: Plan, joiners: set[int]
) -> int:
    # A link to a joiner counts only against that joiner.
    blamed = (link & joiners if link & joiners else link for link in suspect)
    cuts = Counter(worker for workers in blamed for worker in workers)
    ends = {worker for link in lasting for worker in link}
    return max(ends, key=lambda worker: (worker in joiners, cuts[worker], plan.ranks[worker]))
