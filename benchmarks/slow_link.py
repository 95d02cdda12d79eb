"""Two hosts on a 1 Gbit/s link: line rate, compression and overlap. It needs root."""

import time
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.worker import aligned, case
from tests.support.cluster import Cluster, in_namespace
from tests.support.commands import ringfold, training_reports
from tests.support.hosts import SWITCH_ADDRESS, Hosts

NBYTES = 32 << 20
LINE_SECONDS = NBYTES * 8 / 1e9  # Each of two workers sends as many bytes as the array has.
TURNS = 5


def hidden_share(contender: Any, rank: int, size: int) -> float:
    """How much of a call vanishes behind pure Python that takes as long, and holds the GIL."""
    group, (given, expected) = contender.group, case("all_reduce", rank, size)
    x = given.fill(aligned(NBYTES // 4))

    def seconds(action: Any) -> float:
        group.barrier()
        start = time.perf_counter()
        result = action()
        elapsed = time.perf_counter() - start
        if isinstance(result, np.ndarray):
            expected.check(result)
        return elapsed

    call = seconds(lambda: group.all_reduce(x))
    work = range(int(10**7 * call / seconds(lambda: sum(range(10**7)))))
    computing = seconds(lambda: sum(work))
    both = seconds(lambda: (group.all_reduce_async(x), sum(work))[0].result())
    return (call + computing - both) / min(call, computing)


def accuracy(compress: str | None) -> float:
    script = harness.ROOT / "examples" / "train_digits.py"
    options = ["--compress", compress] if compress else []
    return training_reports(ringfold("run", "-n", 4, script, *options))[0][0]


def main() -> None:
    with Hosts(2) as hosts, Cluster() as cluster:
        hosts.limit("1gbit")
        listen = f"{SWITCH_ADDRESS}:0"
        coordinator = cluster.own_coordinator("--insecure", listen=listen, namespace=hosts.switch)
        env = {"RINGFOLD_COORDINATOR": coordinator.address, "MASTER_ADDR": hosts.addresses[0]}

        def place(rank: int) -> tuple[list[str], dict[str, str]]:
            return in_namespace(hosts.names[rank]), env | {"GLOO_SOCKET_IFNAME": "eth0"}

        with (
            harness.crew("Ringfold", 2, place=place) as ours,
            harness.crew("Gloo", 2, place=place) as gloo,
        ):
            timers = {
                "Gloo": harness.timer(gloo, "all_reduce", NBYTES),
                "Ringfold": harness.timer(ours, "all_reduce", NBYTES),
                "bf16": harness.timer(ours, "all_reduce_bf16", NBYTES),
                "int8": harness.timer(ours, "all_reduce_int8", NBYTES),
                "hidden": lambda: min(ours.ask("benchmarks.slow_link:hidden_share")),
            }
            seconds = harness.in_turns(timers, TURNS)

    hidden = seconds.pop("hidden")
    accuracies = {"Ringfold": accuracy(None), "bf16": accuracy("bf16"), "int8": accuracy("int8")}
    harness.heading("32 MiB", "ms", "of line rate", "Gloo / this", "the example's accuracy")
    for name, each in seconds.items():
        speeds = f"{each * 1e3:.1f}", f"{LINE_SECONDS / each:.1%}", f"{seconds['Gloo'] / each:.2f}"
        harness.row(name, *speeds, accuracies.get(name, ""))
    print(f"\nAn asynchronous call hides {hidden:.0%} of its time.")


if __name__ == "__main__":
    main()
