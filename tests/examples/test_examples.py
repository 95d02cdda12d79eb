import re
import sys

import pytest

from tests.support import ROOT
from tests.support.cluster import RINGFOLD, in_namespace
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

pytestmark = pytest.mark.manual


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


def test_two_slices():
    finished = ringfold(
        "run", "-n", 4, EXAMPLES / "two_slices.py", env={"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert_one_good_model(training_reports(finished), 4)


def test_local_steps():
    assert_one_good_model(
        training_reports(ringfold("run", "-n", 2, EXAMPLES / "local_digits.py")), 2
    )


def test_the_demo_kills_a_worker_replaces_it_and_ends_as_an_undisturbed_run_does(tmp_path):
    script, saved = EXAMPLES / "elastic_digits.py", tmp_path / "undisturbed.npz"
    assert_one_good_model(training_reports(run(sys.executable, script, "--save", saved)), 1)
    finished = ringfold(
        "run", "-n", 2, "--restarts", 1, script, "--kill-at", 20, "--compare", saved
    )
    assert_one_good_model(training_reports(finished), 2)
    apart = re.findall(r"more than (\S+) from the undisturbed", finished.stdout)
    assert "kill -9" in finished.stdout and len(apart) == 2 and float(apart[0]) < 1e-4


@pytest.mark.parametrize(
    ("command", "reaches"),
    [
        pytest.param(
            ["nanogpt.py", "--steps=30", "--evaluate-every=15"],
            lambda loss: loss < 3,
            marks=needs("torch"),
        ),
        pytest.param(["nnx_digits.py"], lambda accuracy: accuracy > 0.94, marks=needs("flax")),
    ],
    ids=["nanogpt", "nnx"],
)
def test_it_learns_the_same_alone_and_on_three_workers(command, reaches):
    def figures(*launch):
        finished = run(*launch, EXAMPLES / command[0], *command[1:], env={"OMP_NUM_THREADS": "1"})
        assert finished.returncode == 0, finished.stderr
        return list(map(float, re.findall(r"(?:held out|accuracy) ([\d.]+)", finished.stdout)))

    alone = figures(sys.executable)
    assert reaches(alone[-1]) and figures(*RINGFOLD, "run", "-n", 3) == pytest.approx(
        alone, abs=0.003
    )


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
def test_ray_actors_outlive_a_killed_one(cluster):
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
    assert_one_good_model(training_reports(finished), 2)
    assert finished.stdout.count("2 workers, test") == 2
