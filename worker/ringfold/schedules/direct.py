"""Collectives whose bytes go straight to the rank that needs them."""

from collections.abc import Mapping, Sequence

from ringfold.schedules.steps import (
    Input,
    Lane,
    Layout,
    Operand,
    Output,
    Peer,
    Schedule,
    Scratch,
    Step,
    alone,
    share,
)


def shuffle(layout: Layout, length: int) -> Schedule:
    """An all-reduce in which each shard's owner folds it from left to right, in rank order."""
    shards = [share(length, layout.size, rank) for rank in range(layout.size)]
    return _shuffle(layout, shards, range(layout.size))


def ring_shuffle(layout: Layout, length: int) -> Schedule:
    """A shuffle with the chunks and the bits of one ring, in two hops where that takes 2(N-1)."""
    (ring,) = layout.rings
    shards = [share(length, layout.size, ring.index(rank)) for rank in range(layout.size)]
    return _shuffle(layout, shards, _ring_order(layout, 0))


def _shuffle(layout: Layout, shards: Sequence[tuple[int, int]], order: Sequence[int]) -> Schedule:
    start, count = shards[layout.rank]
    if layout.size == 1:
        return alone(count, finishes=True)
    peers = [(Peer(rank), *shards[rank]) for rank in layout.others()]
    steps = [Step(count, (Input(0, start),), (peer,)) for peer, start, count in peers]
    terms: list[Operand] = [
        Input(0, start) if rank == layout.rank else Peer(rank) for rank in order
    ]
    steps += _fold_in_order(count, terms, (Output(0, start), *(peer for peer, _, _ in peers)))
    steps += [Step(count, (peer,), (Output(0, start),)) for peer, start, count in reversed(peers)]
    return [steps]


