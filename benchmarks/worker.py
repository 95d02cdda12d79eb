"""One worker of one contender. It sleeps on its control socket until the harness wants a turn."""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Client
from typing import Any

import numpy as np

from ringfold.values.pool import pool

PERIOD = 251  # A prime, so that a slice in the wrong place gives wrong numbers.
_RAMP = np.tile(np.arange(PERIOD, dtype=np.float32), 256)
# What compression may cost, as a share of the largest number.
_TOLERANCES = {"all_reduce_bf16": 2**-7, "all_reduce_int8": 2**-6}


@dataclass(frozen=True)
class Pattern:
    """Row j is a repeating ramp times `scale`, plus `offsets[j]`. It takes no memory to check."""

    offsets: Sequence[int]
    scale: int = 1

    def parts(self, array: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for row, offset in zip(array.reshape(len(self.offsets), -1), self.offsets, strict=True):
            numbers = _RAMP[: len(row)] * self.scale + offset
            for start in range(0, len(row), len(numbers)):
                yield row[start : start + len(numbers)], numbers[: len(row) - start]

    def fill(self, array: np.ndarray) -> np.ndarray:
        for part, numbers in self.parts(array):
            part[:] = numbers
        return array

    def check(self, result: np.ndarray, tolerance: float = 0) -> None:
        for part, numbers in self.parts(result):
            if not np.abs(part - numbers).max() <= tolerance * PERIOD * self.scale:
                raise AssertionError("a result is wrong")
            if part.flags.writeable:
                part.fill(-1)  # Its memory may be reused, and must not be right by luck.


def case(collective: str, rank: int, size: int) -> tuple[Pattern, Pattern | None]:
    """This rank's input, and the result that it must get."""
    ranks, total = range(size), size * (size - 1) // 2
    one, rows = Pattern([rank]), Pattern([rank + 300 * row for row in ranks])
    return {
        "reduce": (one, None if rank else Pattern([total], size)),
        "reduce_scatter": (rows, Pattern([total + 300 * rank * size], size)),
        "all_gather": (one, Pattern(ranks)),
        "gather": (one, None if rank else Pattern(ranks)),
        "broadcast": (one, Pattern([0])),
        "broadcast_in_place": (one, Pattern([0])),
        "round_trip": (one, Pattern([0])),
        "scatter": (rows, Pattern([300 * rank])),
        "all_to_all": (rows, Pattern([other + 300 * rank for other in ranks])),
    }.get(collective, (one, Pattern([total], size)))


def aligned(count: int) -> np.ndarray:
    memory = np.empty(count + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:count]


def time_calls(
    contender: Any, rank: int, size: int, collective: str, nbytes: int, batch: int, rounds: int
) -> float:
    """The median seconds of a call. `nbytes` counts the larger of its input and its result."""
    given, expected = case(collective, rank, size)
    count = max(nbytes // 4, 1) // (size if collective.endswith("gather") else 1)
    shape = (count,) if len(given.offsets) == 1 else (size, -1)
    arrays = [given.fill(aligned(count).reshape(shape)) for _ in range(batch)]
    make_calls = _batch_of(contender, collective, arrays)
    seconds = []
    for _ in range(1 + rounds):  # The first only warms.
        contender.barrier()
        start = time.perf_counter()
        results = make_calls()
        seconds.append((time.perf_counter() - start) / batch)
        contender.barrier()  # Checking must not take the processor from a rank that is still timed.
        while results:
            result = results.pop()
            if expected is not None:
                joined = np.concatenate(result) if isinstance(result, list) else np.asarray(result)
                expected.check(joined, _TOLERANCES.get(collective, 0))
            result = joined = None
        for array in arrays:
            given.fill(array)
    if nbytes >= 2**29:
        pool.release_idle(0)  # The next contender needs the memory.
    return statistics.median(seconds[1:])


def _batch_of(contender: Any, collective: str, arrays: list[np.ndarray]) -> Callable[[], list[Any]]:
    if hasattr(contender, "prepare_batch"):
        return contender.prepare_batch(arrays)
    calls = [contender.prepare(collective, array) for array in arrays]
    return lambda: [call() for call in calls]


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
