"""The late joiners of one run, from their attach until a verdict admits them.

A joiner applies when it reaches its `sync`. Its application counts once the links of its host are
measured, if the run measures links, and once the rest of its replica has applied too.
"""

from collections.abc import Sequence

from ringfold_protos.protocol.messages import Hello, Join
from ringfold_protos.protocol.plan import Member
from ringfold_server.runs.measuring import Measuring
from ringfold_server.runs.steps import Step
from ringfold_server.verdicts import joiners


class WaitingRoom:
    def __init__(self, measuring: Measuring) -> None:
        self.joiners: dict[int, Hello] = {}
        self.replicas: dict[str, dict[int, Hello]] = {}
        """The same, by replica."""
        self._measuring = measuring
        self._applications: dict[int, Join] = {}
        self._unmeasured: dict[int, Join] = {}

    def add(self, joiner: Hello) -> None:
        self.joiners[joiner.id] = self.replicas.setdefault(joiner.replica, {})[joiner.id] = joiner

    def applicants(self) -> list[joiners.Applicant]:
        everyone = [(self.joiners[worker], join) for worker, join in self._applications.items()]
        return joiners.in_whole_replicas(everyone)

    def apply(self, worker: int, join: Join) -> None:
        self._unmeasured[worker] = join

    def count_measured_applications(self) -> bool:
        """Returns whether any application has just come to count."""
        is_measuring = self._measuring.is_measuring
        due = [w for w in self._unmeasured if not is_measuring(self.joiners[w].host)]
        self._applications |= {worker: self._unmeasured.pop(worker) for worker in due}
        return bool(due)

    def measure(self, joiner: Hello, members: Sequence[Member], step: Step) -> None:
        """Starts to measure the joiner's links to `members`, and to the joiners of other hosts."""
        others = [each for each in self.joiners.values() if each.host != joiner.host]
        self._measuring.measure_joiner(joiner, [*members, *others], step)

    def lose(self, worker: int, step: Step) -> Hello | None:
        """If this joiner was measuring for its host, returns another that must take that over."""
        joiner, measuring = self.joiners[worker], self._measuring
        self.remove(worker)
        was_measuring = measuring.is_measuring(joiner.host)
        measuring.drop(joiner, step)
        if not was_measuring or measuring.is_measuring(joiner.host):
            return None
        return next((each for each in self.joiners.values() if each.host == joiner.host), None)

    def remove(self, worker: int) -> None:
        if joiner := self.joiners.pop(worker, None):
            del self.replicas[joiner.replica][worker]
            if not self.replicas[joiner.replica]:
                del self.replicas[joiner.replica]
        self._applications.pop(worker, None)
        self._unmeasured.pop(worker, None)
