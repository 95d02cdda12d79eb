"""deploy/slurm.sbatch under real Slurm, on two nodes. `make test-slurm` fetches Slurm."""

import contextlib
import re
import time

import pytest

from tests.deploy.slurm import PACKAGES, slurm_cluster
from tests.support import ROOT
from tests.support.cluster import wait_until
from tests.support.commands import needs_hosts, run
from tests.support.etcd import Etcd, needs_etcd

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(not PACKAGES.exists(), reason="run make test-slurm"),
    needs_hosts,
]

SCRIPT = ROOT / "deploy/slurm.sbatch"
# The test steers it by making files. The state counts the steps, so a lost step would show.
JOB = """
import os, sys, time, ringfold

def is_told(order):
    return os.path.exists(order) or os.path.exists(f"{order}-{os.environ['SLURM_PROCID']}")

def say(line):
    os.write(1, f"{line}\\n".encode())

with ringfold.Elastic(0, checkpoints="checkpoints") as elastic:
    say(f"starts from step {elastic.step}")
    for rows in elastic.shares(10**6, 4, shuffle=False):
        say(f"step {elastic.step} on {elastic.group.size} workers")
        for order, number in ("kill", 9), ("terminate", 15):
            if is_told(order):
                os.kill(os.getpid(), number)
        time.sleep(float(sys.argv[1]))
        elastic.state += elastic.mean(1.0)
        assert elastic.state == elastic.step + 1
        if elastic.group.all_reduce(int(is_told("finish")), op="max"):
            break
say("finished")
sys.exit(3 if is_told("fail") else 0)
"""
# A step this long gives whatever would cut it short the time to do so.
LONG_STEP_SECONDS = 6


@pytest.fixture
def slurm(tmp_path, request):
    with slurm_cluster(tmp_path, ipv6=getattr(request, "param", "IPv4") == "IPv6") as slurm:
        yield slurm


def start_training(slurm, *options, step_seconds=0.2, env=None):
    job = slurm.submit(*options, SCRIPT, "-c", JOB, step_seconds, env=env)
    wait_for_step(slurm, job, workers=4)
    return job


def wait_for_step(slurm, job, workers):
    wait_until(lambda: slurm.output(job).count(f"on {workers} workers") >= workers, 60)


def tell(slurm, *orders):
    for order in orders:
        (slurm.folder / order).touch()


def assert_finishes(slurm, job, workers):
    tell(slurm, "finish")
    assert slurm.outcome(job) == ("COMPLETED", 0)
    assert slurm.output(job).splitlines().count("finished") == workers


def preempt(slurm):
    return slurm.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")


def assert_last_step_is_saved(slurm, job):
    last = max(map(int, re.findall(r"step (\d+) on", slurm.output(job))))
    saved = [int(path.name.split("-")[1]) for path in slurm.folder.glob("checkpoints/step-*")]
    assert saved == [last + 1]
    return last + 1


def test_the_example_trains(slurm):
    job = slurm.submit(SCRIPT, ROOT / "examples/elastic_digits.py")
    assert slurm.outcome(job) == ("COMPLETED", 0)
    reports = re.findall(r"300 steps, (.*)", slurm.output(job))
    assert len(reports) == 4 and len(set(reports)) == 1


