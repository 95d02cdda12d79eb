"""The late joiners that wait to enter an elastic run."""

from collections.abc import Sequence

from ringfold_protos.limits import MAX_WORKERS
from ringfold_protos.protocol.messages import FailureKind, Hello, JobSettings, Join, Report
from ringfold_protos.protocol.plan import Member
from ringfold_server.planning.placement import Placement, Refusal
from ringfold_server.runs.actions import Action, dismiss
from ringfold_server.runs.judgement import contrast


class Joiners:
    def __init__(self, actions: list[Action]) -> None:
        self._actions = actions
        self.attached: dict[int, Hello] = {}
        self.ready: dict[int, Join] = {}
        """Those that have reached their `sync`, in order of arrival."""

    def remove(self, worker: int) -> None:
        self.attached.pop(worker, None)
        self.ready.pop(worker, None)

    def refuse(self, worker: int, reason: str) -> None:
        self.remove(worker)
        self._actions.append(dismiss(worker, FailureKind.REFUSED, reason))

    def place(self, settings: JobSettings, members: Sequence[Member], sync: Report) -> list[Member]:
        """Places the ready joiners beside `members`, and refuses those that do not fit."""
        if not self.ready:
            return []
        placement = Placement(settings, members)
        placed: list[Member] = []
        for worker, join in list(self.ready.items()):
            try:
                if join.signature != sync.signature:
                    parties = [("the group", sync.description), ("this worker", join.description)]
                    raise Refusal(f"this worker's state does not fit the run's:{contrast(parties)}")
                if len(members) + len(placed) >= MAX_WORKERS:
                    raise Refusal(f"the run is at the limit of {MAX_WORKERS} workers")
                placed.append(placement.place(self.attached[worker], joined_at=sync.entered))
            except Refusal as refusal:
                self.refuse(worker, str(refusal))
        return placed
