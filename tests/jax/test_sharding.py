"""Workers that have four devices each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType, NamedSharding

import ringfold.jax as rj
from ringfold import MismatchError, RingfoldError
from ringfold.jax import placement
from tests.jax.programs import COUNTERPARTS, TRANSFORMATIONS, choose_way, with_devices
from tests.support import slow

SIZE, AXES = 3, ("a", "b")
# Axis 0 has a row for each worker, as all_to_all needs, or else also divides among the devices.
PARTITIONS = [(), (None, "a"), (None, AXES), (None, "b", "a"), ("a",), (AXES,), ("b", None, "a")]
MODES = ["auto", "explicit", "shard_map", "shard_map without check_vma"]


@pytest.fixture(scope="module", params=["in place", slow("through host memory")])
def team(request, lasting_cluster):
    def split_small_leaves(_):
        placement._SMALLEST_SPLIT_BYTES = 256

    team = lasting_cluster.team(SIZE, env=with_devices(4))
    team.run(choose_way, request.param)
    team.run(split_small_leaves)
    return team


def mesh_of(kind=AxisType.Auto, order=(0, 1, 2, 3)):
    devices = np.array(jax.devices())[list(order)].reshape(2, 2)
    return jax.sharding.Mesh(devices, AXES, axis_types=(kind, kind))


def placed(x, *partitions, mesh=None):
    return jax.device_put(x, NamedSharding(mesh or mesh_of(), P(*partitions)))


def compare_with_lax(group, kind, transformation, mode, partitions, order, depth):
    ours, theirs = COUNTERPARTS[kind]
    transform, is_manual = TRANSFORMATIONS[transformation], mode.startswith("shard_map")
    mesh = mesh_of(AxisType.Explicit if mode == "explicit" else AxisType.Auto, order)
    if kind == "all_to_all" and partitions and not is_manual:
        partitions = (None, *partitions[1:])
    row_shards = {"a": 2, "b": 2, AXES: 4}.get(partitions and partitions[0], 1)
    rows = SIZE * (row_shards if is_manual or kind != "all_to_all" else 1)
    inputs = np.random.default_rng(0).integers(-3, 4, (SIZE, rows, 4, depth)).astype(np.float32)
    x = placed(inputs[group.rank], *partitions, mesh=mesh)
    reference = jax.pmap(lambda x: transform(theirs, x), "i")

    def program(x):
        return transform(lambda x: ours(x, group), x)

    if is_manual:
        specs = {"in_specs": P(*partitions), "out_specs": P(AXES), "check_vma": mode == "shard_map"}
        found = jax.jit(jax.shard_map(lambda x: program(x)[None], mesh=mesh, **specs))(x)
        blocks = x.sharding.devices_indices_map(x.shape)
        wanted = [reference(inputs[:, *blocks[each]])[group.rank] for each in mesh.devices.flat]
    else:
        wanted = reference(inputs)[group.rank]
        with jax.set_mesh(mesh if mode == "explicit" else None):
            found = jax.jit(program)(x)
        if found.shape == x.shape and transformation == "value":
            assert found.sharding.is_equivalent_to(x.sharding, x.ndim)
    tolerance = 1e-4 if kind == "mean" else 0
    np.testing.assert_allclose(found, jax.device_get(wanted), tolerance, tolerance)


programs = given(
    st.sampled_from(list(COUNTERPARTS)),
    st.sampled_from(list(TRANSFORMATIONS)),
    st.sampled_from(MODES),
    st.sampled_from(PARTITIONS),
    st.permutations(range(4)),
    st.sampled_from([2, 50]),
)


@settings(max_examples=5)
@programs
@example("reduce_scatter", "grad", "explicit", (AXES,), [0, 1, 2, 3], 50)
@example("concat", "second", "shard_map", ("a",), [3, 1, 0, 2], 50)
def test_values_and_derivatives_are_those_of_lax(team, kind, how, mode, partitions, order, depth):
    team.run(compare_with_lax, kind, how, mode, partitions, order, depth)


@pytest.mark.slow
@pytest.mark.timeout(3600)
@settings(max_examples=200)
@programs
def test_many_more_are_those_of_lax(team, kind, how, mode, partitions, order, depth):
    team.run(compare_with_lax, kind, how, mode, partitions, order, depth)


def test_workers_need_not_shard_alike_and_results_keep_their_sharding(team):
    def calls(group):
        x = {"w": np.arange(48, dtype=np.float32).reshape(6, 8), "b": np.int32(group.rank)}
        if group.rank == 0:
            return jax.device_get((group.all_reduce(x), group.all_gather(x)))
        x["w"] = w = placed(x["w"], *[(None, AXES), ("a",)][group.rank - 1])
        total, stacked = jax.jit(lambda x: (rj.all_reduce(x, group), rj.all_gather(x, group)))(x)
        assert total["w"].sharding.is_equivalent_to(w.sharding, 2)
        assert stacked["w"].sharding.spec == P(None, *w.sharding.spec)
        return jax.device_get((total, stacked))

    first, *others = team.run(calls)
    assert first[0]["w"][1, 0] == 24 and first[1]["b"].tolist() == [0, 1, 2]
    np.testing.assert_equal(others, [first] * 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shards_meet_in_any_order_and_copies_keep_the_same_bits(team, check_vma):
    def step(group):
        def on_each(own, shared):
            late = (lax.axis_index(AXES) + group.rank) % 4
            delay = lax.fori_loop(0, 3000 * late, lambda _, x: jnp.sin(x), jnp.tile(own, 99))
            own, shared = rj.all_reduce((own + (delay.sum() > 999), shared), group)
            return own, shared[None]

        specs = {"in_specs": (P(AXES), P()), "out_specs": P(AXES), "check_vma": check_vma}
        shared = np.random.default_rng(group.rank).normal(size=99_999).astype(np.float32)
        own, copies = jax.shard_map(on_each, mesh=mesh_of(), **specs)(jnp.arange(4.0), shared)
        return own.tolist(), len({row.tobytes() for row in np.asarray(copies)})

    assert team.run(step) == [([0, 3, 6, 9], 1)] * SIZE


def test_after_an_error_in_a_sharded_program_the_next_works_on_any_devices(team):
    def recover(group):
        total = jax.jit(lambda x: rj.all_reduce(x, group))
        with pytest.raises(MismatchError, match=r"w1: .*float32\[8\]"), rj.typed_errors():
            total(placed(jnp.ones(8 if group.rank == 1 else 4), "a"))
        return [float(total(x)[0]) for x in (jnp.ones(4), placed(jnp.ones(4), "a"), jnp.ones(4))]

    assert team.run(recover) == [[3, 3, 3]] * SIZE


def test_a_shard_map_over_some_axes_is_refused(team):
    def partly(group):
        specs = {"in_specs": P("a"), "out_specs": P("a"), "axis_names": {"a"}}
        mapped = jax.shard_map(lambda x: rj.all_reduce(x, group), mesh=mesh_of(), **specs)
        jax.jit(mapped)(jnp.ones(4))

    assert all("Map all of them at once" in str(error) for error in team.attempt(partly))


def test_eager_results_keep_their_sharding_and_a_struct_places_one(team):
    def specs(group):
        x = placed(np.ones((6, 4), np.float32), "a", "b")
        like = x if group.rank == 0 else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)
        results = [
            group.all_gather(x),
            group.reduce_scatter(x),
            group.reduce_scatter(placed(np.ones((4, 4), np.float32), "a", "b")),
            group.scatter(placed(np.ones((3, 4), np.float32), None, "b")),
            group.broadcast(like),
        ]
        assert all((result > 0).all() for result in results)
        return [tuple(result.sharding.spec) for result in results]

    found = team.run(specs)
    assert found[0] == [(None, "a", "b"), ("a", "b"), ("a", "b"), ("b",), ("a", "b")]
    assert found[1] == [(None, "a", "b"), ("a", "b"), (None, "b"), ("b",), ("a", "b")]


def test_a_device_that_never_makes_the_call_is_named_and_a_loss_needs_no_retrace(cluster):
    def diverge(group):
        def on_each(x):
            return lax.cond(x[0] > 0, lambda x: rj.all_reduce(x, group), lambda x: x, x)

        specs = {"in_specs": P(AXES), "out_specs": P(AXES)}
        program = jax.jit(jax.shard_map(on_each, mesh=mesh_of(), **specs))
        before = program(jnp.ones(4)).tolist()
        if group.rank == 1:
            return group.close()
        after = program(jnp.ones(4)).tolist()
        with pytest.raises(RingfoldError, match="only 3 of this worker's 4"), rj.typed_errors():
            program(jnp.arange(4.0))
        return before, after, program(jnp.ones(4)).tolist()

    team = cluster.team(2, min_workers=1, timeout=6, env=with_devices(4))
    assert team.run(diverge)[0] == ([2] * 4, [1] * 4, [1] * 4)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_each_devices_own_value_is_reduced_under_the_callers_mesh(team, kind):
    def reduce(group):
        xs = [jax.device_put(np.ones(2, "f4"), device) for device in jax.devices()[:3]]
        with jax.set_mesh(mesh_of(kind)):
            return np.asarray(group.all_reduce_devices([*xs, np.ones(2, "f4")])).tolist()

    assert team.run(reduce) == [[[4 * SIZE] * 2] * 4] * SIZE
