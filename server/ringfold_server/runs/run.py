"""One run, from its first plan to its last member's going.

It records what the members say, asks `decide` what follows, and carries that out.
"""

import collections
import heapq
import logging
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from ringfold_protos.limits import MAX_WORKERS
from ringfold_protos.protocol import history
from ringfold_protos.protocol.messages import (
    Answer,
    Cause,
    CoordinatorMessage,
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
    Probe,
    Probed,
    Progress,
    Report,
    Stall,
    Target,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.protocol.rpc import RETURN_SECONDS
from ringfold_protos.protocol.status import Change, EndedRun
from ringfold_protos.protocol.timing import Timing
from ringfold_protos.text import listed, printable
from ringfold_server.planning.planner import Observations, next_plan, ring_hosts
from ringfold_server.runs import decision, eviction, judgement, outcomes
from ringfold_server.runs.actions import (
    Action,
    Departure,
    Log,
    NoteChange,
    NoteOutcome,
    Publish,
    RunRecord,
    Save,
    Send,
    dismiss,
    evict,
)
from ringfold_server.runs.freeze import Freeze, Link
from ringfold_server.runs.measuring import Measuring
from ringfold_server.runs.presence import NEVER, Presence
from ringfold_server.runs.retries import Retries
from ringfold_server.runs.waiting_room import WaitingRoom

STALL_WARNING_SECONDS = 30.0
_PROBERS = 3
# A decision looks at every member, so when more than this many go at once it waits for the tick.
_MOST_ABSENT_FOR_A_PROMPT_DECISION = 16
_EVICTIONS_KEPT = 64
_CHANGES_KEPT = 16


class Run:
    def __init__(
        self,
        record: RunRecord,
        timing: Timing,
        actions: list[Action],
        now: float,
        measuring: Measuring | None = None,
    ) -> None:
        self.record = record
        self.leavers = {leaver.id: leaver for leaver in record.leavers}
        gone = {departure.id for departure in (*record.leavers, *record.evicted)}
        members = (member.id for member in record.plan.members if member.id not in gone)
        self.presence = Presence(members, record.accepting, timing, now)
        self.measuring = measuring or Measuring(
            record.plan.run_id, record.verdict.secret, record.links, timing, actions
        )
        self.freeze: Freeze | None = None
        self.reason = ""
        """That of the latest decision."""
        self._timing = timing
        self._actions = actions
        self._waiting_room = WaitingRoom(self.measuring)
        self._is_end_noted = False
        self._unheard_since: float | None = now
        """When it was read from the store, until one of its members calls."""
        self._retries = Retries()
        self._round_trip_seconds = record.plan.round_trip_seconds
        self._warned_call: int | None = None
        self._unsaved = False

    @property
    def plan(self) -> Plan:
        return self.record.plan

    @property
    def has_ended(self) -> bool:
        return self.record.has_ended

    @property
    def joiners(self) -> dict[int, Hello]:
        return self._waiting_room.joiners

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

    def removed(self) -> list[Departure]:
        """Those that were sent away, and that no verdict has gone without yet."""
        return [leaver for leaver in self.leavers.values() if not leaver.has_said_goodbye]

    def has_had(self, worker: int) -> bool:
        return self.record.has_had(worker)

    def has_lost(self, worker: int, now: float) -> bool:
        return worker not in self.presence or self._absence_of(worker, now) is not None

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

    def set_owns_name(self, owns_name: bool) -> None:
        self.record = replace(self.record, owns_name=owns_name)
        self._unsaved = True
        for worker in [] if owns_name else list(self.joiners):
            self._refuse(worker, "the run ended before this worker could join it")

    def name_of(self, worker: int) -> str:
        known: list[Departure | Member] = [*self.record.evicted, *self.plan.members]
        return next((printable(each.name) for each in known if each.id == worker), "a worker")

    # Events.

    def start(self, now: float) -> None:
        self._unheard_since = None
        for member in self.plan.members:
            self.presence.connect(member.id, now)
        reason = f"started with {listed(self.plan.names)}"
        self._note(NoteChange(self.plan, len(self.plan.members), reason, self.record.encryption))
        self._announce(now)
        self._log(reason)

    def note_end(self, now: float) -> None:
        """Tells the history, once."""
        if not self._is_end_noted:
            self._is_end_noted = True
            has_exited = {w: self._has_exited(w, now) for w in self.presence.absent}
            leavers, was_heard = self.leavers.values(), self._unheard_since is None
            outcome = outcomes.outcome_of(self.record, leavers, has_exited, was_heard=was_heard)
            self._note(NoteOutcome(self.plan, *outcome))
            if has_exited and self.is_deserted(now):
                self.record = replace(self.record, was_deserted=True)
                self._save()  # With the outcome, so that no restart finds one without the other.

    def add_joiner(self, hello: Hello, now: float) -> None:
        self._survey_links_of(hello, now)
        self.joiners[hello.id] = hello

    def reconnect(self, hello: Hello, now: float) -> None:
        """Repeats whatever a member may have missed."""
        if not (self.presence.connected or self.has_ended):
            self._is_end_noted = False
            self._note(NoteOutcome(self.plan, history.RUNNING))
        if self.record.was_deserted:
            self.record, self._unsaved = replace(self.record, was_deserted=False), True
        self._unheard_since = None
        self.presence.connect(hello.id, now)
        self._remember_tokens([hello])
        self._send([hello.id], Welcome())
        if self.record.verdict.closes >= hello.epoch:
            self._send([hello.id], self._verdict())
        if self.has_ended:
            return
        if self.freeze:
            self._send([hello.id], Notice(self.plan.epoch, describe=self.freeze.describing))
        elif self.leavers:
            self._send([hello.id], Notice(self.plan.epoch, after_call=self._last_whole_call()))
        if self._waiting_room.applicants():
            self._send([hello.id], Hint(self.plan.epoch))
        if self.is_draining(hello.id):
            self._send([hello.id], Drain())

    def receive(self, worker: int, message: WorkerMessage, now: float) -> None:
        if worker in self.presence.connected:
            self.presence.hear(worker, message, now)
        elif worker not in self.joiners:
            return
        if isinstance(message, Probed):
            self.note_probe(worker, message, now)
        elif isinstance(message, Measured):
            self.measuring.note(self.joiners.get(worker) or self._member(worker), message, now)
            self._review_applications(now)
        elif worker in self.joiners:
            if isinstance(message, Join):
                self._waiting_room.apply(worker, message)
                self._review_applications(now)
        elif isinstance(message, Leave):
            self._leave(worker, message, now)
        elif isinstance(message, Report) and message.epoch == self.plan.epoch:
            self._report(worker, message, now)

    def note_probe(self, prober: int, probed: Probed, now: float) -> None:
        if probed.answer is Answer.UNTRIED:
            return
        self._round_trip_seconds = max(self._round_trip_seconds, probed.round_trip_seconds)
        freeze, is_new = self.freeze, probed.target not in self.presence.accepting
        self.presence.note_probe(probed, now)
        self._unsaved |= is_new and probed.target in self.presence.accepting
        if freeze is None or probed.answer.shows_life or probed.target not in self.presence:
            return
        is_telling = prober in self.presence and probed.target in self.presence.accepting
        if is_telling and probed.asked_at == freeze.probed_links_at:
            freeze.failed_probes.add(Link((prober, probed.target)))
        if probed.target in self.presence.absent:
            self._decide_if_ready(now)

    def disconnect(self, worker: int, now: float) -> None:
        if worker in self.joiners:
            if heir := self._waiting_room.lose(worker, now):
                self._survey_links_of(heir, now)
        elif worker in self.plan.ranks:
            self.measuring.drop(self._member(worker), now)
        self.presence.disconnect(worker, now)
        absent = self.presence.absent
        if worker in absent and len(absent) <= _MOST_ABSENT_FOR_A_PROMPT_DECISION:
            self._decide(now)

    def tick(self, now: float) -> None:
        if self._unsaved:
            self._save()
        if self.has_ended:
            return
        if self.joiners:
            self.probe_from_outside(next(iter(self.joiners)), now)
        self.measuring.tick(now)
        self._review_applications(now)
        self._warn_of_stall()
        self._decide(now)

    def probe_from_outside(self, newcomer: int, now: float) -> None:
        """When no member can be heard, a newcomer finds out whether any is alive."""
        if not self.presence.connected:
            due = decision.due_for_probe(list(self.presence.absent), self.presence, now)
            self._probe_members([newcomer], due, now)

    def _survey_links_of(self, joiner: Hello, now: float) -> None:
        """One from a new host first finds out how the network lies, for the plan that admits it."""
        heard = [member for member in self.plan.members if member.id in self.presence.connected]
        if self.record.settings.measure:
            positions = {host: position for position, host in enumerate(ring_hosts(self.plan))}
            heard.sort(key=lambda member: positions[member.host])
            self._waiting_room.measure(joiner, heard, now)
        elif heard and all(member.host != joiner.host for member in heard):
            target = max(heard, key=lambda member: member.id in self.presence.accepting)
            # Dated so, a failure of this probe is no evidence against the member.
            self._probe([joiner.id], [target.id], NEVER)

    def _review_applications(self, now: float) -> None:
        if self._waiting_room.count_measured_applications():
            if self._waiting_room.applicants():
                self._send(self.presence.connected, Hint(self.plan.epoch))
            self._decide_if_ready(now)

    def _leave(self, worker: int, leave: Leave, now: float) -> None:
        is_news = not self.leavers or leave.last_call < self._last_whole_call()
        reason = f"left after {printable(leave.reason[:500])}" if leave.reason else "left"
        if leave.reason:
            reason = next((d.reason for d in self.record.drained if d.id == worker), reason)
        self._depart(worker, reason, leave.last_call, is_orderly=not leave.reason)
        if self._keep(leave.kept) and (self.presence.connected or self.presence.absent):
            self._save()  # Unlike a member, a leaver cannot say it again after a restart.
        if is_news and not self.has_ended:
            self._send(self.presence.connected, Notice(self.plan.epoch, leave.last_call))
        self._decide_if_ready(now)

    def _report(self, worker: int, report: Report, now: float) -> None:
        if not self.has_ended:
            self._keep(report.kept)
            freeze = self._freeze(now, describe=report.cause is Cause.MISMATCH)
            freeze.add(worker, replace(report, kept=None), now)
            self._decide_if_ready(now)

    def _keep(self, kept: Kept | None) -> bool:
        """Returns whether it is news. Every member has finished the calls before the latest."""
        record = self.record
        latest = record.kept.call if record.kept else record.verdict.committed
        if kept is None or kept.call <= latest or self.has_ended:
            return False
        self.record = replace(record, kept=kept)
        return True

    # An operator's commands. Each is stored before the operator hears that it is done.

    def is_draining(self, worker: int) -> bool:
        return any(each.id == worker for each in self.record.drained)

    def drain(self, worker: int, operator: str) -> None:
        others = (d for d in self.record.drained if d.id != worker and d.id in self.plan.ranks)
        notice = Departure(worker, self._member(worker).name, f"was drained by {operator}")
        self.record = replace(self.record, drained=(*others, notice))
        self._save()
        self._send([worker], Drain())
        self._log(f"{operator} gave notice to {self.name_of(worker)}")

    def evict(self, worker: int, operator: str, now: float) -> None:
        self._depart(worker, f"was removed by {operator}", -1, is_orderly=False)
        self.record = replace(self.record, evictions=self.record.evictions + 1)
        self._save()
        self._actions.append(evict(worker, self.leavers.values()))
        self._freeze(now)

    def stop(self, operator: str, now: float) -> None:
        self.record = replace(self.record, stopped_by=operator)
        self._save()
        self._decide(now)

    # Decisions.

    def _decide_if_ready(self, now: float) -> None:
        """Spares a large run a full look for each report."""
        presence, freeze = self.presence, self.freeze
        has_all = freeze is not None and len(freeze.reports) >= len(presence.connected)
        if has_all and len(presence.absent) <= _MOST_ABSENT_FOR_A_PROMPT_DECISION:
            self._decide(now)

    def _decide(self, now: float) -> None:
        while not self.has_ended:
            state = decision.RunState(
                self.record, self.leavers, self._waiting_room.applicants(), self._retries
            )
            step = decision.decide(state, self.freeze, self.presence, now)
            self.reason = step.reason
            match step:
                case decision.Wait():
                    return
                case decision.ProbeMembers(_, suspects):
                    self._probe_members(self._probers(now), suspects, now)
                    return
                case decision.ProbeLinks(_, ends):
                    assert self.freeze is not None
                    self.freeze.probed_links_at = now
                    self._probe(self.presence.connected, ends, now)
                case decision.FreezeEpoch():
                    self._freeze(now)
                case decision.RefuseJoiners(_, refusals):
                    for worker, reason in refusals.items():
                        self._refuse(worker, reason)
                case decision.Conclude():
                    self._conclude(step, now)
                    return

    def _freeze(self, now: float, *, describe: bool = False) -> Freeze:
        is_first = self.freeze is None
        freeze = self.freeze = self.freeze or Freeze(now)
        if is_first:
            self.reason = "the verdict waits for the members' reports"
        if is_first or (describe and not freeze.describing):
            freeze.describing = describe
            self._send(self.presence.connected, Notice(self.plan.epoch, describe=describe))
        return freeze

    def _conclude(self, step: decision.Conclude, now: float) -> None:
        """Stores the verdict, and then sends it."""
        old, members, losses, reason = self.plan, step.members, step.losses, step.reason
        evicted = [
            self.leavers.get(worker) or Departure(worker, self._member(worker).name, loss.reason)
            for worker, loss in losses.items()
        ]
        change = [Change(old.epoch + bool(members), reason)] if reason else []
        verdict = replace(
            self.record.verdict,
            closes=old.epoch,
            committed=step.committed,
            failure=step.failure,
            reason=reason,
            lost=tuple(losses),
            kept=judgement.to_hand_on(self.record.kept, self.freeze),
        )
        hosts = {worker.host for worker in members} | {each.host for each in self.joiners.values()}
        seen = Observations(self._round_trip_seconds, self.measuring.keep_only(hosts))
        self.record = replace(
            self.record,
            plan=next_plan(old, self.record.settings, members, seen) if members else old,
            links=tuple(seen.links),
            verdict=verdict,
            kept=None,
            evicted=(*self.record.evicted, *evicted)[-max(_EVICTIONS_KEPT, len(evicted)) :],
            changes=(*self.record.changes, *change)[-_CHANGES_KEPT:],
            evictions=self.record.evictions + len(losses.keys() - self.leavers.keys()),
        )
        self.freeze, self.leavers, self._retries = None, {}, step.retries
        self._remember_tokens(self.joiners[m.id] for m in members if m.id not in old.ranks)
        if reason:
            account = reason + _namesakes(old, members, losses)
            self._note(NoteChange(self.plan, len(members), account, self.record.encryption))
            self.presence.forget_paces()  # The wait for this verdict was no straggler's fault.
        for worker in losses:
            self.presence.forget(worker)
        for member in members:
            if member.id not in old.ranks:
                self._waiting_room.remove(member.id)
                self.presence.connect(member.id, now)
                self.presence[member.id].progress = Progress(entered=step.committed)
        if self.has_ended:
            self.note_end(now)

        self._announce(now)
        for departure in evicted:
            fault = losses[departure.id].fault
            if fault is eviction.Fault.MISFIT:
                self._refuse(departure.id, f"this worker {departure.reason}")
            elif fault is eviction.Fault.STOPPED and step.failure:
                self._send([departure.id], Dismissal(step.failure))
            else:
                self._actions.append(evict(departure.id, [departure]))
        if self.has_ended:
            self._log(f"ended: {step.failure.message if step.failure else reason}", logging.WARNING)
        elif reason:
            text = f"epoch {self.plan.epoch} has {len(members)} workers: {reason}"
            self._log(text, logging.WARNING)

    def _announce(self, now: float) -> None:
        self._save()
        self._send(self.presence.connected, self._verdict())
        if self.has_ended:
            return
        self._actions.append(Publish(self.plan))
        if self._waiting_room.applicants():
            self._send(self.presence.connected, Hint(self.plan.epoch))
        # Once a member's port has answered, its refusal will show at once that the member died.
        members = self.plan.members
        for neighbour, member in zip((members[-1], *members), members, strict=False):
            if member is not neighbour and member.id not in self.presence.accepting:
                self._probe([neighbour.id], [member.id], now)

    # Probes.

    def _probers(self, now: float) -> list[int]:
        """A few of the members that can answer. The newest joiners serve only if no other can."""
        committed, ranks = self.record.verdict.committed, self.plan.ranks

        def unfitness(worker: int) -> tuple[bool, bool]:
            is_new = not eviction.holds_state(self._member(worker), committed)
            return self.presence.is_quiet(worker, now), is_new

        best = heapq.nsmallest(
            _PROBERS, self.presence.connected, lambda w: (unfitness(w), ranks[w])
        )
        return [worker for worker in best if unfitness(worker) == unfitness(best[0])]

    def _probe_members(self, probers: Iterable[int], suspects: Sequence[int], now: float) -> None:
        for worker in suspects:
            self.presence[worker].probes.asked_at = now
        if suspects:
            self._probe(probers, suspects, now)

    def _probe(self, probers: Iterable[int], workers: Iterable[int], now: float) -> None:
        targets = tuple(Target(worker, self._member(worker).address) for worker in workers)
        self._send(probers, Probe(now, targets, self._timing.probe))

    def _absence_of(self, worker: int, now: float) -> eviction.Loss | None:
        return eviction.absence_of(worker, self.presence, link_broke=False, now=now)

    def _has_exited(self, worker: int, now: float) -> bool:
        loss = self._absence_of(worker, now)
        return self.presence[worker].closed_cleanly or bool(loss and loss.is_gone)

    # Stalls.

    def late_members(self, call: int) -> list[Member]:
        """The members that are not known to have entered `call`."""
        heard = self.presence.connected
        members = self.plan.members
        return [m for m in members if m.id not in heard or heard[m.id].progress.entered < call]

    def _warn_of_stall(self) -> None:
        warn_after_seconds = min(STALL_WARNING_SECONDS, self.record.timeout_seconds / 2)
        stalled = self.presence.stalled_calls()
        call = next((each for each in stalled if each.stalled_seconds >= warn_after_seconds), None)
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

    def _depart(self, worker: int, reason: str, last_call: int, *, is_orderly: bool) -> None:
        name = self._member(worker).name
        self.leavers[worker] = Departure(worker, name, reason, last_call, is_orderly)
        self.presence.forget(worker)
        self._unsaved = True

    def _refuse(self, joiner: int, reason: str) -> None:
        if joiner in self.presence:
            self._depart(joiner, "was turned away", self.record.verdict.committed, is_orderly=False)
        self._waiting_room.remove(joiner)
        self._actions.append(dismiss(joiner, FailureKind.REFUSED, reason))

    def _verdict(self) -> Verdict:
        return replace(
            self.record.verdict,
            plan=None if self.has_ended else self.plan,
            dead_after_seconds=self._timing.dead_after,
            timeout_seconds=self.record.timeout_seconds,
        )

    def _last_whole_call(self) -> int:
        return min(leaver.last_call for leaver in self.leavers.values())

    def _member(self, worker: int) -> Member:
        return self.plan.members[self.plan.ranks[worker]]

    def _remember_tokens(self, hellos: Iterable[Hello]) -> None:
        known = self.record.token_digests
        if new := {hello.token_digest for hello in hellos}.difference(known):
            self.record = replace(self.record, token_digests=(*known, *new)[-MAX_WORKERS:])
            self._unsaved = True

    def _note(self, entry: NoteChange | NoteOutcome) -> None:
        """A subgroup's changes repeat its job's, so it has no history of its own."""
        if not self.record.is_subgroup:
            self._actions.append(entry)

    def _save(self) -> None:
        leavers, accepting = tuple(self.leavers.values()), tuple(self.presence.accepting)
        self.record = replace(self.record, leavers=leavers, accepting=accepting)
        self._unsaved = False
        self._actions.append(Save(self.record))

    def _send(self, workers: Iterable[int], message: CoordinatorMessage) -> None:
        self._actions.append(Send(tuple(workers), message))

    def _log(self, text: str, level: int = logging.INFO) -> None:
        self._actions.append(Log(f"job {printable(self.plan.job)}: {text}", level))


def _namesakes(old: Plan, members: Sequence[Member], lost: Container[int]) -> str:
    """Says who came or went where a name cannot, as when each host has its own `worker-0`."""
    everyone = [*old.members, *(member for member in members if member.id not in old.ranks)]
    counts = collections.Counter(member.name for member in everyone)
    changed = (m for m in everyone if m.id in lost or m.id not in old.ranks)
    places = listed(f"{m.name} at {m.address}" for m in changed if counts[m.name] > 1)
    return places and f" ({places})"
