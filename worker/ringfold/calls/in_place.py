"""An all-reduce that may write its result over its input, and that still survives a broken link.

Only a fixed job makes one, so a call that runs again has the same members. Every byte that the
first attempt wrote is a finished one, which its owner has folded and still holds. So the next
attempt takes those from their owners, and reduces the rest, for which every input is intact.
"""

from collections.abc import Generator

import numpy as np

from ringfold.calls.call import Call
from ringfold.collectives import tables
from ringfold.collectives.requests import Round
from ringfold.lowering.transfers import Wiring
from ringfold.values.dtypes import bytes_of
from ringfold.values.pool import allocate


def note_folded(call: Call, ranges: list[tuple[int, int]]) -> None:
    """After an attempt has stopped. `ranges` are the addresses and lengths that its folds wrote."""
    output = call.arrays[1]
    start = output.ctypes.data
    call.folded += [
        (at - start, length) for at, length in ranges if 0 <= at - start < output.nbytes
    ]


def mend(wiring: Wiring, call: Call) -> Generator[Round, None, bool]:
    """For the first call of an epoch. Returns False if no worker has finished anything.

    Otherwise the result goes into a new array, so that another fault changes nothing.
    """
    (given, output), collective = call.arrays, call.prepared.collective
    everyones = yield from tables.gather_bytes(wiring, np.array(call.folded, np.int64).tobytes())
    ranges = np.frombuffer(b"".join(data for (data,) in everyones), np.int64).reshape(-1, 2)
    if not ranges.size:
        return False
    own = np.zeros(given.nbytes, np.uint8)
    for start, length in call.folded:
        own[start : start + length] = bytes_of(output)[start : start + length]
    finished = yield from tables.joined(wiring, own)
    result = allocate(call.prepared.tree.specs[0])
    yield Round(lambda: collective.transfers(wiring), [given, result])
    for start, length in ranges:
        bytes_of(result)[start : start + length] = finished[start : start + length]
    call.outputs = [result]
    return True
