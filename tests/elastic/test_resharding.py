"""Sharded checkpoints resume on another number of workers."""

import functools
import os
import shutil
import socket

import jax
import numpy as np
import pytest

import ringfold
from ringfold import Replica
from tests.support import ROOT
from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import assert_failed, folder, me, preempt

IMPORTS = TORCH


def launch(job, work, size, replicas=1):
    """Workers are named by replica and index, such as 0-1."""
    job.start(None, 0)
    job._settings["workers"] = replicas
    return Team(job.worker(work, f"{r}-{i}", rank=r) for r in range(replicas) for i in range(size))


def in_torch(layout, last_step=None):
    """`layout` is the mesh's shape: FSDP's workers, and then those of tensor parallelism."""
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    from tests.elastic import sharded

    def shard(model):
        replica, index = me().split("-")
        store = folder() / f"{os.environ['RINGFOLD_JOB']}-{replica}"
        dist.init_process_group(
            "gloo", f"file://{store}", rank=int(index), world_size=int(np.prod(layout))
        )
        names = ("data", "tensor")[: len(layout)]
        mesh = dist.init_device_mesh("cpu", layout, mesh_dim_names=names)
        if len(layout) > 1:
            gathered = parallel.ColwiseParallel(output_layouts=dist.tensor.Replicate())
            parallel.parallelize_module(model[2], mesh["tensor"], gathered)
        return fully_shard(model, mesh=mesh["data"])

    stateful = sharded.parts(shard if layout else lambda model: model, seed=int(last_step != 1))
    return sharded.train(stateful, folder() / "saved", lambda e: e.step == last_step and preempt())


def assert_undisturbed(results, first_step):
    import torch

    from tests.elastic.sharded import undisturbed

    for first, weights in results:
        assert first == first_step
        torch.testing.assert_close(weights, undisturbed(), rtol=0, atol=1e-9)


@needs("torch")
@pytest.mark.frameworks
@pytest.mark.parametrize("layouts", [[(3,), (2,), (1,), (4,)], [(), (2,), (2, 2), ()]], ids=str)
def test_fsdp_resumes_on_fewer_workers_on_more_and_on_one_plain_process(job, layouts):
    for layout, last_step in zip(layouts, (1, 3, 5, None), strict=True):
        work, size = functools.partial(in_torch, layout, last_step), int(np.prod(layout))
        team = launch(job, work, size, replicas=2 if layout == (2,) else 1)
        if last_step is not None:
            assert_failed(team.outcomes(), SystemExit, "SIGTERM")
    assert_undisturbed(team.results(), 6)


@needs("torch")
@pytest.mark.frameworks
def test_shards_of_version_1_resume_on_as_many_workers_and_then_on_any_number(job):
    shutil.copytree(ROOT / "tests" / "data" / "checkpoints_v1" / "shards", job.folder / "saved")
    errors = launch(job, lambda: in_torch((3,)), 3).outcomes()
    assert_failed(errors, ValueError, "version 1, and so resumes only on 2 workers")
    assert [each.code for each in launch(job, lambda: in_torch((2,), 4), 2).outcomes()] == [143] * 2
    assert_undisturbed(launch(job, lambda: in_torch((3,)), 3).results(), 5)


def test_jax_arrays_resume_on_other_processes_and_axes(job):
    def work(size, axes, steps, port):
        jax.config.update("jax_num_cpu_devices", 2)
        if size > 1:
            address = f"127.0.0.1:{port}"
            jax.distributed.initialize(
                address,
                size,
                int(me()[-1]),
                cluster_detection_method="deactivate",
                coordinator_bind_address=address,
            )
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        shardings = [jax.NamedSharding(mesh, jax.P(*each)) for each in (axes, ())]
        numbers = jax.jit(
            lambda: [jax.numpy.arange(144.0).reshape(12, 12)] * 2, out_shardings=shardings
        )()
        state = {"arrays": jax.tree.map(lambda x: x * 0, numbers), "count": 0}
        with ringfold.Elastic(state, checkpoints=folder() / "saved") as elastic:
            first = elastic.step
            for _ in elastic.shares(1, 1, epochs=steps):
                arrays = jax.tree.map(jax.numpy.add, elastic.state["arrays"], numbers)
                elastic.state = {"arrays": arrays, "count": elastic.state["count"] + 1}
        for array, sharding in zip(elastic.state["arrays"], shardings, strict=True):
            assert array.sharding.is_equivalent_to(sharding, 2)
            for shard in array.addressable_shards:
                assert (shard.data == steps * np.arange(144).reshape(12, 12)[shard.index]).all()
        return first, elastic.state["count"]

    lives = [(2, ["d"]), (2, [None, "d"]), (3, ["d"]), (1, ["d"]), (2, [None, "d"])]
    for steps, (size, axes) in enumerate(lives, 1):
        with socket.create_server(("127.0.0.1", 0)) as free:
            life = functools.partial(work, size, axes, steps, free.getsockname()[1])
        assert launch(job, life, size).results() == [(steps - 1, steps)] * size


@pytest.mark.parametrize("is_shared", [True, False])
def test_shards_that_cannot_be_cut_again_are_refused(job, is_shared):
    def work(size):
        place, index = folder() / ("saved" if is_shared else me()), int(me()[-1])
        with (
            ringfold.attach(replica=Replica("only", index, size)) as group,
            ringfold.Elastic(np.full(2, index), group=group, checkpoints=place) as elastic,
        ):
            list(elastic.shares(2, 1))

    launch(job, lambda: work(2), 2).results()
    cause = "none of its arrays says how" if is_shared else "no checkpoint has all its shards"
    assert_failed(launch(job, lambda: work(3), 3).outcomes(), ValueError, cause)
