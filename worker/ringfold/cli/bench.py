"""`ringfold bench`: checks and times collectives, in the columns of nccl-tests."""

import json
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import numpy as np
import typer

from ringfold.api.attaching import attach
from ringfold.api.group import Group
from ringfold.cli import options
from ringfold.cli.launch.supervisor import Job, supervise
from ringfold.values.dtypes import Array
from ringfold_protos.errors import RingfoldError
from ringfold_protos.limits import MAX_WORKERS

_WARM_UP_CALLS = 2
_PERIOD = 251  # A prime, so that a slice in the wrong place gives wrong numbers.
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30}


@dataclass(frozen=True)
class _Case:
    """A collective on `rows` x `columns` numbers in all, where `rows` is the group's size."""

    given: Callable[[Array, int], Array]
    """A rank's input, from the pattern."""
    expected: Callable[[Array, int, int], Array]
    """A rank's result, from the pattern, the rank and the size."""
    bus_factor: Callable[[int], float]
    """The bytes that the busiest link carries, for each byte of the array."""


def _total(pattern: Array, size: int) -> Array:
    return np.asarray(pattern * size + size * (size - 1) // 2)


def _ranks(size: int) -> Array:
    return np.arange(size, dtype=np.float32)[:, None]


_CASES = {
    "all_reduce": _Case(
        lambda p, r: p + r, lambda p, r, n: _total(p, n), lambda n: 2 * (n - 1) / n
    ),
    "reduce_scatter": _Case(
        lambda p, r: p + r, lambda p, r, n: _total(p, n)[r : r + 1], lambda n: (n - 1) / n
    ),
    "all_gather": _Case(
        lambda p, r: p[r] + r, lambda p, r, n: p + _ranks(n), lambda n: (n - 1) / n
    ),
    "broadcast": _Case(lambda p, r: p + r, lambda p, r, n: p, lambda n: 1),
    "all_to_all": _Case(
        lambda p, r: p + r, lambda p, r, n: p[r] + _ranks(n), lambda n: (n - 1) / n
    ),
}


@dataclass(frozen=True)
class _Row:
    collective: str
    workers: int
    size: int
    count: int
    time_us: float
    algbw_gbps: float
    """In GB/s, as is `busbw_gbps`."""
    busbw_gbps: float
    wrong: int


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12})\s*([kmg]?)(?:i?b)?", str(text).strip().lower())
    if match is None or int(match[1]) == 0:
        raise typer.BadParameter(f"{text!r} is not a size such as 4096, 64K or 1G")
    return int(match[1]) * _UNITS[match[2]]


def bench(
    workers: Annotated[
        int | None,
        typer.Option(
            "-n",
            "--workers",
            min=1,
            max=MAX_WORKERS,
            help="Start this many here. Without it, be one worker of a real job.",
        ),
    ] = None,
    collective: Annotated[str, typer.Option(help=f"One of {', '.join(_CASES)}.")] = "all_reduce",
    min_bytes: Annotated[int, typer.Option(parser=_size, metavar="SIZE")] = 1024,
    max_bytes: Annotated[int, typer.Option(parser=_size, metavar="SIZE")] = 2**26,
    calls: Annotated[int, typer.Option(min=1, help="Timed calls at each size.")] = 10,
    coordinator: options.Coordinator = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of rows.")] = False,
) -> None:
    """Check and time a float32 collective. Each size is four times the last."""
    if collective not in _CASES:
        raise typer.BadParameter(f"--collective must be one of {', '.join(_CASES)}")
    if min_bytes > max_bytes:
        raise typer.BadParameter("--min-bytes is larger than --max-bytes")
    if workers is not None:
        command = [sys.executable, "-P", "-m", "ringfold", "bench", f"--collective={collective}"]
        command += [f"--min-bytes={min_bytes}", f"--max-bytes={max_bytes}", f"--calls={calls}"]
        job = Job(
            command + ["--json"] * as_json, workers, coordinator=coordinator, marks_output=False
        )
        raise typer.Exit(supervise(job))

    with attach(str(coordinator) if coordinator else None) as group:
        prints_table = group.rank == 0 and not as_json
        if prints_table:
            print(f"# {collective} of float32 on {group.size} workers, median of {calls} calls")
            print(
                _line(
                    "#   size (B)", "count", "time (us)", "algbw (GB/s)", "busbw (GB/s)", "#wrong"
                )
            )
        rows = []
        for size in _sizes(min_bytes, max_bytes):
            rows.append(row := _measure(group, collective, size, calls))
            if prints_table:
                speeds = f"{row.time_us:.1f}", f"{row.algbw_gbps:.3f}", f"{row.busbw_gbps:.3f}"
                print(_line(row.size, row.count, *speeds, row.wrong), flush=True)
        if group.rank == 0 and as_json:
            print(json.dumps([asdict(row) for row in rows], indent=2))
    if wrong := sum(row.wrong for row in rows):
        raise RingfoldError(f"{wrong} elements of the results were wrong")


def _sizes(smallest: int, largest: int) -> Iterator[int]:
    while smallest <= largest:
        yield smallest
        smallest *= 4


def _measure(group: Group, collective: str, size: int, calls: int) -> _Row:
    case, call, workers = _CASES[collective], getattr(group, collective), group.size
    columns = max(size // 4 // workers, 1)
    pattern = (np.arange(workers * columns) % _PERIOD).astype(np.float32).reshape(workers, columns)
    given, expected = case.given(pattern, group.rank), case.expected(pattern, group.rank, workers)
    seconds, wrong = [], 0
    for _ in range(_WARM_UP_CALLS + calls):
        group.barrier()
        start = time.perf_counter()
        result = call(given)
        seconds.append(time.perf_counter() - start)
        wrong += int(np.count_nonzero(result != expected))
        result.fill(-1)  # Its buffer is reused, and must not be right by luck.
        del result
    slowest = statistics.median(group.all_reduce(np.array(seconds[_WARM_UP_CALLS:]), "max"))
    speed = pattern.nbytes / slowest / 1e9
    return _Row(
        collective,
        workers,
        pattern.nbytes,
        pattern.size,
        slowest * 1e6,
        speed,
        speed * case.bus_factor(workers),
        group.all_reduce(wrong),
    )


def _line(*cells: Any) -> str:
    return "  ".join(f"{cell:>12}" for cell in cells)
