"""Local steps between two sites: the time spent computing, the loss, and memory. It needs root.

Name the parts to run, or none for all.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from matplotlib import pyplot

from benchmarks import elastic, harness
from benchmarks.memory import memory_mib
from ringfold import Local
from tests.support.cluster import TORCH, Cluster, in_namespace
from tests.support.hosts import SWITCH_ADDRESS, Hosts
from tests.support.wan import Line, Wan

PLOT = harness.ROOT / "docs" / "local.svg"
STEPS = 6000
OUTER = {"lr": 0.7, "momentum": 0.7}
LOCAL = {"steps": 12, "delay": 3, **OUTER}
# Each of its three fragments must have merged before the next begins.
TORCHFT = [{"steps": 12, "delay": 3, "blend": 0.5}, {"steps": 24, "delay": 7, "blend": 0.5}]
# Averaging every step across the link would take several times as long, so those runs end early.
AVERAGED_STEPS = STEPS // 16
# Averaging this model every step would wait for nine tenths of the time.
LARGER = {"width": 160, "layers": 4, "micro_batch": 3}

Report = dict[str, Any]


@contextlib.contextmanager
def starting(contender: str, *, is_far: bool) -> Iterator[Callable[..., Any]]:
    """The function starts a worker at the site that its rank says."""
    hosts = Wan(2, lambda *_: Line(50e6, 0.03)) if is_far else Hosts(2)
    with harness.placed(hosts, (0, 1)) as placement, contextlib.ExitStack() as held:
        shared = {"RINGFOLD_JOB": secrets.token_hex(4), "RINGFOLD_WORKERS": "2"}
        shared |= {"MASTER_PORT": "29500", "OMP_NUM_THREADS": "1"}
        if contender == "torchft":
            lighthouse = [elastic.TORCHFT / "torchft_lighthouse", f"--bind={SWITCH_ADDRESS}:29510"]
            tuning = "--min_replicas=2", "--quorum_tick_ms=10"
            elastic.start(held, [*in_namespace(hosts.switch), *lighthouse, *tuning])
            shared |= {"TORCHFT_LIGHTHOUSE": f"http://{SWITCH_ADDRESS}:29510", "RUST_LOG": "error"}

        def start(rank: int, **settings: Any) -> Any:
            prefix, variables = placement.of(rank)
            python = elastic.TORCHFT / "python" if contender == "torchft" else sys.executable
            text = json.dumps({"rank": rank, "steps": STEPS, "last_step": STEPS} | settings)
            env = os.environ | shared | variables | {"OWN_ADDRESS": hosts.addresses[rank]}
            command = [*prefix, python, "-m", "benchmarks.gpt", contender, text]
            process = subprocess.Popen(command, stdout=subprocess.PIPE, env=env, cwd=harness.ROOT)
            held.enter_context(process)
            held.callback(process.kill)
            return process

        yield start


def report_of(process: Any) -> Report:
    return json.loads(process.stdout.read().splitlines()[-1])


def run(
    contender: str = "ringfold", *, is_far: bool = True, slowness: int = 1, **settings: Any
) -> list[Report]:
    with starting(contender, is_far=is_far) as start:
        return list(map(report_of, [start(0, **settings), start(1, slowness=slowness, **settings)]))


def run_with_kills(*, is_far: bool = True, **settings: Any) -> list[Report]:
    """The second site's worker is killed twice, and each time another is started."""
    with starting("ringfold", is_far=is_far) as start:
        first = start(0, **settings)
        for step in (STEPS // 4 + 7, STEPS // 2 + 19):
            assert start(1, dies_in=step, **settings).wait() == -9
        return list(map(report_of, [first, start(1, **settings)]))


def computing() -> None:
    local = {"local": {"steps": 32, "delay": 8}, "last_step": 320}
    harness.heading("the share of the time spent computing", "one site", "the other")
    for title, settings in {
        "averaging every step": {"last_step": 24},
        "local steps": local,
        "with one site 3 times as slow": local | {"slowness": 3},
    }.items():
        harness.row(title, *(f"{report['computing']:.1%}" for report in run(**settings, **LARGER)))


def quality() -> None:
    (reference, _), local = run(is_far=False), {"local": LOCAL}
    runs = {
        "Ringfold, averaging every step": lambda: run(last_step=AVERAGED_STEPS),
        "DDP on Gloo": lambda: run("ddp", last_step=AVERAGED_STEPS),
        **{
            f"torchft's streaming DiLoCo, {each['steps']} steps": (
                lambda each=each: run("torchft", local=each | OUTER)
            )
            for each in TORCHFT
        },
        "Ringfold, local steps": lambda: run(**local),
        "the same with int4": lambda: run(**local, compress="int4"),
        "the same through 2 kills": lambda: run_with_kills(**local),
        "Ringfold, Local()": lambda: run(local={}),
    }
    right = reference["curve"][-1][1]
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    axes.axhline(right, color="grey", linestyle=":", label="averaging every step, at its end")
    harness.heading(f"{STEPS:,} steps", "ms a step", "held-out loss", "over averaging's")
    harness.row("averaging every step, on a fast link", "", f"{right:.4f}", "")
    for index, (title, each) in enumerate(runs.items()):
        (seconds, loss), is_whole = (curve := each()[0]["curve"])[-1], index > 1
        losses = (f"{loss:.4f}", f"{loss / right - 1:+.1%}") if is_whole else ("", "")
        harness.row(
            title, f"{seconds / (STEPS if is_whole else AVERAGED_STEPS) * 1e3:.0f}", *losses
        )
        axes.plot(*zip(*curve, strict=True), label=title)
    axes.set(xlabel="seconds", ylabel="held-out loss")
    axes.legend()
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(PLOT, metadata={"Date": None})


def seeds() -> None:
    """The loss does not depend on the link, so these use a fast one."""
    harness.heading("seed", "averaging's loss", "local steps over it", "through 2 kills")
    for seed in (1, 2):
        same = {"is_far": False, "seed": seed}
        runs = run(**same), run(**same, local=LOCAL), run_with_kills(**same, local=LOCAL)
        right, *losses = (reports[0]["curve"][-1][1] for reports in runs)
        harness.row(str(seed), f"{right:.4f}", *(f"{loss / right - 1:+.1%}" for loss in losses))


def peak_in_copies(group: Any, options: dict[str, Any] | None, width: int) -> float:
    """With no options, a plain loop's."""
    import torch

    import ringfold.torch

    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(8)))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.01), torch.ones(2, width)
    nbytes = sum(each.nbytes for each in model.parameters())
    before = memory_mib("VmRSS")
    with contextlib.ExitStack() as held:
        steps: Any = [[x]] * 3
        if options is not None:
            made = ringfold.torch.Elastic(model, optimizer, group=group, **options)
            steps = held.enter_context(made).steps(lambda _: x, accumulate=2, max_steps=45)
        for step in steps:
            for batch in step:
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return (memory_mib("VmHWM") - before) * 2**20 / nbytes


def memory() -> None:
    def peak(options: dict[str, Any] | None) -> float:
        with Cluster(imports=TORCH) as cluster:
            cluster.own_coordinator()
            team = cluster.team(2, min_workers=1)
            team.run(peak_in_copies, options, 512)  # XLA's compiler is no copy of the model.
            return max(team.start(peak_in_copies, options, 3072).results(600))

    plain = peak(None)
    harness.heading("288 MiB of parameters", "copies beyond a plain loop's")
    for title, options in {
        "averaging every step": {},
        "Local()": {"local": Local()},
        "Local(), int8": {"local": Local(), "compress": "int8"},
        "Local(fragments=1, delay=0)": {"local": Local(fragments=1, delay=0)},
        "Local(fragments=1), int8": {"local": Local(fragments=1), "compress": "int8"},
    }.items():
        harness.row(title, f"{peak(options) - plain:.2f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("computing", "quality", "seeds", "memory"):
        globals()[part]()
