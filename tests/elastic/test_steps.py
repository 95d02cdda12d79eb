"""`steps` for pytrees, on real workers."""

import collections
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ringfold
from ringfold import Indices
from ringfold.elastic.sources.indices import Permutations
from tests.support import slow
from tests.support.cluster import Team
from tests.support.internals import native_queue
from tests.support.jobs import admit, assert_killed, die, folder, me, preempt, the_same

SAMPLES, BATCH, EPOCHS, STEPS = 43, 10, 3, 15
X = np.random.RandomState(0).randn(SAMPLES, 3)
Y = np.tanh(X @ [1, -2, 3])


def loss(w, x, y, key=None):
    x = x if key is None else x * jax.random.bernoulli(key, 0.7, x.shape)
    return ((jnp.tanh(x @ w["weights"] + w["bias"]) - y) ** 2).mean()


def initial():
    jax.config.update("jax_enable_x64", True)
    return {"weights": jnp.full(3, 0.1), "bias": jnp.zeros(())}


def updated(w, gradients):
    return jax.tree.map(lambda a, b: a - 0.3 * b, w, gradients)


def train(reach=lambda elastic, point: None, is_random=True, micro_batch=3, **options):
    gradient = jax.jit(jax.grad(loss))
    with ringfold.Elastic(initial(), **options) as elastic:
        for step in elastic.steps(Indices(SAMPLES, BATCH), micro_batch=micro_batch, epochs=EPOCHS):
            reach(elastic, "before")
            for rows in step:
                reach(elastic, "computing")
                noise = (np.random.normal(size=3) + random.random()) * 0.1 * is_random
                key = jax.random.key(step.seed) if is_random else None
                step.add(gradient(elastic.state, X[rows] + noise, Y[rows], key))
                reach(elastic, "added")
            reach(elastic, "averaged")
            elastic.state = updated(elastic.state, step.mean())
            elastic.state["bias"] += np.random.normal() * 0.01 * is_random
            reach(elastic, "updated")
        assert elastic.step == STEPS
    return jax.tree.map(np.asarray, elastic.state)


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-9), ours, theirs)


@pytest.fixture(scope="module")
def undisturbed(lasting_cluster):
    return lasting_cluster.worker().run(lambda _: train())


@pytest.mark.parametrize(("workers", "micro_batch"), [(1, None), (3, None), (5, 4)])
def test_without_randomness_it_is_plain_jax_on_whole_batches(job, workers, micro_batch):
    def plain(_):
        w, orders = initial(), Permutations(Indices(SAMPLES, BATCH))
        for rows in (orders.order(0, epoch).batch(b) for epoch in range(EPOCHS) for b in range(5)):
            w = updated(w, jax.grad(loss)(w, X[rows], Y[rows]))
        return jax.tree.map(np.asarray, w)

    ours = the_same(job.run(lambda: train(is_random=False, micro_batch=micro_batch), workers))
    assert_close(ours, job.cluster.worker().run(plain))


@pytest.mark.parametrize(
    "point", ["computing", "updated", slow("before"), slow("added"), slow("averaged")]
)
def test_kills_at_any_point_and_a_join_change_nothing(job, undisturbed, point):
    def reach(elastic, now):
        if now == point and (me(), elastic.step) in {("w0", 1), ("w2", 1), ("w1", STEPS - 1)}:
            die()
        if (elastic.step, now) == (6, "before"):
            admit(elastic, "late")

    team = job.start(lambda: train(reach), 4)
    survivors = Team([*team[3:], job.joiner(lambda: train(reach), "late")])
    assert_close(the_same(survivors.results()), undisturbed)


def test_a_resume_on_another_number_of_workers_changes_nothing(job, undisturbed):
    def reach(elastic, point):
        if (elastic.step, point) == (6, "before"):
            preempt()

    saved = job.folder / "saved"
    assert [e.code for e in job.start(lambda: train(reach, checkpoints=saved), 2).outcomes()] == [
        143
    ] * 2
    assert_close(the_same(job.run(lambda: train(checkpoints=saved), 3)), undisturbed)


def test_when_three_of_four_die_no_piece_grows_and_nothing_is_compiled(job):
    def work():
        compiles, sizes, elastic = [], collections.Counter(), ringfold.Elastic(w)
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, *_, **__: "compile" in event and compiles.append(elastic.step)
        )
        gradient, update = jax.jit(jax.grad(loss)), jax.jit(updated)
        with elastic:
            for step in elastic.steps(Indices(40, 8), epochs=2):
                for rows in step:
                    if elastic.step == 4 and me() != "w2":
                        die()
                    sizes[len(rows)] += 1
                    step.add(gradient(elastic.state, X[rows], Y[rows]))
                elastic.state = update(elastic.state, step.mean())
        return set(compiles), dict(sizes)

    w = {"weights": np.zeros(3, "f4"), "bias": np.zeros((), "f4")}
    team = job.start(work, 4)
    compiled_in, sizes = team[2].result()
    assert 0 in compiled_in and max(compiled_in) < 2 and sizes == {2: 4 + 6 * 4}
    assert_killed(*team[:2], team[3])


def test_a_healthy_step_makes_one_call(job):
    def work():
        with ringfold.Elastic(np.zeros(2**20)) as elastic:
            calls = []
            for step in elastic.steps(Indices(64, 2)):
                for _ in step:
                    step.add(1.0)
                calls.append(native_queue(elastic.group).entered)
        return np.diff(calls)

    # The others are followed by a check of the state, which is slow enough to be rare.
    assert (job.run(work, 2)[0] == 1).sum() >= 20


