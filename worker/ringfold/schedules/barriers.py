"""Barriers: nobody's last step ends before everybody has reached its first. They carry no data."""

from ringfold.schedules.steps import Layout, Peer, Schedule, Step


def flat(layout: Layout) -> Schedule:
    """Everyone tells everyone: one hop, and the most messages."""
    peers = [Peer(rank) for rank in layout.others()]
    return [[Step(1, (), tuple(peers)), *map(_hear, reversed(peers))]] if peers else []


def star(layout: Layout) -> Schedule:
    """Everyone tells rank 0, which then tells everyone: two hops, and the fewest messages."""
    if layout.rank != 0:
        return [[_tell(Peer(0)), _hear(Peer(0))]]
    peers = [Peer(rank) for rank in layout.others()]
    return [[*map(_hear, peers), *map(_tell, peers)]]


def dissemination(layout: Layout) -> Schedule:
    """After round h, a worker has heard of the 2^(h+1) before it."""
    steps = []
    for round_ in range((layout.size - 1).bit_length()):
        steps.append(_tell(layout.neighbour(0, 1 << round_)))
        steps.append(_hear(layout.neighbour(0, -(1 << round_))))
    return [steps]


def _tell(peer: Peer) -> Step:
    return Step(1, (), (peer,))


def _hear(peer: Peer) -> Step:
    return Step(1, (peer,), ())
