"""The runs of a coordinator, and which of them each job's name stands for."""

from collections.abc import Sequence

from ringfold_protos.limits import MAX_JOBS
from ringfold_protos.protocol.messages import Hello
from ringfold_protos.protocol.plan import Plan
from ringfold_protos.protocol.timing import Timing
from ringfold_server.jobs.former_runs import FormerRuns
from ringfold_server.jobs.seats import Job, job_of
from ringfold_server.planning.placement import Refusal
from ringfold_server.runs.run import Run
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts.records import RunRecord


class Names:
    def __init__(self, records: Sequence[RunRecord], timing: Timing, now: float) -> None:
        self.runs = {r.plan.run_id: Run(r, timing, now) for r in records if not r.is_over}
        self.former = FormerRuns(record for record in records if record.is_over)
        self.owners = {job_of(run): run for run in self.runs.values() if run.record.owns_name}
        self._timing = timing

    def plan_of(self, name: str) -> Plan | None:
        """If several launches have that name, the latest's."""
        return next(
            (run.plan for job, run in reversed(self.owners.items()) if job[0] == name), None
        )

    def run_of(self, hello: Hello, now: float) -> Run | None:
        """That of a worker which has been here before."""
        if record := self.former.wake(hello):
            self.restore(record, now)
        if hello.run_id:
            return self.runs.get(hello.run_id)
        # A founder may have lost its stream before the first plan reached it.
        runs = (run for run in self.runs.values() if run.plan.job == hello.job)
        return next((run for run in runs if hello.id in run.presence), None)

    def add(self, run: Run) -> None:
        self.runs[run.plan.run_id] = self.owners[job_of(run)] = run

    def restore(self, record: RunRecord, now: float) -> None:
        """For a dormant run that `former` has given back."""
        self.runs[record.plan.run_id] = Run(record, self._timing, now)

    def make_room(self, lobbies: int, step: Step) -> None:
        """A run with no member connected takes no job's place, but those have a limit too."""
        if lobbies + len(self.runs) < MAX_JOBS:
            return
        empty = [run for run in self.runs.values() if not run.presence.connected]
        if lobbies + len(self.runs) - len(empty) >= MAX_JOBS:
            raise Refusal(f"the coordinator is at its limit of {MAX_JOBS} jobs")
        if len(empty) > MAX_JOBS:
            self.forget(max(empty, key=lambda run: run.presence.empty_for(step.now)), step)

    def review(self, run: Run, step: Step, *, name_wanted: bool = False) -> None:
        """Frees a run's name, and then forgets the run, as soon as each is right."""
        now = step.now
        if run.seems_over(now):
            run.note_end(step)
        if run.is_over(now):
            self.forget(run, step, may_wake=not (run.has_ended or run.is_deserted(now)))
        elif run.record.owns_name and run.yields_name(now, wanted=name_wanted):
            self.release(run, step)

    def release(self, run: Run, step: Step) -> None:
        run.set_owns_name(step, owns_name=False)
        if self.owners.get(job_of(run)) is run:
            del self.owners[job_of(run)]

    def reclaim(self, run: Run, step: Step) -> Job | None:
        """An elastic run that seemed lost admits workers again, unless it was replaced.

        Returns its job if it has just got that back.
        """
        job = job_of(run)
        if not run.record.settings.elastic or run.has_ended or job in self.owners:
            return None
        run.set_owns_name(step, owns_name=True)
        self.owners[job] = run
        return job

    def forget(self, run: Run, step: Step, *, may_wake: bool = False) -> None:
        self.release(run, step)
        if self.runs.pop(run.plan.run_id, None):
            run.note_end(step)
            self.former.add(run, step, may_wake=may_wake)
