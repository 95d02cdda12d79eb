"""The steps that every call has, before and after its data. They carry only the signature."""

from ringfold.schedules.steps import Layout, Peer, Schedule, Step

STAR_SIZES = range(3, 9)
"""Going through rank 0 takes these groups no more hops than doubling, and far fewer messages."""


def greeting(layout: Layout) -> tuple[Peer, Peer] | None:
    """Where a worker sends its signature on entering a call, and whose it checks."""
    return (layout.neighbour(0, 1), layout.neighbour(0, -1)) if layout.size > 1 else None


def closing_barrier(layout: Layout) -> Schedule:
    return _star_barrier(layout) if layout.size in STAR_SIZES else _dissemination_barrier(layout)


def _star_barrier(layout: Layout) -> Schedule:
    peers = [Peer(rank) for rank in (layout.others() if layout.rank == 0 else [0])]
    sends, receives = [Step(1, (), (p,)) for p in peers], [Step(1, (p,), ()) for p in peers]
    return [receives + sends if layout.rank == 0 else sends + receives]


def _dissemination_barrier(layout: Layout) -> Schedule:
    """After round h, a worker has heard of the 2^(h+1) before it."""
    steps = []
    for round_ in range((layout.size - 1).bit_length()):
        steps.append(Step(1, (), (layout.neighbour(0, 1 << round_),)))
        steps.append(Step(1, (layout.neighbour(0, -(1 << round_)),), ()))
    return [steps]
