"""The ways of launching that docs/training.md says will spare a job's survivors."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import beside_python, needs, run

JOB = """
import os, time, ringfold
with ringfold.Elastic(0) as elastic:
    for rows in elastic.shares(10, 2):
        if (elastic.step, elastic.group.rank) == (2, 0):
            os.kill(os.getpid(), 9)
        time.sleep(0.5)  # A launcher that would end the others has time to.
        elastic.state += elastic.mean(1.0)
print("finished", elastic.state)
"""
SHARDED_JOB = """
import os, torch, ringfold.torch
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
torch.distributed.init_process_group("gloo")
mesh = torch.distributed.init_device_mesh("cpu", (2,))
model = parallelize_module(torch.nn.Linear(1, 2, bias=False), mesh, ColwiseParallel())
torch.nn.init.zeros_(model.weight)
with ringfold.torch.Elastic(model, optimizer := torch.optim.SGD(model.parameters(), 1)) as elastic:
    for rows in elastic.shares(8, 4, shuffle=False):
        if (elastic.step, elastic.group.rank, mesh.get_rank()) == (1, 0, 1):
            os.kill(os.getpid(), 9)
        optimizer.zero_grad()
        model(torch.tensor(rows, dtype=torch.float32)[:, None]).mean().backward()
        optimizer.step()
print(f"finished {model.weight.to_local().item()}\\n", end="")
"""


@pytest.mark.skipif(not beside_python("mpirun").exists(), reason="needs Open MPI")
@pytest.mark.slow
def test_mpirun(cluster):
    launch = [beside_python("mpirun"), "--allow-run-as-root", "--oversubscribe"]
    launch += ["--host", "127.0.0.1:2", "-n", 2]
    flags = "--runtime-options", "recoverable,error-nonzero-status=false"
    env = {"RINGFOLD_COORDINATOR": cluster.coordinator.address}
    finished = run(*launch, *flags, sys.executable, "-c", JOB, env=env)
    assert finished.stdout.count("finished 5.0") == 1, finished.stderr


@pytest.mark.slow
@needs("torch")
@pytest.mark.parametrize(
    ("code", "processes", "result"),
    [(JOB, 1, 5.0), (SHARDED_JOB, 2, -1.5 - 6.5 - 4.5)],
    ids=["workers", "tensor-parallel replicas"],
)
def test_a_torchrun_for_each(cluster, code, processes, result):
    launch = [beside_python("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--no-python"]
    command = [*launch, f"--nproc-per-node={processes}", sys.executable, "-c", code]
    settings = {
        "COORDINATOR": cluster.coordinator.address,
        "JOB": cluster.new_job(),
        "WORKERS": "2",
    }
    env = {f"RINGFOLD_{key}": value for key, value in settings.items()} | {
        "GLOO_SOCKET_IFNAME": "lo"
    }
    with ThreadPoolExecutor() as pool:
        kept, lost = sorted(
            pool.map(lambda _: run(*command, env=env), range(2)), key=lambda f: f.returncode
        )
    assert kept.stdout.count(f"finished {result}") == processes and lost.returncode, kept.stderr
