"""A worker's job, size and rank come from whatever launched it."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ringfold import AttachError
from ringfold.process import launchers
from tests.support import ROOT
from tests.support.cluster import Team, wait_until
from tests.support.commands import beside_python, needs, run

REPORT = """
import os, sys, ringfold
with ringfold.attach() as group:
    sys.stdout.write(f"{os.environ[sys.argv[1]]} is {group.rank} of {group.all_reduce(1)}\\n")
"""
TORCHRUN = "torchrun --standalone --local-addr=127.0.0.1 --no-python --nproc-per-node=3"
MPICH = ROOT / "build/mpich/bin/mpiexec"
MPIRUN = "mpirun --allow-run-as-root --oversubscribe --host 127.0.0.1:3 -n 3"


@pytest.mark.parametrize(
    ("launch", "variable"),
    [
        pytest.param(TORCHRUN, "RANK", marks=needs("torch")),
        pytest.param(
            MPIRUN,
            "OMPI_COMM_WORLD_RANK",
            marks=pytest.mark.skipif(not beside_python("mpirun").exists(), reason="needs Open MPI"),
        ),
    ],
)
def test_a_real_launch(cluster, launch, variable):
    program, *options = launch.split()
    command = beside_python(program), *options, sys.executable, "-c", REPORT, variable
    finished = run(*command, env={"RINGFOLD_COORDINATOR": cluster.coordinator.address})
    found = sorted(re.findall(r"\d is \d of \d", finished.stdout))
    assert found == [f"{rank} is {rank} of 3" for rank in range(3)], finished.stderr


@pytest.mark.parametrize(
    ("job", "variables"),
    [
        ("71", {"SLURM_JOB_ID": "71", "SLURM_NTASKS": "2", "SLURM_PROCID": "{rank}"}),
        ("72", {"PMI_JOBID": "72", "PMI_SIZE": "2", "PMI_RANK": "{rank}"}),
        ("73", {"RINGFOLD_JOB": "73", "RINGFOLD_WORKERS": "2", "JOB_COMPLETION_INDEX": "{rank}"}),
        (
            "74",
            {"SLURM_JOB_ID": "74", "SLURM_NTASKS": "1", "SLURM_PROCID": "0"}
            | {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": "2", "RANK": "{rank}"},
        ),
    ],
    ids=["Slurm", "MPICH", "an indexed Job", "torchrun inside Slurm"],
)
def test_a_launchers_variables(cluster, job, variables):
    team = Team(
        cluster.attach(env={name: value.format(rank=rank) for name, value in variables.items()})
        for rank in (1, 0)
    )
    team.results()
    assert team.run(lambda group: (group.rank, group.size)) == [(1, 2), (0, 2)]
    assert len(cluster.coordinator.plan(job).members) == 2


def task(job, step, rank, **others):
    variables = {"JOB_ID": job, "STEP_ID": step, "STEP_NUM_TASKS": 2, "PROCID": rank}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | others


def test_two_slurm_steps_are_two_jobs_and_a_batch_scripts_rank_counts_for_nothing(cluster):
    exported, team = {"WORLD_SIZE": "2", "RANK": "0"}, Team()
    for step, rank in [(1, 0), (2, 1), (2, 0), (1, 1)]:
        team.append(cluster.attach(env=task(75, step, rank, **exported), name=f"{step}.{rank}"))
        wait_until(lambda: sum(len(j.workers) for j in cluster.coordinator.jobs("75")) == len(team))
    team.results()
    first, second = ("1.0", "1.1"), ("2.0", "2.1")
    assert team.run(lambda group: group.members) == [first, second, second, first]
    assert len(cluster.coordinator.plan("75").members) == 2


@pytest.mark.parametrize(
    ("common", "variable"),
    [
        ({"WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}, "MASTER_PORT"),
        ({"PMI_SIZE": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_NUM_TASKS": "2"}, "SLURM_STEP_ID"),
    ],
)
def test_launches_that_share_a_jobs_name_are_told_apart(monkeypatch, common, variable):
    def launch_with(value):
        for name, each in (common | {variable: value}).items():
            monkeypatch.setenv(name, each)
        return launchers.launch()

    first, second = launch_with("1"), launch_with("2")
    assert first.job == second.job and first.id != second.id


def test_a_later_step_joins_an_elastic_job(cluster):
    Team(cluster.attach(env=task(76, 1, rank), min_workers=1) for rank in range(2)).results()
    cluster.attach(env=task(76, 2, 0), min_workers=1).result()
    (job,) = cluster.coordinator.jobs("76")
    assert job.workers[-1].state == "joining"


def test_an_mpich_launch_is_known_by_its_proxys_control_port():
    code = "from ringfold.process import launchers; print(launchers.launch().id)"
    proxy = ["hydra_pmi_proxy", "-c", '"$0" -c "$1"; :', sys.executable, code]
    found = run(*proxy, "--control-port", "node:4567", executable="sh", env={"PMI_SIZE": "2"})
    assert found.stdout == "node:4567\n", found.stderr


@pytest.mark.skipif(not MPICH.exists(), reason="needs `make build/mpich`")
def test_two_real_mpich_launches_are_two_jobs(cluster):
    code = """
import os, sys, time, ringfold
time.sleep(1.0 * (os.environ["PMI_RANK"] != sys.argv[1]))
print(ringfold.attach().all_gather(int(sys.argv[1])), end="")  # One write, so that none interleave.
"""

    def launch(number):
        env = {"RINGFOLD_COORDINATOR": cluster.coordinator.address}
        return run(MPICH, "-n", 2, sys.executable, "-c", code, number, env=env).stdout

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(launch, (0, 1))) == ["[0 0]" * 2, "[1 1]" * 2]


@pytest.mark.parametrize("ranks", [(1, 0, 1), (None, None, None)])
def test_a_frozen_leftover_of_an_old_launch_gets_no_place_in_the_new(cluster, ranks):
    job = {"job": cluster.new_job(), "workers": 2}
    leftover = cluster.attach(**job, rank=ranks[0])
    wait_until(lambda: cluster.coordinator.jobs(job["job"]))
    leftover.signal(signal.SIGSTOP)
    new = Team(cluster.attach(**job, rank=rank, name="new") for rank in ranks[1:])
    new.results()
    leftover.signal(signal.SIGCONT)
    assert isinstance(leftover.outcome(), AttachError)
    assert new.run(lambda group: group.members) == [("new", "new")] * 2
