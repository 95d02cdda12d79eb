"""Users' own reductions, their op metadata, and folds across a worker's devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ringfold import Reducer
from tests.support.internals import bytes_sent


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=8"})


@pytest.mark.parametrize("count", [5, 100_000])
def test_any_elementwise_function_reduces(team, count):
    def ramp(rank):
        return np.linspace(-3, rank, count, dtype=np.float32)

    totals = team.run(lambda group: group.all_reduce(ramp(group.rank), Reducer(jnp.logaddexp)))
    assert len({total.tobytes() for total in totals}) == 1
    np.testing.assert_allclose(totals[0], np.logaddexp.reduce([*map(ramp, range(3))]), atol=1e-5)


def test_finish_runs_once_on_each_element(team):
    def finished(group):
        op, x = Reducer(jnp.add, finish=lambda total, count: 10 * total + count), np.ones(9000, int)
        algorithms = ("auto", "ring", "halving_doubling", "shuffle")
        totals = [group.all_reduce(x, op, algorithm=algorithm) for algorithm in algorithms]
        totals += [group.reduce_scatter(x, op), *(group.reduce(x, op, root=r) for r in range(3))]
        return set(np.concatenate([total for total in totals if total is not None]))

    assert team.run(finished) == [{33}] * 3


def test_a_reducer_is_known_by_its_program(team):
    functions = [jnp.add, lambda a, b: a + b, lambda left, right: jnp.add(left, right)]
    x = np.ones(2, np.float32)
    assert team.run(lambda g: g.all_reduce(x, Reducer(functions[g.rank])).tolist()) == [[3, 3]] * 3


def labels(reducer):
    return set(re.findall(r'op_type="([^"]*)" op_name="([^"]*)"', reducer.hlo(np.float32)))


def test_a_label_survives_compilation():
    assert ("add", "my_sum_op") in labels(Reducer(jnp.add, name="my_sum_op"))


def test_no_label_leaks_into_a_later_program():
    assert labels(Reducer(jnp.add, name="earlier"))
    assert not re.search(r'op_(type|name)="[^"]', Reducer(jnp.add).hlo(np.float32))
    assert {name for _, name in labels(Reducer(jnp.add, name="later"))} == {"later"}


def on_devices(value_of, count=8):
    return [jax.device_put(value_of(i), device) for i, device in enumerate(jax.devices()[:count])]


def test_each_device_gets_the_sum_over_all_devices(team):
    def total(group):
        xs = on_devices(lambda i: {"bits": np.full(3, 1 << (8 * group.rank + i), np.int32)})
        results = [result["bits"] for result in group.all_reduce_devices(xs)]
        return [(result.tolist(), result.device.id) for result in results]

    assert team.run(total) == [[([2**24 - 1] * 3, device) for device in range(8)]] * 3


def test_a_mean_counts_devices_and_rounds_once(team):
    def mean(group):
        xs = on_devices(lambda i: np.float16(60_000 * (i == 0)), count=[8, 3, 1][group.rank])
        return {
            (float(x), x.dtype.name) for x in group.all_reduce_devices_async(xs, "mean").result()
        }

    assert team.run(mean) == [{(15_000, "float16")}] * 3


def test_one_value_travels_for_all_devices(team):
    def bytes_of_a_call(group, count):
        before = bytes_sent(group)
        group.all_reduce_devices(on_devices(lambda i: np.ones(30_000), count))
        return bytes_sent(group) - before

    # A worker that has to wait may add a frame of 32 bytes, with only its signature.
    assert team.run(bytes_of_a_call, 8) == pytest.approx(team.run(bytes_of_a_call, 1), abs=32)


def test_a_result_is_on_its_inputs_device(team):
    def device(group):
        return group.all_gather(on_devices(lambda i: np.ones(2))[5]).device.id

    assert team.run(device) == [5] * 3
