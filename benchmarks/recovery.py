"""From `kill -9` to the survivors' next result, and what a healthy run tells the coordinator."""

import statistics
import time
from unittest import mock

import numpy as np

import ringfold
from benchmarks import harness
from ringfold_protos.protocol import wire
from tests.support.cluster import Cluster

KILLS = 12


def reduce_until_a_loss(group: ringfold.Group) -> float:
    x = np.ones(2**18, np.float32)
    while (total := group.all_reduce(x))[0] == 4:
        pass
    finished = time.monotonic()
    assert (total == 3).all()
    return finished


def recovery_seconds(cluster: Cluster, transport: str, victim: int) -> float:
    team = cluster.team(4, min_workers=1, network=ringfold.Network(transport))
    team.run(lambda group: group.all_reduce(np.ones(2**18, np.float32)).sum())
    team.start(reduce_until_a_loss)
    time.sleep(0.2)
    killed = time.monotonic()
    team.pop(victim).kill()
    seconds = max(team.results()) - killed
    for worker in team:
        worker.kill()
    return seconds


def messages_in(group: ringfold.Group, calls: int) -> tuple[int, float]:
    """Every message to the coordinator passes through the function that is counted."""
    x, start = np.ones(2**18, np.float32), time.monotonic()
    with mock.patch.object(wire, "encode_from_worker", wraps=wire.encode_from_worker) as encode:
        for _ in range(calls):
            group.all_reduce(x)
    return encode.call_count, time.monotonic() - start


def main() -> None:
    with Cluster() as cluster:
        cluster.own_coordinator()
        harness.heading(f"4 workers, 1 MiB, {KILLS} kills", "median (ms)", "slowest (ms)")
        for name, transport in {"TCP": "tcp", "one host": "auto"}.items():
            seconds = [recovery_seconds(cluster, transport, kill % 4) for kill in range(KILLS)]
            harness.row(
                name, f"{statistics.median(seconds) * 1e3:.0f}", f"{max(seconds) * 1e3:.0f}"
            )
        messages, seconds = max(cluster.team(4).run(messages_in, 5000))
        print(f"\nIn 5,000 calls over {seconds:.1f} s, a worker sent {messages} messages.")


if __name__ == "__main__":
    main()
