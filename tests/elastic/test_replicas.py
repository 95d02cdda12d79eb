"""Replicas of several workers."""

import os
import signal
import socket

import jax
import numpy as np
import pytest

import ringfold
from ringfold import AttachError, EvictedError, MismatchError, Replica
from tests.support.cluster import TORCH, Team
from tests.support.commands import needs
from tests.support.jobs import admit, assert_killed, await_checkpoint, die, folder, me, the_same

IMPORTS = TORCH


def attach_replica(cluster, job, name, size=2, **options):
    options = {"job": job, "workers": 2, "min_workers": 1} | options
    return Team(cluster.attach(replica=Replica(name, i, size), **options) for i in range(size))


def test_calls_run_among_counterparts_and_a_replica_goes_and_joins_whole(cluster):
    job = cluster.new_job()
    first, second = (attach_replica(cluster, job, n, rank=r) for r, n in enumerate("ab"))
    (both := Team(first + second)).results()
    for index in range(2):
        Team(both[index::2]).start(lambda g, i: (g.members, g.all_reduce(np.ones(i + 1))), index)
    assert [(members, list(total)) for members, total in both.results()] == [
        (("a", "b"), [2]),
        (("a", "b"), [2, 2]),
    ] * 2

    for worker, value in zip(both, (1, 1, 1, 1.5), strict=True):
        worker.start(lambda group, value: group.all_reduce(value), value)
    assert all(isinstance(each, MismatchError) for each in both.outcomes())

    for worker, value in zip(both, (10, 11, 12, 13), strict=True):
        worker.start(lambda group, value: group.sync(value), value)
    assert both.results() == [10, 11, 10, 11]

    first[1].kill()
    assert second.run(lambda group: (group.all_reduce(1), group.rank)) == [(1, 0)] * 2
    with pytest.raises(EvictedError):
        first[0].run(lambda group: group.barrier())

    def sync_until_two(group, state):
        while (state := group.sync(state)) and group.size < 2:
            pass
        return state

    (third := attach_replica(cluster, job, "c")).results()
    for worker, state in zip(second + third, (20, 21, -1, -1), strict=True):
        worker.start(sync_until_two, state)
    assert Team(second + third).results() == [20, 21, 20, 21]

    with pytest.raises(AttachError, match="replica"):
        attach_replica(cluster, job, "d", size=3).results()


def test_siblings_may_pass_arrays_of_very_different_sizes(cluster):
    """Only the larger lends its pages to the kernel, which takes further barriers."""
    job, options = cluster.new_job(), {"network": ringfold.Network("tcp")}
    first, second = (attach_replica(cluster, job, n, rank=r, **options) for r, n in enumerate("ab"))
    (both := Team(first + second)).results()
    for worker, size in zip(both, (1, 2**21) * 2, strict=True):
        worker.start(lambda group, n: [group.all_reduce(np.ones(n))[0] for _ in range(3)], size)
    assert both.results() == [[2] * 3] * 4


def test_shards_on_private_disks_are_pruned_and_a_replicas_workers_draw_alike(job):
    def work():
        replica, draws = Replica("only", int(me()[-1]), 2), []
        np.random.seed(replica.index)
        with (
            ringfold.attach(replica=replica) as group,
            ringfold.Elastic(
                0, group=group, checkpoints=folder() / me(), checkpoint_every=0
            ) as elastic,
        ):
            for _ in elastic.shares(9, 1):
                await_checkpoint(elastic)
                draws.append(np.random.rand())
            return draws

    the_same(replicas(job, work, 1)[0].results())
    assert len(list(job.folder.glob("r0-1/*.safetensors"))) == 4  # The last is not yet known whole.


def replicas(job, work, founders, joiners=0):
    """Workers are named by replica and index, such as r0-1."""
    job.start(None, 0)
    job._settings["workers"] = founders
    return [
        Team(
            job.worker(work, f"r{r}-{i}", rank=r) if r < founders else job.joiner(work, f"r{r}-{i}")
            for i in range(2)
        )
        for r in range(founders + joiners)
    ]


def in_a_replica():
    import torch.distributed as dist

    replica, index = me().split("-")
    store = folder() / f"{os.environ['RINGFOLD_JOB']}-{replica}"
    dist.init_process_group("gloo", f"file://{store}", rank=int(index), world_size=2)


def fsdp_parts():
    from torch.distributed.fsdp import fully_shard

    from tests.elastic.classifier import parts

    def shard(model):
        fully_shard(model.layers[2])
        return fully_shard(model)

    in_a_replica()
    return parts(int(me()[1]), shard)


@needs("torch")
def test_fsdp_replicas_lose_one_gain_one_are_preempted_and_resume(job):
    from tests.elastic.classifier import check, train

    def reach(elastic, point):
        if (me(), elastic.step, point) == ("r0-1", 5, "forward"):
            die()
        if (elastic.step, point) == (7, "forward"):
            admit(elastic, "r2-0", "r2-1")
        if me().endswith("-1") and (elastic.step, point) == (10, "forward"):
            os.kill(os.getpid(), signal.SIGTERM)

    def work(reach=reach):
        return train(reach, fsdp_parts(), checkpoints=folder() / "saved")

    lost, *others = replicas(job, work, 2, 1)
    assert [each.code for team in others for each in team.outcomes()] == [143] * 4
    assert_killed(lost[1])
    (shard,) = job.folder.glob("saved/step-000000011-*-shard-0-of-2.safetensors")
    # A later step of which a shard is missing does not count.
    shard.with_name(shard.name.replace("000000011", "000000012")).write_bytes(shard.read_bytes())

    resumed = replicas(job, lambda: work(lambda *_: None), 2)
    sizes = check(*the_same(Team(resumed[0] + resumed[1]).results()))
    assert sizes[:8] == [10, 10, 10, 10, 3, 4, 13, 13]


def test_jax_distributed_slices_outlive_the_loss_of_one(job):
    def work():
        replica, index = int(me()[1]), int(me()[-1])
        address = f"127.0.0.1:{ports[replica]}"
        jax.distributed.initialize(
            address,
            2,
            index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        scaled = jax.jit(lambda by: jax.numpy.arange(1.0, 3) * by, out_shardings=sharding)
        with ringfold.Elastic(scaled(replica)) as elastic:
            for rows in elastic.shares(8, 4, shuffle=False):
                if (me(), elastic.step) == ("r0-1", 1):
                    die()
                elastic.state += elastic.mean(scaled(float(rows.mean())))
            return float(elastic.state.addressable_data(0)[0]), elastic.group.size

    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    _, kept = replicas(job, work, 2)
    assert kept.results() == [(1.5 + 6.5 + 4.5, 1), (2 * (1.5 + 6.5 + 4.5), 1)]
