import os
import re
import select
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.cluster import in_namespace, wait_until
from tests.support.commands import (
    beside_python,
    needs,
    needs_hosts,
    ringfold,
    run,
    training_reports,
)
from tests.support.hosts import Hosts

EXAMPLES = ROOT / "examples"


def assert_one_good_model(reports, workers):
    assert len(reports) == workers and len(set(reports)) == 1 and reports[0][0] > 0.95


@pytest.fixture(scope="module")
def alone():
    ((accuracy, _),) = training_reports(ringfold("run", "-n", 1, EXAMPLES / "train_digits.py"))
    return pytest.approx(accuracy, abs=0.003)  # One test image.


def test_four_workers_reach_the_accuracy_of_one_and_end_with_the_same_bits(alone):
    reports = training_reports(ringfold("run", "-n", 4, EXAMPLES / "train_digits.py"))
    assert_one_good_model(reports, 4)
    assert reports[0][0] == alone


def test_the_jitted_step(alone):
    reports = training_reports(ringfold("run", "-n", 2, EXAMPLES / "jitted_digits.py"))
    assert_one_good_model(reports, 2)
    assert reports[0][0] == alone


def test_two_slices():
    finished = ringfold(
        "run", "-n", 4, EXAMPLES / "two_slices.py", env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert_one_good_model(training_reports(finished), 4)


def test_diloco():
    assert_one_good_model(
        training_reports(ringfold("run", "-n", 2, EXAMPLES / "diloco_digits.py")), 2
    )


def disturbed(cluster, script):
    """Of two workers one is killed, and a third joins. Returns the reports of those that end."""
    job, address = cluster.new_job(), cluster.coordinator.address
    settings = {"COORDINATOR": address, "JOB": job, "WORKERS": "2", "MIN_WORKERS": "1"}
    env = os.environ | {f"RINGFOLD_{name}": value for name, value in settings.items()}
    workers = []

    def start():
        command = [sys.executable, EXAMPLES / script, "--pause", "0.005"]
        workers.append(subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True))
        return workers[-1]

    def await_line(worker, pattern):
        assert any(re.search(pattern, line) for line in iter(worker.stdout.readline, ""))

    try:
        victim, survivor = start(), start()
        await_line(survivor, "step 50 .* workers 2")
        victim.kill()
        await_line(survivor, "workers 1")
        survivor.send_signal(signal.SIGSTOP)  # Or it would finish before the joiner has started.
        joiner = start()
        wait_until(lambda: cluster.coordinator.jobs(job)[0].workers[1].state == "joining")
        # The joiner has yet to compile and reach its sync, so the survivor only creeps on.
        while not select.select([joiner.stdout], [], [], 0.4)[0]:
            survivor.send_signal(signal.SIGCONT)
            select.select([joiner.stdout], [], [], 0.02)
            survivor.send_signal(signal.SIGSTOP)
        survivor.send_signal(signal.SIGCONT)
        await_line(joiner, "workers 2")
        output = "".join(worker.stdout.read() for worker in (survivor, joiner))
        status = survivor.wait() or joiner.wait()
        return training_reports(subprocess.CompletedProcess(script, status, output))
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def test_elastic_jax_loses_a_worker_and_gains_one(cluster, alone):
    cluster.own_coordinator("--dead-after", 100)
    reports = disturbed(cluster, "elastic_digits.py")
    assert_one_good_model(reports, 2)
    assert reports[0][0] == alone


@needs("torch")
def test_elastic_torch_loses_a_worker_and_gains_one(cluster):
    cluster.own_coordinator("--dead-after", 100)
    ((alone, _),) = training_reports(ringfold("run", "-n", 1, EXAMPLES / "elastic_torch_digits.py"))
    reports = disturbed(cluster, "elastic_torch_digits.py")
    assert_one_good_model(reports, 2)
    assert reports[0][0] == pytest.approx(alone, abs=0.003)


@needs("torch")
def test_ddp_under_torchrun():
    launch = [
        beside_python("torchrun"),
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    assert_one_good_model(training_reports(run(*launch, EXAMPLES / "ddp_digits.py")), 2)


@needs("ray")
@needs_hosts
def test_ray_actors_outlive_a_killed_one(cluster, alone):
    # Ray asks cloud metadata servers where it runs, even with its usage reports off. So it gets
    # a namespace that nothing leads out of.
    with Hosts(0) as hosts:
        env = {
            "RINGFOLD_COORDINATOR": cluster.own_coordinator(namespace=hosts.switch).address,
            "RAY_ADDRESS": "local",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Which keeps it on loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        script = EXAMPLES / "ray_digits.py"
        finished = run(*in_namespace(hosts.switch), sys.executable, script, env=env)
    assert_one_good_model(reports := training_reports(finished), 2)
    assert reports[0][0] == alone and finished.stdout.count("2 workers, test") == 2
