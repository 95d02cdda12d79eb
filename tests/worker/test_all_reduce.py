"""The main path: TensorFlow's bits, the published rings, and XLA's part in it."""

import socket
import struct
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest

import ringfold
from ringfold import Network, Rings
from ringfold.fold import kernels
from ringfold.process.user_files import own_token
from ringfold.transport.linkset import rank_of
from tests.support import tensorflow_cases
from tests.support.internals import sockets_of

CASES = tensorflow_cases("all_reduce_values")


def sum_of_case(group, case, algorithm):
    x = np.frombuffer(bytes.fromhex(case["inputs_f32le_hex"][group.rank]), "<f4")
    return group.all_reduce(x, algorithm=algorithm).tobytes().hex()


@pytest.mark.parametrize("case", [case for case in CASES if case["algorithm"] == "ring"])
def test_ring_sums_are_tensorflows_bit_for_bit(cluster, case):
    width = len(case["gpu_perm"])
    team = cluster.team(
        case["num_workers"] * width,
        each=lambda rank: {"task": rank // width, "devices": [rank % width]},
        rings=Rings(subchunks=case["num_subchunks"], device_order=case["gpu_perm"]),
    )
    assert set(team.run(sum_of_case, case, "ring")) == {case["sum_f32le_hex"]}


@pytest.mark.parametrize("case", [case for case in CASES if case["algorithm"] == "recursive_hd"])
def test_halving_doubling_sums_are_tensorflows_bit_for_bit(cluster, case):
    team = cluster.team(case["num_devices"])
    assert set(team.run(sum_of_case, case, "halving_doubling")) == {case["sum_f32le_hex"]}


def bytes_received_by_link(group):
    """From the kernel's count for each socket: tcpi_bytes_received."""
    sockets = sockets_of(group)
    info = {k: s.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136) for k, s in sockets.items()}
    return [(rank_of(key), struct.unpack_from("Q", data, 128)[0]) for key, data in info.items()]


def test_the_bytes_travel_the_published_rings(cluster):
    team = cluster.team(
        4,
        each=lambda rank: {"task": rank % 2, "devices": [rank // 2]},
        rings=Rings(subchunks=2),
        network=Network(transport="tcp"),
    )
    team.run(lambda group: group.all_reduce(np.ones(2**20, np.float32)) is None)
    plan = cluster.coordinator.plan(team.job)
    devices = [member.task * 2 + member.devices[0] for member in plan.members]
    share = 2**22 // 2 * 2 * 3 / 4
    for rank, links in enumerate(team.run(bytes_received_by_link)):
        published = sorted(devices.index(ring.pred[devices[rank]]) for ring in plan.rings)
        busy = sorted((peer, received) for peer, received in links if received > 4096)
        assert busy == [(peer, pytest.approx(share, rel=0.01)) for peer in published]


def mixed_tree(rank):
    numbers = np.random.default_rng(rank).integers(-100, 100, (2, 300_001))
    return {"w": numbers[0].astype(np.float32), "b": [numbers[1].astype(ml_dtypes.bfloat16)]}


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_the_mean_of_a_mixed_tree_rounds_once(cluster, transport):
    team = cluster.team(3, network=Network(transport=transport))
    totals = jax.tree.map(
        lambda *xs: np.sum(xs, axis=0, dtype=np.float32), *map(mixed_tree, range(3))
    )
    for mean in team.run(lambda group: group.all_reduce(mixed_tree(group.rank), "mean")):
        assert mean["w"].tobytes() == (totals["w"] / 3).tobytes()
        assert mean["b"][0].tobytes() == (totals["b"][0] / 3).astype(ml_dtypes.bfloat16).tobytes()


def test_a_new_size_compiles_nothing(cluster, tmp_path):
    def compiles_after_each_size(group):
        counts = []
        for size in (1, 1000, 8193, 70_001, 3_000_000):
            assert (group.all_reduce(np.ones(size, np.float32), "mean") == 1).all()
            counts.append(kernels.compile_kernel.cache_info().misses)
        return counts

    team = cluster.team(3, env={"XDG_STATE_HOME": str(tmp_path), "RINGFOLD_TOKEN": own_token()})
    assert max(team.run(compiles_after_each_size)) == [3] * 5


def test_a_numpy_call_leaves_the_users_jax_alone(cluster):
    def reduce_and_look(group):
        custom = ringfold.Reducer(lambda a, b: jax.numpy.where(a > b, a, b) + jax.numpy.zeros(()))
        results = (
            group.all_reduce(np.int64(2**40)),
            group.all_reduce(np.float32(group.rank), custom),
        )
        return results, jax._src.xla_bridge.backends_are_initialized(), jax.enable_x64.value

    assert cluster.team(2).run(reduce_and_look) == [((2**41, 1), False, False)] * 2


def test_a_large_input_is_not_copied(cluster):
    def python_bytes_at_peak(group):
        tree = [np.ones(2**22, np.float32) for _ in range(2)]
        group.all_reduce(tree)
        tracemalloc.start()
        group.all_reduce(tree)
        return tracemalloc.get_traced_memory()[1]

    assert max(cluster.team(2).run(python_bytes_at_peak)) < 2**20


def test_a_barrier_waits_for_everyone(cluster):
    team = cluster.team(3)
    team[:2].start(lambda group: group.barrier())
    assert not team[0].has_answered(0.3) and not team[1].has_answered()
    team[2].start(lambda group: group.barrier())
    assert team.results() == [None] * 3


@pytest.mark.parametrize("transport", ["tcp", "auto"])
def test_a_dead_peer_is_an_error_on_every_survivor(cluster, transport):
    team = cluster.team(4, network=Network(transport=transport))
    team[:3].start(lambda group: group.all_reduce(np.ones(2**20)))
    team[3].kill()
    for error in team[:3].outcomes():
        assert isinstance(error, ringfold.WorkerLostError)
        assert "call 1 (all_reduce): w3 died" in str(error)
