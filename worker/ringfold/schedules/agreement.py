"""The steps that every call has, before and after its data. They carry only the signature."""

from ringfold.schedules.steps import Layout, Peer, Schedule, Step


def greeting(layout: Layout) -> tuple[Peer, Peer] | None:
    """Where a worker sends its signature on entering a call, and whose it checks."""
    return (layout.neighbour(0, 1), layout.neighbour(0, -1)) if layout.size > 1 else None


def closing_barrier(layout: Layout) -> Schedule:
    """A dissemination barrier: after round h, a worker has heard of the 2^(h+1) before it."""
    steps = []
    for round_ in range((layout.size - 1).bit_length()):
        steps.append(Step(1, (), (layout.neighbour(0, 1 << round_),)))
        steps.append(Step(1, (layout.neighbour(0, -(1 << round_)),), ()))
    return [steps]
