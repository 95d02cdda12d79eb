"""The workers that wait for a run of their job to start."""

from ringfold_protos.protocol.messages import Hello
from ringfold_protos.text import printable
from ringfold_server.planning.placement import Placement, Refusal
from ringfold_server.planning.planner import place_founders
from ringfold_server.runs import admission


class Lobby:
    def __init__(self, first: Hello) -> None:
        self.settings = first.settings
        self.parent = first.parent
        self.waiting: dict[int, Hello] = {}
        self._ranks: dict[int, Hello] = {}
        self._trial: Placement | None = None
        """Proves that those waiting fit. It is rebuilt after one of them goes."""

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= self.settings.workers

    def has_rank(self, rank: int) -> bool:
        return rank in self._ranks

    def add(self, hello: Hello) -> None:
        """Raises `Refusal`, and changes nothing, if the newcomer does not fit."""
        admission.check_same_job(hello, self.settings, founding=True)
        if hello.parent != self.parent:
            raise Refusal("the workers disagree on who is in this subgroup")
        admission.check_reachable(hello, self.waiting.values())
        if hello.rank is not None:
            self._check_rank(hello.rank)
        if not self._fits_trial(hello):
            # What it claims may only have been lent to a worker that claimed nothing.
            everyone = [*self.waiting.values(), hello]
            self._trial = Placement(self.settings, place_founders(self.settings, everyone))
        self.waiting[hello.id] = hello
        if hello.rank is not None:
            self._ranks[hello.rank] = hello

    def remove(self, worker: int) -> None:
        rank = self.waiting.pop(worker).rank
        if rank is not None:
            del self._ranks[rank]
        self._trial = None

    def _fits_trial(self, hello: Hello) -> bool:
        try:
            return self._trial is not None and bool(self._trial.place(hello))
        except Refusal:
            return False

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.settings.workers:
            raise Refusal(f"rank {rank} is not among the ranks 0 to {self.settings.workers - 1}")
        if rank in self._ranks:
            raise Refusal(f"rank {rank} is already held by {printable(self._ranks[rank].name)}")
