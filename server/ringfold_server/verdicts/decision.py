"""`decide`: what the coordinator does next about a run, and why. It changes nothing.

Until a member reports a fault, it only has quiet members probed, and freezes the epoch if one is
lost while another waits for it. Once frozen, it waits until every member has reported or is lost,
and concludes. `eviction` has the rules on who is lost, and `judgement` those on the calls.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ringfold_protos.protocol.messages import Cause, Failure, FailureKind, Report
from ringfold_protos.protocol.plan import Member
from ringfold_protos.text import listed, printable
from ringfold_server.verdicts import eviction, joiners, judgement
from ringfold_server.verdicts.eviction import Fault, Loss
from ringfold_server.verdicts.freeze import Freeze, Link
from ringfold_server.verdicts.presence import Presence
from ringfold_server.verdicts.records import Departure, RunRecord, stop_failure
from ringfold_server.verdicts.retries import Retries

PROBE_EVERY_SECONDS = 0.5
# What the members' own threads and the network may add to the time of a probe or of a dial.
_SLACK_SECONDS = 0.5
_STOP_SECONDS = 1.0


@dataclass(frozen=True)
class RunState:
    record: RunRecord
    leavers: Mapping[int, Departure]
    applicants: Sequence[joiners.Applicant]
    """The joiners that have reached their `sync`, in order of arrival."""
    retries: Retries


@dataclass(frozen=True)
class Wait:
    reason: str


@dataclass(frozen=True)
class ProbeMembers:
    """A few members probe these quiet ones."""

    reason: str
    suspects: tuple[int, ...]


@dataclass(frozen=True)
class ProbeLinks:
    """Every member probes these ends of failing links."""

    reason: str
    ends: tuple[int, ...]


@dataclass(frozen=True)
class FreezeEpoch:
    reason: str


@dataclass(frozen=True)
class RefuseJoiners:
    """They go without a verdict. Each is told its own reason."""

    reason: str
    refusals: Mapping[int, str]


@dataclass(frozen=True)
class Conclude:
    """Calls up to `committed` return, and the next raises `failure`. No `members` ends the run."""

    reason: str
    committed: int
    members: Sequence[Member]
    losses: Mapping[int, Loss] = field(default_factory=dict)
    failure: Failure | None = None
    retries: Retries = field(default_factory=Retries)


Decision = Wait | ProbeMembers | ProbeLinks | FreezeEpoch | RefuseJoiners | Conclude


def decide(run: RunState, freeze: Freeze | None, presence: Presence, now: float) -> Decision:
    if run.record.stopped_by:
        return _stop(run, freeze, presence, now)
    if not presence.connected:
        return Wait("no member can be heard")
    if freeze is None:
        decision, suspects = _before_freeze(presence, now)
    else:
        decision, suspects = _Recovery(run, freeze, presence, now).decide(), [*presence.quiet(now)]
    if isinstance(decision, Wait) and (due := due_for_probe(suspects, presence, now)):
        return ProbeMembers(decision.reason, due)
    return decision


def due_for_probe(suspects: Sequence[int], presence: Presence, now: float) -> tuple[int, ...]:
    def is_due(worker: int) -> bool:
        contact = presence[worker]
        asked_at = contact.probes.asked_at
        has_closed_since = contact.closed_at is not None and asked_at < contact.closed_at
        return has_closed_since or now - asked_at >= PROBE_EVERY_SECONDS

    return tuple(filter(is_due, suspects))


def _stop(run: RunState, freeze: Freeze | None, presence: Presence, now: float) -> Decision:
    """Even a stop gives each call one outcome, on all the members that report in time."""
    record = run.record
    if freeze is None:
        return FreezeEpoch(f"{record.stopped_by} is stopping the run")
    members = [member for member in record.plan.members if member.id in presence]
    heard = (member for member in members if member.id in freeze.reports)
    reports = {m: judgement.with_kept(freeze.reports[m.id], record.kept) for m in heard}
    if len(reports) < len(members) and now - freeze.since < _STOP_SECONDS:
        return Wait(f"{record.stopped_by} is stopping the run")
    unheard = Loss(Fault.STOPPED, f"did not answer when {record.stopped_by} stopped the run")
    losses = {member.id: unheard for member in members if member not in reports}
    losses |= {worker: Loss(Fault.LEFT, leaver.reason) for worker, leaver in run.leavers.items()}
    committed = judgement.judge_calls(reports)[0] if reports else record.verdict.committed
    return Conclude("", committed, [], losses, stop_failure(record.stopped_by))


def _before_freeze(presence: Presence, now: float) -> tuple[Decision, list[int]]:
    """Also returns the members that are worth probing."""
    if presence.stalled_calls():
        awaited = set(presence.quiet(now))
    else:
        peers = presence.awaited_by_messages()
        awaited = {w for w in peers if w in presence and presence.is_quiet(w, now)}
    absences = {
        worker: eviction.absence_of(worker, presence, link_broke=False, now=now)
        for worker in (*awaited, *presence.absent)
    }
    if any(absences[worker] for worker in awaited):
        return FreezeEpoch("a member is waiting for one that is lost"), []
    suspects = [worker for worker, loss in absences.items() if not (loss and loss.is_gone)]
    return Wait("no member is waiting for one that is lost"), suspects


class _Recovery:
    """One look at a frozen epoch."""

    def __init__(self, run: RunState, freeze: Freeze, presence: Presence, now: float) -> None:
        self._run, self._freeze, self._presence, self._now = run, freeze, presence, now
        self._plan, self._settings = run.record.plan, run.record.settings
        self._timeout = run.record.timeout_seconds
        self._reports = {
            worker: judgement.with_kept(report, run.record.kept)
            for worker, report in freeze.reports.items()
            if worker in presence
        }
        self._latest_call = max((each.entered for each in self._reports.values()), default=-1)
        self._retries = run.retries.of_call(self._latest_call, now)
        # Each new epoch restarts the workers' own clocks, so links that keep breaking stop those.
        is_overdue = self._retries.links and now - self._retries.since >= self._timeout
        self._timed_out_call = self._latest_call if is_overdue else freeze.timed_out_call

    def decide(self) -> Decision:
        losses = self._whole_replicas(self._losses())
        survivors = [member for member in self._plan.members if member.id not in losses]
        if awaited := [member for member in survivors if member.id not in self._reports]:
            return Wait(f"the verdict waits for {listed(map(self._awaited, awaited))}")
        if not survivors:
            if any(loss.fault is Fault.SIBLING for loss in losses.values()):
                return Conclude(
                    self._explain(losses), self._run.record.verdict.committed, [], losses
                )
            return Wait("no member is waiting for a verdict")
        committed, failure = judgement.judge_calls({m: self._reports[m.id] for m in survivors})
        if not any(eviction.holds_state(member, committed) for member in survivors):
            return self._without_holders(survivors, losses, committed)
        if losses or failure or self._joining_sync(survivors, committed):
            return self._conclude(committed, losses, failure)
        return self._with_every_member(committed)

    # Who is lost.

    def _losses(self) -> dict[int, Loss]:
        presence, now = self._presence, self._now
        waits = (at for w, at in self._freeze.waiting_since.items() if w in presence.connected)
        waiting_since = min(waits, default=None)
        waited = 0.0 if waiting_since is None else now - waiting_since
        faults = {m.id: loss for m in self._plan.members if (loss := self._loss_of(m.id, waited))}
        if self._is_anyone_waiting(faults):
            return faults
        return {worker: loss for worker, loss in faults.items() if loss.is_gone}

    def _whole_replicas(self, losses: dict[int, Loss]) -> dict[int, Loss]:
        """A fixed run ends at any loss, and tells that to all who are left."""
        return eviction.with_siblings(losses, self._plan) if self._settings.elastic else losses

    def _is_anyone_waiting(self, faults: Mapping[int, Loss]) -> bool:
        return any(
            worker in self._freeze.waiting_since or any(peer in faults for peer in contact.awaits)
            for worker, contact in self._presence.connected.items()
            if worker not in faults
        )

    def _loss_of(self, worker: int, waited: float) -> Loss | None:
        presence, freeze, now, timeout = self._presence, self._freeze, self._now, self._timeout
        if leaver := self._run.leavers.get(worker):
            return Loss(Fault.LEFT, leaver.reason)
        link_broke = worker in freeze.unreachable
        if absence := eviction.absence_of(worker, presence, link_broke=link_broke, now=now):
            drains = (each.reason for each in self._run.record.drained if each.id == worker)
            return replace(absence, reason=" and ".join([*drains, absence.reason]))
        if (report := self._reports.get(worker)) is None:
            return eviction.missing_report_of(worker, presence, freeze, waited, timeout, now)
        if not self._is_behind(report):
            return None
        if not eviction.was_kept_waiting(report, timeout):
            return eviction.late(timeout)
        # A fixed run ends at its timeout whoever is to blame, so there an excuse changes nothing.
        most_excuses = eviction.most_excuses(timeout, presence.timing)
        if self._settings.elastic and self._retries.excuses < most_excuses:
            return None
        return Loss(Fault.LATE, f"{eviction.late(timeout).reason}, while it waited for another")

    def _is_behind(self, report: Report) -> bool:
        return self._timed_out_call is not None and report.entered < self._timed_out_call

    def _awaited(self, member: Member) -> str:
        probes = self._presence[member.id].probes
        if not self._presence.is_quiet(member.id, self._now):
            return member.name
        if probes.running_since is not None:
            return f"{member.name} (alive, but yet to call back)"
        if probes.busy_at > probes.failed_at:
            return f"{member.name} (holding the GIL)"
        return f"{member.name} (silent)"

    def _without_holders(
        self, survivors: list[Member], losses: dict[int, Loss], committed: int
    ) -> Decision:
        """No holder is evicted for the sake of joiners, which could do nothing without it."""
        holders = (m for m in self._plan.members if eviction.holds_state(m, committed))
        if all(member.id in self._run.leavers for member in holders):
            ending = Failure(FailureKind.REFUSED, "the run ended before its state could be sent")
            return Conclude(self._explain(losses), committed, [], losses, ending)
        reason = f"the run's state is out of reach: {self._explain(losses)}"
        return RefuseJoiners(reason, {member.id: reason for member in survivors})

    # Every member has reported, and none is at fault so far.

    def _with_every_member(self, committed: int) -> Decision:
        newcomers = [m.id for m in self._plan.members if not eviction.holds_state(m, committed)]
        for worker, report in self._reports.items():
            if report.cause is Cause.UNSENDABLE and report.entered > committed:
                problem = printable(f"{self._plan.member(worker).name} raised {report.problem}")
                if newcomers:
                    loss = Loss(Fault.MISFIT, f"could not be sent the state: {problem}")
                    return self._conclude(committed, dict.fromkeys(newcomers, loss))
                failure = Failure(FailureKind.MISMATCH, f"the state cannot be sent: {problem}")
                return self._conclude(committed, {}, failure)
        if self._timed_out_call is not None and self._timed_out_call > committed:
            return self._after_timeout(committed, newcomers)
        return self._after_broken_links(committed)

    def _after_timeout(self, committed: int, newcomers: list[int]) -> Decision:
        retries, timeout = replace(self._retries, since=self._now), self._timeout
        if any(map(self._is_behind, self._reports.values())):
            return self._retry(committed, replace(retries, excuses=retries.excuses + 1))
        if self._freeze.timed_out_call is None or eviction.often_failed(retries):
            return self._after_broken_links(committed)
        # The state passes from joiner to joiner, so one that stalled once has held up the others.
        if len(newcomers) == 1 or (newcomers and retries.timeouts):
            loss = Loss(Fault.LATE, f"did not receive the state within {timeout:g} s")
            return self._conclude(committed, dict.fromkeys(newcomers, loss))
        if retries.timeouts == 0:
            return self._retry(committed, replace(retries, timeouts=1))
        message = (
            f"{listed(self._plan.names)} all made the call, but twice it did not finish within "
            f"{timeout:g} s, so the run has ended. Raise the timeout"
        )
        return Conclude("", committed, [], failure=Failure(FailureKind.TIMEOUT, message))

    def _after_broken_links(self, committed: int) -> Decision:
        freeze, timing, earlier = self._freeze, self._presence.timing, self._retries
        failed = {
            Link((worker, peer))
            for worker, report in self._reports.items()
            for peer in report.unreachable
            if peer in self._reports and peer != worker
        }
        is_overdue = self._timed_out_call is not None and self._timeout >= timing.dead_after
        if earlier.links and (failed or is_overdue):
            # The first report freezes everyone, which hides other cuts until they are tried. This
            # also paces the attempts on a link that fails at once.
            ends = sorted({w for link in (*failed, *earlier.links) for w in link})
            reason = f"links of {listed(self._plan.member(w).name for w in ends)} keep failing"
            if freeze.probed_links_at is None:
                return ProbeLinks(reason, tuple(ends))
            if self._now - freeze.probed_links_at < timing.probe + _SLACK_SECONDS:
                return Wait(reason)
        failed |= freeze.failed_probes.intersection(earlier.links)
        is_unbroken = freeze.since - earlier.retried_at <= timing.cut + 4 * _SLACK_SECONDS
        retries = earlier.with_failures(failed, self._now, is_unbroken=is_unbroken)
        if freeze.probed_links_at is not None:
            retries = retries.with_probes(freeze.failed_probes)
        cuts = eviction.lasting_cuts(failed, retries, freeze, timing)
        if is_overdue and not cuts:  # Links that fail only now and then can stop a long call too.
            cuts = eviction.often_failed(retries)
        if not cuts:
            return self._retry(committed, retries)
        suspect = {*retries.links, *freeze.failed_probes}
        never_crossed = retries.never_crossed or ()
        losses = eviction.losses_for_cuts(cuts, suspect, never_crossed, self._plan, committed)
        if not self._is_anyone_waiting(losses):
            return self._retry(committed, retries)  # Its peer may yet turn out to be late.
        return self._conclude(committed, losses)

    def _retry(self, committed: int, retries: Retries) -> Conclude:
        retries = replace(retries, retried_at=self._now)
        return Conclude("", committed, self._plan.members, retries=retries)

    # Verdicts.

    def _conclude(
        self, committed: int, losses: dict[int, Loss], failure: Failure | None = None
    ) -> Decision:
        losses = self._whole_replicas(losses)
        reason = self._explain(losses)
        if losses and not self._settings.elastic:
            return self._end_fixed_run(committed, losses, reason)
        survivors = [member for member in self._plan.members if member.id not in losses]
        if failure or not (syncs := self._joining_sync(survivors, committed)):
            return Conclude(reason, committed, survivors, losses, failure)

        admitted, refusals = joiners.place(self._run.applicants, self._settings, survivors, syncs)
        if refusals:
            return RefuseJoiners("some joiners do not fit the run", refusals)
        size = (len(survivors) + len(admitted)) // self._plan.replica_size
        if size >= (self._settings.min_workers or 0):
            arrivals = f"{listed(member.name for member in admitted)} joined" if admitted else ""
            reason = "; ".join(filter(None, [reason, arrivals]))
            return Conclude(reason, committed, survivors + admitted, losses)
        short = f"below min_workers={self._settings.min_workers}"
        if self._now - self._freeze.since < self._timeout:
            return Wait(f"the run is {short}, and waits for more workers")
        message = (
            f"{listed(member.name for member in survivors)} stayed {short} for "
            f"{self._timeout:g} s, so the run has ended. Start more workers, or raise the timeout"
        )
        return Conclude(reason, committed, [], losses, Failure(FailureKind.TIMEOUT, message))

    def _end_fixed_run(self, committed: int, losses: dict[int, Loss], reason: str) -> Conclude:
        late = {worker for worker, loss in losses.items() if loss.fault is Fault.LATE}
        kind = FailureKind.TIMEOUT if late == losses.keys() else FailureKind.WORKER_LOST
        advice = "Restart the job, or set min_workers to let it go on without a worker"
        ending = Failure(kind, f"{reason}, so the run has ended. {advice}")
        # The late ones that did report are told why the run ended, like everyone else.
        evicted = {w: x for w, x in losses.items() if w not in late or w not in self._reports}
        committed = min(committed, *(r.held for w, r in self._reports.items() if w not in evicted))
        return Conclude(self._explain(evicted), committed, [], evicted, ending)

    def _joining_sync(self, members: Sequence[Member], committed: int) -> list[Report]:
        """If all these wait for joiners in a `sync`, the fullest report of it for each index."""
        reports = [self._reports[member.id] for member in members]
        in_sync = all(report.in_sync and report.entered == committed + 1 for report in reports)
        if not in_sync or all(report.cause is not Cause.JOIN for report in reports):
            return []
        width = self._plan.replica_size
        return [max(reports[i::width], key=lambda r: len(r.description)) for i in range(width)]

    def _explain(self, losses: Mapping[int, Loss]) -> str:
        phrases = (
            f"{self._plan.member(worker).name} {loss.reason}" for worker, loss in losses.items()
        )
        return listed(phrases, separator="; ")
