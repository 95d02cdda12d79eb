"""The tutorial's job on two hosts, with its own script."""

import contextlib
import json
import os
import re
import subprocess

import pytest

from tests.support import ROOT
from tests.support.cluster import RINGFOLD, in_namespace, wait_until
from tests.support.commands import needs, needs_hosts, run
from tests.support.hosts import Hosts


@pytest.mark.manual
@pytest.mark.timeout(600)
@needs_hosts
@needs("torch")
def test_a_job_moves_from_one_host_to_the_other_and_is_stopped(cluster, tmp_path):
    def ringfold(*arguments):
        finished = run(*in_namespace(hosts.names[0]), *RINGFOLD, *arguments, env=env)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def addresses():
        jobs = json.loads(ringfold("status", "--json"))["jobs"]
        return [w["address"] for job in jobs for w in job["workers"] if w["rank"] is not None]

    def launch(host):
        command = "run", "-n", "2", script, "3000"
        launcher = subprocess.Popen(
            [*in_namespace(hosts.names[host]), *RINGFOLD, *command], env=os.environ | env
        )
        held.callback(launcher.wait)
        held.callback(launcher.kill)
        wait_until(lambda: len(addresses()) == 2 * (host + 1), 180)
        return launcher

    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    (script := tmp_path / "train.py").write_text(blocks[-1])
    (token := tmp_path / "token").write_text("secret\n")
    with Hosts(2) as hosts, contextlib.ExitStack() as held:
        settings = {"TOKEN_FILE": token, "COORDINATOR": hosts.addresses[0], "JOB": "tutorial"}
        env = {f"RINGFOLD_{key}": str(value) for key, value in settings.items()}
        cluster.own_coordinator(
            "--token-file", token, listen="0.0.0.0:7470", namespace=hosts.names[0]
        )
        first, second = launch(0), launch(1)
        for address in addresses()[:2]:
            ringfold("drain", "--job", "tutorial", address)
        assert first.wait(60) == 143
        wait_until(lambda: [a.split(":")[0] for a in addresses()] == [hosts.addresses[1]] * 2)
        ringfold("stop", "--job", "tutorial")
        assert second.wait(60) == 1
        history = ringfold("history", "--job", "tutorial")
    assert history.count("was drained by an operator") == 2
    assert history.endswith("stopped: an operator stopped the run\n")