@pytest.mark.parametrize(
    ("option", "shown"),
    [("--ntasks-per-node=2", ["4,5 -", "6,7 -"]), ("--cpus-per-task=2", ["4,5,6,7 2"])],
)
def test_each_task_has_its_own_gpus_and_its_cpus(slurm, option, shown):
    line = "has ${CUDA_VISIBLE_DEVICES} ${SRUN_CPUS_PER_TASK:--}"
    program = f"import os; os.system('echo {line}')"
    options = "--nodes=1", "--ntasks-per-node=1", option
    job = slurm.submit(*options, SCRIPT, "-c", program, env={"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    assert slurm.outcome(job) == ("COMPLETED", 0)
    assert sorted(re.findall("has (.*)", slurm.output(job))) == shown


def test_sigterm_to_the_last_element_of_an_array_spares_the_others(slurm):
    program = "import os, time; os.system('touch began-$SLURM_ARRAY_TASK_ID'); time.sleep(99)"
    options = "--array=0-1", "--nodes=1", "--ntasks-per-node=1"
    job = slurm.submit(*options, SCRIPT, "-c", program)
    wait_until(lambda: len(list(slurm.folder.glob("began-*"))) == 2)
    slurm.call("scancel", "--signal=TERM", "--batch", f"{job}_1")
    wait_until(lambda: f"{job}_1" not in slurm.call("squeue", "-h", "-o", "%i"))
    assert slurm.call("squeue", "-h", "-o", "%i %T") == f"{job}_0 RUNNING\n"


@pytest.mark.parametrize("order", ["kill-0", "terminate-3"])
def test_a_job_that_loses_a_task_completes(slurm, order):
    job = start_training(slurm)
    tell(slurm, order)
    wait_for_step(slurm, job, workers=3)
    assert_finishes(slurm, job, workers=3)


@pytest.mark.parametrize("orders", [["kill"], ["terminate"], ["fail-1", "finish"]], ids=" ".join)
def test_a_lost_task_does_not_hide_a_later_failure(slurm, orders):
    job = start_training(slurm)
    tell(slurm, "kill-0")
    wait_for_step(slurm, job, workers=3)
    tell(slurm, *orders)
    assert slurm.outcome(job)[0] == "FAILED"


def test_a_job_that_loses_a_node_completes(slurm):
    job = start_training(slurm)
    slurm.power_off("node1")
    wait_until(lambda: "Node failure on node1" in slurm.output(job), 120)
    wait_for_step(slurm, job, workers=2)
    assert_finishes(slurm, job, workers=2)


def test_a_job_that_loses_its_first_node_ends(slurm):
    job = start_training(slurm)
    slurm.power_off("node0")
    wait_until(lambda: "RUNNING" not in slurm.call("squeue", "-h", "-o", "%T"), 30)
    assert slurm.outcome(job)[0] == "CANCELLED"
    assert "the job's first node does not answer node1" in slurm.output(job)


def test_a_node_that_is_cut_from_the_first_does_not_end_the_job(slurm):
    job = slurm.submit(SCRIPT, "-c", "import os, time; os.system('touch began'); time.sleep(30)")
    wait_until((slurm.folder / "began").exists)
    route = "ip", "-n", slurm.namespaces["node1"], "route"
    run(*route, "add", "unreachable", "10.78.0.2", check=True)
    time.sleep(22)
    run(*route, "delete", "unreachable", "10.78.0.2", check=True)
    assert slurm.outcome(job) == ("COMPLETED", 0)


@needs_etcd
@pytest.mark.parametrize("loses_first_node", [False, True])
def test_with_etcd_it_trains_on(slurm, loses_first_node):
    etcd = Etcd(host="10.78.0.1", namespace=slurm.namespaces["controller"])
    with contextlib.closing(etcd):
        env = {"COORDINATOR_STORE": etcd.new_store(), "ETCDCTL_INSECURE_TRANSPORT": "true"}
        job = start_training(slurm, env=env)
        if not loses_first_node:
            assert_finishes(slurm, job, workers=4)
            assert etcd.ctl("get", "--prefix", "/").stdout == ""
            return
        slurm.power_off("node0")
        wait_for_step(slurm, job, workers=2)
        wait_until(lambda: "node0" not in slurm.call("squeue", "-h", "-o", "%N").replace("[", ""))
        steps = slurm.output(job).count("on 2 workers")
        wait_until(lambda: slurm.output(job).count("on 2 workers") > steps + 150)
        tell(slurm, "finish")
        assert slurm.outcome(job)[0] == "CANCELLED"
        assert slurm.output(job).splitlines().count("finished") == 2


@pytest.mark.parametrize("partition", ["usual", "graceful"])
def test_a_preempted_job_saves_its_last_step(slurm, partition):
    job = start_training(slurm, f"--partition={partition}", step_seconds=LONG_STEP_SECONDS)
    preempt(slurm)
    assert slurm.outcome(job)[0] == "PREEMPTED"
    assert_last_step_is_saved(slurm, job)


def test_a_preempted_job_is_requeued_and_resumes(slurm):
    job = start_training(slurm, "--partition=requeued")
    assert slurm.outcome(preempt(slurm)) == ("COMPLETED", 0)
    step = assert_last_step_is_saved(slurm, job)
    assert slurm.call("squeue", "-h", "-j", job, "-o", "%T") == "PENDING\n"
    slurm.call("scontrol", "update", f"job={job}", "StartTime=now")  # Slurm would wait 2 minutes.
    assert_finishes(slurm, job, workers=4)
    assert slurm.output(job).count(f"starts from step {step}\n") == 4


@pytest.mark.parametrize("receivers", [[], ["--batch"]], ids=["the tasks", "the script"])
def test_sigterm_saves_the_last_step(slurm, receivers):
    job = start_training(slurm, step_seconds=LONG_STEP_SECONDS)
    slurm.call("scancel", "--signal=TERM", *receivers, job)
    assert slurm.outcome(job) == ("FAILED", 143)
    assert_last_step_is_saved(slurm, job)


@pytest.mark.parametrize("slurm", ["IPv6"], indirect=True)
@pytest.mark.parametrize("address", ["", "[fd00:77::2]"], ids=["found", "given"])
def test_nodes_with_only_ipv6_addresses(slurm, address):
    job = start_training(slurm, env={"COORDINATOR_ADDRESS": address})
    assert_finishes(slurm, job, workers=4)


def test_a_coordinator_that_cannot_start_fails_the_job_with_its_reason(slurm):
    job = slurm.submit(SCRIPT, "-c", JOB, env={"COORDINATOR_ADDRESS": "10.78.0.3"})
    assert slurm.outcome(job) == ("FAILED", 1)
    assert re.fullmatch(r"ringfold: cannot listen on 10\.78\.0\.3.*\n", slurm.output(job))
