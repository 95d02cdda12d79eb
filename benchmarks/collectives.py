"""Every other collective beside the fastest MPI's, and a tree and a Reducer beside a plain sum."""

import argparse
import itertools
import statistics

from benchmarks import harness

COLLECTIVES = (
    "broadcast,broadcast_in_place,all_gather,reduce_scatter,all_to_all,reduce,gather,scatter"
)
SIZES = "4K,16K,64K,256K,1M,4M,16M,64M"
NAMES = "Ringfold,Open MPI,MPICH,Intel MPI"


def beside_mpi(options: argparse.Namespace) -> None:
    found: dict[str, dict[str, list[float]]] = {name: {} for name in options.collectives}
    for transport, workers in itertools.product(options.transports, options.workers):
        with harness.crews(options.contenders, workers, transport) as crews:
            for collective, rows in found.items():
                rows[harness.show_setting(transport, workers)] = [
                    harness.speed_up(
                        harness.time_in_turns(crews, collective, nbytes, options.turns)
                    )
                    for nbytes in options.sizes
                ]
    for collective, rows in found.items():
        harness.ratio_table(collective, options.sizes, rows)
        print(f"\nOver all rows: {statistics.geometric_mean(itertools.chain(*rows.values())):.2f}")


def beside_one_array(turns: int) -> None:
    ways = {"one array": "", "1,000 leaves": "_tree", "a Reducer that adds": "_reducer"}
    harness.heading("64 MiB on 2 workers", *(f"{way} (ms)" for way in ways), "tree / array")
    for transport, shown in harness.TRANSPORTS.items():
        with harness.crew("Ringfold", 2, transport) as ours:
            timers = {
                way: harness.timer(ours, f"all_reduce{end}", 2**26) for way, end in ways.items()
            }
            array, tree, _ = seconds = harness.in_turns(timers, 3 * turns).values()
        harness.row(shown, *(f"{each * 1e3:.1f}" for each in seconds), f"{tree / array:.2f}")


def main() -> None:
    parser = harness.parser(__doc__, SIZES, NAMES.split(","))
    parser.add_argument("--collectives", type=harness.each(str), default=COLLECTIVES)
    options = parser.parse_args()
    beside_mpi(options)
    beside_one_array(options.turns)


if __name__ == "__main__":
    main()
