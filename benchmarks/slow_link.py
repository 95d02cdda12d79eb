"""Two hosts on a 1 Gbit/s link: line rate, compression and overlap. It needs root."""

import time
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.worker import aligned, case
from tests.support.commands import ringfold, training_reports
from tests.support.hosts import Hosts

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
    with harness.placed(Hosts(2), (0, 1)) as placement:
        placement.hosts.limit("1gbit")
        with (
            harness.crew("Ringfold", 2, placement=placement) as ours,
            harness.crew("Gloo", 2, placement=placement) as gloo,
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
