"""Collectives that spare the links between hosts, or between sites if there are several.

Either is a group here. A ring passes through each group's workers in a row, and a group acts as
one worker of a ring of groups: a chunk takes in all its inputs before it leaves, and enters only
once. With G groups, an all-reduce then sends 2(G-1)/G of the array over each link between two,
however many workers they have. What a group itself finishes or supplies also runs backwards along
its row, in a lane of its own. Every hop is part of one pipeline, and a worker has two neighbours.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ringfold.fold.forms import Form
from ringfold.schedules.ring import Chunk, ChunkAt
from ringfold.schedules.steps import (
    Input,
    Lane,
    Layout,
    Operand,
    Output,
    Peer,
    Schedule,
    Step,
    channel_of,
    share,
)

# Over all rings. Each pair has its own connections, so this bounds those too.
_MOST_LANE_PAIRS = 8


@dataclass(frozen=True)
class _Seat:
    """Where this worker is on one ring of groups."""

    groups: tuple[tuple[int, ...], ...]
    group: int
    index: int
    pred: Peer
    succ: Peer

    @classmethod
    def of(cls, layout: Layout, ring: int, connection: int = 0) -> "_Seat":
        groups, channel = layout.groups(ring), channel_of(ring, connection)
        group = next(number for number, ranks in enumerate(groups) if layout.rank in ranks)
        row = [groups[group - 1][-1], *groups[group], groups[(group + 1) % len(groups)][0]]
        index = groups[group].index(layout.rank)
        return cls(groups, group, index, Peer(row[index], channel), Peer(row[index + 2], channel))

    @property
    def is_last(self) -> bool:
        return self.index == len(self.groups[self.group]) - 1

    @property
    def backward(self) -> tuple[Peer, ...]:
        """The target, if there is one, of what runs backwards."""
        return (self.pred,) if self.index else ()

    def group_behind(self, distance: int) -> int:
        return (self.group - distance) % len(self.groups)


def all_reduce(layout: Layout, length: int) -> Schedule:
    """Each ring has a chunk for each group, which that group's last worker finishes."""
    rings = len(layout.rings)

    def lanes(ring: int) -> list[Lane]:
        seat = _Seat.of(layout, ring)

        def chunk_at(group: int) -> Chunk:
            return 0, *share(length, len(seat.groups) * rings, group * rings + ring)

        _, start, count = chunk_at(seat.group)
        finished: tuple[Operand, ...] = (Output(0, start), *seat.backward)
        forward = _fold_round(seat, chunk_at, (seat.succ, *finished)) + _pass_round(seat, chunk_at)
        return [forward, [] if seat.is_last else [Step(count, (seat.succ,), finished)]]

    return [lane for ring in range(rings) for lane in lanes(ring)]


