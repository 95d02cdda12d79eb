"""One run, from its first plan to its last member's going.

It records what the members say, asks `decide` what follows, and carries that out.
"""

import logging
from dataclasses import replace

from ringfold_protos.limits import MAX_WORKERS
from ringfold_protos.protocol import history
from ringfold_protos.protocol.amendments import Amendment
from ringfold_protos.protocol.messages import (
    Answer,
    Cause,
    Dismissal,
    Drain,
    FailureKind,
    Hello,
    Hint,
    Join,
    Kept,
    Leave,
    Measured,
    Notice,
    Probed,
    Progress,
    Report,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.protocol.rpc import RETURN_SECONDS
from ringfold_protos.protocol.status import EndedRun
from ringfold_protos.protocol.timing import Timing
from ringfold_protos.text import listed, printable
from ringfold_server.planning.planner import Observations, ring_hosts
from ringfold_server.runs import conclusion, outcomes, probing
from ringfold_server.runs.measuring import Measuring
from ringfold_server.runs.stalls import StallWarnings
from ringfold_server.runs.steps import NoteChange, NoteOutcome, Publish, Save, Step, eviction_of
from ringfold_server.runs.waiting_room import WaitingRoom
from ringfold_server.verdicts import decision, eviction
from ringfold_server.verdicts.freeze import Freeze, Link
from ringfold_server.verdicts.presence import Presence
from ringfold_server.verdicts.records import Departure, Phase, RunRecord
from ringfold_server.verdicts.retries import Retries

# A decision looks at every member, so when more than this many come or go it waits for the tick.
_MOST_FOR_A_PROMPT_DECISION = 16


class Run:
    def __init__(
        self, record: RunRecord, timing: Timing, now: float, measuring: Measuring | None = None
    ) -> None:
        self.record = record
        self.leavers = {leaver.id: leaver for leaver in record.leavers}
        gone = {departure.id for departure in (*record.leavers, *record.evicted)}
        members = (member.id for member in record.plan.members if member.id not in gone)
        timing = Timing(timing.dead_after, len(record.plan.members))
        self.presence = Presence(members, record.accepting, timing, now)
        self.measuring = measuring or Measuring(
            record.plan.run_id, record.verdict.secret, record.links, timing
        )
        self.waiting_room = WaitingRoom(self.measuring)
        self.freeze: Freeze | None = None
        self.reason = ""
        """That of the latest decision."""
        self._timing = timing
        self._stalls = StallWarnings()
        self._retries = Retries()
        self._round_trip_seconds = record.plan.round_trip_seconds
        self._last_whole_call = min((leaver.last_call for leaver in record.leavers), default=None)
        """The last that every leaver has made."""
        self._unheard_since: float | None = now
        """When it was read from the store, until one of its members calls."""
        self._verdict = self._whole_verdict()
        """One object for all who are sent it, so that the shell encodes it only once."""
        self._is_end_noted = self._is_hinted = self._unsaved = False

    @property
    def plan(self) -> Plan:
        return self.record.plan

    @property
    def phase(self) -> Phase:
        return Phase.FROZEN if self.freeze else self.record.phase

    @property
    def has_ended(self) -> bool:
        return self.record.has_ended

    @property
    def joiners(self) -> dict[int, Hello]:
        return self.waiting_room.joiners

    @property
    def is_idle(self) -> bool:
        """Whether time can bring it nothing but `is_over`, as when all its members were killed."""
        has_work = self.presence.connected or self.joiners or self._unsaved or self.freeze
        return self._is_end_noted and not has_work

    def is_over(self, now: float) -> bool:
        """Whether every member that was waiting for its verdict has given up."""
        return self.presence.empty_for(now) >= self.record.timeout_seconds + self._timing.dead_after

    def is_deserted(self, now: float) -> bool:
        """Whether its members all seem to have exited. Its record stays, in case they have not."""
        is_empty = self.presence.empty_for(now) >= eviction.CALLBACK_SECONDS
        return is_empty and all(self._has_exited(worker, now) for worker in self.presence.absent)

    def seems_over(self, now: float) -> bool:
        """To an operator. It may also have ended while the coordinator was down."""
        if self.is_deserted(now):
            return True
        if self._unheard_since is None:
            return False
        patience = max(self._timing.dead_after, RETURN_SECONDS)
        return self.record.was_deserted or now - self._unheard_since >= patience

    def as_ended(self) -> EndedRun:
        return outcomes.ended_run(self.record, self.leavers.values())

    def has_lost(self, worker: int, now: float) -> bool:
        return worker not in self.presence or self._absence_of(worker, now) is not None

    def is_draining(self, worker: int) -> bool:
        return any(each.id == worker for each in self.record.drained)

    def yields_name(self, now: float, *, wanted: bool) -> bool:
        """A fixed run frees its job's name when any member goes, an elastic one with its last."""
        absent = self.presence.absent
        if self.has_ended:
            return True
        if self.record.settings.elastic:
            is_wanted = (wanted or bool(self.joiners)) and not self.presence.connected
            return is_wanted and all(self.has_lost(worker, now) for worker in absent)
        gone = (w for w in absent if absent[w].closed_at is not None or self.has_lost(w, now))
        return bool(self.leavers) or (wanted and any(True for _ in gone))

    def name_of(self, worker: int) -> str:
        known: list[Departure | Member] = [*self.record.evicted, *self.plan.members]
        return next((printable(each.name) for each in known if each.id == worker), "a worker")

    # Events.

    def start(self, step: Step) -> None:
        self._unheard_since = None
        for member in self.plan.members:
            self.presence.connect(member.id, step.now)
        reason = f"started with {listed(self.plan.names)}"
        self._note_change(len(self.plan.members), reason, step)
        self._announce(None, step)
        step.log(self.plan.job, reason)

    def set_owns_name(self, step: Step, *, owns_name: bool) -> None:
        self.record, self._unsaved = replace(self.record, owns_name=owns_name), True
        for worker in [] if owns_name else list(self.joiners):
            self._refuse(worker, "the run ended before this worker could join it", step)

    def note_end(self, step: Step) -> None:
        """Tells the history, once."""
        if not self._is_end_noted:
            self._is_end_noted = True
            has_exited = {w: self._has_exited(w, step.now) for w in self.presence.absent}
            leavers, was_heard = self.leavers.values(), self._unheard_since is None
            outcome = outcomes.outcome_of(self.record, leavers, has_exited, was_heard=was_heard)
            self._note_outcome(*outcome, step)
            if has_exited and self.is_deserted(step.now):
                self.record = replace(self.record, was_deserted=True)
                self._save(step)  # With the outcome, so that no restart finds only one of them.

    def add_joiner(self, hello: Hello, step: Step) -> None:
        self._survey_links_of(hello, step)
        self.waiting_room.add(hello)

    def reconnect(self, hello: Hello, step: Step) -> None:
        """Repeats whatever a member may have missed."""
        if not (self.presence.connected or self.has_ended):
            self._is_end_noted = False
            self._note_outcome(history.RUNNING, "", step)
        if self.record.was_deserted:
            self.record, self._unsaved = replace(self.record, was_deserted=False), True
        self._unheard_since = None
        self.presence.connect(hello.id, step.now)
        self._remember_token_of(hello)
        step.send([hello.id], Welcome())
        if self.record.verdict.closes >= hello.epoch:
            step.send([hello.id], self._verdict)
        if self.has_ended:
            return
        if self.freeze:
            step.send([hello.id], Notice(self.plan.epoch, describe=self.freeze.describing))
        elif self.leavers:
            step.send([hello.id], Notice(self.plan.epoch, after_call=self._last_whole_call))
        if self._is_hinted:
            step.send([hello.id], Hint(self.plan.epoch))
        if self.is_draining(hello.id):
            step.send([hello.id], Drain())

    def receive(self, worker: int, message: WorkerMessage, step: Step) -> None:
        if worker in self.presence.connected:
            self.presence.hear(worker, message, step.now)
        elif worker not in self.joiners:
            return
        if isinstance(message, Probed):
            self.note_probe(worker, message, step)
        elif isinstance(message, Measured):
            self.measuring.note(self.joiners.get(worker) or self.plan.member(worker), message, step)
            self._review_applications(step)
        elif worker in self.joiners:
            if isinstance(message, Join):
                self.waiting_room.apply(worker, message)
                if len(self.joiners) <= _MOST_FOR_A_PROMPT_DECISION:
                    self._review_applications(step)
        elif isinstance(message, Leave):
            self._leave(worker, message, step)
        elif isinstance(message, Report) and message.epoch == self.plan.epoch:
            self._report(worker, message, step)

    def note_probe(self, prober: int, probed: Probed, step: Step) -> None:
        if probed.answer is Answer.UNTRIED:
            return
        self._round_trip_seconds = max(self._round_trip_seconds, probed.round_trip_seconds)
        freeze, is_new = self.freeze, probed.target not in self.presence.accepting
        self.presence.note_probe(probed, step.now)
        self._unsaved |= is_new and probed.target in self.presence.accepting
        if freeze is None or probed.answer.shows_life or probed.target not in self.presence:
            return
        is_telling = prober in self.presence and probed.target in self.presence.accepting
        if is_telling and probed.asked_at == freeze.probed_links_at:
            freeze.failed_probes.add(Link((prober, probed.target)))
        if probed.target in self.presence.absent:
            self._decide_if_ready(step)

    def disconnect(self, worker: int, step: Step) -> None:
        if worker in self.joiners:
            if heir := self.waiting_room.lose(worker, step):
                self._survey_links_of(heir, step)
        elif worker in self.plan.ranks:
            self.measuring.drop(self.plan.member(worker), step)
        self.presence.disconnect(worker, step.now)
        absent = self.presence.absent
        if worker in absent and len(absent) <= _MOST_FOR_A_PROMPT_DECISION:
            self._decide(step)

    def tick(self, step: Step) -> None:
        if self._unsaved:
            self._save(step)
        if self.has_ended:
            return
        if self.joiners:
            self.probe_from_outside(next(iter(self.joiners)), step)
        self.measuring.tick(step)
        self._review_applications(step)
        self._stalls.tick(self.record, self.presence, step)
        self._decide(step)

    def probe_from_outside(self, newcomer: int, step: Step) -> None:
        """When no member can be heard, a newcomer finds out whether any is alive."""
        if not self.presence.connected:
            due = decision.due_for_probe(list(self.presence.absent), self.presence, step.now)
            probing.probe_suspects(self.plan, self.presence, [newcomer], due, step)

    def _survey_links_of(self, joiner: Hello, step: Step) -> None:
        """One from a new host first finds out how the network lies, for the plan that admits it."""
        if not self.record.settings.measure:
            probing.time_round_trip(self.plan, self.presence, joiner, step)
            return
        heard = [member for member in self.plan.members if member.id in self.presence.connected]
        positions = {host: position for position, host in enumerate(ring_hosts(self.plan))}
        self.waiting_room.measure(joiner, sorted(heard, key=lambda m: positions[m.host]), step)

    def _review_applications(self, step: Step) -> None:
        if self.waiting_room.count_measured_applications():
            self._hint(step)
            self._decide_if_ready(step)

    def _hint(self, step: Step) -> None:
        """Once in an epoch, however many apply."""
        if not self._is_hinted and self.waiting_room.applicants():
            self._is_hinted = True
            step.send(self.presence.connected, Hint(self.plan.epoch))

    def _leave(self, worker: int, leave: Leave, step: Step) -> None:
        is_news = self._last_whole_call is None or leave.last_call < self._last_whole_call
        reason = f"left after {printable(leave.reason[:500])}" if leave.reason else "left"
        if leave.reason:
            reason = next((d.reason for d in self.record.drained if d.id == worker), reason)
        self._depart(worker, reason, leave.last_call, is_orderly=not leave.reason)
        if self._keep(leave.kept) and (self.presence.connected or self.presence.absent):
            self._save(step)  # Unlike a member, a leaver cannot say it again after a restart.
        if is_news and not self.has_ended:
            step.send(self.presence.connected, Notice(self.plan.epoch, leave.last_call))
        self._decide_if_ready(step)

    def _report(self, worker: int, report: Report, step: Step) -> None:
        if not self.has_ended:
            self._keep(report.kept)
            freeze = self._freeze(step, describe=report.cause is Cause.MISMATCH)
            freeze.add(worker, replace(report, kept=None) if report.kept else report, step.now)
            self._decide_if_ready(step)

    def _keep(self, kept: Kept | None) -> bool:
        """Returns whether it is news. Every member has finished the calls before the latest."""
        record = self.record
        latest = record.kept.call if record.kept else record.verdict.committed
        if kept is None or kept.call <= latest or self.has_ended:
            return False
        self.record = replace(record, kept=kept)
        return True

    # An operator's commands.

    def drain(self, worker: int, operator: str, step: Step) -> None:
        others = (d for d in self.record.drained if d.id != worker and d.id in self.plan.ranks)
        notice = Departure(worker, self.plan.member(worker).name, f"was drained by {operator}")
        self.record = replace(self.record, drained=(*others, notice))
        self._save(step)
        step.send([worker], Drain())
        step.log(self.plan.job, f"{operator} gave notice to {self.name_of(worker)}")

    def evict(self, worker: int, operator: str, step: Step) -> None:
        self._depart(worker, f"was removed by {operator}", -1, is_orderly=False)
        self.record = replace(self.record, evictions=self.record.evictions + 1)
        self._save(step)
        step.send([worker], eviction_of(worker, [self.leavers[worker]]))
        self._freeze(step)

    def stop(self, operator: str, step: Step) -> None:
        if self._unheard_since is not None and not self.record.was_deserted:
            self._is_end_noted = False  # Its outcome was unknown, and is so no longer.
            self._note_outcome(history.RUNNING, "", step)
        self.record = replace(self.record, stopped_by=operator)
        self._save(step)
        self._decide(step)

    # Decisions.

    def _decide_if_ready(self, step: Step) -> None:
        """Spares a large run a full look for each report."""
        presence, freeze = self.presence, self.freeze
        has_all = freeze is not None and len(freeze.reports) >= len(presence.connected)
        if has_all and len(presence.absent) + len(self.leavers) <= _MOST_FOR_A_PROMPT_DECISION:
            self._decide(step)

    def _decide(self, step: Step) -> None:
        presence = self.presence
        while not self.has_ended:
            applicants = self.waiting_room.applicants()
            state = decision.RunState(self.record, self.leavers, applicants, self._retries)
            decided = decision.decide(state, self.freeze, presence, step.now)
            self.reason = decided.reason
            match decided:
                case decision.Wait():
                    return
                case decision.ProbeMembers(_, suspects):
                    probers = probing.best_probers(self.record, presence, step.now)
                    probing.probe_suspects(self.plan, presence, probers, suspects, step)
                    return
                case decision.ProbeLinks(_, ends):
                    assert self.freeze is not None
                    self.freeze.probed_links_at = step.now
                    probing.probe(self.plan, presence, presence.connected, ends, step)
                case decision.FreezeEpoch():
                    self._freeze(step)
                case decision.RefuseJoiners(_, refusals):
                    for worker, reason in refusals.items():
                        self._refuse(worker, reason, step)
                case decision.Conclude():
                    self._conclude(decided, step)
                    return

    def _freeze(self, step: Step, *, describe: bool = False) -> Freeze:
        is_first = self.freeze is None
        freeze = self.freeze = self.freeze or Freeze(step.now)
        if is_first:
            self.reason = "the verdict waits for the members' reports"
        if is_first or (describe and not freeze.describing):
            freeze.describing = describe
            step.send(self.presence.connected, Notice(self.plan.epoch, describe=describe))
        return freeze

    def _conclude(self, decided: decision.Conclude, step: Step) -> None:
        old, members = self.plan, decided.members
        departures = conclusion.departures(old, decided, self.leavers)
        hosts = {worker.host for worker in members} | {each.host for each in self.joiners.values()}
        seen = Observations(self._round_trip_seconds, self.measuring.keep_only(hosts))
        self.record = conclusion.next_record(self.record, decided, self.leavers, self.freeze, seen)
        self.freeze, self.leavers, self._retries = None, {}, decided.retries
        self._verdict, self._last_whole_call, self._is_hinted = self._whole_verdict(), None, False
        self.presence.timing = Timing(self._timing.dead_after, len(self.plan.members))
        if decided.reason:
            self._note_change(len(members), conclusion.account(old, decided), step)
            self.presence.forget_paces()  # The wait for this verdict was no straggler's fault.
        for worker in decided.losses:
            self.presence.forget(worker)
        for worker in (member.id for member in members if member.id not in old.ranks):
            self._remember_token_of(self.joiners[worker])
            self.waiting_room.remove(worker)
            self.presence.connect(worker, step.now)
            self.presence[worker].progress = Progress(entered=decided.committed)
        if self.has_ended:
            self.note_end(step)

        self._announce(old, step)
        for departure in departures:
            self._send_away(departure, decided, step)
        if self.has_ended:
            why = decided.failure.message if decided.failure else decided.reason
            step.log(old.job, f"ended: {why}", logging.WARNING)
        elif decided.reason:
            text = f"epoch {self.plan.epoch} has {len(members)} workers: {decided.reason}"
            step.log(old.job, text, logging.WARNING)

    def _announce(self, old: Plan | None, step: Step) -> None:
        """Whoever has the `old` plan is told only what has changed."""
        self._save(step)
        verdict, heard = self._verdict, self.presence.connected
        if old is None or self.has_ended:
            step.send(heard, verdict)
        else:
            amended = replace(verdict, plan=None, amendment=Amendment.between(old, self.plan))
            step.send((worker for worker in heard if worker in old.ranks), amended)
            step.send((worker for worker in heard if worker not in old.ranks), verdict)
        if not self.has_ended:
            step.messages.append(Publish(self.plan))
            self._hint(step)
            probing.probe_unproved_ports(self.plan, self.presence, step)

    def _send_away(self, departure: Departure, decided: decision.Conclude, step: Step) -> None:
        fault = decided.losses[departure.id].fault
        if fault is eviction.Fault.MISFIT:
            self._refuse(departure.id, f"this worker {departure.reason}", step)
        elif fault is eviction.Fault.STOPPED and decided.failure:
            step.send([departure.id], Dismissal(decided.failure))
        else:
            step.send([departure.id], eviction_of(departure.id, [departure]))

    # Helpers.

    def _absence_of(self, worker: int, now: float) -> eviction.Loss | None:
        return eviction.absence_of(worker, self.presence, link_broke=False, now=now)

    def _has_exited(self, worker: int, now: float) -> bool:
        loss = self._absence_of(worker, now)
        return self.presence[worker].closed_cleanly or bool(loss and loss.is_gone)

    def _depart(self, worker: int, reason: str, last_call: int, *, is_orderly: bool) -> None:
        name = self.plan.member(worker).name
        self.leavers[worker] = Departure(worker, name, reason, last_call, is_orderly)
        if self._last_whole_call is None or last_call < self._last_whole_call:
            self._last_whole_call = last_call
        self.presence.forget(worker)
        self._unsaved = True

    def _refuse(self, joiner: int, reason: str, step: Step) -> None:
        if joiner in self.presence:
            self._depart(joiner, "was turned away", self.record.verdict.committed, is_orderly=False)
        self.waiting_room.remove(joiner)
        step.dismiss(joiner, FailureKind.REFUSED, reason)

    def _whole_verdict(self) -> Verdict:
        return replace(
            self.record.verdict,
            plan=None if self.has_ended else self.plan,
            dead_after_seconds=self._timing.dead_after,
            timeout_seconds=self.record.timeout_seconds,
        )

    def _remember_token_of(self, hello: Hello) -> None:
        if hello.token_digest not in (known := self.record.token_digests):
            digests = (*known, hello.token_digest)[-MAX_WORKERS:]
            self.record, self._unsaved = replace(self.record, token_digests=digests), True

    def _note_change(self, workers: int, reason: str, step: Step) -> None:
        """A subgroup's changes repeat its job's, so it has no history of its own."""
        if not self.record.is_subgroup:
            run = self.plan.job, self.plan.run_id, self.plan.epoch
            step.writes.append(NoteChange(*run, workers, reason, self.record.encryption))

    def _note_outcome(self, outcome: str, reason: str, step: Step) -> None:
        if not self.record.is_subgroup:
            step.writes.append(NoteOutcome(self.plan.job, self.plan.run_id, outcome, reason))

    def _save(self, step: Step) -> None:
        leavers, accepting = tuple(self.leavers.values()), tuple(self.presence.accepting)
        self.record = replace(self.record, leavers=leavers, accepting=accepting)
        self._unsaved = False
        step.writes.append(Save(self.record))
