"""Small calls, which have no closing barrier.

Every worker comes to have the same bytes, which depend on all the workers, and takes its own result
from those. The pump keeps them, so one worker can stand in for the call if another misses its end.
"""

import itertools
import secrets
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ringfold import _native
from ringfold.collectives.requests import Round, SmallCall
from ringfold.lowering.transfers import Extent, Piece, Transfer, Wiring, size_of
from ringfold.schedules import choice
from ringfold.schedules.steps import alone
from ringfold.values.dtypes import Array

Deliver = Callable[[list[int]], Iterable[Transfer]]
"""Takes the starts of the inputs among the kept bytes, and makes this worker's result."""

_CACHE_LINE_BYTES = 64
_KEY_BYTES = 16
# A rank that has nothing to give sends one byte, so that the others still hear from it.
_FILLER: Piece = [(_native.ZEROS, 0, 1)]


def from_reduction(transfers: Sequence[Transfer]) -> SmallCall:
    """Each transfer is an all-reduce, whose output goes into the kept bytes instead."""
    results: list[Extent] = []
    kept: list[Extent] = []
    sharing, end = [], 0
    for transfer in filter(lambda each: each.hears_every_rank, transfers):  # The rest are empty.
        end += -end % _CACHE_LINE_BYTES
        output = []
        for array, offset, length in transfer.outputs[0]:
            if array < 0:  # Padding is no part of the result.
                output.append((array, offset, length))
                continue
            results.append((array, offset, length))
            kept.append((_native.KEPT, end, length))
            output.append(kept[-1])
            end += length
        sharing.append(replace(transfer, outputs=[output]))
    return SmallCall(sharing, [copy(kept, results)])


def from_root(
    wiring: Wiring, given: Piece, root: int, deliver: Deliver, *, is_split: bool
) -> SmallCall | None:
    """Every worker gets the root's `given`. `is_split` is as for `from_all`."""
    length = size_of(given)
    is_wasteful = is_split and length > wiring.tuning.barrier_bytes
    if not length or length + wiring.layout.size > wiring.gathered_bytes or is_wasteful:
        return None
    sharing = _gather_from(wiring, root, given, length, _native.KEPT)
    return SmallCall([sharing], list(deliver([root * size_of(_FILLER)])))


def from_all(
    wiring: Wiring,
    given: Piece,
    deliver: Deliver,
    *,
    is_split: bool,
) -> SmallCall | None:
    """Every worker gets every other's `given`.

    With `is_split`, a worker needs only its share of each, and the rest is sent for nothing.
    """
    length, size = size_of(given), wiring.layout.size
    is_wasteful = is_split and length * (size - 1) > wiring.tuning.barrier_bytes
    if not length or length * size > wiring.gathered_bytes or is_wasteful:
        return None
    sharing = _gather(wiring, given, [length] * size, _native.KEPT)
    return SmallCall([sharing], list(deliver([rank * length for rank in range(size)])))


def shares(starts: Sequence[int], pieces: Sequence[Piece], rank: int) -> list[Extent]:
    """Where piece `rank` of each worker's `pieces` lies among the kept bytes."""
    offset, length = sum(map(size_of, pieces[:rank])), size_of(pieces[rank])
    return [(_native.KEPT, start + offset, length) for start in starts]


def copy(source: Piece, target: Piece) -> Transfer:
    return Transfer(alone(size_of(target)), [source], [target])


def joined(pieces: Iterable[Piece]) -> Piece:
    return list(itertools.chain(*pieces))


def share_key(wiring: Wiring) -> Generator[Round, None, bytes]:
    """Rank 0 makes the key that seals kept results. It travels only on the workers' own links."""
    own = np.frombuffer(secrets.token_bytes(_KEY_BYTES), np.uint8)
    gathered: Array = np.zeros(_KEY_BYTES + wiring.layout.size - 1, np.uint8)
    transfer = _gather_from(wiring, 0, [(0, 0, _KEY_BYTES)], _KEY_BYTES, 1)
    yield Round(lambda: [transfer], [own, gathered])
    return gathered[:_KEY_BYTES].tobytes()


def _gather_from(wiring: Wiring, root: int, given: Piece, length: int, into: int) -> Transfer:
    layout = wiring.layout
    lengths = [length if rank == root else size_of(_FILLER) for rank in range(layout.size)]
    return _gather(wiring, given if layout.rank == root else _FILLER, lengths, into, root)


def _gather(
    wiring: Wiring, given: Piece, lengths: list[int], into: int, centre: int = 0
) -> Transfer:
    algorithm = choice.small_all_gather(lengths, centre, wiring.tuning.costs)
    schedule = algorithm(wiring.layout, lengths)
    return Transfer(schedule, [given], [[(into, 0, sum(lengths))]], hears_every_rank=True)
