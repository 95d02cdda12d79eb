"""Fine-tunes distilgpt2 with kills and joins and without, and plots both losses."""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib import pyplot

from benchmarks import harness

SCRIPT = harness.ROOT / "examples" / "trainer_gpt2.py"
PLOT = harness.ROOT / "docs" / "fine_tuning.svg"
STEPS, KILLS = 70, (10, 40)


def history(workers: int, *kills: int) -> list[dict[str, Any]]:
    """The Trainer's log, from the last checkpoint that it saved."""
    with tempfile.TemporaryDirectory() as output:
        launch = ["-m", "ringfold", "run", "-n", workers, "--restarts", len(kills)]
        command = [sys.executable, *launch, SCRIPT, output, "--kill-at", *kills]
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
        state = Path(output, f"checkpoint-{STEPS}", "trainer_state.json")
        return json.loads(state.read_text())["log_history"]


def main() -> None:
    runs = {"one worker, undisturbed": history(1), "3 workers, disturbed": history(3, *KILLS)}
    figure, axes = pyplot.subplots(figsize=(8, 3.5), layout="constrained")
    harness.heading("", "steps", "held-out loss after epoch 1", "after epoch 2")
    for name, log in runs.items():
        steps = [each for each in log if "loss" in each]
        assert [each["step"] for each in steps] == list(range(1, STEPS + 1)), "a step is missing"
        axes.plot(range(1, STEPS + 1), [each["loss"] for each in steps], label=name, linewidth=1.2)
        held_out = [f"{each['eval_loss']:.3f}" for each in log if "eval_loss" in each]
        harness.row(name, len(steps), *held_out)

    changes = [(b["step"], b["workers"] - a["workers"]) for a, b in itertools.pairwise(steps)]
    changes = [(step, "join" if by > 0 else "kill") for step, by in changes if by]
    assert [what for _, what in changes] == ["kill", "join"] * len(KILLS), changes
    for step, what in changes:
        axes.axvline(step, color="grey", linestyle=":", linewidth=1)
        axes.annotate(f" {what}", (step, 0.02), xycoords=axes.get_xaxis_transform(), color="grey")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    pyplot.rcParams["svg.fonttype"] = "none"
    figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    main()
