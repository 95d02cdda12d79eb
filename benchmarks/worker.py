"""One worker of one contender. It sleeps on its control socket until the harness wants a turn."""

import importlib
import os
import statistics
import sys
import time
from multiprocessing.connection import Client
from typing import Any

import numpy as np

PERIOD = 251  # A prime, so that a slice in the wrong place gives wrong numbers.
TURN_SECONDS = 0.15
# Small calls are timed in batches of about this many bytes, each call with its own array.
BATCH_BYTES = 2 << 20
MOST_IN_A_BATCH = 200


def case(collective: str, nbytes: int, rank: int, size: int) -> tuple[np.ndarray, Any]:
    """This rank's input, and the result that it must get. `nbytes` counts the larger of them."""
    count = max(nbytes // 4, 1)
    pattern = np.tile(np.arange(PERIOD, dtype=np.float32), count // PERIOD + 1)[:count]
    if collective.startswith(("all_reduce", "reduce")):
        total = pattern * size + size * (size - 1) // 2
        if collective == "reduce_scatter":
            return (pattern + rank).reshape(size, -1), total.reshape(size, -1)[rank]
        return pattern + rank, total if collective != "reduce" or rank == 0 else None
    if collective == "broadcast":
        return pattern + rank, pattern
    if collective == "send":
        return pattern + rank, pattern + rank - 1 if rank % 2 else None
    rows, ranks = pattern.reshape(size, -1), np.arange(size, dtype=np.float32)[:, None]
    return {
        "all_gather": lambda: (rows[rank] + rank, rows + ranks),
        "gather": lambda: (rows[rank] + rank, rows + ranks if rank == 0 else None),
        "scatter": lambda: (rows + rank, rows[rank]),
        "all_to_all": lambda: (rows + rank, rows[rank] + ranks),
    }[collective]()


def time_calls(contender: Any, rank: int, size: int, collective: str, nbytes: int) -> float:
    """The median seconds of a call. Every result is checked, off the clock."""
    given, expected = case(collective, nbytes, rank, size)
    tolerance = (
        {"all_reduce_bf16": 2**-7, "all_reduce_int8": 2**-6}.get(collective, 0) * size * PERIOD
    )
    batch = min(max(BATCH_BYTES // nbytes, 1), MOST_IN_A_BATCH)
    arrays = [given.copy() for _ in range(batch)]
    calls = [contender.prepare(collective, array) for array in arrays]
    # The same on every rank, and about TURN_SECONDS at a gigabyte a second. The first only warms.
    rounds = 1 + min(max(int(TURN_SECONDS * 1e9 / (nbytes * batch)), 2), 7)
    seconds = []
    for _ in range(rounds):
        contender.barrier()
        start = time.perf_counter()
        results = [call() for call in calls]
        seconds.append((time.perf_counter() - start) / batch)
        contender.barrier()  # Checking must not take the processor from a rank that is still timed.
        if expected is not None and getattr(contender, "is_checked", True):
            for result in results:
                _check(np.asarray(result).reshape(expected.shape), expected, tolerance)
        results = result = None
        for array in arrays:
            np.copyto(array, given)
    return statistics.median(seconds[1:])


def _check(result: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    is_right = (
        np.abs(result - expected).max() <= tolerance if tolerance else (result == expected).all()
    )
    if not is_right:
        raise AssertionError("a result is wrong")
    if result.flags.writeable:
        result.fill(-1)  # Its memory may be reused, and must not be right by luck.


def load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def main() -> None:
    control, contender_path, size, port = sys.argv[1:]
    variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "BENCHMARK_RANK")
    rank = next(int(os.environ[name]) for name in variables if name in os.environ)
    with Client(control) as harness:
        contender = load(contender_path)(rank, int(size), int(port))
        harness.send(None)
        while request := harness.recv():
            function, arguments = request
            harness.send(load(function)(contender, rank, int(size), *arguments))


if __name__ == "__main__":
    main()
