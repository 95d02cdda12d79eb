"""A worker's job, size and rank come from whatever launched it."""

import re
import sys

import pytest

from tests.support.cluster import Team
from tests.support.commands import beside_python, needs, run

REPORT = """
import os, sys, ringfold
with ringfold.attach() as group:
    sys.stdout.write(f"{os.environ[sys.argv[1]]} is {group.rank} of {group.all_reduce(1)}\\n")
"""
TORCHRUN = "torchrun --standalone --local-addr=127.0.0.1 --no-python --nproc-per-node=3"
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
