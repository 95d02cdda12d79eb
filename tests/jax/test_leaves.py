"""All that JAX programs hold, in eager and in jitted calls."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import ringfold.jax as rj
from ringfold import MismatchError
from tests.support.cluster import wait_until
from tests.support.commands import needs

WAYS = {
    "eager": lambda call, x, group, *options: getattr(group, call)(x, *options),
    "traced": lambda call, x, group, *options: getattr(rj, call)(x, group, *options),
    "jitted": lambda call, x, group, *options: jax.jit(
        lambda x: getattr(rj, call)(x, group, *options)
    )(x),
}


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(2)


@pytest.mark.parametrize("way", WAYS)
def test_keys_weak_types_float0_and_narrow_dtypes(team, way):
    def calls(group):
        call = WAYS[way if group.rank else "eager"]
        x = {
            "weak": jnp.asarray(0.5 + group.rank),
            "float0": np.zeros(3, jax.dtypes.float0),
            "int4": jnp.array([7, -3, group.rank], jnp.int4),
            "uint4": jnp.array([9], jnp.uint4),
            "float4": jnp.array([1.5], jnp.float4_e2m1fn),
        }
        total = call("all_reduce", x, group)
        assert jax.tree.map(jax.typeof, total) == jax.tree.map(jax.typeof, x)
        stacked = call("all_gather", x | {"key": jax.random.key(group.rank, impl="rbg")}, group)
        assert stacked["float0"].shape == (2, 3)
        assert stacked["key"][1] == jax.random.key(1, impl="rbg")
        with pytest.raises(Exception, match=r"MismatchError|int4\[3\]"):
            odd = x["int4"] if group.rank else jnp.zeros(3, jnp.int8)
            jax.block_until_ready(call("all_reduce", odd, group))
        with pytest.raises(TypeError, match="a random key cannot be reduced"):
            WAYS[way]("all_reduce", jax.random.key(0), group)
        with pytest.raises(ValueError, match="a 0-d value has no axis 0"):
            WAYS[way]("all_to_all", jax.random.key(0), group)
        del total["float0"]
        return jax.tree.map(lambda leaf: np.asarray(leaf, float).tolist(), total)

    assert team.run(calls) == [{"weak": 2, "int4": [-2, -6, 1], "uint4": [2], "float4": [3]}] * 2


def test_sync_hands_over_weak_types(cluster):
    def types(group):
        weak, strong = jnp.asarray(0.5), jnp.float32(0.5)
        return [x.weak_type for x in group.sync([strong, weak] if group.rank else [weak, strong])]

    assert cluster.team(2).run(types) == [[True, False]] * 2


@pytest.mark.parametrize("is_jitted", [False, True])
def test_an_equinox_models_settings_are_compared_and_kept(team, is_jitted):
    def calls(group):
        import equinox as eqx

        def model(seed, activation=jax.nn.gelu):
            mlp = eqx.nn.MLP(2, 2, 3, 1, activation, key=jax.random.key(seed))
            return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25)])

        def call(name, x, *options):
            if not is_jitted:
                return getattr(group, name)(x, *options)
            with rj.typed_errors():
                return eqx.filter_jit(getattr(rj, name))(x, group, *options)

        assert eqx.tree_equal(call("broadcast", model(group.rank)), model(0), typematch=False)
        total = call("all_reduce", model(0))
        assert (total[1].p, total[1].inference, total[0].activation) == (0.25, False, jax.nn.gelu)
        assert (total[0].layers[0].bias == 2 * model(0)[0].layers[0].bias).all()
        with pytest.raises(MismatchError, match="tanh"):
            call("all_reduce", model(0, jnp.tanh if group.rank else jax.nn.gelu), "mean")
        with pytest.raises(TypeError, match="a partial cannot be sent"):
            call("broadcast", model(0, functools.partial(jnp.multiply, jnp.ones(1))))

    team.run(calls)


@pytest.mark.frameworks
@needs("flax")
def test_flax_modules_and_train_states(cluster):
    def calls(group):
        import optax
        from flax import nnx
        from flax.training.train_state import TrainState

        def model(seed):
            rngs = nnx.Rngs(seed)
            return nnx.Sequential(
                nnx.Linear(2, 2, rngs=rngs), nnx.relu, nnx.Dropout(0.5, rngs=rngs)
            )

        def state(seed):
            params = {"w": jnp.full(2, float(seed))}
            return TrainState.create(apply_fn=jnp.dot, params=params, tx=optax.adam(1.0))

        x, mine = jnp.ones((9, 2)), (model(group.rank), state(group.rank))
        for found, trained in (
            group.sync(mine),
            *(way("broadcast", mine, group) for way in WAYS.values()),
        ):
            assert (found(x) == model(0)(x)).all() and not trained.params["w"].any()

    cluster.team(2).run(calls)


@pytest.mark.parametrize("way", WAYS)
def test_a_sparse_array_is_moved_whole_or_refused(team, way):
    def calls(group):
        x = {"w": sparse.BCOO.fromdense(jnp.eye(2)[group.rank], nse=1)}
        for call in ("all_reduce", "all_gather"):
            with pytest.raises(TypeError, match="cannot take a BCOO: make it dense"):
                WAYS[way](call, x, group)
        return WAYS[way]("broadcast", x, group)["w"].todense().tolist()

    assert team.run(calls) == [[1, 0]] * 2


def test_an_asynchronous_call_waits_for_no_input_and_keeps_its_place(team, tmp_path):
    def calls(group):
        # This program cannot finish until the other worker has taken part in its call.
        group, other = group.split(0), group.split(0)
        gated = jax.jit(lambda x: rj.all_reduce(x @ x, other))
        if group.rank == 1:
            wait_until((tmp_path / "started").exists)
            other.all_reduce(np.zeros((300, 300), np.float32))
            totals = [group.all_reduce(np.ones((300, 300), np.float32)) for _ in range(2)]
            return [group.recv(totals[0], 0)[0, 0], group.recv(0, 0)]
        pending, ready = gated(jnp.eye(300)), jnp.ones((300, 300))
        sends = [group.send_async(pending, 1), group.send_async(7, 1)]
        handles = [group.all_reduce_async(pending), group.all_reduce_async(ready)]
        pending.delete()
        (tmp_path / "started").touch()
        return [h.result() for h in sends], [float(h.result()[0, 0]) for h in handles]

    assert team.run(calls) == [([None] * 2, [2, 2]), [1, 7]]
