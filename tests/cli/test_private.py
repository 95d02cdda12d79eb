"""Commands find the private coordinator of their user's job."""

import contextlib
import json
import os
import subprocess

import pytest

from ringfold.cli import target
from ringfold.control import private_list
from ringfold.control.private_coordinator import PrivateCoordinator
from ringfold_protos.address import Addresses
from ringfold_protos.errors import RingfoldError
from tests.support.cluster import RINGFOLD
from tests.support.commands import ringfold

TRAIN = """
import time, ringfold
with ringfold.Elastic(0) as elastic:
    for _ in elastic.shares(10**6, 2):
        elastic.step == 1 and print("training")
        time.sleep(0.05)
        elastic.mean(1.0)
"""


@pytest.fixture(autouse=True)
def own_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_status_drain_and_stop_reach_the_job_of_ringfold_run(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    command = *RINGFOLD, "run", "-n2", tmp_path / "train.py"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as launcher:
        try:
            assert "training" in launcher.stdout.readline()
            (entry,) = private_list.entries()
            where = "--job", "default", "--coordinator", entry.address
            assert (
                ringfold("drain", *where, "worker-1", env={"RINGFOLD_TOKEN": "x"}).returncode == 0
            )
            assert any("worker 1 was drained" in line for line in launcher.stderr)
            (job,) = json.loads(ringfold("status", "--json").stdout)["jobs"]
            assert [w["name"] for w in job["workers"] if w["rank"] is not None] == ["worker-0"]
            assert ringfold("stop", *where).returncode == 0 and launcher.wait(60) == 1
        finally:
            launcher.kill()
    assert not os.listdir(tmp_path / "ringfold/private")


def test_a_command_never_guesses_among_several_and_forgets_the_killed(cluster, monkeypatch, capsys):
    def start():
        return held.enter_context(contextlib.closing(PrivateCoordinator.start()))

    with contextlib.ExitStack() as held:
        first, second = start(), start()
        monkeypatch.setattr(target, "_USUAL", usual := Addresses.parse(cluster.coordinator.address))
        assert target.coordinator(None) == usual and str(first.address) in capsys.readouterr().err
        monkeypatch.setattr(target, "_USUAL", Addresses.parse("127.0.0.1:1"))
        with pytest.raises(
            RingfoldError, match=f"several.*{second.address} .of process {os.getpid()}"
        ):
            target.coordinator(None)
        first.process.kill()
        first.process.wait()
        assert target.coordinator(None) == (second.address,)
        assert target.network(second.address).token == second.token
