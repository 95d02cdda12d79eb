"""A round trip of `send` and `recv` between 2 workers, beside the fastest MPI's."""

from benchmarks import harness
from benchmarks.collectives import NAMES

SIZES = "4,256,4K,16K,64K,256K,1M,4M,16M,64M"


def main() -> None:
    options = harness.parser(__doc__, SIZES, NAMES.split(",")).parse_args()
    rows = {}
    for transport in options.transports:
        with harness.crews(options.contenders, 2, transport) as crews:
            rows[harness.TRANSPORTS[transport]] = [
                harness.speed_up(harness.time_in_turns(crews, "round_trip", nbytes, options.turns))
                for nbytes in options.sizes
            ]
    harness.ratio_table("a round trip", options.sizes, rows)


if __name__ == "__main__":
    main()
