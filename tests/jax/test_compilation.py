"""Programs that are compiled ahead of time, before any other call, or from the persistent cache."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental.layout import Format, Layout

import ringfold.jax as rj
from ringfold import Reducer
from ringfold.jax.compat import dispatching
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


def test_a_warm_program_follows_its_arguments_wherever_they_are(cluster):
    def calls(group):
        step = jax.jit(lambda x, unused, y: rj.all_reduce(x * y, group), donate_argnums=0)
        first, second = jax.devices()
        x = np.arange(6, dtype=np.float32).reshape(2, 3)
        by_columns = Format(Layout((1, 0)), jax.sharding.SingleDeviceSharding(first))
        places = [
            np.array,
            jnp.array,
            *(lambda x, to=to: jax.device_put(x, to) for to in (second, first, by_columns)),
        ]
        places.append(on_two_devices)
        for place in places * 2:
            for factor in (2.0, 3.0, 4.0):
                given = place(x)
                devices, total = (
                    getattr(given, "devices", lambda: {first})(),
                    step(given, x, factor),
                )
                assert (total == 2 * factor * x).all() and total.devices() == devices
        noise = jax.jit(lambda key: rj.all_reduce(jax.random.normal(key), group))
        for device in (first, second):
            assert noise(jax.device_put(jax.random.key(0), device)).devices() == {device}
        with pytest.raises((RuntimeError, ValueError), match="deleted"):
            step(given, x, 1.0)
        with mock.patch.object(
            dispatching, "_general_call", wraps=dispatching._general_call
        ) as general:
            for _ in range(5):
                step(jnp.array(x), x, 1.0)
        return general.call_count

    assert cluster.team(2, env=with_devices(2)).run(calls) == [1, 1]
