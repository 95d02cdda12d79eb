"""Which jobs a request would touch, so that its token's scope can be checked against them.

A subgroup belongs to its root job, whatever its own name looks like.
"""

from collections.abc import Iterator

from ringfold_protos.protocol.messages import Hello
from ringfold_server.jobs.seating import Jobs
from ringfold_server.jobs.seats import Seat
from ringfold_server.runs.run import Run
from ringfold_server.verdicts.records import Phase, RunRecord


def roots_of_name(jobs: Jobs, name: str) -> set[str]:
    """The root jobs of whatever goes by that name now, or else the name itself."""
    return _roots_of_name(jobs, name) or {name}


def roots_touched_by(jobs: Jobs, hello: Hello) -> set[str]:
    """A `Hello` can name another job's run or worker, which it could then disturb."""
    run_ids = {hello.run_id, hello.parent.run_id if hello.parent else ""}
    roots = {hello.root_job} | _roots_of_name(jobs, hello.job)
    roots |= {
        record.root_job
        for record in _records(jobs)
        if record.plan.run_id in run_ids or hello.id in record.plan.ranks
    }
    orphans = (orphan.hello for orphan in jobs.seats[Seat.ORPHAN])
    roots |= {each.root_job for each in orphans if each.run_id in run_ids}
    if namesake := jobs.seats.workers.get(hello.id):
        roots.add(namesake.hello.root_job)
    return roots


def admitted_tokens(jobs: Jobs) -> Iterator[bytes]:
    """The digests of those with which members attached."""
    for record in _records(jobs):
        yield from record.token_digests


def is_admitted(jobs: Jobs, hello: Hello) -> bool:
    """Whether it belongs to a run that admitted a member with its token, and asks nothing new.

    It may then reconnect, hear why it was evicted, or take part in a subgroup of that run.
    """
    return any(
        _belongs_to(record, hello, jobs.runs.get(record.plan.run_id))
        for record in _records(jobs)
        if hello.token_digest in record.token_digests and record.root_job == hello.root_job
    )


def _belongs_to(record: RunRecord, hello: Hello, run: Run | None) -> bool:
    plan = record.plan
    if hello.parent and hello.parent.run_id == plan.run_id:
        return run is not None and not run.has_ended
    if hello.job != plan.job or hello.epoch > plan.epoch or not record.has_had(hello.id):
        return False
    if not hello.run_id:  # A founder that has yet to hear of the start. Any other is a newcomer.
        return run is not None and hello.id in run.presence
    is_beyond_waking = hello.id in plan.ranks and record.phase is Phase.RETIRED
    return hello.run_id == plan.run_id and not is_beyond_waking


def _roots_of_name(jobs: Jobs, name: str) -> set[str]:
    runs = (run.record.root_job for run in jobs.runs.values() if run.plan.job == name)
    lobbies = (lobby.root_job for (job, _), lobby in jobs.lobbies.of.items() if job == name)
    return {*runs, *lobbies}


def _records(jobs: Jobs) -> Iterator[RunRecord]:
    yield from (run.record for run in jobs.runs.values())
    yield from jobs.names.former.kept.values()
