"""Finds two live runs of one job, as after a pause that was taken for the first one's end.

Both would train, and write into one folder. The one that has more steps goes on.
"""

import collections
from collections.abc import Iterator
from dataclasses import dataclass

from ringfold_protos.protocol.messages import FailureKind, Progress
from ringfold_server.jobs.seating import Jobs
from ringfold_server.jobs.seats import Job, Seat, job_of
from ringfold_server.runs.run import Run
from ringfold_server.runs.steps import Step


@dataclass(frozen=True)
class Rival:
    step: int
    workers: list[int]
    run: Run | None
    """None if the store does not hold it."""


def end_outrun(jobs: Jobs, step: Step) -> None:
    for loser, winner in _outrun(jobs):
        why = f"another run of the job is at step {winner.step}, and this one at {loser.step}"
        for worker in loser.workers:
            if loser.run is None:
                jobs.turn_away(worker, FailureKind.EVICTED, f"{why}, so this one stops", step)
            elif worker in loser.run.presence:
                loser.run.evict(worker, f"the coordinator, since {why}", step)
        if loser.run is not None:
            jobs.names.release(loser.run, step)
        if winner.run is not None:
            jobs.reclaim_name(winner.run, step)


def _outrun(jobs: Jobs) -> Iterator[tuple[Rival, Rival]]:
    """Each run that must stop, with the one that goes on."""
    by_job: dict[Job, list[Run | str]] = collections.defaultdict(list)
    lost: dict[str, dict[int, Progress | None]] = collections.defaultdict(dict)
    for run in jobs.runs.values():
        if run.record.settings.elastic and run.presence.connected and not run.has_ended:
            by_job[job_of(run)].append(run)
    for orphan in jobs.seats[Seat.ORPHAN]:
        if (run_id := orphan.hello.run_id) not in lost:
            by_job[orphan.job].append(run_id)
        lost[run_id][orphan.id] = orphan.progress
    for live in [each for each in by_job.values() if len(each) > 1]:
        found = (_of_run(x) if isinstance(x, Run) else _rival(lost[x], None) for x in live)
        rivals = sorted(filter(None, found), key=_strength)
        yield from ((loser, rivals[-1]) for loser in rivals[:-1])


def _of_run(run: Run) -> Rival | None:
    present = (member.id for member in run.plan.members if member.id in run.presence)
    return _rival({worker: run.presence[worker].progress for worker in present}, run)


def _rival(heard: dict[int, Progress | None], run: Run | None) -> Rival | None:
    """Only an `Elastic` says how far it is, once it has its state."""
    steps = [each.training.step for each in heard.values() if each and each.training]
    return Rival(max(steps), list(heard), run) if steps else None


def _strength(rival: Rival) -> tuple[int, bool]:
    return rival.step, rival.run is not None and rival.run.record.owns_name
