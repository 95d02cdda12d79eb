"""Finds two live runs of one job, as after a pause that was taken for the first one's end.

Both would train, and write into one folder. The one that has more steps goes on.
"""

import collections
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from ringfold_protos.protocol.messages import Hello, Progress
from ringfold_server.runs.run import Run


@dataclass(frozen=True)
class Rival:
    step: int
    workers: list[int]
    run: Run | None
    """None if the store does not hold it."""


def outrun(
    runs: Iterable[tuple[Hashable, Run]], orphans: Iterable[tuple[Hashable, Hello, Progress | None]]
) -> Iterator[tuple[Rival, Rival]]:
    """Takes each with its job. Yields each run that must stop, with the one that goes on."""
    by_job: dict[Hashable, list[Run | str]] = collections.defaultdict(list)
    lost: dict[str, dict[int, Progress | None]] = collections.defaultdict(dict)
    for job, run in runs:
        if run.record.settings.elastic and run.presence.connected and not run.has_ended:
            by_job[job].append(run)
    for job, hello, progress in orphans:
        if hello.run_id not in lost:
            by_job[job].append(hello.run_id)
        lost[hello.run_id][hello.id] = progress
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
