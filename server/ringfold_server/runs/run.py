"""One run, from its first plan to its last member's going."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ringfold_protos.protocol.messages import (
    Cause,
    CoordinatorMessage,
    Failure,
    FailureKind,
    Hello,
    Hint,
    Join,
    Leave,
    Notice,
    Probe,
    Progress,
    Report,
    Stall,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.protocol.status import Change, EndedRun
from ringfold_protos.text import listed, printable
from ringfold_server.planning.planner import next_plan
from ringfold_server.runs import judgement
from ringfold_server.runs.actions import (
    Action,
    Departure,
    Log,
    Publish,
    RunRecord,
    Save,
    Send,
    dismiss,
)
from ringfold_server.runs.freeze import Freeze, Loss
from ringfold_server.runs.joiners import Joiners
from ringfold_server.runs.link_faults import LinkFaults
from ringfold_server.runs.presence import Presence

STALL_WARNING_SECONDS = 30.0
# How long a verdict waits for the members to try each end of a link that has failed again.
_PROBING_SECONDS = 1.5
_PROBERS_OF_THE_ABSENT = 3
_EVICTIONS_KEPT = 64
_CHANGES_KEPT = 16


class Run:
    def __init__(
        self, record: RunRecord, dead_after: float, actions: list[Action], now: float
    ) -> None:
        self.record = record
        self.leavers = {leaver.id: leaver for leaver in record.leavers}
        gone = {departure.id for departure in (*record.leavers, *record.evicted)}
        self.presence = Presence((m.id for m in record.plan.members if m.id not in gone), now)
        self.joiners = Joiners(actions)
        self.freeze: Freeze | None = None
        self._dead_after = dead_after
        self._actions = actions
        self._link_faults: LinkFaults | None = None
        self._retried_call: int | None = None
        self._warned_call: int | None = None
        self._unsaved = False

    @property
    def plan(self) -> Plan:
        return self.record.plan

    @property
    def has_ended(self) -> bool:
        return self.record.verdict.closes == self.plan.epoch

    def is_over(self, now: float) -> bool:
        """Whether nobody is left who could still ask for its verdict."""
        return self.presence.all_silent(self.record.timeout_seconds + self._dead_after, now)

    def as_ended(self) -> EndedRun:
        lost = (self.plan.ranks.get(departure.id) for departure in self.record.evicted)
        return EndedRun(self.plan.job, self.plan.run_id, tuple(r for r in lost if r is not None))

    def has_member(self, worker: int) -> bool:
        return worker in self.presence.connected or worker in self.presence.absent

    def has_lost(self, worker: int, now: float) -> bool:
        return not self.has_member(worker) or worker in self.presence.silent(self._dead_after, now)

    def yields_name(self, now: float, *, wanted: bool) -> bool:
        """A fixed run frees its job's name when any member goes, an elastic one with its last."""
        if self.has_ended:
            return True
        if self.record.settings.elastic:
            return False
        hung_up = any(absence.hung_up for absence in self.presence.absent.values())
        gone = hung_up or self.presence.silent(self._dead_after, now)
        return bool(self.leavers or (wanted and gone))

    def release_name(self) -> None:
        self.record = replace(self.record, owns_name=False)
        self._unsaved = True
        for worker in list(self.joiners.attached):
            self.joiners.refuse(worker, "the run ended before this worker could join it")

    def name_of(self, worker: int) -> str:
        known: list[Departure | Member] = [*self.record.evicted, *self.plan.members]
        return next((printable(each.name) for each in known if each.id == worker), "a worker")

    # Events.

    def start(self, now: float) -> None:
        for member in self.plan.members:
            self.presence.connect(member.id, now)
        self._announce()
        self._log(f"started with {listed(self.plan.names)}")

    def reconnect(self, hello: Hello, now: float) -> None:
        """Repeats whatever a member may have missed."""
        self.presence.connect(hello.id, now)
        self._send([hello.id], Welcome())
        if self.record.verdict.closes >= hello.epoch:
            self._send([hello.id], self._verdict())
        if self.has_ended:
            return
        if self.freeze:
            self._send([hello.id], Notice(self.plan.epoch, describe=self.freeze.describing))
        elif self.leavers:
            self._send([hello.id], Notice(self.plan.epoch, after_call=self._last_whole_call()))
        if self.joiners.ready:
            self._send([hello.id], Hint(self.plan.epoch))

    def turn_away(self, worker: int) -> None:
        """Answers a former member."""
        reasons = {departure.id: departure.reason for departure in self.record.evicted}
        reason = reasons.get(worker, "could not be heard")
        message = f"this worker was evicted, since it {reason}. It may attach again"
        self._actions.append(dismiss(worker, FailureKind.EVICTED, message))

    def receive(self, worker: int, message: WorkerMessage, now: float) -> None:
        if worker in self.joiners.attached:
            self._receive_from_joiner(worker, message, now)
        elif worker not in self.presence.connected:
            return
        elif isinstance(message, Progress):
            self.presence.connected[worker] = message
        elif isinstance(message, Leave):
            self._leave(worker, message, now)
        elif isinstance(message, Report) and message.epoch == self.plan.epoch:
            self._report(worker, message, now)

    def disconnect(self, worker: int, silent_since: float, now: float) -> None:
        self.joiners.remove(worker)
        self.presence.disconnect(worker, silent_since)
        if self.freeze and worker in self.presence.absent:
            self._probe_absent(self.freeze, [worker])
            self._settle(now)

    def tick(self, now: float) -> None:
        if self._unsaved:
            self._save()
        if self.has_ended:
            return
        if self.joiners.attached:
            self.end_if_abandoned(now)
        if self.presence.silent(self._dead_after, now) and self.presence.anyone_waiting():
            self._freeze(now)
        self._warn_of_stall()
        self._settle(now, on_tick=True)

    def end_if_abandoned(self, now: float) -> None:
        """For when a newcomer is waiting, which is what makes silence count."""
        if not self.has_ended and self.presence.all_silent(self._dead_after, now):
            silence = Loss(f"was silent for {self._dead_after:g} s")
            self._conclude(-1, None, dict.fromkeys(self.presence.absent, silence), [])

    def _receive_from_joiner(self, worker: int, message: WorkerMessage, now: float) -> None:
        if isinstance(message, Leave):
            self.joiners.remove(worker)
        elif isinstance(message, Join):
            self.joiners.ready[worker] = message
            self._send(self.presence.connected, Hint(self.plan.epoch))
            self._settle(now)

    def _leave(self, worker: int, leave: Leave, now: float) -> None:
        is_news = not self.leavers or leave.last_call < self._last_whole_call()
        reason = f"left after {printable(leave.reason[:500])}" if leave.reason else "left"
        name = self._member(worker).name
        self.leavers[worker] = Departure(worker, name, reason, leave.last_call)
        self.presence.forget(worker)
        self._unsaved = True
        if is_news and not self.has_ended:
            self._send(self.presence.connected, Notice(self.plan.epoch, leave.last_call))
        self._settle(now)

    def _report(self, worker: int, report: Report, now: float) -> None:
        if self.has_ended:
            return
        self._freeze(now, report).add(worker, report)
        self._settle(now)

    # Recovery.

    def _freeze(self, now: float, report: Report | None = None) -> Freeze:
        describe = report is not None and report.cause is Cause.MISMATCH
        is_first = self.freeze is None
        freeze = self.freeze = self.freeze or Freeze(now)
        if is_first or (describe and not freeze.describing):
            freeze.describing = describe
            self._send(self.presence.connected, Notice(self.plan.epoch, describe=describe))
        if is_first:
            self._probe_absent(freeze, self.presence.absent.keys())
        return freeze

    def _probe_absent(self, freeze: Freeze, absent: Iterable[int]) -> None:
        """A dead member may have no live neighbour to report it, so a few members are asked."""
        if suspects := tuple(worker for worker in absent if worker not in freeze.unreachable):
            probers = list(self.presence.connected)[:_PROBERS_OF_THE_ABSENT]
            self._send(probers, Probe(self.plan.epoch, suspects))

    def _settle(self, now: float, *, on_tick: bool = False) -> None:
        """Gives the verdict once every member has reported or is lost."""
        freeze = self.freeze
        if freeze is None or not self.presence.connected:
            return
        if not on_tick and len(freeze.reports) < len(self.presence.connected):
            return  # Spares a large run a full look for each report.
        losses = freeze.losses(
            self.presence,
            self.leavers,
            dead_after=self._dead_after,
            timeout=self.record.timeout_seconds,
            now=now,
        )
        survivors = [member for member in self.plan.members if member.id not in losses]
        if any(member.id not in freeze.reports for member in survivors):
            return
        if not survivors:
            self._conclude(-1, None, losses, [])
            return
        reports = {member: freeze.reports[member.id] for member in survivors}
        committed, failure = judgement.judge_calls(reports)
        if not losses and failure is None:
            if self._await_probes(freeze, committed, now):
                return
            losses = self._judge_links(freeze, committed, now)
            survivors = [member for member in survivors if member.id not in losses]
        self._decide(freeze, survivors, losses, committed, failure, now)

    def _await_probes(self, freeze: Freeze, committed: int, now: float) -> bool:
        """The first report freezes everyone, which hides other cut links until they are tried."""
        faults = self._link_faults
        if not freeze.unreachable or faults is None or faults.committed != committed:
            return False
        if freeze.probing_since is None:
            freeze.probing_since = now
            self._send(self.presence.connected, Probe(self.plan.epoch, faults.ends))
        return now - freeze.probing_since < _PROBING_SECONDS

    def _judge_links(self, freeze: Freeze, committed: int, now: float) -> dict[int, Loss]:
        pairs = frozenset(
            frozenset((worker, peer))
            for worker, report in freeze.reports.items()
            for peer in report.unreachable
            if peer in self.plan.ranks
        )
        if not pairs or self._is_sync_round(freeze, self.plan.members, committed):
            return {}
        faults = self._link_faults
        if faults is None or faults.committed != committed:
            faults = LinkFaults(committed, now)
        self._link_faults = faults = faults.again(pairs)
        culprit = faults.culprit(self.plan.ranks, self._dead_after / 2, now)
        if culprit is None:
            return {}
        peers = {peer for pair in faults.pairs if culprit in pair for peer in pair} - {culprit}
        ends = listed(f"{m.name} at {m.address}" for m in map(self._member, sorted(peers)))
        reason = f"at {self._member(culprit).address} kept losing its link to {ends}"
        return {culprit: Loss(f"{reason} (check firewalls and RINGFOLD_ADVERTISE)")}

    def _decide(
        self,
        freeze: Freeze,
        survivors: list[Member],
        losses: dict[int, Loss],
        committed: int,
        failure: Failure | None,
        now: float,
    ) -> None:
        settings, timeout = self.record.settings, self.record.timeout_seconds
        if losses and not settings.elastic:
            all_late = all(loss.is_late for loss in losses.values())
            kind = FailureKind.TIMEOUT if all_late else FailureKind.WORKER_LOST
            advice = "Restart the job, or set min_workers to let it go on without a worker"
            ending = Failure(kind, f"{self._explain(losses)}, so the run has ended. {advice}")
            # The late ones that did report are told why the run ended, like everyone else.
            evictions = {
                w: x for w, x in losses.items() if not x.is_late or w not in freeze.reports
            }
            self._conclude(committed, ending, evictions, [])
        elif all(member.joined_at > committed for member in survivors):
            ending = Failure(FailureKind.REFUSED, "the run ended before its state could be sent")
            self._conclude(committed, ending, losses, [])
        elif freeze.timed_out_call == committed + 1 and not losses and failure is None:
            self._retry_once(committed, survivors)
        elif failure is None and self._is_sync_round(freeze, survivors, committed):
            sync = max((freeze.reports[m.id] for m in survivors), key=lambda r: len(r.description))
            members = survivors + self.joiners.place(settings, survivors, sync)
            if len(members) >= (settings.min_workers or 0):
                self._conclude(committed, None, losses, members)
            elif now - freeze.since >= timeout:
                message = (
                    f"{listed(m.name for m in survivors)} stayed below min_workers="
                    f"{settings.min_workers} for {timeout:g} s, so the run has ended. "
                    "Start more workers, or raise the timeout"
                )
                self._conclude(committed, Failure(FailureKind.TIMEOUT, message), losses, [])
        else:
            self._conclude(committed, failure, losses, survivors)

    def _is_sync_round(self, freeze: Freeze, members: Sequence[Member], committed: int) -> bool:
        reports = [freeze.reports[member.id] for member in members]
        in_sync = all(report.in_sync and report.entered == committed + 1 for report in reports)
        return in_sync and any(report.cause is Cause.JOIN for report in reports)

    def _retry_once(self, committed: int, survivors: list[Member]) -> None:
        """Everyone was in the call that timed out, so nobody is to blame."""
        if self._retried_call != committed + 1:
            self._retried_call = committed + 1
            self._conclude(committed, None, {}, survivors)
            return
        message = (
            f"{listed(self.plan.names)} all made the call, but twice it did not finish within "
            f"{self.record.timeout_seconds:g} s, so the run has ended. Raise the timeout"
        )
        self._conclude(committed, Failure(FailureKind.TIMEOUT, message), {}, [])

    def _conclude(
        self,
        committed: int,
        failure: Failure | None,
        losses: Mapping[int, Loss],
        members: Sequence[Member],
    ) -> None:
        """Stores and sends a verdict. Without `members` it ends the run."""
        old = self.plan
        joined = [member for member in members if member.id not in old.ranks]
        arrivals = f"{listed(member.name for member in joined)} joined" if joined else ""
        reason = "; ".join(filter(None, [self._explain(losses), arrivals]))
        evicted = [Departure(w, self._member(w).name, x.reason) for w, x in losses.items()]
        change = [Change(old.epoch + bool(members), reason)] if reason else []
        verdict = replace(
            self.record.verdict,
            closes=old.epoch,
            committed=committed,
            failure=failure,
            reason=reason,
        )
        self.record = replace(
            self.record,
            plan=next_plan(old, self.record.settings, members) if members else old,
            verdict=verdict,
            evicted=(*self.record.evicted, *evicted)[-_EVICTIONS_KEPT:],
            changes=(*self.record.changes, *change)[-_CHANGES_KEPT:],
            evictions=self.record.evictions + len(losses.keys() - self.leavers.keys()),
        )
        self.freeze = None
        self.leavers = {}
        if reason:
            self._link_faults = None
        for worker in losses:
            self.presence.forget(worker)
        for member in joined:
            self.joiners.remove(member.id)
            self.presence.connected[member.id] = Progress(entered=committed)

        self._announce()
        for worker in losses:
            self.turn_away(worker)
        if self.has_ended:
            self._log(f"ended: {failure.message if failure else reason}", logging.WARNING)
        elif reason:
            self._log(
                f"epoch {self.plan.epoch} has {len(members)} workers: {reason}", logging.WARNING
            )

    def _announce(self) -> None:
        self._save()
        self._send(self.presence.connected, self._verdict())
        if not self.has_ended:
            self._actions.append(Publish(self.plan))
            if self.joiners.ready:
                self._send(self.presence.connected, Hint(self.plan.epoch))

    # Stalls.

    def late_members(self, call: int) -> list[Member]:
        """The members that are not known to have entered `call`."""
        heard = self.presence.connected
        return [m for m in self.plan.members if m.id not in heard or heard[m.id].entered < call]

    def _warn_of_stall(self) -> None:
        warn_after_seconds = min(STALL_WARNING_SECONDS, self.record.timeout_seconds / 2)
        stalled = (
            p for p in self.presence.connected.values() if p.stalled_seconds >= warn_after_seconds
        )
        call = next(stalled, None)
        if call is None or call.entered == self._warned_call:
            return
        if late := self.late_members(call.entered):
            self._warned_call = call.entered
            text = (
                f"call {call.entered} ({printable(call.label)}) has waited "
                f"{call.stalled_seconds:.0f} s for {listed(member.name for member in late)}"
            )
            self._send(self.presence.connected, Stall(text))
            self._log(text, logging.WARNING)

    # Helpers.

    def _verdict(self) -> Verdict:
        plan = None if self.has_ended else self.plan
        return replace(self.record.verdict, plan=plan, dead_after_seconds=self._dead_after)

    def _last_whole_call(self) -> int:
        return min(leaver.last_call for leaver in self.leavers.values())

    def _member(self, worker: int) -> Member:
        return self.plan.members[self.plan.ranks[worker]]

    def _explain(self, losses: Mapping[int, Loss]) -> str:
        phrases = (f"{self._member(worker).name} {loss.reason}" for worker, loss in losses.items())
        return listed(phrases, separator="; ")

    def _save(self) -> None:
        self.record = replace(self.record, leavers=tuple(self.leavers.values()))
        self._unsaved = False
        self._actions.append(Save(self.record))

    def _send(self, workers: Iterable[int], message: CoordinatorMessage) -> None:
        self._actions.append(Send(tuple(workers), message))

    def _log(self, text: str, level: int = logging.INFO) -> None:
        self._actions.append(Log(f"job {printable(self.plan.job)}: {text}", level))
