"""All-reduce beside Gloo, three MPIs, JAX's psum and a bare exchange of the same bytes.

Writes all_reduce.json and all_reduce.svg, and prints the table in microseconds.
"""

import argparse
import contextlib
import json
import math
from importlib.metadata import version
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import CONTENDERS, show_size

SIZES = "4,256,4K,16K,64K,256K,1M,2M,5M,16M,128M"
LIMIT = "bare exchange"
ONLY_ON = {
    **dict.fromkeys(["Gloo", "JAX psum", LIMIT], "tcp"),
    **dict.fromkeys(["Open MPI sm", "MPICH release_gather"], "host"),
}
DEFAULT_PEERS = ("Gloo", "Open MPI", "MPICH")
TRANSPORTS = {"tcp": "TCP", "host": "one host"}


def measure(options: argparse.Namespace, transport: str, workers: int) -> list[dict]:
    names = [name for name in options.contenders if ONLY_ON.get(name, transport) == transport]
    rows = []
    with contextlib.ExitStack() as stack:
        crews = {
            name: stack.enter_context(harness.crew(name, workers, transport)) for name in names
        }
        for nbytes in options.sizes:
            seconds = harness.time_in_turns(crews, "all_reduce", nbytes, options.turns)
            peers = [time for name, time in seconds.items() if name not in ("Ringfold", LIMIT)]
            row = {"transport": transport, "workers": workers, "bytes": nbytes, "seconds": seconds}
            defaults = [time for name, time in seconds.items() if name in DEFAULT_PEERS]
            ratios = {
                key: min(times, default=math.nan) / seconds["Ringfold"]
                for key, times in (("over_defaults", defaults), ("over_all", peers))
            }
            rows.append(row | ratios)
            cells = [f"{seconds[n] * 1e6:,.1f}" if n in seconds else "" for n in options.contenders]
            setting = f"{TRANSPORTS[transport]}, {workers}"
            harness.row(setting, show_size(nbytes), *cells, *(f"{r:.2f}" for r in ratios.values()))
    return rows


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
    def each(parse):
        return lambda text: [parse(item) for item in text.split(",")]

    installed = filter(harness.is_installed, CONTENDERS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=each(harness.parse_size), default=SIZES)
    parser.add_argument("--workers", type=each(int), default="2,4")
    parser.add_argument("--transports", type=each(str), default="tcp,host")
    parser.add_argument("--contenders", type=each(str), default=",".join(installed))
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--out", type=Path, default=harness.ROOT / "build")
    options = parser.parse_args()

    harness.heading("workers", "size", *options.contenders, "speed-up over defaults", "over all")
    rows = [
        row for t in options.transports for n in options.workers for row in measure(options, t, n)
    ]
    versions = {name: version(name) for name in ("torch", "jax", "openmpi", "mpi4py")}
    options.out.mkdir(exist_ok=True)
    (options.out / "all_reduce.json").write_text(
        json.dumps({"versions": versions, "rows": rows}, indent=1)
    )
    draw(rows, options.out / "all_reduce.svg")


if __name__ == "__main__":
    main()
