"""Fine-tunes distilgpt2 through kills, a join and a preemption, and without, and compares the two.

Its checkpoints go to a real S3 server, so it needs SeaweedFS.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib import pyplot

from benchmarks import harness
from tests.support.buckets import S3Server

SCRIPT = harness.ROOT / "examples" / "trainer_gpt2.py"
PLOT = harness.ROOT / "docs" / "fine_tuning.svg"
STEPS, KILLS, NOTICE = 40, (3, 24), 32
EVENTS = "kill", "join", "kill", "preemption"
TOLERANCE = 1e-4

Log = list[dict[str, Any]]


def logs(folder: Path, s3: S3Server) -> tuple[Log, Log]:
    """The Trainer's own, from the last checkpoint that it saved."""

    def run(name: str, workers: int, *faults: object) -> int:
        launch = ["-m", "ringfold", "run", "-n", workers, "--restarts", int(bool(faults))]
        command = [sys.executable, *launch, SCRIPT, folder / name, f"s3://bucket/{name}", *faults]
        env = os.environ | s3.env
        return subprocess.run(list(map(str, command)), env=env, stdout=sys.stderr).returncode

    def log(name: str) -> Log:
        state = folder / name / f"checkpoint-{STEPS}" / "trainer_state.json"
        return json.loads(state.read_text())["log_history"]

    assert run("undisturbed", 1) == 0
    assert run("disturbed", 3, "--kill-at", *KILLS, "--preempt-at", NOTICE) != 0
    assert run("disturbed", 1) == 0
    return log("undisturbed"), log("disturbed")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, contextlib.closing(S3Server(Path(name))) as s3:
        runs = logs(Path(name), s3)
    harness.heading("", "values", "last, undisturbed", "largest difference")
    differences = {}
    for key in ("loss", "eval_loss", "grad_norm", "entropy", "num_tokens"):
        right, found = ([each[key] for each in log if key in each] for log in runs)
        differences[key] = max(abs(a - b) for a, b in zip(right, found, strict=True))
        harness.row(key, len(right), f"{right[-1]:.4g}", f"{differences[key]:.1e}")
    assert max(differences.values()) < TOLERANCE, differences

    right, found = ([each for each in log if "loss" in each] for log in runs)
    assert [each["step"] for each in found] == list(range(1, STEPS + 1)), "a step is missing"
    changes = [b for a, b in itertools.pairwise(found) if a["workers"] != b["workers"]]
    assert [each["workers"] for each in changes] == [2, 3, 2, 1], changes
    figure, axes = pyplot.subplots(figsize=(8, 3.5), layout="constrained")
    for log, style, label in (right, "-", "one worker, undisturbed"), (found, ".", "disturbed"):
        axes.plot(range(1, STEPS + 1), [each["loss"] for each in log], style, label=label)
    for change, event in zip(changes, EVENTS, strict=True):
        axes.axvline(step := change["step"], color="grey", linestyle=":", linewidth=1)
        axes.annotate(f" {event}", (step, 0.02), xycoords=axes.get_xaxis_transform(), color="grey")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    main()
