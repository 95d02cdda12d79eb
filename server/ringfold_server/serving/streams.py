"""The workers' streams, and those who watch plans."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ringfold_protos.protocol.plan import Plan

# A reader that falls this far behind is cut off. A worker then reconnects and catches up.
_MOST_QUEUED = 1024


@dataclass(eq=False)
class Stream:
    """One worker's connection. `None` in the outbox ends it."""

    worker: int
    outbox: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)

    def put(self, data: bytes) -> None:
        self.outbox.put_nowait(data if self.outbox.qsize() < _MOST_QUEUED else None)

    def end(self) -> None:
        self.outbox.put_nowait(None)


Plans = asyncio.Queue[Plan | None]
"""One watcher's. `None` ends it."""


class Watchers:
    def __init__(self) -> None:
        self._of_job: dict[str, set[Plans]] = defaultdict(set)

    def of(self, job: str) -> list[Plans]:
        return list(self._of_job.get(job, ()))

    @contextlib.contextmanager
    def watching(self, job: str, plans: Plans) -> Iterator[None]:
        self._of_job[job].add(plans)
        try:
            yield
        finally:
            self._of_job[job].discard(plans)
            if not self._of_job[job]:
                del self._of_job[job]

    def end(self) -> None:
        for watchers in self._of_job.values():
            for plans in watchers:
                plans.put_nowait(None)


def publish(watchers: Iterable[Plans], plan: Plan) -> None:
    for plans in watchers:
        plans.put_nowait(plan if plans.qsize() < _MOST_QUEUED else None)
