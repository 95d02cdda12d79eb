"""From `kill -9` to the survivors' next result, and what a healthy run tells the coordinator."""

import select
import statistics
import threading
import time
from unittest import mock

import numpy as np

import ringfold
from benchmarks import harness
from ringfold_protos.protocol import wire
from tests.support.cluster import Cluster
from tests.support.internals import sockets_of

KILLS = 12


def reduce_until_a_loss(group: ringfold.Group) -> float:
    x = np.ones(2**18, np.float32)
    while (total := group.all_reduce(x))[0] == 4:
        pass
    finished = time.monotonic()
    assert (total == 3).all()
    return finished


def note_when_links_close(group: ringfold.Group) -> None:
    """A thread sleeps on copies of this worker's sockets, and wakes when a peer's end is closed."""
    poller, copies = select.poll(), [link.dup() for link in sockets_of(group).values()]
    for link in copies:
        poller.register(link, select.POLLRDHUP)

    def watch() -> None:
        poller.poll()
        group.closed_at = time.monotonic()
        for link in copies:
            link.close()

    threading.Thread(target=watch, daemon=True).start()


def recovery_seconds(cluster: Cluster, transport: str, victim: int) -> tuple[float, float]:
    """From the kill until Linux has closed the victim's sockets, and from then to the result."""
    team = cluster.team(4, min_workers=1, network=ringfold.Network(transport))
    team.run(lambda group: group.all_reduce(np.ones(2**18, np.float32)).sum())
    team.run(note_when_links_close)
    team.start(reduce_until_a_loss)
    time.sleep(0.2)
    killed = time.monotonic()
    team.pop(victim).kill()
    finished = max(team.results())
    closed = min(team.run(lambda group: group.closed_at))
    for worker in team:
        worker.kill()
    return closed - killed, finished - closed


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
        columns = "closing (ms)", "then, median (ms)", "then, slowest (ms)"
        harness.heading(f"4 workers, 1 MiB, {KILLS} kills", *columns)
        for transport, name in harness.TRANSPORTS.items():
            kind = "tcp" if transport == "tcp" else "auto"
            kills = (recovery_seconds(cluster, kind, kill % 4) for kill in range(KILLS))
            closing, rest = zip(*kills, strict=True)
            seconds = statistics.median(closing), statistics.median(rest), max(rest)
            harness.row(name, *(f"{each * 1e3:.0f}" for each in seconds))
        messages, seconds = max(cluster.team(4).run(messages_in, 5000))
        print(f"\nIn 5,000 calls over {seconds:.1f} s, a worker sent {messages} messages.")


if __name__ == "__main__":
    main()