Gradients = collections.namedtuple("Gradients", "w")


@pytest.mark.parametrize("kind", [dict, Gradients])
def test_a_hot_spare_gets_the_mean_whatever_is_added_in_each_step(job, kind):
    def work():
        means, computed = [], []
        with ringfold.Elastic(0) as elastic:
            for step in elastic.steps(Indices(8, 2, shuffle=False), micro_batch=1):
                for rows in step:
                    computed.append(int(rows[0]))
                    if elastic.step < 2:
                        step.add(kind(w=jnp.full(2, rows[0], jnp.bfloat16)))
                    elif elastic.step == 3:
                        step.add([int(rows[0]), np.float32(1)])
                if elastic.step != 2:
                    means.append(repr(step.mean()))
        return means, computed

    (means, first), (same, second), (also, spare) = job.run(work, 3)
    assert means == same == also
    assert "[2.5, 2.5], dtype=bfloat16" in means[1] and means[2] == "[6.5, np.float32(1.0)]"
    # Only the script can make a value of its own class, so the spare gets one stand-in.
    assert (first, second, spare) == ([0, 2, 4, 6], [1, 3, 5, 7], [0] * (kind is Gradients))


def test_sharded_values_keep_their_sharding_in_steps_and_in_a_jitted_mean(job):
    def work():
        jax.config.update("jax_num_cpu_devices", 2)
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
        with ringfold.Elastic(jax.device_put(np.zeros(4, "f4"), sharding)) as elastic:
            jitted = jax.jit(lambda w, rows: w + elastic.mean(w * 0 + rows.mean()))
            jitted(elastic.state, np.arange(2))
            for item in elastic.epochs(2):
                for step in elastic.steps([1.0, 2.0] * (item == 0) or [4.0]):
                    if elastic.step == 0:
                        admit(elastic, "late")
                    for x in step:
                        step.add(elastic.state * 0 + x)
                    assert step.mean().sharding == sharding
                    elastic.state += step.mean()
                for rows in elastic.shares(3, 3) if item else ():
                    elastic.state = jitted(elastic.state, rows)
        return elastic.state.tolist(), elastic.state.sharding == sharding

    team = Team([*job.start(work, 1), job.joiner(work, "late")])
    assert team.results() == [([8] * 4, True)] * 2


def test_weights_replace_the_counts_of_samples_and_small_floats_do_not_overflow(job):
    def work():
        means = []
        with ringfold.Elastic(0) as elastic:
            for step in elastic.steps(Indices(12, 4, shuffle=False), micro_batch=1):
                for (row,) in step:
                    weight = [[3, 1, 0, 0], [0] * 4, [1e6] * 4][elastic.step][row % 4]
                    step.add(
                        np.float16([1, 5, np.nan, np.inf, *[np.nan] * 4, *[6e4] * 4][row]),
                        weight=weight,
                    )
                means.append(step.mean())
        return means

    assert job.run(work, 3) == [[2, 0, np.float16(6e4)]] * 3


def test_a_slow_worker_gets_fewer_micro_batches_and_the_result_is_the_same(job):
    def work():
        counts = []
        with ringfold.Elastic(0.0) as elastic:
            for step in elastic.steps(Indices(160, 8), micro_batch=1):
                counts.append(0)
                for rows in step:
                    counts[-1] += 1
                    time.sleep(0.06 if me() == "w0" else 0.001)
                    step.add(float(rows[0]))
                elastic.state += step.mean()
        return counts[0], counts[-1] < 3, elastic.state

    assert job.run(work, 2) == [(4, True, 1590), (4, False, 1590)]


def test_the_loop_knows_its_length_and_ends_at_max_steps(job):
    def work(max_steps):
        with ringfold.Elastic(0, checkpoints=folder() / "saved") as elastic:
            loop = elastic.steps(Indices(10, 2), accumulate=2, epochs=3, max_steps=max_steps)
            return len(loop), [(elastic.epoch, sum(map(len, step))) for step in loop], len(loop)

    assert job.run(lambda: work(4), 1) == [(4, [(0, 4), (0, 4), (0, 2), (1, 4)], 0)]
    assert job.run(lambda: work(None), 1) == [(5, [(1, 4), (1, 2), (2, 4), (2, 4), (2, 2)], 0)]


def test_what_a_loop_over_steps_cannot_do_is_an_error_that_says_why(job):
    def attempt(group, body, **options):
        with ringfold.Elastic(0, group=group) as elastic:
            for step in elastic.steps(Indices(4, 2), **{"micro_batch": 1} | options):
                body(elastic, step)

    def work():
        group = ringfold.attach(min_workers=1)
        wrong = {
            "mean.. cannot be called before the step's": lambda e, s: [e.mean(1.0) for _ in s],
            "the step cannot end before": lambda e, s: next(iter(s)),
            "add belongs inside": lambda e, s: s.add(1.0),
            "belongs after a loop over the step": lambda e, s: s.mean(),
            "adds one value": lambda e, s: [(s.add(1.0), s.add(2.0)) for _ in s],
            "values of one shape": lambda e, s: [s.add(np.ones(rows[0] + 1)) for rows in s],
            "another loop cannot begin": lambda e, s: list(e.steps([1])),
            "a random key cannot": lambda e, s: [s.add(jax.random.key(0)) for _ in s],
        }
        for message, body in wrong.items():
            with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
                attempt(group, body)
        for name in ("micro_batch", "accumulate"):
            with pytest.raises(ValueError, match=f"{name} must be from 1"):
                attempt(group, None, **{name: 0})

    job.run(work, 1)
