"""All the jobs of one coordinator: it seats each worker, and hands events to the worker's run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ringfold_protos.limits import MAX_JOBS, MAX_WORKERS
from ringfold_protos.protocol import history
from ringfold_protos.protocol.messages import (
    DialBack,
    DialBackFailed,
    FailureKind,
    Hello,
    Leave,
    Measured,
    Probed,
    Progress,
    Relayed,
    Report,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.rpc import RETURN_SECONDS
from ringfold_protos.protocol.timing import Timing
from ringfold_protos.text import printable
from ringfold_server.planning.placement import Refusal
from ringfold_server.planning.planner import Observations, first_plan
from ringfold_server.runs import admission, rivals
from ringfold_server.runs.actions import Action, Log, RunRecord, Send, dismiss, farewell
from ringfold_server.runs.false_starts import FalseStarts
from ringfold_server.runs.former_runs import FormerRuns
from ringfold_server.runs.lobby import Job, Lobby
from ringfold_server.runs.measuring import Measuring
from ringfold_server.runs.run import Run

_FORGOTTEN = "the coordinator has lost its record of the run"


@dataclass(frozen=True)
class Policy:
    dead_after: float = 10.0
    default_topology: bytes = b""
    has_predecessor: bool = True
    """Whether runs may exist that an earlier coordinator at this address started."""

    @property
    def timing(self) -> Timing:
        return Timing(self.dead_after)


class Coordinator:
    """Each public event returns the actions that it calls for."""

    def __init__(
        self,
        policy: Policy,
        records: Iterable[RunRecord],
        random_bytes: Callable[[int], bytes],
        now: float,
    ) -> None:
        self._policy = policy
        self._random_bytes = random_bytes
        self.actions: list[Action] = []
        """Those that the present event has called for so far."""
        records = list(records)
        self.runs = {
            record.plan.run_id: Run(record, policy.timing, self.actions, now)
            for record in records
            if not record.is_over
        }
        self.former = FormerRuns((record for record in records if record.is_over), self.actions)
        self.lobbies: dict[Job, Lobby] = {}
        self.false_starts = FalseStarts(random_bytes, self.actions)
        self.workers: dict[int, Hello] = {}
        """The connected ones. Each is in a lobby, in a run, held, benched, or an orphan."""
        self._named = {_job_of(run): run for run in self.runs.values() if run.record.owns_name}
        self._run_of: dict[int, Run] = {}
        self._held: dict[int, float] = {}
        """When each newcomer came whose place depends on whether others are alive."""
        self._benched: set[int] = set()
        """Those that missed a roll call. They are seated anew when they are next heard."""
        self.orphans: dict[int, Hello] = {}
        """Members of runs that the store does not hold."""
        self.orphans_progress: dict[int, Progress] = {}
        # Until orphans have had time to call back, new elastic workers could split their run.
        self._orphans_due = now + (RETURN_SECONDS if policy.has_predecessor else 0)
        self.now = now
        """The time of the latest tick."""

    def plan_of(self, name: str) -> Plan | None:
        """If several launches have that name, the latest's."""
        return next(
            (run.plan for job, run in reversed(self._named.items()) if job[0] == name), None
        )

    def waiting_workers(self) -> list[Hello]:
        """The connected ones that are members of no run: founders, joiners and held newcomers."""
        joiners = {worker for run in self.runs.values() for worker in run.joiners}
        founders = {worker for lobby in self.lobbies.values() for worker in lobby.waiting}
        waiting = joiners | founders | self._held.keys() | self._benched
        return [hello for worker, hello in self.workers.items() if worker in waiting]

    def turn_away(self, worker: int, kind: FailureKind, message: str, now: float) -> None:
        """For a worker that is no member of a run that the store holds."""
        self.actions.append(dismiss(worker, kind, message))
        self._unseat(worker, now)

    def restore(self, record: RunRecord, now: float) -> None:
        """For a silent run that `former` has given back."""
        self.runs[record.plan.run_id] = Run(record, self._policy.timing, self.actions, now)

    def connect(self, hello: Hello, now: float) -> list[Action]:
        """A worker that is still seated, on a stream that it has given up, is seated anew."""
        self._unseat(hello.id, now)
        if not hello.settings.topology:
            settings = replace(hello.settings, topology=self._policy.default_topology)
            hello = replace(hello, settings=settings)
        self.workers[hello.id] = hello
        self._seat(hello, now, now)
        return self.take_actions()

    def receive(self, worker: int, message: WorkerMessage, now: float) -> list[Action]:
        if isinstance(message, Relayed):
            self._relay(worker, message)
        elif run := self._run_of.get(worker):
            run.receive(worker, message, now)
            self._review(run, now)
        elif worker in self.orphans and isinstance(message, Report):
            self._end_orphaned_run(self.orphans[worker].run_id)
        elif worker in self.orphans and isinstance(message, Progress):
            self.orphans_progress[worker] = message
        elif worker in self._benched and not isinstance(message, Leave):
            self._benched.remove(worker)
            self._seat(self.workers[worker], now, now)
        elif worker in self._held and isinstance(message, Probed):
            if run := self._named.get(_job_of(self.workers[worker])):
                run.note_probe(worker, message, now)
        elif lobby := self._lobby_of(worker):
            if isinstance(message, Progress):
                self.actions.append(Send((worker,), Welcome(present=len(lobby.waiting))))
            elif isinstance(message, Probed):
                lobby.note_answer(worker, message)
            elif isinstance(message, Measured) and lobby.measuring:
                lobby.measuring.note(self.workers[worker], message, now)
            if isinstance(message, Probed | Measured):
                self._start_if_ready(_job_of(self.workers[worker]), now)
        if isinstance(message, Leave):
            self._unseat(worker, now)
        return self.take_actions()

    def disconnect(self, worker: int, now: float) -> list[Action]:
        self._unseat(worker, now)
        return self.take_actions()

    def tick(self, now: float) -> list[Action]:
        self.now = now
        for run in list(self.runs.values()):
            if not run.is_idle or run.is_over(now):
                run.tick(now)
                self._review(run, now)
        self._end_rivals(now)
        self.false_starts.tick(now)
        held, self._held = self._held, {}
        for worker, arrived_at in held.items():
            self._seat(self.workers[worker], arrived_at, now)
        for job, lobby in list(self.lobbies.items()):
            if lobby.measuring:
                lobby.measuring.tick(now)
                self._start_if_ready(job, now)
            self._start_subgroup_without_the_lost(job, lobby, now)
        return self.take_actions()

    def _relay(self, worker: int, message: Relayed) -> None:
        """Passes a message on within its job. Its link's handshake then checks the run's secret."""
        sender, peer = self.workers.get(worker), self.workers.get(message.peer)
        if sender and peer and _job_of(sender) == _job_of(peer):
            if isinstance(message, DialBack):
                message = replace(message, address=sender.address)
            self.actions.append(Send((peer.id,), replace(message, peer=worker)))
        elif isinstance(message, DialBack):
            link = message.run_id, message.epoch, message.channel, message.peer
            answer = DialBackFailed(*link, "it is not connected to the coordinator")
            self.actions.append(Send((worker,), answer))

    # Seating.

    def _seat(self, hello: Hello, arrived_at: float, now: float) -> None:
        try:
            admission.check_hello(hello)
            if record := self.former.wake(hello):
                self.restore(record, now)
            run = self.runs.get(hello.run_id) if hello.run_id else self._run_that_started(hello)
            if hello.run_id or run:
                self._seat_again(hello, run, now)
            elif not self._seat_newcomer(hello, arrived_at, now):
                self._held[hello.id] = arrived_at
        except Refusal as refusal:
            self.actions.append(dismiss(hello.id, FailureKind.REFUSED, str(refusal)))

    def _run_that_started(self, hello: Hello) -> Run | None:
        """Finds the run of a founder that lost its stream before the first plan reached it."""
        runs = (run for run in self.runs.values() if run.plan.job == hello.job)
        return next((run for run in runs if hello.id in run.presence), None)

    def _seat_again(self, hello: Hello, run: Run | None, now: float) -> None:
        if run is None or hello.epoch > run.plan.epoch:
            if hello.epoch == 0:
                raise Refusal("the run ended before this worker could join it")
            if eviction := self.former.eviction_of(hello):
                self.actions.append(eviction)
            else:
                self._adopt(hello, run, now)
        elif hello.id in run.presence:
            self._run_of[hello.id] = run
            run.reconnect(hello, now)
            self._reclaim_name(run, now)
        elif hello.epoch == 0 and not run.has_had(hello.id):
            self._seat_joiner(hello, run, now)
        else:
            self.actions.append(farewell(hello.id, run.record, run.leavers.values()))

    def _seat_newcomer(self, hello: Hello, arrived_at: float, now: float) -> bool:
        """Returns False if it cannot be seated yet."""
        job = _job_of(hello)
        if any(_job_of(orphan) == job for orphan in self.orphans.values()):
            raise Refusal(f"the job is running, but {_FORGOTTEN} and can admit nobody")
        if run := self._named.get(job):
            self._review(run, now, name_wanted=True)
        run = self._named.get(job)
        if run is None:
            may_split_a_run = (
                hello.settings.elastic and not hello.parent and now < self._orphans_due
            )
            return not may_split_a_run and self._seat_founder(hello, arrived_at, now)
        if not run.presence.connected:
            run.probe_from_outside(hello.id, now)
            return False
        self._seat_joiner(hello, run, now)
        return True

    def _seat_founder(self, hello: Hello, arrived_at: float, now: float) -> bool:
        job = _job_of(hello)
        if job not in self.lobbies:
            self._make_room(now)
        lobby = self.lobbies.get(job) or Lobby(hello)
        if hello.settings.elastic and not lobby.has_room_for(hello.replica):
            return False  # Its replica joins once the others have started the run.
        if hello.settings.elastic and not hello.parent and lobby.has_rival_for(hello):
            # Each launcher counts from 0, so this one joins later, unless the other is frozen.
            self._call_roll_for(lobby, arrived_at, now)
            return False
        try:
            lobby.add(hello)
        except Refusal:
            if lobby.parent or not lobby.waiting or not self._call_roll_for(lobby, arrived_at, now):
                raise
            return False
        self.lobbies[job] = lobby
        self.false_starts.cancel(job)
        self.actions.append(Send((hello.id,), Welcome(present=len(lobby.waiting))))
        if lobby.is_full and not lobby.parent and len(lobby.waiting) > 1:
            self.actions.extend(lobby.call_roll(now))
        self._start_if_ready(job, now)
        return True

    def _call_roll_for(self, lobby: Lobby, arrived_at: float, now: float) -> bool:
        """For a newcomer that others stand in the way of. Returns False once all have answered."""
        if lobby.roll_called_at < arrived_at and not lobby.is_full:
            self.actions.extend(lobby.call_roll(now))
        is_open = bool(lobby.unanswered)
        for worker in lobby.absentees(now):
            self._leave_lobby(worker, now)
            self._benched.add(worker)
        return is_open

    def _seat_joiner(self, hello: Hello, run: Run, now: float) -> None:
        if not run.record.owns_name:
            raise Refusal("the run ended before this worker could join it")
        if hello.parent or run.record.is_subgroup or not run.record.settings.elastic:
            raise Refusal(
                f"the job is already running with its {len(run.plan.members)} workers. "
                "Use another job name, or start the job with min_workers so that it admits more"
            )
        admission.check_same_job(hello, run.record.settings, founding=False)
        admission.check_reachable(hello, run.plan.members)
        admission.check_index_is_free(hello, run.joiners.values())
        heard = (self.workers[worker] for worker in (*run.presence.connected, *run.joiners))
        admission.check_together([hello, *heard])
        if len(run.joiners) >= MAX_WORKERS:
            raise Refusal(f"the job is at its limit of {MAX_WORKERS} waiting workers")
        self._run_of[hello.id] = run
        self.actions.append(Send((hello.id,), Welcome(joins_run=run.plan.run_id)))
        run.add_joiner(hello, now)

    def _unseat(self, worker: int, now: float) -> None:
        self._leave_lobby(worker, now)
        if run := self._run_of.pop(worker, None):
            run.disconnect(worker, now)
            self._review(run, now)
        self._benched.discard(worker)
        for seats in (self.workers, self._held, self.orphans, self.orphans_progress):
            seats.pop(worker, None)

    def _lobby_of(self, worker: int) -> Lobby | None:
        lobby = self.lobbies.get(_job_of(self.workers[worker])) if worker in self.workers else None
        return lobby if lobby and worker in lobby.waiting else None

    def _leave_lobby(self, worker: int, now: float) -> None:
        if lobby := self._lobby_of(worker):
            lobby.remove(worker, now)
            if not lobby.waiting:
                del self.lobbies[job := _job_of(self.workers[worker])]
                self.false_starts.suspect(job, lobby, now)

    # The life of a run.

    def _make_room(self, now: float) -> None:
        """A run with no member connected takes no job's place, but those have a limit too."""
        if len(self.lobbies) + len(self.runs) < MAX_JOBS:
            return
        empty = [run for run in self.runs.values() if not run.presence.connected]
        if len(self.lobbies) + len(self.runs) - len(empty) >= MAX_JOBS:
            raise Refusal(f"the coordinator is at its limit of {MAX_JOBS} jobs")
        if len(empty) > MAX_JOBS:
            self._forget(max(empty, key=lambda run: run.presence.empty_for(now)), now)

    def _start_if_ready(self, job: Job, now: float) -> None:
        lobby = self.lobbies[job]
        try:
            lobby.prepare(self._new_measuring, now)
        except Refusal as refusal:
            self._close_lobby(job, FailureKind.REFUSED, str(refusal))
            return
        if lobby.is_ready:
            self._start(job, now)

    def _new_measuring(self) -> Measuring:
        """It holds the id and the secret of the run to come, which its links already need."""
        run_id, secret = self._random_bytes(16).hex(), self._random_bytes(32)
        return Measuring(run_id, secret, (), self._policy.timing, self.actions)

    def _start(self, job: Job, now: float) -> None:
        lobby = self.lobbies[job]
        founders = list(lobby.waiting.values())
        measuring = lobby.measuring or self._new_measuring()
        round_trip_seconds = lobby.round_trip_seconds
        if parent := self._parent_of(lobby):
            round_trip_seconds = parent.plan.round_trip_seconds
            measuring.links.update(parent.measuring.links)
        links = measuring.keep_only({hello.host for hello in founders})
        try:
            seen = Observations(round_trip_seconds, links)
            plan = first_plan(measuring.run_id, lobby.settings, founders, seen)
        except Refusal as refusal:
            self._close_lobby(job, FailureKind.REFUSED, str(refusal))
            return
        del self.lobbies[job]
        record = RunRecord(
            lobby.settings,
            plan,
            Verdict(closes=0, committed=-1, plan=None, secret=measuring.secret),
            timeout_seconds=min(hello.timeout_seconds for hello in founders),
            is_subgroup=lobby.parent is not None,
            accepting=self._accepting(lobby),
            launch=job[1],
            links=links,
            split_from=lobby.parent.root_job if lobby.parent else "",
            token_digests=tuple({hello.token_digest for hello in founders}),
        )
        run = Run(record, self._policy.timing, self.actions, now, measuring)
        self.runs[plan.run_id] = self._named[job] = run
        self._run_of.update(dict.fromkeys(lobby.waiting, run))
        run.start(now)

    def _parent_of(self, lobby: Lobby) -> Run | None:
        return self.runs.get(lobby.parent.run_id) if lobby.parent else None

    def _accepting(self, lobby: Lobby) -> tuple[int, ...]:
        """A subgroup's members have the data ports that they have in its parent."""
        if (parent := self._parent_of(lobby)) is None:
            return tuple(lobby.accepting)
        ports = {m.address for m in parent.plan.members if m.id in parent.presence.accepting}
        return tuple(hello.id for hello in lobby.waiting.values() if hello.address in ports)

    def _start_subgroup_without_the_lost(self, job: Job, lobby: Lobby, now: float) -> None:
        if lobby.parent is None or (parent := self._parent_of(lobby)) is None:
            return
        missing = [w for rank, w in enumerate(lobby.parent.siblings) if not lobby.has_rank(rank)]
        lost = [worker for worker in missing if parent.has_lost(worker, now)]
        if lost and not lobby.settings.elastic:
            message = f"{parent.name_of(lost[0])} was lost before the subgroup started"
            self._close_lobby(job, FailureKind.WORKER_LOST, f"{message}. Restart the job")
        elif lost == missing:
            self._start(job, now)

    def _close_lobby(self, job: Job, kind: FailureKind, message: str) -> None:
        lobby = self.lobbies.pop(job)
        self.actions.extend(dismiss(worker, kind, message) for worker in lobby.waiting)
        self.false_starts.note(job, lobby, history.FAILED, message)

    def _review(self, run: Run, now: float, *, name_wanted: bool = False) -> None:
        """Frees a run's name, and then forgets the run, as soon as each is right."""
        if run.seems_over(now):
            run.note_end(now)
        if run.is_over(now):
            self._forget(run, now, may_wake=not (run.has_ended or run.is_deserted(now)))
        elif run.record.owns_name and run.yields_name(now, wanted=name_wanted):
            self._release_name(run)

    def _release_name(self, run: Run) -> None:
        run.set_owns_name(False)
        if self._named.get(_job_of(run)) is run:
            del self._named[_job_of(run)]

    def _reclaim_name(self, run: Run, now: float) -> None:
        """An elastic run that seemed lost admits workers again, unless it was replaced."""
        job = _job_of(run)
        if run.record.settings.elastic and not run.has_ended and job not in self._named:
            run.set_owns_name(True)
            self._named[job] = run
            if lobby := self.lobbies.pop(job, None):
                self._held.update(dict.fromkeys(lobby.waiting, now))

    def _forget(self, run: Run, now: float, *, may_wake: bool = False) -> None:
        self._release_name(run)
        if self.runs.pop(run.plan.run_id, None):
            run.note_end(now)
            self.former.add(run, may_wake=may_wake)

    def _end_rivals(self, now: float) -> None:
        runs = ((_job_of(run), run) for run in self.runs.values())
        orphans = ((_job_of(h), h, self.orphans_progress.get(h.id)) for h in self.orphans.values())
        for loser, winner in rivals.outrun(runs, orphans):
            why = f"another run of the job is at step {winner.step}, and this one at {loser.step}"
            for worker in loser.workers:
                if loser.run is None:
                    self.turn_away(worker, FailureKind.EVICTED, f"{why}, so this one stops", now)
                elif worker in loser.run.presence:
                    loser.run.evict(worker, f"the coordinator, since {why}", now)
            if loser.run is not None:
                self._release_name(loser.run)
            if winner.run is not None:
                self._reclaim_name(winner.run, now)

    # Runs that the store does not hold.

    def _adopt(self, hello: Hello, stale: Run | None, now: float) -> None:
        if stale:  # The store is an old copy, whose next verdict would reuse an epoch.
            self._forget(stale, now)
            for worker in [w for w, run in self._run_of.items() if run is stale]:
                self.orphans[worker] = self.workers[worker]
                del self._run_of[worker]
        if all(orphan.run_id != hello.run_id for orphan in self.orphans.values()):
            text = f"job {printable(hello.job)}: carries on until its first fault, as {_FORGOTTEN}"
            self.actions.append(Log(text))
        self.orphans[hello.id] = hello
        self.actions.append(Send((hello.id,), Welcome()))
        if (job := _job_of(hello)) in self.lobbies:
            self._close_lobby(job, FailureKind.REFUSED, f"the job is running, but {_FORGOTTEN}")

    def _end_orphaned_run(self, run_id: str) -> None:
        message = (
            f"{_FORGOTTEN} and cannot settle a fault, so the outcome is unknown and the group is "
            "closed. Restart the job, and keep the coordinator's --state-dir"
        )
        for worker in [w for w, hello in self.orphans.items() if hello.run_id == run_id]:
            del self.orphans[worker]
            self.actions.append(dismiss(worker, FailureKind.COORDINATOR_LOST, message))

    def take_actions(self) -> list[Action]:
        actions = self.actions.copy()
        self.actions.clear()
        return actions


def _job_of(party: Hello | Run) -> Job:
    if isinstance(party, Run):
        return party.plan.job, party.record.launch
    return party.job, party.launch
