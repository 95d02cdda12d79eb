"""Collectives under jit and its kin, on arrays large enough to be dispatched asynchronously."""

import os
import re
import signal
import threading
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import ringfold.jax as rj
from ringfold import MembershipChangedError, MismatchError
from ringfold.jax import compat
from tests.jax.programs import COUNTERPARTS, TRANSFORMATIONS, choose_way, with_devices
from tests.support import slow

SIZE, COLUMNS = 3, 50_000
DEVICES = with_devices(SIZE)


@pytest.fixture(
    scope="module", params=["in place", slow("on one core"), slow("through host memory")]
)
def team(request, lasting_cluster):
    team = lasting_cluster.team(SIZE, env=DEVICES)
    team.run(choose_way, request.param)
    return team


def numbers(rank):
    return np.random.default_rng(rank).integers(-3, 4, (SIZE, COLUMNS)).astype(np.float32)


def transformed(collective, x):
    return {name: transform(collective, x) for name, transform in TRANSFORMATIONS.items()}


@pytest.fixture(scope="module")
def under_pmap(lasting_cluster):
    def mapped(_, collective):
        run = jax.pmap(lambda x: transformed(collective, x), "i")
        return jax.device_get(run(np.stack([numbers(rank) for rank in range(SIZE)])))

    worker = lasting_cluster.worker(DEVICES)
    return {kind: worker.run(mapped, theirs) for kind, (_, theirs) in COUNTERPARTS.items()}


@pytest.mark.parametrize("kind", COUNTERPARTS)
def test_values_and_derivatives_are_those_of_lax_under_pmap(team, under_pmap, kind):
    ours, expected = COUNTERPARTS[kind][0], under_pmap[kind]

    def jitted(group):
        run = jax.jit(lambda x: transformed(lambda x: ours(x, group), x))
        return jax.device_get(run(numbers(group.rank)))

    for rank, found in enumerate(team.run(jitted)):
        for key in found:
            tolerance = 1e-5 if kind == "mean" else 0
            np.testing.assert_allclose(found[key], expected[key][rank], tolerance, tolerance)


def test_grad_works_outside_jit_on_uneven_pieces_and_mixed_trees(team):
    def gradient(group):
        def loss(x):
            piece, count = rj.reduce_scatter((x, jnp.ones(3, int)), group, name="uneven")
            return (group.rank + 1) * piece.sum() * count[0]

        return jax.grad(loss)(jnp.ones(4)).tolist(), jax.jit(jax.grad(loss))(jnp.ones(4)).tolist()

    assert team.run(gradient) == [([3, 3, 6, 9],) * 2] * SIZE


def test_calls_in_scan_and_cond(team):
    def looped(group):
        def body(x, is_due):
            return lax.cond(is_due, lambda x: rj.all_reduce(x, group), lambda x: x + 1, x), None

        def total(x):
            return lax.scan(body, x, jnp.array([True, False, True]))[0].mean()

        value, gradient = jax.jit(jax.value_and_grad(total))(jnp.ones(2**17))
        return float(value), float(gradient.sum())

    assert team.run(looped) == [(12, 9)] * SIZE


def test_calls_keep_program_order_and_none_is_dropped_or_merged(team):
    """Rank 0 makes the same calls eagerly, so any other order would be a mismatch."""
    x = np.ones((700, 700), np.float32)

    def calls(all_reduce, x):
        slow = all_reduce({"a": x @ x, "b": x}, name="slow")
        for name in ("unused", "unused", "quick"):
            all_reduce(x, name=name)
        return slow["a"][0, 0]

    def mixed(group):
        jitted = jax.jit(lambda x: calls(lambda x, name: rj.all_reduce(x, group, name=name), x))
        found = []
        for step in range(3):
            found += [
                jitted(x) if group.rank else calls(group.all_reduce, x),
                group.all_reduce(step),
            ]
        return list(map(float, found))

    assert team.run(mixed) == [[2100, 0, 2100, 3, 2100, 6]] * SIZE


def test_references_constants_and_constant_roots(team):
    def operands(group):
        reference = jax.new_ref(jnp.ones(COLUMNS))

        @jax.jit
        def step():
            _, constant = rj.all_reduce((reference, 2), group)
            return constant, rj.broadcast(group.rank, group, root=jnp.arange(2).sum())

        with pytest.raises(TypeError, match="root must be a constant"):
            jax.jit(lambda root: rj.broadcast(1, group, root=root))(0)
        with pytest.raises(TypeError, match=re.escape("x['n']: op='mean'")):
            jax.jit(lambda n: rj.all_reduce({"n": n}, group, "mean"))(0)
        return *map(int, step()), float(reference[-1])

    assert team.run(operands) == [(6, 1, 3)] * SIZE


def test_after_an_error_the_process_is_usable(team):
    def recover(group):
        total = jax.jit(lambda x: rj.all_reduce(x @ x, group))
        good, bad = jnp.ones((600, 600)), jnp.ones((600 + (group.rank == 1),) * 2)
        with pytest.raises(jax.errors.JaxRuntimeError, match="MismatchError"):
            total(bad).block_until_ready()
        first = total(good)
        with pytest.raises(MismatchError, match=r"w1: .*float32\[601, 601\]"), rj.typed_errors():
            total(bad)
        return float(first[0, 0]), group.all_reduce(1), float(total(good)[0, 0])

    assert team.run(recover) == [(1800, 3, 1800)] * SIZE


