"""A round trip of `send` and `recv` between 2 workers, beside MPI's."""

import contextlib

from benchmarks import harness
from benchmarks.compare import TRANSPORTS

NAMES = [*filter(harness.is_installed, ["Ringfold", "Open MPI", "MPICH", "Intel MPI"])]
TURNS = 7


def main() -> None:
    harness.heading("round trip (us)", *NAMES, "speed-up")
    for transport, shown in TRANSPORTS.items():
        with contextlib.ExitStack() as stack:
            crews = {name: stack.enter_context(harness.crew(name, 2, transport)) for name in NAMES}
            for nbytes in (2**12, 2**20):
                ours, *peers = harness.time_in_turns(crews, "round_trip", nbytes, TURNS).values()
                cells = (f"{seconds * 1e6:.1f}" for seconds in (ours, *peers))
                harness.row(
                    f"{shown}, {harness.show_size(nbytes)}", *cells, f"{min(peers) / ours:.2f}"
                )


if __name__ == "__main__":
    main()
