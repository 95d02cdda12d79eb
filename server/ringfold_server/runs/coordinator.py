"""All the jobs of one coordinator: it seats each worker, and hands events to the worker's run."""

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ringfold_protos.limits import MAX_JOBS, MAX_WORKERS
from ringfold_protos.protocol.messages import (
    FailureKind,
    Hello,
    Leave,
    Progress,
    Report,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.rpc import RECONNECT_SECONDS
from ringfold_protos.protocol.status import EndedRun
from ringfold_protos.text import printable
from ringfold_server.planning.placement import Refusal
from ringfold_server.planning.planner import first_plan
from ringfold_server.runs import admission
from ringfold_server.runs.actions import Action, Forget, Log, RunRecord, Send, dismiss
from ringfold_server.runs.lobby import Lobby
from ringfold_server.runs.run import Run

# One pause between attempts to reconnect is not enough on a busy host.
_ORPHANS_SECONDS = 5 * RECONNECT_SECONDS
_FORGOTTEN = "the coordinator has lost its record of the run"


@dataclass(frozen=True)
class Policy:
    dead_after: float = 10.0
    default_topology: bytes = b""
    has_predecessor: bool = True
    """Whether runs may exist that an earlier coordinator at this address started."""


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
        self._actions: list[Action] = []
        self.runs = {r.plan.run_id: Run(r, policy.dead_after, self._actions, now) for r in records}
        self.forgotten: collections.deque[EndedRun] = collections.deque(maxlen=MAX_JOBS)
        """The latest runs that have left `runs`. They are kept in memory only."""
        self.lobbies: dict[str, Lobby] = {}
        self.workers: dict[int, Hello] = {}
        """The connected ones. Each is in a lobby, in a run, held, or an orphan."""
        self._named = {run.plan.job: run for run in self.runs.values() if run.record.owns_name}
        self._run_of: dict[int, Run] = {}
        self._held: dict[int, Hello] = {}
        """Newcomers to a job whose run may or may not be alive."""
        self.orphans: dict[int, Hello] = {}
        """Members of runs that the store does not hold."""
        # Until orphans have had time to call back, new elastic workers could split their run.
        self._orphans_due = now + (_ORPHANS_SECONDS if policy.has_predecessor else 0)

    def plan_of(self, job: str) -> Plan | None:
        run = self._named.get(job)
        return run.plan if run else None

    def connect(self, hello: Hello, now: float) -> list[Action]:
        """A worker that is still seated, on a stream that it has given up, is seated anew."""
        self._unseat(hello.id, now, now)
        if not hello.settings.topology:
            settings = replace(hello.settings, topology=self._policy.default_topology)
            hello = replace(hello, settings=settings)
        self.workers[hello.id] = hello
        self._seat(hello, now)
        return self._drain()

    def receive(self, worker: int, message: WorkerMessage, now: float) -> list[Action]:
        if run := self._run_of.get(worker):
            run.receive(worker, message, now)
            self._review(run, now)
        elif worker in self.orphans and isinstance(message, Report):
            self._end_orphaned_run(self.orphans[worker].run_id)
        elif isinstance(message, Progress) and (lobby := self._lobby_of(worker)):
            self._actions.append(Send((worker,), Welcome(present=len(lobby.waiting))))
        if isinstance(message, Leave):
            self._unseat(worker, now, now)
        return self._drain()

    def disconnect(self, worker: int, silent_since: float, now: float) -> list[Action]:
        self._unseat(worker, silent_since, now)
        return self._drain()

    def tick(self, now: float) -> list[Action]:
        for run in list(self.runs.values()):
            run.tick(now)
            self._review(run, now)
        held, self._held = self._held, {}
        for hello in held.values():
            self._seat(hello, now)
        for job, lobby in list(self.lobbies.items()):
            self._start_subgroup_without_the_lost(job, lobby, now)
        return self._drain()

    # Seating.

    def _seat(self, hello: Hello, now: float) -> None:
        try:
            admission.check_hello(hello)
            run = self.runs.get(hello.run_id) if hello.run_id else self._run_that_started(hello)
            if hello.run_id or run:
                self._seat_again(hello, run, now)
            else:
                self._seat_newcomer(hello, now)
        except Refusal as refusal:
            self._actions.append(dismiss(hello.id, FailureKind.REFUSED, str(refusal)))

    def _run_that_started(self, hello: Hello) -> Run | None:
        """Finds the run of a founder that lost its stream before the first plan reached it."""
        runs = (run for run in self.runs.values() if run.plan.job == hello.job)
        return next((run for run in runs if run.has_member(hello.id)), None)

    def _seat_again(self, hello: Hello, run: Run | None, now: float) -> None:
        if run is None or hello.epoch > run.plan.epoch:
            if hello.epoch == 0:
                raise Refusal("the run ended before this worker could join it")
            self._adopt(hello, stale=run)
        elif run.has_member(hello.id):
            self._run_of[hello.id] = run
            run.reconnect(hello, now)
        elif hello.epoch == 0 and all(gone.id != hello.id for gone in run.record.evicted):
            self._seat_joiner(hello, run)
        else:
            run.turn_away(hello.id)

    def _seat_newcomer(self, hello: Hello, now: float) -> None:
        if any(orphan.job == hello.job for orphan in self.orphans.values()):
            raise Refusal(f"the job is running, but {_FORGOTTEN} and can admit nobody")
        if run := self._named.get(hello.job):
            run.end_if_abandoned(now)
            self._review(run, now, name_wanted=True)
        run = self._named.get(hello.job)
        if run is None:
            if hello.settings.elastic and not hello.parent and now < self._orphans_due:
                self._held[hello.id] = hello
            else:
                self._seat_founder(hello, now)
        elif not run.presence.connected:
            self._held[hello.id] = hello
        else:
            self._seat_joiner(hello, run)

    def _seat_founder(self, hello: Hello, now: float) -> None:
        lobby = self.lobbies.get(hello.job)
        if lobby is None and len(self.lobbies) + len(self.runs) >= MAX_JOBS:
            raise Refusal(f"the coordinator is at its limit of {MAX_JOBS} jobs")
        lobby = lobby or Lobby(hello)
        lobby.add(hello)
        self.lobbies[hello.job] = lobby
        self._actions.append(Send((hello.id,), Welcome(present=len(lobby.waiting))))
        if lobby.is_full:
            self._start(hello.job, now)

    def _seat_joiner(self, hello: Hello, run: Run) -> None:
        if run.has_ended:
            raise Refusal("the run ended before this worker could join it")
        if run.record.is_subgroup or not run.record.settings.elastic:
            raise Refusal(
                f"the job is already running with its {len(run.plan.members)} workers. "
                "Use another job name, or start the job with min_workers so that it admits more"
            )
        admission.check_same_job(hello, run.record.settings, founding=False)
        admission.check_reachable(hello, run.plan.members)
        if len(run.joiners.attached) >= MAX_WORKERS:
            raise Refusal(f"the job is at its limit of {MAX_WORKERS} waiting workers")
        run.joiners.attached[hello.id] = hello
        self._run_of[hello.id] = run
        self._actions.append(Send((hello.id,), Welcome(joins_run=run.plan.run_id)))

    def _unseat(self, worker: int, silent_since: float, now: float) -> None:
        if lobby := self._lobby_of(worker):
            lobby.remove(worker)
            if not lobby.waiting:
                del self.lobbies[self.workers[worker].job]
        if run := self._run_of.pop(worker, None):
            run.disconnect(worker, silent_since, now)
            self._review(run, now)
        for seats in (self.workers, self._held, self.orphans):
            seats.pop(worker, None)

    def _lobby_of(self, worker: int) -> Lobby | None:
        lobby = self.lobbies.get(self.workers[worker].job) if worker in self.workers else None
        return lobby if lobby and worker in lobby.waiting else None

    # The life of a run.

    def _start(self, job: str, now: float) -> None:
        lobby = self.lobbies[job]
        founders = list(lobby.waiting.values())
        try:
            plan = first_plan(self._random_bytes(16).hex(), lobby.settings, founders)
        except Refusal as refusal:
            self._close_lobby(job, FailureKind.REFUSED, str(refusal))
            return
        del self.lobbies[job]
        record = RunRecord(
            lobby.settings,
            plan,
            Verdict(closes=0, committed=-1, plan=None, secret=self._random_bytes(32)),
            timeout_seconds=min(hello.timeout_seconds for hello in founders),
            is_subgroup=lobby.parent is not None,
        )
        run = Run(record, self._policy.dead_after, self._actions, now)
        self.runs[plan.run_id] = self._named[job] = run
        self._run_of.update(dict.fromkeys(lobby.waiting, run))
        run.start(now)

    def _start_subgroup_without_the_lost(self, job: str, lobby: Lobby, now: float) -> None:
        if lobby.parent is None or (parent := self.runs.get(lobby.parent.run_id)) is None:
            return
        missing = [w for rank, w in enumerate(lobby.parent.siblings) if not lobby.has_rank(rank)]
        lost = [worker for worker in missing if parent.has_lost(worker, now)]
        if lost and not lobby.settings.elastic:
            message = f"{parent.name_of(lost[0])} was lost before the subgroup started"
            self._close_lobby(job, FailureKind.WORKER_LOST, f"{message}. Restart the job")
        elif lost == missing:
            self._start(job, now)

    def _close_lobby(self, job: str, kind: FailureKind, message: str) -> None:
        waiting = self.lobbies.pop(job).waiting
        self._actions.extend(dismiss(worker, kind, message) for worker in waiting)

    def _review(self, run: Run, now: float, *, name_wanted: bool = False) -> None:
        """Frees a run's name, and then forgets the run, as soon as each is right."""
        is_over = run.is_over(now)
        if run.record.owns_name and (is_over or run.yields_name(now, wanted=name_wanted)):
            self._release_name(run)
        if is_over:
            self._forget(run)

    def _release_name(self, run: Run) -> None:
        run.release_name()
        if self._named.get(run.plan.job) is run:
            del self._named[run.plan.job]

    def _forget(self, run: Run) -> None:
        if self.runs.pop(run.plan.run_id, None):
            self._actions.append(Forget(run.plan.run_id))
            if not run.record.is_subgroup:
                self.forgotten.append(run.as_ended())

    # Runs that the store does not hold.

    def _adopt(self, hello: Hello, stale: Run | None) -> None:
        if stale:  # The store is an old copy, whose next verdict would reuse an epoch.
            self._release_name(stale)
            self._forget(stale)
            for worker in [w for w, run in self._run_of.items() if run is stale]:
                self.orphans[worker] = self.workers[worker]
                del self._run_of[worker]
        if all(orphan.run_id != hello.run_id for orphan in self.orphans.values()):
            text = f"job {printable(hello.job)}: carries on until its first fault, as {_FORGOTTEN}"
            self._actions.append(Log(text))
        self.orphans[hello.id] = hello
        self._actions.append(Send((hello.id,), Welcome()))
        if hello.job in self.lobbies:
            self._close_lobby(
                hello.job, FailureKind.REFUSED, f"the job is running, but {_FORGOTTEN}"
            )

    def _end_orphaned_run(self, run_id: str) -> None:
        message = (
            f"{_FORGOTTEN} and cannot settle a fault, so the outcome is unknown and the group is "
            "closed. Restart the job, and keep the coordinator's --state-dir"
        )
        for worker in [w for w, hello in self.orphans.items() if hello.run_id == run_id]:
            del self.orphans[worker]
            self._actions.append(dismiss(worker, FailureKind.COORDINATOR_LOST, message))

    def _drain(self) -> list[Action]:
        actions = self._actions.copy()
        self._actions.clear()
        return actions
