"""The coordinator: how soon a standby takes over, and plans for thousands of workers.

It needs etcd. Name the parts to run, or none for all.
"""

import asyncio
import contextlib
import gc
import resource
import signal
import statistics
import sys
import time
from typing import Any

import uvloop

from benchmarks import harness
from benchmarks.scale import kibibytes
from ringfold.process import user_files
from ringfold_protos.address import Address
from tests.support.cluster import Cluster, wait_until
from tests.support.crowd import Crowd
from tests.support.etcd import Coordinators, Etcd

TURNS = 5
ENDINGS = {"is killed": signal.SIGKILL, "freezes": signal.SIGSTOP, "is stopped": signal.SIGTERM}


def failover(etcd: Etcd) -> None:
    def seconds_after(ending: int) -> float:
        with Cluster() as cluster:
            pair = Coordinators.start(cluster, etcd)
            team, leader = cluster.team(4, min_workers=1), pair.leader()
            team.run(lambda group: group.all_reduce(1))
            time.sleep(1)
            start = time.perf_counter()
            leader.process.send_signal(ending)
            time.sleep(0.02)  # Or a leader that is stopping might give the verdict itself.
            team.pop().kill()
            assert team.run(lambda group: group.all_reduce(1)) == [3] * 3
            assert "epoch 2 has 3 workers" in pair.other_than(leader).log
            return time.perf_counter() - start

    harness.heading("seconds to a standby's first verdict, if the leader", "median", "worst")
    for title, ending in ENDINGS.items():
        seconds = [seconds_after(ending) for _ in range(TURNS)]
        harness.row(title, f"{statistics.median(seconds):.2f}", f"{max(seconds):.2f}")


async def _crowd(size: int, address: Address) -> list[float]:
    crowd = Crowd(size, str(user_files.own_token()))
    start, busy = time.perf_counter(), time.process_time()
    assert len((await crowd.attach(address)).members) == size
    end, seconds = time.perf_counter(), []
    first = [end - start, time.process_time() - busy, end - crowd.last_hello_at]
    for lost in range(1, 4):
        await asyncio.sleep(2)
        start = time.perf_counter()
        assert len((await crowd.lose(size // 3)).members) == size - lost
        seconds.append(time.perf_counter() - start)
    crowd.close()
    return [*first, statistics.median(seconds)]


def crowds(etcd: Etcd) -> None:
    def measured(size: int, *options: Any) -> list[float]:
        with Cluster() as cluster:
            coordinator = cluster.own_coordinator(*options, listen="0.0.0.0:0")
            wait_until(lambda: not options or "leads" in coordinator.log)
            # Like another host's, this address passes by the relay that serves 127.0.0.1.
            address = Address("127.0.0.2", Address.parse(coordinator.address).port)
            seconds = uvloop.run(_crowd(size, address))
            return [*seconds, kibibytes("VmHWM", coordinator.process.pid) / 1024]

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # The crowd takes enough of the cores as it is.
    columns = "first plan", "the crowd's CPU time", "after the last Hello", "after a loss"
    harness.heading("workers", "store", *columns, "peak memory (MiB)")
    for size in 1024, 8192:
        for store in "SQLite", "etcd":
            turns = (
                measured(size, *["--store", etcd.new_store()] * (store == "etcd")) for _ in range(3)
            )
            *seconds, memory = map(statistics.median, zip(*turns, strict=True))
            harness.row(f"{size:,}", store, *(f"{each:.2f}" for each in seconds), f"{memory:.0f}")


if __name__ == "__main__":
    with contextlib.closing(Etcd()) as shared:
        for part in sys.argv[1:] or ("failover", "crowds"):
            globals()[part](shared)
