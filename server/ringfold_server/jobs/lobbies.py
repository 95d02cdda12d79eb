"""Seats the founders of each job, and starts its run once they are ready."""

from collections.abc import Callable

from ringfold_protos.protocol import history
from ringfold_protos.protocol.messages import (
    FailureKind,
    Measured,
    Probed,
    Progress,
    Verdict,
    Welcome,
    WorkerMessage,
)
from ringfold_protos.protocol.timing import Timing
from ringfold_server.jobs.false_starts import FalseStarts
from ringfold_server.jobs.lobby import Lobby
from ringfold_server.jobs.names import Names
from ringfold_server.jobs.seats import Job, Seat, Seats, Worker
from ringfold_server.planning.placement import Refusal
from ringfold_server.planning.planner import Observations, first_plan
from ringfold_server.runs.measuring import Measuring
from ringfold_server.runs.run import Run
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts.records import RunRecord


class Lobbies:
    def __init__(
        self, seats: Seats, names: Names, timing: Timing, random_bytes: Callable[[int], bytes]
    ) -> None:
        self.of: dict[Job, Lobby] = {}
        self.false_starts = FalseStarts(random_bytes)
        self._seats, self._names = seats, names
        self._timing, self._random_bytes = timing, random_bytes

    def seat(self, worker: Worker, step: Step) -> None:
        """Leaves it held if its place depends on others, and raises `Refusal` if it has none."""
        hello, job = worker.hello, worker.job
        if job not in self.of:
            self._names.make_room(len(self.of), step)
        lobby = self.of.get(job) or Lobby(hello)
        if hello.settings.elastic and not lobby.has_room_for(hello.replica):
            return  # Its replica joins once the others have started the run.
        if hello.settings.elastic and not hello.parent and lobby.has_rival_for(hello):
            # Each launcher counts from 0, so this one joins later, unless the other is frozen.
            self._call_roll_for(lobby, worker, step)
            return
        try:
            lobby.add(hello)
        except Refusal:
            if lobby.parent or not lobby.waiting or not self._call_roll_for(lobby, worker, step):
                raise
            return
        self.of[job] = lobby
        self._seats.move(hello.id, Seat.FOUNDER)
        self.false_starts.cancel(job)
        step.send([hello.id], Welcome(present=len(lobby.waiting)))
        if lobby.is_full and not lobby.parent and len(lobby.waiting) > 1:
            lobby.call_roll(step)
        self._start_if_ready(job, step)

    def receive(self, founder: Worker, message: WorkerMessage, step: Step) -> None:
        lobby = self.of[founder.job]
        if isinstance(message, Progress):
            step.send([founder.id], Welcome(present=len(lobby.waiting)))
        elif isinstance(message, Probed):
            lobby.note_answer(founder.id, message)
        elif isinstance(message, Measured) and lobby.measuring:
            lobby.measuring.note(founder.hello, message, step)
        if isinstance(message, Probed | Measured):
            self._start_if_ready(founder.job, step)

    def remove(self, founder: Worker, step: Step) -> None:
        lobby = self.of[founder.job]
        lobby.remove(founder.id, step)
        if not lobby.waiting:
            del self.of[founder.job]
            self.false_starts.suspect(founder.job, lobby, step.now)

    def tick(self, step: Step) -> None:
        for job, lobby in list(self.of.items()):
            if lobby.measuring:
                lobby.measuring.tick(step)
                self._start_if_ready(job, step)
            self._start_subgroup_without_the_lost(job, lobby, step)

    def disband(self, job: Job, now: float) -> None:
        """The job has a run after all, so its founders are seated anew."""
        lobby = self.of.pop(job, None)
        for worker in lobby.waiting if lobby else ():
            self._seats.move(worker, Seat.HELD)
            self._seats.workers[worker].arrived_at = now

    def close(self, job: Job, kind: FailureKind, message: str, step: Step) -> None:
        lobby = self.of.pop(job)
        for worker in lobby.waiting:
            self._seats.move(worker, Seat.DISMISSED)
            step.dismiss(worker, kind, message)
        self.false_starts.note(job, lobby, history.FAILED, message, step)

    def _call_roll_for(self, lobby: Lobby, newcomer: Worker, step: Step) -> bool:
        """For a newcomer that others stand in the way of. Returns False once all have answered."""
        if lobby.roll_called_at < newcomer.arrived_at and not lobby.is_full:
            lobby.call_roll(step)
        is_open = bool(lobby.unanswered)
        for worker in lobby.absentees(step.now):
            self.remove(self._seats.workers[worker], step)
            self._seats.move(worker, Seat.BENCHED)
        return is_open

    def _start_if_ready(self, job: Job, step: Step) -> None:
        lobby = self.of[job]
        try:
            lobby.prepare(self._new_measuring, step)
        except Refusal as refusal:
            self.close(job, FailureKind.REFUSED, str(refusal), step)
            return
        if lobby.is_ready:
            self._start(job, step)

    def _start_subgroup_without_the_lost(self, job: Job, lobby: Lobby, step: Step) -> None:
        if lobby.parent is None or (parent := self._parent_of(lobby)) is None:
            return
        missing = [w for rank, w in enumerate(lobby.parent.siblings) if not lobby.has_rank(rank)]
        lost = [worker for worker in missing if parent.has_lost(worker, step.now)]
        if lost and not lobby.settings.elastic:
            message = f"{parent.name_of(lost[0])} was lost before the subgroup started"
            self.close(job, FailureKind.WORKER_LOST, f"{message}. Restart the job", step)
        elif lost == missing:
            self._start(job, step)

    def _start(self, job: Job, step: Step) -> None:
        lobby = self.of[job]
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
            self.close(job, FailureKind.REFUSED, str(refusal), step)
            return
        del self.of[job]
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
        self._names.add(run := Run(record, self._timing, step.now, measuring))
        for worker in lobby.waiting:
            self._seats.move(worker, Seat.IN_RUN, run)
        run.start(step)

    def _new_measuring(self) -> Measuring:
        """It holds the id and the secret of the run to come, which its links already need."""
        return Measuring(self._random_bytes(16).hex(), self._random_bytes(32), (), self._timing)

    def _parent_of(self, lobby: Lobby) -> Run | None:
        return self._names.runs.get(lobby.parent.run_id) if lobby.parent else None

    def _accepting(self, lobby: Lobby) -> tuple[int, ...]:
        """A subgroup's members have the data ports that they have in its parent."""
        if (parent := self._parent_of(lobby)) is None:
            return tuple(lobby.accepting)
        ports = {m.address for m in parent.plan.members if m.id in parent.presence.accepting}
        return tuple(hello.id for hello in lobby.waiting.values() if hello.address in ports)
