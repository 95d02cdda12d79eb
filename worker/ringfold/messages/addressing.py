"""Where a message goes or comes from, and how its failures are worded."""

from dataclasses import dataclass
from typing import Any

from ringfold.agreement.membership import Outcome
from ringfold.collectives.requests import RankAndSize
from ringfold_protos.protocol.messages import Failure, FailureKind
from ringfold_protos.protocol.plan import Member, Plan
from ringfold_protos.text import printable

MAX_TAG = 2**63 - 1

Channel = tuple[int, bool]
"""The peer's id, and whether this worker is the sender."""


@dataclass(slots=True)
class Route:
    me: Member
    peer: Member
    rank: int
    sends: bool
    tag: int

    @property
    def channel(self) -> Channel:
        return self.peer.id, self.sends

    @property
    def stream(self) -> tuple[int, bool, int]:
        """The messages among which order is kept."""
        return self.peer.id, self.sends, self.tag

    @property
    def track(self) -> str:
        """Its name in a trace."""
        return f"{'to' if self.sends else 'from'} {self.peer.name}"

    def deliver(self, outcome: Outcome) -> None:
        if outcome.failure is not None:
            what = "send to" if self.sends else "recv from"
            raise outcome.failure.error(f"{what} rank {self.rank} (tag {self.tag})")

    def lost(self, how: str) -> Failure:
        advice = "Messages are never sent again, so the last may not have arrived"
        return Failure(FailureKind.WORKER_LOST, f"{printable(self.peer.name)} {how}. {advice}")

    def late(self, timeout: float) -> Failure:
        late = f"{printable(self.peer.name)} did not take its part within {timeout:g} s"
        return Failure(FailureKind.TIMEOUT, f"{late}. Check its rank and the tag")


@dataclass(slots=True)
class AnySource:
    """A `recv` that takes the first message to come by one of `routes`, which are by peer id."""

    routes: dict[int, Route]
    tag: int
    track = "from any source"

    @property
    def stream(self) -> tuple[None, bool, int]:
        return None, False, self.tag

    def deliver(self, outcome: Outcome) -> None:
        if outcome.failure is not None:
            raise outcome.failure.error(f"recv from any source (tag {self.tag})")


def checked_route(plan: Plan, my_id: int, sends: bool, rank: Any, tag: Any) -> Route | AnySource:
    members, (my_rank, _) = plan.counterparts(my_id), plan.rank_and_index(my_id)
    size = len(members)
    if type(tag) is not int and (isinstance(tag, bool) or not hasattr(tag, "__index__")):
        raise TypeError(f"tag must be an integer, not {type(tag).__name__}")
    if not 0 <= tag <= MAX_TAG:
        raise ValueError(f"tag must be from 0 to {MAX_TAG}, not {tag}")
    me, tag = members[my_rank], int(tag)
    if rank is None and not sends:
        if size == 1:
            raise ValueError("there is no other worker to receive from")
        peers = ((rank, peer) for rank, peer in enumerate(members) if peer is not me)
        return AnySource({peer.id: Route(me, peer, rank, sends, tag) for rank, peer in peers}, tag)
    if type(rank) is not int or not 0 <= rank < size:
        rank = RankAndSize(my_rank, size).checked_rank("to" if sends else "source", rank)
    if rank == my_rank:
        raise ValueError("a worker cannot send to itself")
    return Route(me, members[rank], rank, sends, tag)
