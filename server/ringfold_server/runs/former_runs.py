"""What the coordinator keeps of the runs that are over."""

import collections
from collections.abc import Iterable
from dataclasses import replace

from ringfold_protos.limits import MAX_JOBS
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_protos.protocol.status import EndedRun
from ringfold_server.runs.actions import Action, Forget, RunRecord, Save, Send, evict
from ringfold_server.runs.run import Run


class FormerRuns:
    def __init__(self, records: Iterable[RunRecord], actions: list[Action]) -> None:
        self.ended: collections.deque[EndedRun] = collections.deque(maxlen=MAX_JOBS)
        """The latest, subgroups aside. They are kept in memory only."""
        self._with_evictions = {record.plan.run_id: record for record in records}
        """These stay in the store, since a frozen worker can wake long after its run has ended."""
        self._actions = actions

    def add(self, run: Run) -> None:
        plan = run.plan
        if not run.record.is_subgroup:
            self.ended.append(run.as_ended())
        if not run.record.evictions:
            self._actions.append(Forget(plan.run_id))
            return
        silent = tuple(member for member in plan.members if member.id in run.presence)
        record = self._with_evictions[plan.run_id] = RunRecord(
            JobSettings(run.record.settings.workers),
            replace(plan, topology=b"", members=silent, rings=()),
            replace(run.record.verdict, secret=b""),
            run.record.timeout_seconds,
            owns_name=False,
            evicted=run.record.evicted,
            is_over=True,
        )
        self._actions.append(Save(record))
        if len(self._with_evictions) > MAX_JOBS:
            oldest = next(iter(self._with_evictions))
            del self._with_evictions[oldest]
            self._actions.append(Forget(oldest))

    def eviction_of(self, hello: Hello) -> Send | None:
        record = self._with_evictions.get(hello.run_id)
        if record is None or hello.id in record.plan.ranks or hello.epoch > record.plan.epoch:
            return None
        return evict(hello.id, record.evicted)
