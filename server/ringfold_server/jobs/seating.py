"""Finds each worker its seat: in a lobby, in a run, or among the orphans."""

from collections.abc import Callable, Sequence

from ringfold_protos.limits import MAX_WORKERS
from ringfold_protos.protocol.messages import FailureKind, Hello, Welcome
from ringfold_protos.protocol.timing import Timing
from ringfold_server.jobs import admission
from ringfold_server.jobs.lobbies import Lobbies
from ringfold_server.jobs.names import Names
from ringfold_server.jobs.seats import Job, Seat, Seats, Worker
from ringfold_server.planning.placement import Refusal
from ringfold_server.runs.run import Run
from ringfold_server.runs.steps import Step, farewell
from ringfold_server.verdicts.records import RunRecord

_FORGOTTEN = "the coordinator has lost its record of the run"


class Jobs:
    """Until `orphans_due`, new elastic workers could split a run that has yet to call back."""

    def __init__(
        self,
        records: Sequence[RunRecord],
        timing: Timing,
        random_bytes: Callable[[int], bytes],
        now: float,
        orphans_due: float,
    ) -> None:
        self.seats = Seats()
        self.names = Names(records, timing, now)
        self.lobbies = Lobbies(self.seats, self.names, timing, random_bytes)
        self.now = now
        """The time of the latest tick."""
        self._orphans_due = orphans_due
        self._in_doubt: set[Job] = set()
        """Those whose silent run a newcomer has looked into since the last tick."""

    @property
    def runs(self) -> dict[str, Run]:
        return self.names.runs

    def arrive(self, hello: Hello, step: Step) -> None:
        self.unseat(hello.id, step)
        self.seats.add(worker := Worker(hello, step.now))
        self._seat(worker, step, is_new=True)

    def unbench(self, worker: Worker, step: Step) -> None:
        self.seats.move(worker.id, Seat.HELD)
        worker.arrived_at = step.now
        self._seat(worker, step)

    def seat_the_held(self, step: Step) -> None:
        self._in_doubt.clear()
        for worker in list(self.seats[Seat.HELD]):
            self._seat(worker, step)

    def unseat(self, id: int, step: Step) -> None:
        if (worker := self.seats.workers.get(id)) is None:
            return
        self.seats.remove(worker)
        if worker.seat is Seat.FOUNDER:
            self.lobbies.remove(worker, step)
        elif worker.run is not None:
            worker.run.disconnect(id, step)
            self.names.review(worker.run, step)

    def turn_away(self, worker: int, kind: FailureKind, message: str, step: Step) -> None:
        """For a worker that is no member of a run that the store holds."""
        step.dismiss(worker, kind, message)
        self.unseat(worker, step)

    def reclaim_name(self, run: Run, step: Step) -> None:
        if job := self.names.reclaim(run, step):
            self.lobbies.disband(job, step.now)

    def end_orphaned_run(self, run_id: str, step: Step) -> None:
        message = (
            f"{_FORGOTTEN} and cannot settle a fault, so the outcome is unknown and the group is "
            "closed. Restart the job, and keep the coordinator's --state-dir or --store"
        )
        for orphan in [each for each in self.seats[Seat.ORPHAN] if each.hello.run_id == run_id]:
            self.seats.move(orphan.id, Seat.DISMISSED)
            step.dismiss(orphan.id, FailureKind.COORDINATOR_LOST, message)

    def _seat(self, worker: Worker, step: Step, *, is_new: bool = False) -> None:
        """It is held when this begins, and stays so if nothing else is found for it."""
        try:
            if is_new:
                admission.check_hello(worker.hello)
            run = self.names.run_of(worker.hello, step.now)
            if worker.hello.run_id or run:
                self._seat_again(worker, run, step)
            else:
                self._seat_newcomer(worker, step)
        except Refusal as refusal:
            self.seats.move(worker.id, Seat.DISMISSED)
            step.dismiss(worker.id, FailureKind.REFUSED, str(refusal))

    def _seat_again(self, worker: Worker, run: Run | None, step: Step) -> None:
        hello = worker.hello
        if run is None or hello.epoch > run.plan.epoch:
            if hello.epoch == 0:
                raise Refusal("the run ended before this worker could join it")
            if record := self.names.former.that_evicted(hello):
                self.seats.move(hello.id, Seat.DISMISSED)
                step.send([hello.id], farewell(hello.id, record))
            else:
                self._adopt(worker, run, step)
        elif hello.id in run.presence:
            self.seats.move(hello.id, Seat.IN_RUN, run)
            run.reconnect(hello, step)
            self.reclaim_name(run, step)
        elif hello.epoch == 0 and not run.record.has_had(hello.id):
            self._seat_joiner(hello, run, step)
        else:
            self.seats.move(hello.id, Seat.DISMISSED)
            step.send([hello.id], farewell(hello.id, run.record, run.leavers.values()))

    def _seat_newcomer(self, worker: Worker, step: Step) -> None:
        hello, job, owners = worker.hello, worker.job, self.names.owners
        if any(orphan.job == job for orphan in self.seats[Seat.ORPHAN]):
            raise Refusal(f"the job is running, but {_FORGOTTEN} and can admit nobody")
        if job in self._in_doubt:
            return  # A look covers all the run's members, so thousands cannot each take one.
        if run := owners.get(job):
            self.names.review(run, step, name_wanted=True)
        if (run := owners.get(job)) is None:
            if not hello.settings.elastic or hello.parent or step.now >= self._orphans_due:
                self.lobbies.seat(worker, step)
        elif run.presence.connected:
            self._seat_joiner(hello, run, step)
        else:
            self._in_doubt.add(job)
            run.probe_from_outside(hello.id, step)

    def _seat_joiner(self, hello: Hello, run: Run, step: Step) -> None:
        settings = run.record.settings
        if not run.record.owns_name:
            raise Refusal("the run ended before this worker could join it")
        if hello.parent or run.record.is_subgroup or not settings.elastic:
            raise Refusal(
                f"the job is already running with its {len(run.plan.members)} workers. "
                "Use another job name, or start the job with min_workers so that it admits more"
            )
        admission.check_same_job(hello, settings, founding=False)
        admission.check_reachable(hello, run.plan.members)
        admission.check_index_is_free(hello, run.waiting_room.replicas.get(hello.replica, {}))
        if settings.measure:
            heard = (self.seats.workers[w].hello for w in (*run.presence.connected, *run.joiners))
            admission.check_together([hello, *heard])
        if len(run.joiners) >= MAX_WORKERS:
            raise Refusal(f"the job is at its limit of {MAX_WORKERS} waiting workers")
        self.seats.move(hello.id, Seat.IN_RUN, run)
        step.send([hello.id], Welcome(joins_run=run.plan.run_id))
        run.add_joiner(hello, step)

    def _adopt(self, worker: Worker, stale: Run | None, step: Step) -> None:
        hello = worker.hello
        if stale:  # The store is an old copy, whose next verdict would reuse an epoch.
            self.names.forget(stale, step)
            for member in [each for each in self.seats[Seat.IN_RUN] if each.run is stale]:
                self.seats.move(member.id, Seat.ORPHAN)
        if all(orphan.hello.run_id != hello.run_id for orphan in self.seats[Seat.ORPHAN]):
            step.log(hello.job, f"carries on until its first fault, as {_FORGOTTEN}")
        self.seats.move(hello.id, Seat.ORPHAN)
        step.send([hello.id], Welcome())
        if worker.job in self.lobbies.of:
            message = f"the job is running, but {_FORGOTTEN}"
            self.lobbies.close(worker.job, FailureKind.REFUSED, message, step)
