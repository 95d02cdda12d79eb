"""`shares` and `mean`, the short form, on real workers."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ringfold
from ringfold import MismatchError
from ringfold.elastic.sources.indices import Permutations
from ringfold.state.handover import Handover
from tests.elastic.regression import BATCH, EPOCHS, SAMPLES, check, initial_state, train
from tests.support.cluster import Team
from tests.support.jobs import admit, assert_killed, die, folder, me, the_same


@pytest.mark.parametrize("workers", range(1, 6))
def test_with_no_fault_it_is_one_process_on_the_same_batches(job, workers):
    """An epoch's last batch has three samples, so some workers get none."""
    order = Permutations(ringfold.Indices(SAMPLES, BATCH))
    planned = [sorted(order.order(0, e).batch(b)) for e in range(EPOCHS) for b in range(5)]
    assert list(map(list, check(the_same(job.run(train, workers))))) == planned


def test_with_no_coordinator_it_runs_alone(cluster):
    check(cluster.worker().run(lambda _: train()))


def test_kills_and_joins_cost_no_step_and_no_sample(job):
    def before(elastic):
        if (me(), elastic.step) in {("w0", 2), ("w3", 19)}:
            die()
        if elastic.step == 6:
            admit(elastic, "late")

    def after(elastic):
        if (me(), elastic.step) == ("w1", 4):
            elastic.group.barrier()
            die()
        elif elastic.step == 4:
            elastic.group.barrier()

    team = job.start(lambda: train(before, after), 4)
    late = job.joiner(lambda: train(before, after, seed=99), "late")
    state = the_same(Team([team[2], late]).results())
    assert_killed(team[0], team[1], team[3])
    assert list(map(len, (batches := check(state))[:7])) == [10, 10, 7, 13, 3, 6, 13]
    assert list(map(len, batches[19:])) == [2, 1]


@pytest.mark.parametrize("victim", ["w0", "late"])
def test_a_kill_in_the_midst_of_a_join_costs_the_others_nothing(job, victim):
    def work():
        if me() == victim:
            setattr(Handover, "allocate" if victim == "late" else "export", die_in_the_join)
        return train(lambda elastic: elastic.step == 3 and admit(elastic, "late"))

    def die_in_the_join(*_):
        die()

    def founder():
        if me() != victim:
            return work()
        # The founding sync exports too.
        return train(lambda elastic: elastic.step == 3 and arm(elastic))

    def arm(elastic):
        Handover.export = die_in_the_join
        admit(elastic, "late")

    team = Team([*job.start(founder, 2), job.joiner(work, "late")])
    assert_killed(team.pop(0 if victim == "w0" else 2))
    check(the_same(team.results()))


def test_a_preempted_worker_finishes_its_step_and_nothing_is_owed(job):
    def before(elastic):
        if (me(), elastic.step) == ("w0", 3):
            os.kill(os.getpid(), signal.SIGTERM)

    team = job.start(lambda: train(before), 3)
    assert isinstance(leaving := team[0].outcome(), SystemExit) and leaving.code == 143
    assert max(map(len, check(the_same(team[1:].results())))) == BATCH


def test_below_min_workers_the_others_wait_for_a_joiner(job):
    def before(elastic):
        if (me(), elastic.step) == ("w1", 3):
            (folder() / "late").touch()
            die()
        assert elastic.group.size == 2

    team = job.start(lambda: train(before), 2, min_workers=2)
    check(the_same(Team([team[0], job.joiner(lambda: train(before), "late")]).results()))


def test_weights_replace_the_counts_of_samples(job):
    def work():
        with ringfold.Elastic(0) as elastic:
            rank = elastic.group.rank
            means = [elastic.mean(float(rank))]
            for _ in elastic.shares(2, 2):  # The third worker has only stand-ins.
                means.append(elastic.mean([1.0, 5.0, np.nan][rank], weight=[3, 1, 9][rank]))
                means.append(elastic.mean(np.nan, weight=0))
            with pytest.raises(ValueError, match="not negative"):
                elastic.mean(1.0, weight=-1)
            return means

    assert job.run(work, 3) == [[1, 2, 0]] * 3


