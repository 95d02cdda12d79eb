"""The workers that wait for a run of their job to start.

One of them may be a frozen leftover of an earlier launch, whose stream is still open. So a roll
call comes before the start, and before a newcomer is refused for the sake of those who wait. Each
answers it by probing another, which also shows whose data ports accept connections, and how long
a round trip takes.
"""

import collections
import itertools
from collections.abc import Callable

from ringfold_protos.protocol.messages import Hello, Probe, Probed, Target
from ringfold_protos.text import printable
from ringfold_server.jobs import admission
from ringfold_server.planning.placement import Placement, Refusal
from ringfold_server.planning.planner import place_founders
from ringfold_server.runs.measuring import Measuring
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts.presence import NEVER

_PROBE_SECONDS = 0.5
_ROLL_CALL_SECONDS = 1.5


class Lobby:
    def __init__(self, first: Hello) -> None:
        self.settings = first.settings
        self.parent = first.parent
        self.root_job = first.root_job
        self.waiting: dict[int, Hello] = {}
        self.most_waiting = 0
        self.accepting: set[int] = set()
        self.round_trip_seconds = 0.0
        self.measuring: Measuring | None = None
        self.roll_called_at = NEVER
        self.unanswered: dict[int, float] = {}
        """When each worker that has yet to answer the roll call was asked, in order."""
        self._is_prepared = False
        self._ranks: dict[int, Hello] = {}
        self._replicas: dict[str, dict[int, Hello]] = collections.defaultdict(dict)
        self._trial: Placement | None = None
        """Proves that those waiting fit. Any that have gone stay in it until it is rebuilt."""

    @property
    def is_full(self) -> bool:
        return len(self.waiting) >= self.settings.founders

    @property
    def is_ready(self) -> bool:
        is_measured = self.measuring is None or self.measuring.is_idle
        return self.is_full and not self.unanswered and is_measured

    def prepare(self, new_measuring: Callable[[], Measuring], step: Step) -> None:
        """Once all have answered, raises `Refusal` unless they fit together, and starts measuring.

        A subgroup needs neither, since its parent has done both.
        """
        if self._is_prepared or self.parent or not self.is_full or self.unanswered:
            return
        admission.check_together(self.waiting.values())
        self._is_prepared = True
        if self.settings.measure:
            self.measuring = self.measuring or new_measuring()
            self.measuring.measure_founders(self.waiting.values(), self.accepting, step)

    def has_room_for(self, replica: str) -> bool:
        return replica in self._replicas or len(self._replicas) < self.settings.workers

    def has_rival_for(self, hello: Hello) -> bool:
        return hello.rank in self._ranks and hello.settings == self.settings

    def has_rank(self, rank: int) -> bool:
        return rank in self._ranks

    def add(self, hello: Hello) -> None:
        """Raises `Refusal`, and changes nothing, if the newcomer does not fit."""
        if self.is_full:
            raise Refusal(f"the job already has its {self.settings.workers} workers")
        admission.check_same_job(hello, self.settings, founding=True)
        if hello.parent != self.parent:
            raise Refusal("the workers disagree on who is in this subgroup")
        admission.check_reachable(hello, self.waiting.values())
        if not self.has_room_for(hello.replica):
            raise Refusal(f"the job already has its {self.settings.workers} replicas")
        admission.check_index_is_free(hello, self._replicas.get(hello.replica, {}))
        if hello.rank is not None:
            self._check_rank(hello.rank)
        if not self._fits_trial(hello):
            # What it claims may only have been lent to a worker that claimed nothing.
            everyone = [*self.waiting.values(), hello]
            self._trial = Placement(self.settings, place_founders(self.settings, everyone))
        self.waiting[hello.id] = hello
        self.most_waiting = max(self.most_waiting, len(self.waiting))
        self._is_prepared = False
        if hello.rank is not None:
            self._ranks[hello.rank] = hello
        if hello.replica:
            self._replicas[hello.replica][hello.index] = hello

    def remove(self, worker: int, step: Step) -> None:
        hello = self.waiting.pop(worker)
        if self.measuring:
            self.measuring.drop(hello, step)
        if hello.rank is not None:
            del self._ranks[hello.rank]
        if hello.replica:
            del self._replicas[hello.replica][hello.index]
            if not self._replicas[hello.replica]:
                del self._replicas[hello.replica]
        self.unanswered.pop(worker, None)
        self.accepting.discard(worker)

    def call_roll(self, step: Step) -> None:
        self.roll_called_at = now = step.now
        hellos = list(self.waiting.values())
        for target, hello in zip((hellos[-1], *hellos), hellos, strict=False):
            if hello.id not in self.unanswered:
                self.unanswered[hello.id] = now
                probe = Probe(now, (Target(target.id, target.address),), _PROBE_SECONDS)
                step.send([hello.id], probe)

    def note_answer(self, worker: int, probed: Probed) -> None:
        self.unanswered.pop(worker, None)
        if probed.answer.shows_life and probed.target in self.waiting and probed.target != worker:
            self.accepting.add(probed.target)
            self.round_trip_seconds = max(self.round_trip_seconds, probed.round_trip_seconds)

    def absentees(self, now: float) -> list[int]:
        asked_by = now - _ROLL_CALL_SECONDS
        return list(itertools.takewhile(lambda w: self.unanswered[w] <= asked_by, self.unanswered))

    def _fits_trial(self, hello: Hello) -> bool:
        try:
            return self._trial is not None and bool(self._trial.place(hello))
        except Refusal:
            return False

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < self.settings.workers:
            raise Refusal(f"rank {rank} is not among the ranks 0 to {self.settings.workers - 1}")
        if rank in self._ranks:
            raise Refusal(
                f"rank {rank} is already held by {printable(self._ranks[rank].name)}. If several "
                "`ringfold run`s start this job together, give each --hosts"
            )
