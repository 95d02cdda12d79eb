import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.commands import training_reports

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_trains_the_example(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, ringfold = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/ringfold"
    url = f"git+file://localhost{ROOT}"  # An older pip wants a host in it.
    if source == "wheel":
        subprocess.run([pip, "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
        url = next(tmp_path.glob("ringfold-*.whl")).as_uri()
    subprocess.run([pip, "install", "--quiet", f"ringfold[examples] @ {url}"], check=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    command = [ringfold, "run", "-n", "2", "examples/train_digits.py"]
    reports = training_reports(
        subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    )
    assert len(reports) == 2 and reports[0] == reports[1] and reports[0][0] > 0.95