def test_a_joiner_gets_the_kinds_of_leaves_that_training_made_and_skips_finished_loops(job):
    def work():
        state = {"w": np.ones(2, np.float32), "count": 0, "key": jax.random.key(0)}
        with ringfold.Elastic(state) as elastic:
            for phase in elastic.epochs(2):
                for rows in elastic.shares(8, 2):
                    if elastic.step == 5:
                        admit(elastic, "late")
                    w, count, key = map(elastic.state.get, state)
                    w = w + elastic.mean(jnp.full(2, rows.mean()))
                    elastic.state = {
                        "w": w,
                        "count": jnp.add(count, 1),
                        "key": jax.random.split(key)[0],
                    }
                if phase == 0:
                    elastic.state["w"] = elastic.state["w"] * 2
            return repr(elastic.state), elastic.step, elastic.epoch

    team = Team([*job.start(work, 1), job.joiner(work, "late")])
    shown, step, epoch = the_same(team.results())
    assert "Array([44., 44.]" in shown and "weak_type=True" in shown and (step, epoch) == (8, 2)


def test_the_largest_reduction_decides_whose_samples_count_whoever_makes_it(job):
    def work():
        import ringfold.jax

        with ringfold.Elastic(np.zeros(36)) as elastic:
            jitted = jax.jit(lambda x: ringfold.jax.all_reduce(x, elastic.group))
            jitted(np.zeros(36, "f4")).block_until_ready()  # A joiner may rehearse it too.
            for rows in elastic.shares(36, 6):
                total = jitted if elastic.step % 2 else elastic.group.all_reduce
                elastic.mean(1.0)
                if (me(), elastic.step) in {("w1", 1), ("w2", 2)}:
                    die()
                if elastic.step == 2:
                    admit(elastic, "late")
                elastic.state = elastic.state + total(np.bincount(rows, minlength=36).astype("f4"))
                if (me(), elastic.step) == ("w3", 3):
                    die()
                elastic.mean(1.0)
        return elastic.state.tolist()

    team = job.start(work, 4)
    assert Team([team[0], job.joiner(work, "late")]).results() == [[1] * 36] * 2


def test_a_jitted_mean_weighs_shares_owes_samples_and_pauses_below_min_workers(job):
    def work():
        with ringfold.Elastic(jnp.zeros(21)) as elastic:

            @jax.jit
            def step(uses, rows):
                used = elastic.mean(jnp.zeros(21).at[rows].add(1 / len(rows)))
                by_tokens = elastic.mean(rows.sum() / (rows > 0).sum(), weight=(rows > 0).sum())
                return uses + jnp.rint(used / used.max()), used, by_tokens

            step(elastic.state, np.arange(1, 4))
            for rows in elastic.shares(21, 10, shuffle=False):
                if (me(), elastic.step) == ("w1", 1):
                    (folder() / "late").touch()
                    die()
                elastic.state, used, by_tokens = step(elastic.state, rows)
                if elastic.step == 0:
                    np.testing.assert_allclose([*used[:10], by_tokens], [0.1] * 10 + [5], 1e-6)
        return elastic.state.tolist()

    team = job.start(work, 3, min_workers=3)
    assert Team([team[0], team[2], job.joiner(work, "late")]).results() == [[1] * 21] * 3


def test_what_is_owed_never_goes_to_another_loop(job):
    def work():
        with ringfold.Elastic(np.zeros((2, 12))) as elastic:
            for file in elastic.epochs(2):
                for rows in elastic.shares(12, 6):
                    if (me(), elastic.step) == ("w2", 1):
                        die()
                    used = elastic.mean(np.bincount(rows, minlength=12) / len(rows))
                    elastic.state[file] += used > 0
        return elastic.state.tolist(), elastic.step

    assert job.start(work, 3)[:2].results() == [([[1] * 12] * 2, 4)] * 2


def test_founders_must_agree_on_the_loop_and_a_joiner_that_differs_is_the_only_one_to_fail(job):
    def loop(batch_size):
        with ringfold.Elastic(initial_state()) as elastic:
            return list(elastic.shares(SAMPLES, batch_size))

    for error in job.start(lambda: loop(int(me()[1]) + 1), 2).outcomes():
        assert isinstance(error, MismatchError) and "batch_size: [1, 2]" in str(error)

    team = job.start(lambda: train(lambda elastic: elastic.step == 3 and admit(elastic, "late")), 2)
    with pytest.raises(ValueError, match="batch_size=7, but the run has 10"):
        job.joiner(lambda: loop(7), "late").result()
    check(the_same(team.results()))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group": "a name"}, "must be a ringfold.Group"),
        ({"checkpoints": 3}, "a folder or a URL"),
        ({"checkpoints": "/proc/nowhere"}, "cannot be written to /proc/nowhere"),
        ({"checkpoint_every": float("nan")}, "0 or more seconds"),
        ({"compress": "zip"}, "'bf16' or 'int8'"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(options, cause):
    with pytest.raises((TypeError, ValueError, OSError), match=cause):
        ringfold.Elastic(0, **options)
