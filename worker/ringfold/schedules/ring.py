"""Collectives that travel the published rings. Each ring is a lane with its share of the bytes."""

from collections.abc import Callable, Sequence

from ringfold.fold.forms import Form
from ringfold.schedules.steps import (
    Input,
    Lane,
    Layout,
    Operand,
    Output,
    Schedule,
    Step,
    alone,
    share,
)

Chunk = tuple[int, int, int]
"""A piece, a start within it, and a count."""
ChunkAt = Callable[[int], Chunk]
"""The chunk that the worker at a position of one ring finishes, or starts with."""


def all_reduce(layout: Layout, length: int) -> Schedule:
    """TensorFlow's ring: chunk k travels on ring k mod S, and position k div S finishes it."""
    if layout.size == 1:
        return alone(length, finishes=True)
    subchunks = len(layout.rings)

    def lane(ring: int) -> Lane:
        def chunk_at(position: int) -> Chunk:
            return 0, *share(length, layout.size * subchunks, position * subchunks + ring)

        finished = Output(*chunk_at(layout.position(ring))[:2]), layout.neighbour(ring, 1)
        return _fold_round(layout, ring, chunk_at, finished) + _pass_round(layout, ring, chunk_at)

    return [lane(ring) for ring in range(subchunks)]


def reduce_scatter(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """Input piece j, of `lengths[j]` elements, is reduced into the output of rank j."""
    if layout.size == 1:
        return alone(lengths[0], finishes=True)

    def lane(ring: int) -> Lane:
        chunk_at = _piece_of_each_rank(layout, ring, lengths)
        _, start, _ = chunk_at(layout.position(ring))
        return _fold_round(layout, ring, chunk_at, (Output(0, start),))

    return [lane(ring) for ring in range(len(layout.rings))]


def all_gather(layout: Layout, lengths: Sequence[int]) -> Schedule:
    """The input of rank j, of `lengths[j]` elements, becomes everyone's output piece j."""
    if layout.size == 1:
        return alone(lengths[0])

    def lane(ring: int) -> Lane:
        chunk_at = _piece_of_each_rank(layout, ring, lengths)
        piece, start, count = chunk_at(layout.position(ring))
        own = Step(count, (Input(0, start),), (layout.neighbour(ring, 1), Output(piece, start)))
        return [own, *_pass_round(layout, ring, chunk_at)]

    return [lane(ring) for ring in range(len(layout.rings))]


def broadcast(layout: Layout, length: int, root: int, *, root_keeps: bool = True) -> Schedule:
    """A pipeline from the root round each ring, so that no link carries a byte twice."""

    def lane(ring: int) -> Lane:
        start, count = share(length, len(layout.rings), ring)
        pred, succ = layout.neighbour(ring, -1), layout.neighbour(ring, 1)
        source = Input(0, start) if layout.rank == root else pred
        kept = (Output(0, start),) if root_keeps or layout.rank != root else ()
        onward = () if succ.rank == root else (succ,)
        return [Step(count, (source,), (*kept, *onward))]

    return [lane(ring) for ring in range(len(layout.rings))]


def reduce(layout: Layout, length: int, root: int) -> Schedule:
    """A pipeline round each ring that ends at the root."""
    if layout.size == 1:
        return alone(length, finishes=True)

    def lane(ring: int) -> Lane:
        start, count = share(length, len(layout.rings), ring)
        pred, succ = layout.neighbour(ring, -1), layout.neighbour(ring, 1)
        if pred.rank == root:
            return [Step(count, (Input(0, start),), (succ,))]
        is_second = layout.neighbour(ring, -2).rank == root
        sources = (pred if is_second else pred.carrying(Form.PARTIAL), Input(0, start))
        if layout.rank == root:
            return [Step(count, sources, (Output(0, start),), finishes=True)]
        return [Step(count, sources, (succ.carrying(Form.PARTIAL),))]

    return [lane(ring) for ring in range(len(layout.rings))]


def _piece_of_each_rank(layout: Layout, ring: int, lengths: Sequence[int]) -> ChunkAt:
    def chunk_at(position: int) -> Chunk:
        owner = layout.rings[ring][position]
        return owner, *share(lengths[owner], len(layout.rings), ring)

    return chunk_at


def _fold_round(
    layout: Layout, ring: int, chunk_at: ChunkAt, finished: tuple[Operand, ...]
) -> Lane:
    """Position r starts chunk r - 1 on its way, folds into each that passes, and finishes r."""
    size, position = layout.size, layout.position(ring)
    pred, succ = layout.neighbour(ring, -1), layout.neighbour(ring, 1)
    piece, start, count = chunk_at((position - 1) % size)
    steps = [Step(count, (Input(piece, start),), (succ,))]
    for hops in range(1, size):
        piece, start, count = chunk_at((position - 1 - hops) % size)
        received = pred if hops == 1 else pred.carrying(Form.PARTIAL)
        finishes = hops == size - 1
        targets = finished if finishes else (succ.carrying(Form.PARTIAL),)
        steps.append(Step(count, (received, Input(piece, start)), targets, finishes))
    return steps


def _pass_round(layout: Layout, ring: int, chunk_at: ChunkAt) -> Lane:
    """Keeps each other position's chunk, and passes it on unless it has come full circle."""
    size, position = layout.size, layout.position(ring)
    pred, succ = layout.neighbour(ring, -1), layout.neighbour(ring, 1)
    steps = []
    for hops in range(1, size):
        piece, start, count = chunk_at((position - hops) % size)
        onward = (succ,) if hops < size - 1 else ()
        steps.append(Step(count, (pred,), (Output(piece, start), *onward)))
    return steps
