"""Sites: the workers that average their gradients in every step, and so count as one in merges."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ringfold.api.communicator import Communicator, Exchanged, Meanwhile, Team
from ringfold.elastic.trainee import Trainee
from ringfold.state.handover import Handover
from ringfold.state.registry import Placement

T = TypeVar("T")


class Sites:
    def __init__(self, name: str | None, communicator: Communicator, trainee: Trainee) -> None:
        if name is not None and communicator.replica is not None:
            raise ValueError("a replica averages every step by itself, so it takes no site")
        self.team: Team = Alone(communicator, trainee)
        """This worker's site."""
        self.of: dict[int, int] = {}
        """Each member's site, which goes by the id of its first member."""
        self._name, self._communicator, self._trainee = name, communicator, trainee
        self._subgroup: Communicator | None = None
        self._is_formed = False

    @property
    def size(self) -> int:
        """Of this worker's site, by the run's latest members."""
        own = self.of[self._communicator.id]
        return sum(self.of.get(member) == own for member in self._communicator.members)

    def form(self) -> bool:
        """Unless each member is in one. Returns False if it must be tried again."""
        communicator = self._communicator
        if self._is_formed and self.of.keys() >= set(communicator.members):
            return True
        members = communicator.members
        names = communicator.gather_bytes("the sites", (self._name or "").encode(errors="replace"))
        if communicator.members != members:
            return False
        firsts: dict[bytes | int, int] = {}
        of = {
            member: firsts.setdefault(name or member, member)
            for member, (name, *_) in names.items()
        }
        if len(firsts) < len(of):
            own = tuple(member for member in of if of[member] == of[communicator.id])
            if (subgroup := communicator.subgroup(own)) is None:
                return False
            self._enter(subgroup)
        self.of, self._is_formed = of, True
        return True

    def leave(self) -> None:
        """The site's other workers then average without this one. It still counts in merges."""
        if self._subgroup is not None:
            self._subgroup.leave(None)
        self._subgroup, self._is_formed = None, False
        self.team = Alone(self._communicator, self._trainee)
        self._trainee.gradients.connect(self.team)

    def _enter(self, subgroup: Communicator) -> None:
        """A joiner has the optimizer's state of rank 0, and needs that of its own site."""
        self.leave()
        self.team = self._subgroup = subgroup
        self._trainee.gradients.connect(subgroup)
        handover = Handover(self._trainee.registry, [Placement.SITE])
        handover.run(subgroup, has_state=bool(self.of))
        handover.load()


class Alone:
    """The team of a worker, or of a replica, that is a site by itself. It sends nothing."""

    def __init__(self, communicator: Communicator, trainee: Trainee) -> None:
        self.id, self.replica = communicator.id, communicator.replica
        self.members: tuple[int, ...] = (communicator.id,)
        self._trainee = trainee

    def gather_bytes(
        self, name: str, data: bytes, meanwhile: Meanwhile | None = None
    ) -> dict[int, Sequence[bytes]]:
        return {self.id: [data] * (self.replica.size if self.replica else 1)}

    def exchange(
        self, name: str, *, mean: Any = None, union: Any = None, copied: Any = None, **_: Any
    ) -> Exchanged[Any]:
        return Exchanged(lambda _: mean, union, copied, {})

    def start_mean(self, name: str, x: T) -> Callable[[], T]:
        return lambda: x

    def mean_among_siblings(self, name: str, x: Any) -> Any:
        """A call of the run's would cross the slow link, and wait behind the merges."""
        return self._trainee.mean_among_parts(x)