def reduce_scatter(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """Input piece j, of `lengths[j]` elements, is reduced into the output of rank j."""

    def steps(seat: _Seat, owner: int, chunk_at: ChunkAt) -> tuple[Lane, Lane]:
        _, start, count = chunk_at(seat.group)
        finished = (Output(0, start),) if owner == seat.index else seat.backward
        is_on_the_way = owner <= seat.index and not seat.is_last
        backward = [Step(count, (seat.succ,), finished)] if is_on_the_way else []
        return _fold_round(seat, chunk_at, finished), backward

    return _owner_by_owner(layout, lengths, steps)


def all_gather(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """The input of rank j, of `lengths[j]` elements, becomes everyone's output piece j."""

    def steps(seat: _Seat, owner: int, chunk_at: ChunkAt) -> tuple[Lane, Lane]:
        piece, start, count = chunk_at(seat.group)
        kept, others = Output(piece, start), _pass_round(seat, chunk_at)
        if owner > seat.index:
            return others, [Step(count, (seat.succ,), (kept, *seat.backward))]
        if owner < seat.index:
            return [Step(count, (seat.pred,), (kept, seat.succ)), *others], []
        own = (Input(0, start),)
        backward = [Step(count, own, seat.backward)] if seat.backward else []
        return [Step(count, own, (seat.succ, kept)), *others], backward

    return _owner_by_owner(layout, lengths, steps)


def broadcast(layout: Layout, length: int, root: int) -> Schedule:
    """A pipeline from the root that never comes back to the root's group."""

    def lane(ring: int) -> Lane:
        seat, (start, count) = _Seat.of(layout, ring), share(length, len(layout.rings), ring)
        kept, own_group = Output(0, start), seat.groups[seat.group]
        if layout.rank == root:
            return [Step(count, (Input(0, start),), (kept, seat.succ, *seat.backward))]
        if root in own_group[seat.index :]:
            return [Step(count, (seat.succ,), (kept, *seat.backward))]
        is_end = seat.is_last and root in seat.groups[seat.group_behind(-1)]
        return [Step(count, (seat.pred,), (kept,) if is_end else (kept, seat.succ))]

    return [lane(ring) for ring in range(len(layout.rings))]


def lane_pairs(layout: Layout) -> int:
    """On each ring, in `reduce_scatter` and `all_gather`."""
    return min(max(_MOST_LANE_PAIRS // len(layout.rings), 1), max(map(len, layout.groups(0))))


def _owner_by_owner(
    layout: Layout,
    lengths: Sequence[int],
    steps: Callable[[_Seat, int, ChunkAt], tuple[Lane, Lane]],
) -> Schedule:
    """Runs one round for the pieces of each group's first worker, one for its second's, and so on.

    `steps` gives a round's forward and backward steps. Rounds are dealt out over several lanes, so
    that none waits for another's hops. Sending all of a group's pieces in a row could deadlock.
    """
    rings, rounds = len(layout.rings), max(map(len, layout.groups(0)))
    pairs = lane_pairs(layout)

    def lanes(ring: int, pair: int) -> list[Lane]:
        seat = _Seat.of(layout, ring, connection=pair)

        def chunks_of(owner: int) -> ChunkAt:
            def chunk_at(group: int) -> Chunk:
                if owner >= len(ranks := seat.groups[group]):
                    return 0, 0, 0
                return ranks[owner], *share(lengths[ranks[owner]], rings, ring)

            return chunk_at

        dealt = [steps(seat, owner, chunks_of(owner)) for owner in range(pair, rounds, pairs)]
        return [[step for each in dealt for step in each[way] if step.count] for way in (0, 1)]

    return [lane for ring in range(rings) for pair in range(pairs) for lane in lanes(ring, pair)]


def _fold_round(seat: _Seat, chunk_at: ChunkAt, finished: tuple[Operand, ...]) -> Lane:
    """Group g starts chunk g - 1 on its way, folds into each that passes, and finishes g."""
    groups, steps = len(seat.groups), []
    folded = seat.index  # So many inputs are in the next chunk when it gets here.
    for distance in range(1, groups + 1):
        piece, start, count = chunk_at(seat.group_behind(distance))
        if folded == 0:
            steps.append(Step(count, (Input(piece, start),), (seat.succ,)))
        else:
            received = seat.pred if folded == 1 else seat.pred.carrying(Form.PARTIAL)
            finishes = seat.is_last and distance == groups
            targets = finished if finishes else (seat.succ.carrying(Form.PARTIAL),)
            steps.append(Step(count, (received, Input(piece, start)), targets, finishes))
        folded += len(seat.groups[seat.group_behind(distance)])
    return steps


def _pass_round(seat: _Seat, chunk_at: ChunkAt) -> Lane:
    """Keeps each other group's chunk, and passes it on unless it would go back into that group."""
    groups, steps = len(seat.groups), []
    for distance in range(1, groups):
        piece, start, count = chunk_at(seat.group_behind(distance))
        onward = () if seat.is_last and distance == groups - 1 else (seat.succ,)
        steps.append(Step(count, (seat.pred,), (Output(piece, start), *onward)))
    return steps
