"""Every collective beside Gloo's over TCP, and a tree and a Reducer beside a plain sum."""

from benchmarks import harness

COLLECTIVES = "all_reduce reduce reduce_scatter all_gather gather broadcast scatter all_to_all send"
SETTINGS = [(workers, nbytes) for workers in (2, 4) for nbytes in (2**20, 2**26)]
TURNS = 5


def main() -> None:
    cells: dict[str, list[str]] = {collective: [] for collective in COLLECTIVES.split()}
    for workers in (2, 4):
        with harness.crew("Ringfold", workers) as ours, harness.crew("Gloo", workers) as gloo:
            for nbytes in (2**20, 2**26):
                for collective, found in cells.items():
                    crews = {"Ringfold": ours, "Gloo": gloo}
                    mine, theirs = harness.time_in_turns(crews, collective, nbytes, TURNS).values()
                    found.append(f"{theirs / mine:.2f}")
    columns = (f"{workers} workers, {harness.show_size(nbytes)}" for workers, nbytes in SETTINGS)
    harness.heading("Gloo's time / Ringfold's", *columns)
    for collective, found in cells.items():
        harness.row(collective, *found)

    ways = {"one array": "", "1,000 leaves": "_tree", "a Reducer that adds": "_reducer"}
    with harness.crew("Ringfold", 2) as ours:
        timers = {way: harness.timer(ours, f"all_reduce{end}", 2**26) for way, end in ways.items()}
        seconds = harness.in_turns(timers, TURNS)
    harness.heading("64 MiB on 2 workers", "ms", "over one array")
    for way, time in seconds.items():
        harness.row(way, f"{time * 1e3:.1f}", f"{time / seconds['one array']:.2f}")


if __name__ == "__main__":
    main()
