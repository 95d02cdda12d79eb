"""An operator's commands: drain, evict and stop."""

from collections.abc import Iterator, Sequence

from ringfold_protos.protocol import history
from ringfold_protos.protocol.messages import Drain, FailureKind, Hello
from ringfold_protos.protocol.plan import Member
from ringfold_protos.text import listed, printable
from ringfold_server.jobs import events
from ringfold_server.jobs.seating import Jobs
from ringfold_server.jobs.seats import Seat
from ringfold_server.runs.run import Run
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts.records import stop_failure

Found = tuple[Member, Run] | tuple[Hello, None]
"""A member with its run, or a worker that waits for one."""


class NoSuchTarget(Exception):
    """The job or the worker is not there."""


class NotPossible(Exception):
    """The command would not do what it is for."""


def carry_out(command: events.Command, jobs: Jobs, step: Step) -> str | NoSuchTarget | NotPossible:
    """Returns a sentence for the operator, or the refusal."""
    try:
        if isinstance(command, events.StopJob):
            return _stop(jobs, command.job, command.operator, step)
        operation = _drain if isinstance(command, events.DrainWorker) else _evict
        return operation(jobs, command.job, command.worker, command.operator, step)
    except (NoSuchTarget, NotPossible) as refusal:
        return refusal


def _drain(jobs: Jobs, job: str, name: str, operator: str, step: Step) -> str:
    seats = _find(jobs, job, name)
    worker, run = seats[0]
    settings = run.record.settings if run else jobs.seats.workers[worker.id].hello.settings
    if not settings.elastic:
        raise NotPossible(
            f"job {printable(job)} is not elastic, so it cannot go on without a worker: "
            "use `ringfold stop` to end it"
        )
    if worker.replica:  # A notice to one worker applies to its replica.
        seats = [seat for seat in _seats(jobs, job) if seat[0].replica == worker.replica]
    if run is not None:
        _check_state_is_kept(run, {each.id for each, _ in seats}, name, step.now)
    for each, its_run in seats:
        if its_run:
            its_run.drain(each.id, operator, step)
        else:
            step.send([each.id], Drain())
    return f"gave notice to {listed(each.name for each, _ in seats)}{_shortage_in(run)}"


def _check_state_is_kept(run: Run, leaving: set[int], name: str, now: float) -> None:
    """Another member holds it, a joiner is about to, or a checkpoint will."""
    others = (m.id for m in run.plan.members if m.id not in leaving and not run.is_draining(m.id))
    reports = [run.presence[worker].progress.training for worker in leaving]
    has_heir = any(not run.has_lost(worker, now) for worker in others)
    if has_heir or (all(reports) and run.joiners) or all(t and t.can_save for t in reports):
        return
    if not all(reports):
        why = "it has not said that it can save it, as an Elastic with checkpoints= does"
    elif all(each and each.has_checkpoints for each in reports):
        why = "its checkpoints are failing"
    else:
        why = "the job has no checkpoints= to save it to"
    raise NotPossible(
        f"{printable(name)} is the last holder of the job's state, and {why}. Start another worker "
        "first, or use `ringfold stop` to give the state up"
    )


def _shortage_in(run: Run | None) -> str:
    if run is None:
        return ""
    members = (m for m in run.plan.members if m.id in run.presence and not run.is_draining(m.id))
    left = sum(1 for _ in members) // run.plan.replica_size
    if left >= (run.record.settings.min_workers or 0):
        return ""
    if left:
        return ". That leaves fewer than min_workers, so the others will wait for a joiner"
    if run.joiners:
        return ". A joiner takes over its state first"
    return ". That leaves no worker, so the run will end once it has saved a checkpoint"


def _evict(jobs: Jobs, job: str, name: str, operator: str, step: Step) -> str:
    seats = _find(jobs, job, name)
    addresses = {worker.address for worker, _ in seats}
    # A worker has another id in each subgroup, and the same data port.
    for run in _runs(jobs, job, with_subgroups=True):
        for member in run.plan.members:
            if member.address in addresses and member.id in run.presence:
                run.evict(member.id, operator, step)
    for hello in jobs.seats.waiting():
        if hello.root_job == job and hello.address in addresses:
            message = f"this worker was removed by {operator} before it could join"
            jobs.turn_away(hello.id, FailureKind.REFUSED, message, step)
    return f"evicted {listed(worker.name for worker, _ in seats)}"


def _stop(jobs: Jobs, job: str, operator: str, step: Step) -> str:
    # A run that seems lost may only be suspended, and must not go on when it wakes.
    for record in jobs.names.former.wake_job(job):
        jobs.names.restore(record, step.now)
    runs = [r for r in jobs.runs.values() if r.record.root_job == job and not r.has_ended]
    others = [*jobs.seats.waiting(), *(orphan.hello for orphan in jobs.seats[Seat.ORPHAN])]
    others = [hello for hello in others if hello.root_job == job]
    if not runs and not others:
        raise _no_job(job)
    failure = stop_failure(operator)
    lobbies = {key: lobby for key, lobby in jobs.lobbies.of.items() if lobby.root_job == job}
    for hello in others:
        jobs.turn_away(hello.id, failure.kind, failure.message, step)
    for key, lobby in lobbies.items():
        jobs.lobbies.false_starts.note(key, lobby, history.STOPPED, failure.message, step)
    for run in runs:
        run.stop(operator, step)
    return f"stopped job {printable(job)}"


def _find(jobs: Jobs, job: str, name: str) -> list[Found]:
    """One worker by its name or its address, or all those of a replica by the replica's name."""
    if any(orphan.hello.job == job for orphan in jobs.seats[Seat.ORPHAN]):
        raise NotPossible(
            f"the coordinator has no record of job {printable(job)}, so it cannot go on without "
            "a worker: use `ringfold stop` to end it"
        )
    if not (seats := list(_seats(jobs, job))):
        raise _no_job(job)
    found = [seat for seat in seats if name in _names_of(seat[0])]
    if len(found) > 1:
        addresses = listed(worker.address for worker, _ in found)
        raise NotPossible(
            f"{len(found)} workers are named {printable(name)}: give one of their addresses, "
            f"which are {addresses}"
        )
    if found := found or [seat for seat in seats if name and name == seat[0].replica]:
        return found
    raise NoSuchTarget(
        f"job {printable(job)} has no worker named {printable(name)}. "
        f"Its workers are {listed(worker.name for worker, _ in seats)}"
    )


def _names_of(worker: Member | Hello) -> set[str]:
    """A launcher's worker may be named without the "@HOST:PID" that follows."""
    return {worker.name, printable(worker.name), worker.name.partition("@")[0], worker.address}


def _seats(jobs: Jobs, job: str) -> Iterator[Found]:
    for run in _runs(jobs, job, with_subgroups=False):
        yield from ((member, run) for member in run.plan.members if member.id in run.presence)
    waiting = jobs.seats.waiting()
    yield from ((hello, None) for hello in waiting if hello.job == job and not hello.parent)


def _runs(jobs: Jobs, job: str, *, with_subgroups: bool) -> Sequence[Run]:
    """A name covers several runs if it has several launches, or a run that was taken for lost."""
    return [
        run
        for run in jobs.runs.values()
        if run.record.root_job == job
        and (with_subgroups or not run.record.is_subgroup)
        and not (run.has_ended or run.seems_over(jobs.now))
    ]


def _no_job(job: str) -> NoSuchTarget:
    return NoSuchTarget(f"no job named {printable(job)} is running")
