"""All-gathers for small calls. The ranks' inputs stand end to end in one output.

A step may send on what several earlier ones have received, so the whole output must be one slice.
"""

import itertools
from collections.abc import Sequence

from ringfold.schedules.steps import Input, Layout, Output, Peer, Schedule, Step


def exchange(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """Everyone sends everyone its input: one hop, and the most messages."""
    starts, peers = _starts(lengths), [Peer(rank) for rank in layout.others()]
    own = Step(lengths[layout.rank], (Input(),), (*peers, Output(0, starts[layout.rank])))
    return [
        [own, *(Step(lengths[p.rank], (p,), (Output(0, starts[p.rank]),)) for p in peers[::-1])]
    ]


def star(layout: Layout, lengths: Sequence[int], centre: int) -> Schedule:
    """The centre collects the inputs and sends the whole back: two hops, but few messages."""
    starts, hub = _starts(lengths), Peer(centre)
    if layout.rank != centre:
        own = Step(lengths[layout.rank], (Input(),), (hub,))
        return [[own, Step(starts[-1], (hub,), (Output(),))]]
    peers = [Peer(rank) for rank in layout.others()]
    steps = [Step(lengths[centre], (Input(),), (Output(0, starts[centre]),))]
    steps += [Step(lengths[p.rank], (p,), (Output(0, starts[p.rank]),)) for p in peers]
    return [[*steps, Step(starts[-1], (Output(),), tuple(peers))]]


def bruck(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """After round h, a rank has its own input and those of the next 2^(h+1) - 1."""
    starts, size, rank = _starts(lengths), layout.size, layout.rank

    def runs(first: int, ranks: int) -> list[tuple[int, Output]]:
        """Their inputs lie in two runs, since they may wrap round the end of the output."""
        last = min(first + ranks, size)
        before_end = starts[last] - starts[first], Output(0, starts[first])
        return [before_end, (starts[first + ranks - last], Output())]

    steps = [Step(lengths[rank], (Input(),), (Output(0, starts[rank]),))]
    for distance in (1 << round_ for round_ in range((size - 1).bit_length())):
        ranks, sender = min(distance, size - distance), (rank + distance) % size
        for (sent, source), (received, target) in zip(
            runs(rank, ranks), runs(sender, ranks), strict=True
        ):
            steps.append(Step(sent, (source,), (Peer((rank - distance) % size),)))
            steps.append(Step(received, (Peer(sender),), (target,)))
    return [steps]


def _starts(lengths: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(lengths, initial=0))
