"""Large arrays, many real workers, very many runs, and a large topology."""

import re
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.worker import aligned, case
from ringfold import Topology
from ringfold.values.pool import pool
from ringfold_protos.protocol import messages, wire
from ringfold_protos.v1 import coordinator_pb2
from ringfold_server.planning.planner import first_plan
from tests.support.cluster import Cluster, wait_until
from tests.support.short_runs import run_briefly, store_bytes

DISTINCT_CALLS = 100_000


def kibibytes(field: str, process: int | str = "self") -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def extra_bytes(contender: Any, rank: int, size: int, nbytes: int) -> int:
    """The most memory that a call needs beyond its result."""
    given, expected = case("all_reduce", rank, size)
    x = given.fill(aligned(nbytes // 4))
    pool.release_idle(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kibibytes("VmRSS")
    result = contender.group.all_reduce(x)
    extra = (kibibytes("VmHWM") - before) * 1024 - nbytes
    expected.check(result)
    return extra


def large_arrays() -> None:
    sizes = [2**27, 2**29, 5 * 2**28]
    harness.heading("2 workers", "size", "ns a byte", "over 128 MiB's", "beyond the result (MiB)")
    for name, transport in {"TCP": "tcp", "one host": "host"}.items():
        with harness.crew("Ringfold", 2, transport) as crew:
            harness.timer(crew, "all_reduce", 4)  # Compiles the fold.
            extras = [max(crew.ask("benchmarks.scale:extra_bytes", n)) / 2**20 for n in sizes]
            seconds = harness.in_turns({n: harness.timer(crew, "all_reduce", n) for n in sizes}, 5)
        paces = [seconds[n] / n * 1e9 for n in sizes]
        for n, pace, extra in zip(sizes, paces, extras, strict=True):
            figures = f"{pace:.3f}", f"{pace / paces[0]:.2f}", f"{extra:.1f}"
            harness.row(name, harness.show_size(n), *figures)


def growth(contender: Any, rank: int, size: int, varied: str) -> list[float]:
    """MiB beyond what the first 10,000 calls left, after each further 25,000."""
    memory, found = np.ones(DISTINCT_CALLS + 10_001, np.int8), []
    for call in range(len(memory)):
        if varied == "names":
            contender.group.all_reduce(memory[:1024], name=f"step {call}")
        else:
            contender.group.all_reduce(memory[:call])
        if call % 25_000 == 10_000:
            pool.release_idle(0)
            found.append(kibibytes("VmRSS") / 1024)
    return [each - found[0] for each in found[1:]]


def idle_share(contender: Any, rank: int, size: int) -> float:
    """The share of a core that a worker uses between calls, with all of its threads started."""
    group = contender.group
    sending = group.send_async(0, 1 - rank)
    group.recv(0, 1 - rank), sending.result(), group.barrier_async().result()
    start = time.process_time()
    time.sleep(10)
    return (time.process_time() - start) / 10


def long_lives() -> None:
    harness.heading("growth (MiB) after calls", *map("{:,}".format, range(25_000, 100_001, 25_000)))
    with harness.crew("Ringfold", 2, "host") as crew:
        for varied in ("names", "shapes"):
            worst = map(max, *crew.ask("benchmarks.scale:growth", varied))
            harness.row(f"with different {varied}", *(f"{mebibytes:.1f}" for mebibytes in worst))
        print(
            f"\nAn idle worker uses {max(crew.ask('benchmarks.scale:idle_share')):.2%} of a core."
        )


def real_workers(cluster: Cluster) -> None:
    def timed(group: Any) -> float:
        x = np.full(2**17, 1 << group.rank)
        group.all_reduce(x)
        start = time.perf_counter()
        totals = [group.all_reduce(x) for _ in range(10)]
        seconds = (time.perf_counter() - start) / 10
        assert all((total == 2**32 - 1).all() for total in totals)
        return seconds

    team = cluster.team(32)
    harness.row("32 real workers sum 1 MiB", f"{max(team.run(timed)):.3f}")
    for worker in team:
        worker.kill()


def hello(number: int, settings: messages.JobSettings) -> messages.Hello:
    return messages.Hello("large", number + 1, f"w{number}", "host", "127.0.0.1:1", settings, 600.0)


def many_runs() -> None:
    def milliseconds(ask: Callable[[], object]) -> str:
        return f"{min(timeit.repeat(ask, number=1, repeat=9)) * 1e3:.0f}"

    harness.heading("short runs", "memory (MiB)", "store (MiB)", "status (ms)", "history (ms)")
    with Cluster() as cluster:
        coordinator = cluster.own_coordinator("--quiet")
        for runs in range(2500, 15_001, 2500):
            run_briefly(coordinator, 2500)
            wait_until(lambda: not coordinator.jobs())
            times = milliseconds(coordinator.jobs), milliseconds(coordinator.history)
            memory = kibibytes("VmRSS", coordinator.process.pid) / 1024
            store = store_bytes(coordinator) / 2**20
            harness.row(f"{runs:,}", f"{memory:.0f}", f"{store:.1f}", *times)


def planning() -> None:
    topology = Topology.from_slice("v5p-16384")
    settings = messages.JobSettings(8192, topology=topology.serialized(), subchunks=4)
    hellos = [replace(hello(n, settings), host=f"host-{n // 4}") for n in range(8192)]
    start = time.perf_counter()
    encoded = wire.encode(first_plan("run", settings, hellos), coordinator_pb2.Plan)
    seconds = time.perf_counter() - start
    harness.row(f"planning 8,192 devices, into {len(encoded) / 2**20:.2f} MiB", f"{seconds:.2f}")


def main() -> None:
    large_arrays()
    long_lives()
    harness.heading("", "seconds")
    with Cluster() as cluster:
        cluster.own_coordinator()
        real_workers(cluster)
    planning()
    many_runs()


if __name__ == "__main__":
    main()
