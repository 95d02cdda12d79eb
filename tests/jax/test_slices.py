"""Two slices, each a `jax.distributed` job of two processes with two devices each."""

import socket

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import ringfold.jax as rj
from ringfold import MismatchError
from tests.jax.programs import with_devices

SHAPE = (8, 2048)


@pytest.fixture(scope="module")
def team(lasting_cluster):
    def form_slices(group):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = group.all_gather_object(probe.getsockname()[1])[group.rank // 2 * 2]
        group.barrier()
        address = f"127.0.0.1:{port}"
        options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
        jax.distributed.initialize(address, 2, group.rank % 2, **options)

    team = lasting_cluster.team(4, env=with_devices(2) | {"GLOO_SOCKET_IFNAME": "lo"})
    team.run(form_slices)
    return team


def numbers(slice_):
    return np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE) + 10 * slice_


def sharded(group, *partitions):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    sharding = NamedSharding(mesh, P(*partitions))
    return jax.make_array_from_callback(SHAPE, sharding, numbers(group.rank // 2).__getitem__)


def assert_holds(result, wanted, *partitions):
    where = NamedSharding(result.sharding.mesh, P(*partitions))
    assert result.shape == wanted.shape and result.sharding.is_equivalent_to(where, result.ndim)
    for shard in result.addressable_shards:
        np.testing.assert_array_equal(shard.data, wanted[shard.index])


@pytest.mark.parametrize("partitions", [(), ("a",), ("b", "a")], ids=str)
def test_each_process_meets_its_counterpart(team, partitions):
    def sums(group):
        across, x = group.split(group.rank % 2), sharded(group, *partitions)
        both = np.stack([numbers(0), numbers(1)])

        def total(x):
            return rj.all_reduce(x, across)

        specs = {"in_specs": P(*partitions), "out_specs": P(*partitions)}
        mapped = jax.jit(jax.shard_map(total, mesh=x.sharding.mesh, **specs))
        for call in (across.all_reduce, total, jax.jit(total), mapped):
            assert_holds(call(x), both.sum(0), *partitions)
        for call in (across.all_gather, jax.jit(lambda x: rj.all_gather(x, across))):
            assert_holds(call(x), both, None, *partitions)
        like = jax.ShapeDtypeStruct(SHAPE, jnp.float32, sharding=x.sharding)
        assert_holds(across.broadcast(like if across.rank else x), numbers(0), *partitions)

    team.run(sums)


def test_shards_that_are_no_counterparts_are_refused(team):
    def misuse(group):
        across, x = group.split(group.rank % 2), sharded(group, "a")
        with pytest.raises(MismatchError, match=r"the part \[4:8, 0:2048\] of \[8, 2048\]"):
            group.all_reduce(x)
        with pytest.raises(MismatchError, match=r"the parts \[2, 3\] of 4"), rj.typed_errors():
            jax.jit(lambda x: rj.all_reduce(x, group))(x)
        with pytest.raises(ValueError, match="Shard it on another axis"):
            across.reduce_scatter(x)
        piece = across.reduce_scatter(sharded(group, None, "a"))
        assert_holds(piece, np.split(numbers(0) + numbers(1), 2)[across.rank], None, "a")

    team.run(misuse)
