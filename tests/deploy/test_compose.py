"""The compose cluster, really run. `make test-compose` gives it an engine."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support import ROOT
from tests.support.cluster import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1500),
    pytest.mark.skipif("PRIVATE_ENGINE" not in os.environ, reason="run make test-compose"),
]


def output(*command):
    return subprocess.check_output(command, text=True, cwd=ROOT / "deploy")


def compose(*arguments):
    return output("docker-compose", "--progress=quiet", *arguments)


def status(service="coordinator"):
    return json.loads(compose("exec", "-T", service, "ringfold", "status", "--json"))


def job(service="coordinator"):
    return next(iter(status(service)["jobs"]), {"workers": []})


def trains_on(size, asked="coordinator"):
    """Waits for that many members, and then for further steps. Returns the run's id."""

    def last_step():
        return max(map(int, re.findall(r"step +(\d+)", compose("logs"))), default=0)

    wait_until(lambda: sum(w["state"] == "running" for w in job(asked)["workers"]) == size, 180)
    step = last_step()
    wait_until(lambda: last_step() >= step + 20)
    print(f"{size} workers in epoch {job(asked)['epoch']} have passed step {step + 20}")
    return job(asked)["run_id"]


def assert_image_has_a_wheel_and_no_compiler(tag):
    def in_image(script):
        return output(
            "docker", "run", "--rm", "--network=none", "ringfold:local", "sh", "-c", script
        )

    assert tag in in_image("cat /opt/ringfold/lib/*/site-packages/ringfold-*.dist-info/WHEEL")
    assert not in_image("for each in cc c++ gcc g++ clang; do command -v $each; done; true")
    assert in_image("ringfold run -n 2 /opt/examples/train_digits.py").count("test accuracy") == 2


def test_without_wheels_the_image_is_built_from_the_source(tmp_path):
    for name in ("protos", "server", "worker", "examples", "deploy"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("pyproject.toml", "README.md", ".dockerignore"):
        shutil.copy(ROOT / name, tmp_path)
    compose("--file", tmp_path / "deploy/compose.yaml", "build")
    assert_image_has_a_wheel_and_no_compiler("-linux_")


def test_training_outlives_a_kill_a_scale_up_and_restarts():
    try:
        compose("up", "--build", "--detach", "--scale", "worker=4")
        run = trains_on(4)
        assert_image_has_a_wheel_and_no_compiler("-manylinux_")
        assert job()["encryption"] == "encrypted"
        url = re.search(r"page and metrics at (\S+)", compose("logs", "coordinator"))[1]
        assert url.startswith("https://127.0.0.1:7480/?key=")
        assert compose("exec", "-T", "coordinator", "id", "-u") == "7470\n"
        assert compose("port", "coordinator", "7470") == "127.0.0.1:7470\n"

        output("docker", "kill", "ringfold-worker-1")
        assert trains_on(3) == run
        compose("up", "--detach", "--no-recreate", "--scale", "worker=5")
        assert trains_on(5) == run
        compose("restart", "coordinator")
        output("docker", "stop", "ringfold-worker-2")
        assert output("docker", "wait", "ringfold-worker-2") == "143\n"
        wait_until(lambda: "(healthy)" in compose("ps", "coordinator"))
        assert trains_on(4) == run
    finally:
        compose("down", "--volumes")


def test_training_outlives_its_leader(monkeypatch):
    monkeypatch.setenv("COMPOSE_PROFILES", "etcd")
    try:
        compose("up", "--build", "--detach", "--scale", "etcd-worker=3")
        assert "coordinator" not in compose("ps", "--services").split()
        run = trains_on(3, "coordinator-b")
        assert status("coordinator-b")["leader"] == "coordinator-a:7470"
        output("docker", "kill", "ringfold-coordinator-a-1", "ringfold-etcd-worker-1")
        assert trains_on(2, "coordinator-b") == run
        assert status("coordinator-b")["leader"] == "coordinator-b:7470"
        compose("start", "coordinator-a")
        output("docker", "network", "disconnect", "ringfold_default", "ringfold-coordinator-b-1")
        output("docker", "start", "ringfold-etcd-worker-1")
        wait_until(lambda: "leads, in term" in compose("logs", "--since=5s", "coordinator-a"))
        assert trains_on(3, "coordinator-a") == run
    finally:
        compose("down", "--volumes")