def reduce_scatter(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """Input piece j goes straight to rank j, which folds in the order of the one ring."""
    if layout.size == 1:
        return alone(lengths[0], finishes=True)
    steps = [Step(lengths[rank], (Input(rank),), (Peer(rank),)) for rank in layout.others()]
    terms: list[Operand] = [
        Input(rank) if rank == layout.rank else Peer(rank) for rank in _ring_order(layout, 0)
    ]
    return [steps + _fold_in_order(lengths[layout.rank], terms, (Output(),))]


def fold_gathered(layout: Layout, length: int) -> Schedule:
    """Input piece j has come from rank j. The bits are those of a ring that ends at this rank."""
    steps = []
    for ring in range(len(layout.rings)):
        start, count = share(length, len(layout.rings), ring)
        terms = [Input(rank, start) for rank in _ring_order(layout, ring)]
        steps += _fold_in_order(count, terms, (Output(0, start),))
    return [steps]


def _ring_order(layout: Layout, ring: int) -> tuple[int, ...]:
    """That in which a ring folds the chunk that this rank finishes."""
    ranks, after = layout.rings[ring], layout.position(ring) + 1
    return ranks[after:] + ranks[:after]


def star(layout: Layout, length: int) -> Schedule:
    """Shuffle with one shard, which rank 0 owns: the fewest messages, and only one rank folds."""
    if layout.size == 1:
        return alone(length, finishes=True)
    if layout.rank != 0:
        return [[Step(length, (Input(),), (Peer(0),)), Step(length, (Peer(0),), (Output(),))]]
    peers = [Peer(rank) for rank in layout.others()]
    return [_fold_in_order(length, [Input(), *peers], (Output(), *peers))]


def exchange(layout: Layout, length: int) -> Schedule:
    """Everyone sends everyone its input, and folds them all as `star` does: one hop, not two."""
    if layout.size == 1:
        return alone(length, finishes=True)
    send = Step(length, (Input(),), tuple(Peer(rank) for rank in layout.others()))
    terms: list[Operand] = [
        Input() if rank == layout.rank else Peer(rank) for rank in range(layout.size)
    ]
    return [[send, *_fold_in_order(length, terms, (Output(),))]]


def _fold_in_order(count: int, terms: Sequence[Operand], targets: tuple[Operand, ...]) -> Lane:
    steps, total = [], terms[0]
    for term in terms[1:-1]:
        steps.append(Step(count, (total, term), (Scratch(),)))
        total = Scratch()
    return [*steps, Step(count, (total, terms[-1]), targets, finishes=True)]


def all_gather(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """The input of rank j becomes everyone's output piece j."""
    peers = [Peer(rank) for rank in layout.others()]
    own = Step(lengths[layout.rank], (Input(),), (*peers, Output(layout.rank)))
    return [[own], *([Step(lengths[peer.rank], (peer,), (Output(peer.rank),))] for peer in peers)]


def broadcast(layout: Layout, length: int, root: int) -> Schedule:
    if layout.rank != root:
        return [[Step(length, (Peer(root),), (Output(),))]]
    return [[Step(length, (Input(),), (*map(Peer, layout.others()), Output()))]]


def all_to_all(layout: Layout, sent: Sequence[int], received: Sequence[int]) -> Schedule:
    """Input piece j goes to rank j, and output piece j comes from it."""
    return _transfer_each(
        layout,
        {rank: (Input(rank), count) for rank, count in enumerate(sent)},
        {rank: (Output(rank), count) for rank, count in enumerate(received)},
    )


def gather(layout: Layout, length: int, received: Sequence[int], root: int) -> Schedule:
    """Rank j's input becomes the root's output piece j. Only the root has `received`."""
    pieces = {rank: (Output(rank), count) for rank, count in enumerate(received)}
    return _transfer_each(layout, {root: (Input(), length)}, pieces)


def scatter(layout: Layout, length: int, root: int) -> Schedule:
    """The root's input piece j becomes rank j's output."""
    ranks = range(layout.size if layout.rank == root else 0)
    pieces = {rank: (Input(rank), length) for rank in ranks}
    return _transfer_each(layout, pieces, {root: (Output(), length)})


def permute(layout: Layout, length: int, target: int | None, source: int | None) -> Schedule:
    """Input piece 0 goes to `target`. Without a `source`, input piece 1 becomes the output."""
    sends = {} if target is None else {target: (Input(), length)}
    if source is None:
        return [*_transfer_each(layout, sends, {}), [Step(length, (Input(1),), (Output(),))]]
    return _transfer_each(layout, sends, {source: (Output(), length)})


def stripes(
    layout: Layout, length: int, sources: Sequence[int], receivers: Sequence[int]
) -> Schedule:
    """The `sources` have one input, and each sends a stripe of it along the row of `receivers`."""
    lanes = []
    for stripe, source in enumerate(sources):
        if layout.rank not in (chain := [source, *receivers]):
            continue
        position, (start, count) = chain.index(layout.rank), share(length, len(sources), stripe)
        # Between two receivers, each stripe has a connection of its own.
        links = [Peer(rank, stripe if position else 0) for rank in chain[position + 1 :][:1]]
        if position == 0:
            lanes.append([Step(count, (Input(0, start),), tuple(links))])
        else:
            sender = Peer(chain[position - 1], stripe if position > 1 else 0)
            lanes.append([Step(count, (sender,), (Output(0, start), *links))])
    return lanes


def _transfer_each(
    layout: Layout,
    sends: Mapping[int, tuple[Input, int]],
    receives: Mapping[int, tuple[Output, int]],
) -> Schedule:
    """A lane for each transfer, so that a slow peer holds up no other."""
    steps = []
    for rank in layout.others():
        if rank in sends:
            steps.append(Step(sends[rank][1], (sends[rank][0],), (Peer(rank),)))
        if rank in receives:
            steps.append(Step(receives[rank][1], (Peer(rank),), (receives[rank][0],)))
    if layout.rank in sends and layout.rank in receives:
        source, count = sends[layout.rank]
        steps.append(Step(count, (source,), (receives[layout.rank][0],)))
    return [[step] for step in steps]
