"""Finds out whether all the members run the same machine code for a fold.

Workers may differ in CPU, in jaxlib and in kernel path, and each of those can change a float
result's bits. Comparing the code itself covers them all, and makes `attach` compile nothing.
"""

from collections.abc import Generator, Sequence

import numpy as np

from ringfold.collectives.requests import Round
from ringfold.fold.folds import Fold
from ringfold.lowering.transfers import Piece, Transfer, Wiring
from ringfold.schedules import ring
from ringfold.schedules.steps import Layout


def compare_folds(wiring: Wiring, folds: Sequence[Fold]) -> Generator[Round, None, set[str]]:
    """Returns the names of the identical folds, which are the same on every member."""
    layout = Layout(wiring.layout.rank, wiring.layout.rings[:1])
    # A fold that is off the direct path shows zeros, and is identical to none.
    mine = np.array([np.frombuffer(f.code_digest, np.uint8) * (not f.obstacle) for f in folds])
    everyones = np.zeros((layout.size, *mine.shape), np.uint8)
    places: list[Piece] = [[(1, rank * mine.nbytes, mine.nbytes)] for rank in range(layout.size)]
    schedule = ring.all_gather(layout, [mine.nbytes] * layout.size)
    yield Round(lambda: [Transfer(schedule, [[(0, 0, mine.nbytes)]], places)], [mine, everyones])
    agreed = (everyones == mine).all(axis=(0, 2)) & mine.any(axis=1)
    return {fold.name for fold, is_identical in zip(folds, agreed, strict=True) if is_identical}
