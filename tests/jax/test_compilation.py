"""Programs that are compiled ahead of time, before any other call, or from the persistent cache."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

import ringfold.jax as rj
from ringfold import Reducer
from ringfold.jax.compat.lowering import CACHES_SHARDED_PROGRAMS
from tests.jax.programs import with_devices


def on_two_devices(x):
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.device_put(x, jax.NamedSharding(mesh, P("d")))


def test_a_first_call_can_come_from_inside_any_transformation(cluster):
    def under_a_mesh(f, x):
        with jax.set_mesh(jax.make_mesh((2,), ("d",))):
            return jax.jit(jax.shard_map(f, out_specs=P()))(jax.reshard(x, P()))

    contexts = [
        lambda f, x: jax.jit(jax.value_and_grad(lambda y: (f(x) * y).mean()))(1.0)[0],
        lambda f, x: jax.vmap(jax.checkpoint(f), axis_name="batch")(x),
        lambda f, x: jax.lax.map(f, x),
        lambda f, x: jax.pmap(f)(x),
        lambda f, x: jax.disable_jit()(jax.debug_nans(True)(jax.jit(f)))(x),
        under_a_mesh,
    ]

    def first_calls(group):
        found = []
        for index, context in enumerate(contexts):
            op = Reducer(jnp.add, name=str(index))  # Each has kernels of its own to compile.
            result = context(lambda x, op=op: rj.all_reduce(x, group, op), jnp.ones(2))
            found.append(jax.device_get(result).mean())
        return found

    assert cluster.team(2, env=with_devices(2)).run(first_calls) == [[2] * len(contexts)] * 2


@pytest.mark.parametrize("place", [jnp.asarray, on_two_devices])
def test_a_new_process_finds_its_programs_in_the_cache_and_runs_them_ahead_of_time(
    cluster, tmp_path, place
):
    def run(group):
        events = []
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / str(group.rank)))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        x, alone = place(jnp.ones(2**13)), group.split(group.rank)
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        programs = [
            jax.jit(lambda x, each=each: rj.all_reduce(x, each)).lower(x).compile()
            for each in (group, alone)
        ]
        hits = sum(event.endswith("/cache_hits") for event in events)
        return hits, [jax.device_get(program(x))[0] for program in programs * 3]

    for hits in (0, 2 * (place is jnp.asarray or CACHES_SHARDED_PROGRAMS)):
        assert cluster.team(2, env=with_devices(2)).run(run) == [(hits, [2, 1] * 3)] * 2