def test_the_optax_transformation_averages(team):
    def update(group):
        optimizer = optax.chain(rj.average_gradients(group), optax.sgd(2.0))
        grads = {"w": jnp.full(COLUMNS, float(group.rank))}
        return set(jax.jit(optimizer.update)(grads, optimizer.init(grads))[0]["w"].tolist())

    assert team.run(update) == [{-2}] * SIZE


def test_a_wrapped_optimizer_skips_and_accumulates_as_one_process_would(team):
    def optimizer():
        inner = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1))
        return optax.MultiSteps(optax.apply_if_finite(inner, 9), 2)

    def train(optimizer, gradients, losses):
        def step(carry, given):
            updates, state = optimizer.update(given[0], carry[1], carry[0], value=given[1])
            return (carry[0] + updates, state), None

        weights = jnp.zeros(2)
        return lax.scan(step, (weights, optimizer.init(weights)), (gradients, losses))[0][0]

    dice = np.random.default_rng(0)
    gradients, losses = dice.normal(size=(SIZE, 12, 2)), dice.uniform(size=(SIZE, 12))
    gradients[1, 11, 0] = np.inf

    def wrapped(group):
        found = train(
            rj.average_gradients(group, optimizer()), gradients[group.rank], losses[group.rank]
        )
        np.testing.assert_allclose(
            found, train(optimizer(), gradients.mean(0), losses.mean(0)), 1e-4
        )
        return found.tolist()

    first, *others = team.run(wrapped)
    assert others == [first] * 2 and np.isfinite(first).all()


def test_a_name_is_in_the_instruction_and_nothing_is_copied(cluster):
    def compiled(group):
        program = jax.jit(lambda x: rj.all_reduce(x, group, name="my_grads")).lower(numbers(0))
        return program.compile().as_text(), program.compile().memory_analysis().temp_size_in_bytes

    ((text, scratch),) = cluster.team(1).run(compiled)
    assert re.search(r'custom-call\(.*op_name="[^"]*my_grads', text) and scratch < 1024


def test_a_program_that_goes_on_after_a_failure_sends_nothing_more_and_the_host_raises(cluster):
    def as_on_a_tpu(group):
        choose_way(group, "through host memory")
        compat.lowering.callback_can_fail_program = lambda _: False
        total = jax.jit(lambda x: rj.all_reduce(rj.all_reduce(x, group)[0], group))
        void = total(jnp.ones(2 + group.rank))
        with pytest.raises(MismatchError):
            total(jnp.ones(2))
        with pytest.raises(MismatchError), rj.typed_errors():
            total(jnp.ones(2 + group.rank))
        return bool(jnp.isnan(void)), float(total(jnp.ones(2)))

    assert cluster.team(2).run(as_on_a_tpu) == [(True, 4)] * 2


def test_after_a_loss_all_reduce_needs_no_retrace_and_calls_by_rank_fail_clearly(cluster):
    def outlive(group):
        traces, x = [], jnp.full(2**17, 2.0 * group.rank)
        mean = jax.jit(lambda x: traces.append(x) or rj.all_reduce(x, group, "mean"))
        gather = jax.jit(lambda x: rj.all_gather(x, group))
        before = float(mean(x)[0]), len(gather(x).block_until_ready())
        if group.rank == 2:
            group.close()
            return None
        after = float(mean(x)[0])
        for cause in ("w2 left", r"compiled for rank \d of 3"):
            with pytest.raises(MembershipChangedError, match=cause), rj.typed_errors():
                gather(x)
        gather.clear_cache()
        return before, (after, len(gather(x).block_until_ready())), len(traces)

    assert cluster.team(3, min_workers=1).run(outlive)[:2] == [((2, 3), (1, 2), 1)] * 2


def test_a_joiner_compiles_before_its_sync(cluster):
    def step(group, size):
        total = jax.jit(lambda x: rj.all_reduce(x, group)).lower(1.0).compile()
        while group.sync(0) == 0 and group.size < size:
            pass
        return float(total(1.0))

    team = cluster.team(1, min_workers=1).start(step, 2)
    late = cluster.attach(job=team.job, min_workers=1)
    late.result()
    assert late.run(step, 2) == team[0].result() == 2


def test_waiting_for_a_program_answers_ctrl_c(cluster):
    def interrupted(group):
        total = (
            jax.jit(lambda x: rj.all_reduce(x @ x, group))
            .lower(x := jnp.ones((600, 600)))
            .compile()
        )
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with group:
            total(x).block_until_ready()

    assert isinstance(cluster.team(2)[0].start(interrupted).outcome(20), KeyboardInterrupt)


def test_the_parameters_of_a_call_and_of_its_derivative_can_be_compared(team):
    """JAX's caches compare two keys whenever some bits of their hashes happen to agree."""

    def compare(group):
        (equation,) = jax.make_jaxpr(lambda x: rj.all_reduce(x, group))(jnp.ones(3)).eqns
        lone = equation.params["operation"]
        listed = lone.on_leaves(1, lone.request)
        return lone == listed, listed == lone, listed == replace(listed)

    assert team.run(compare) == [(False, False, True)] * SIZE
