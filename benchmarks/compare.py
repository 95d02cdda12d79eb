"""All-reduce beside three MPIs, Gloo, JAX's psum and a bare C program.

Writes every time to all_reduce.json, draws all_reduce.svg, and prints the speed-ups.
"""

import argparse
import itertools
import json
from importlib.metadata import version
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CONTENDERS, TRANSPORTS, show_size

SIZES = "4,256,4K,20K,64K,256K,1M,2M,5M,16M,128M"
LIMIT = "bare C"
TABLES = {
    "fastest MPI": None,
    "default MPI": ("Open MPI", "MPICH"),
    "Gloo or psum": ("Gloo", "JAX psum"),
    LIMIT: (LIMIT,),
}


def measure(options: argparse.Namespace, transport: str, workers: int) -> list[dict]:
    with harness.crews(options.contenders, workers, transport) as crews:
        return [
            {
                "transport": transport,
                "workers": workers,
                "bytes": nbytes,
                "seconds": harness.time_in_turns(crews, "all_reduce", nbytes, options.turns),
            }
            for nbytes in options.sizes
        ]


def report(rows: list[dict], sizes: list[int]) -> None:
    by_setting = {
        setting: [row["seconds"] for row in group]
        for setting, group in itertools.groupby(
            rows, lambda row: harness.show_setting(row["transport"], row["workers"])
        )
    }
    harness.heading("Ringfold (us)", *map(show_size, sizes))
    for setting, times in by_setting.items():
        harness.row(setting, *(f"{each['Ringfold'] * 1e6:,.1f}" for each in times))
    for title, peers in TABLES.items():
        ratios = {
            setting: [harness.speed_up(each, peers) for each in times]
            for setting, times in by_setting.items()
            if peers is None or any(peer in times[0] for peer in peers)
        }
        harness.ratio_table(f"{title} / Ringfold", sizes, ratios)


def draw(rows: list[dict], path: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator

    settings = list(dict.fromkeys((row["transport"], row["workers"]) for row in rows))
    figure, axes = plt.subplots(
        -(-len(settings) // 2), 2, figsize=(10, 7), squeeze=False, layout="constrained"
    )
    for axis, (transport, workers) in zip(axes.flat, settings, strict=False):
        mine = [row for row in rows if (row["transport"], row["workers"]) == (transport, workers)]
        sizes = [row["bytes"] for row in mine]
        for name in mine[0]["seconds"]:
            ratios = [row["seconds"][name] / row["seconds"]["Ringfold"] for row in mine]
            style = {"Ringfold": "-", LIMIT: ":"}.get(name, ".-")
            axis.loglog(sizes, ratios, style, label=name, color=f"C{list(CONTENDERS).index(name)}")
        axis.set_title(f"{TRANSPORTS[transport]}, {workers} workers")
        axis.set_xticks(sizes, [show_size(size) for size in sizes], rotation=60)
        axis.minorticks_off()
        axis.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.yaxis.set_major_formatter("{x:g}")
        axis.legend(fontsize="small")
    figure.supylabel("time over Ringfold's (above 1, Ringfold is faster)")
    plt.rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = harness.parser(__doc__, SIZES, CONTENDERS)
    parser.add_argument("--out", type=Path, default=harness.ROOT / "build")
    options = parser.parse_args()

    rows = [
        row for t in options.transports for n in options.workers for row in measure(options, t, n)
    ]
    report(rows, options.sizes)
    versions = {name: version(name) for name in ("torch", "jax", "openmpi", "mpi4py")}
    options.out.mkdir(exist_ok=True)
    (options.out / "all_reduce.json").write_text(
        json.dumps({"versions": versions, "rows": rows}, indent=1)
    )
    draw(rows, options.out / "all_reduce.svg")


if __name__ == "__main__":
    main()
