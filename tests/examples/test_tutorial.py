"""The tutorial's job on two hosts, with its own script and its own commands."""

import contextlib
import json
import os
import re
import signal
import subprocess

import pytest

from tests.support import ROOT
from tests.support.cluster import in_namespace, wait_until
from tests.support.commands import beside_python, needs, needs_hosts, run
from tests.support.hosts import Hosts

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.manual
@pytest.mark.timeout(600)
@needs_hosts
@needs("torch")
def test_a_job_moves_from_one_host_to_the_other_and_is_stopped(tmp_path):
    def terminal(host, line):
        home = tmp_path / f"home-{host}"
        variables = "-u", "XDG_STATE_HOME", f"HOME={home}", f"PATH={path}"
        return [*in_namespace(hosts.names[host]), "env", *variables, "bash", "-c", line]

    def start(host, line):
        process = subprocess.Popen(terminal(host, line), cwd=tmp_path, process_group=0)
        held.callback(process.wait)
        held.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process

    def say(line):
        finished = run(*terminal(0, line))
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    def addresses():
        jobs = json.loads(say("ringfold status --json || echo '{\"jobs\": []}'"))["jobs"]
        return [w["address"] for job in jobs for w in job["workers"] if w["rank"] is not None]

    (tmp_path / "train.py").write_text(re.findall(r"```python\n(.*?)```", TUTORIAL, re.DOTALL)[-1])
    blocks = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.partition("## 4.")[2], re.DOTALL))
    lines = [line for line in blocks.splitlines() if not line.startswith("#")]
    coordinator, on_first, on_second, status, drain, stop, history = lines
    # It stands in for ssh, and runs a command in the first host's home.
    (ssh := tmp_path / "ssh").write_text(f'#!/bin/sh\nshift; cd {tmp_path}/home-0 && exec "$@"')
    ssh.chmod(0o755)
    path = f"{tmp_path}:{beside_python('ringfold').parent}:{os.environ['PATH']}"
    with Hosts(2, network="10.0.0") as hosts, contextlib.ExitStack() as held:
        start(0, coordinator)
        first = start(0, on_first)
        wait_until(lambda: len(addresses()) == 2, 180)
        second = start(1, on_second)
        wait_until(lambda: len(addresses()) == 4, 180)
        assert "links encrypted" in say(status)
        for address in addresses()[:2]:
            say(drain.replace("10.0.0.1:40123", address))
        assert first.wait(60) == 143
        wait_until(lambda: [a.split(":")[0] for a in addresses()] == ["10.0.0.2"] * 2)
        say(stop)
        assert second.wait(60) == 1
        told = say(history)
    assert told.count("was drained by an operator") == 2 and "links encrypted" in told
    assert told.endswith("stopped: an operator stopped the run\n")
