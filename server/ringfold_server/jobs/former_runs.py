"""What the coordinator keeps of the runs that are over."""

import collections
from collections.abc import Iterable
from dataclasses import replace

from ringfold_protos.limits import MAX_JOBS
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_protos.protocol.status import EndedRun
from ringfold_server.runs.run import Run
from ringfold_server.runs.steps import Forget, Save, Step
from ringfold_server.verdicts.records import Phase, RunRecord


class FormerRuns:
    def __init__(self, records: Iterable[RunRecord]) -> None:
        self.ended: collections.deque[EndedRun] = collections.deque(maxlen=MAX_JOBS)
        """The latest, subgroups aside. They are kept in memory only."""
        self.kept = {record.plan.run_id: record for record in records}
        """The dormant and the retired ones. They stay in the store, as a frozen worker may wake."""

    def add(self, run: Run, step: Step, *, may_wake: bool) -> None:
        """`may_wake` says that its members only fell silent, as those of a suspended job do."""
        plan = run.plan
        if not run.record.is_subgroup:
            self.ended.append(run.as_ended())
        if not (may_wake or run.record.evictions):
            step.writes.append(Forget(plan.run_id))
            return
        record = replace(run.record, is_over=True) if may_wake else _retired(run)
        self.kept[plan.run_id] = record
        step.writes.append(Save(record))
        if len(self.kept) > MAX_JOBS:
            oldest = next(iter(self.kept))
            del self.kept[oldest]
            step.writes.append(Forget(oldest))

    def wake(self, hello: Hello) -> RunRecord | None:
        """Gives back the record of a dormant run, one of whose members has called after all."""
        record = self.kept.get(hello.run_id)
        if record and record.phase is Phase.DORMANT and hello.id in record.plan.ranks:
            return self._take(hello.run_id)
        return None

    def wake_job(self, root_job: str) -> list[RunRecord]:
        """Gives back the records of all the job's dormant runs."""
        dormant = [record for record in self.kept.values() if record.phase is Phase.DORMANT]
        return [self._take(each.plan.run_id) for each in dormant if each.root_job == root_job]

    def _take(self, run_id: str) -> RunRecord:
        record = self.kept.pop(run_id)
        others = (run for run in self.ended if run.run_id != run_id)
        self.ended = collections.deque(others, maxlen=MAX_JOBS)
        return replace(record, is_over=False)

    def that_evicted(self, hello: Hello) -> RunRecord | None:
        record = self.kept.get(hello.run_id)
        if record is None or hello.id in record.plan.ranks or hello.epoch > record.plan.epoch:
            return None
        return record


def _retired(run: Run) -> RunRecord:
    """Just enough to tell a worker why it was evicted."""
    silent = tuple(member for member in run.plan.members if member.id in run.presence)
    return RunRecord(
        JobSettings(run.record.settings.workers),
        replace(run.plan, topology=b"", members=silent, rings=()),
        replace(run.record.verdict, secret=b"", kept=None),
        run.record.timeout_seconds,
        owns_name=False,
        evicted=(*run.record.evicted, *(x for x in run.leavers.values() if not x.has_said_goodbye)),
        is_over=True,
        stopped_by=run.record.stopped_by,
        split_from=run.record.split_from,
        token_digests=run.record.token_digests,
    )
