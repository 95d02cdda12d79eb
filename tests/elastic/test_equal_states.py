"""The workers' states are compared, and rank 0's plain values are passed on."""

import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest

import ringfold
from ringfold import Indices, MismatchError
from tests.support.cluster import Team
from tests.support.jobs import admit, die, folder, me, the_same


def train(update, state=None, **options):
    state = state or {"w": np.ones(3, "f4"), "count": np.zeros(1, int), "best": 9.0}
    with ringfold.Elastic(state, **options) as elastic:
        for step in elastic.steps(Indices(22, 2)):
            list(step)
            update(elastic, elastic.state)
    return elastic.state


@pytest.mark.parametrize(
    ("leaf", "change", "shown"),
    [
        ("w", lambda w: w + 1e-3, r"state\['w'\] is up to 0.001 from rank 0's"),
        ("w", lambda w: w * np.nan, "up to inf"),
        ("w", lambda w: w.astype("f8"), r"is float64\[3\], but on rank 0 it is float32"),
        ("count", lambda count: count + 1, r"state\['count'\] is up to 1 "),
    ],
)
def test_a_difference_in_the_last_step_is_named_and_never_saved(job, leaf, change, shown):
    def update(elastic, state):
        if (me(), elastic.step) == ("w1", 10):
            state[leaf] = change(state[leaf])

    for error in job.start(lambda: train(update, checkpoints=folder() / "saved"), 3).outcomes():
        with pytest.raises(MismatchError, match=f"on rank 1, .*{shown}.* Likely causes"):
            raise error
    assert not list(job.folder.glob("saved/*.safetensors"))


def test_a_difference_in_the_last_bits_takes_rank_0s_value(job):
    def update(elastic, state):
        state["w"] = np.nextafter(state["w"], 2 * elastic.group.rank, dtype="f4")
        state["w"][0] = np.nan

    assert the_same(job.run(lambda: train(update), 2))["w"][1] < 1


def test_a_drift_of_one_last_bit_in_bfloat16_is_no_rounding(job):
    def update(elastic, state):
        state["w"] += np.asarray(2**-7 * elastic.group.rank, jnp.bfloat16)

    errors = job.start(lambda: train(update, {"w": np.ones(3, jnp.bfloat16)}), 2).outcomes()
    assert all(isinstance(error, MismatchError) for error in errors)


def test_a_plain_value_that_only_rank_0_changed_outlives_it(job):
    def update(elastic, state):
        if (me(), elastic.step) == ("w0", 2):
            state["best"] = 1.0
        if (me(), elastic.step) == ("w0", 5):
            die()

    assert job.start(lambda: train(update), 2)[1].result()["best"] == 1


def test_a_counter_outside_the_state_is_found_out_in_a_joiners_first_step(job):
    def work():
        def update(elastic, state):
            steps.append(elastic.step)
            state["w"] += len(steps)
            if elastic.step == 4:
                admit(elastic, "late")

        steps = []
        with pytest.raises(MismatchError, match="a counter that training changes"):
            train(update)
        return steps[-1]

    assert Team([*job.start(work, 1), job.joiner(work, "late")]).results() == [6, 6]


@pytest.mark.parametrize("zero", [0, np.zeros(1)])
@pytest.mark.parametrize("where", ["the loop over", "map"])
def test_a_tally_of_a_workers_own_samples_is_refused_though_all_have_the_same(job, zero, where):
    def work():
        def tally(rows):
            elastic.state["seen"] += len(rows)

        with ringfold.Elastic({"seen": zero}) as elastic:
            for step in elastic.steps(Indices(8, 4)):
                list(map(len if where == "map" else tally, step))
                elastic.map(tally, Indices(8, 4))

    for error in job.start(work, 2).outcomes():
        with pytest.raises(RuntimeError, match=rf"state\['seen'\] was changed inside {where}"):
            raise error


def test_founders_begin_with_rank_0s_state_whatever_they_do_before_their_loop(job):
    def work():
        with ringfold.Elastic(np.zeros(2)) as elastic:
            elastic.state += np.random.default_rng().random()
            list(elastic.shares(1, 1))
        return elastic.state

    assert the_same(job.run(work, 2)).all()


def test_no_earlier_state_waits_for_the_garbage_collector(job):
    """Trainers turn that off, since its pauses hold up all the workers."""

    def work():
        gc.disable()
        earlier = []
        with ringfold.Elastic(np.zeros(3)) as elastic:
            for step in elastic.steps(Indices(20, 2)):
                earlier.append(weakref.ref(elastic.state))
                list(step)
                elastic.state = elastic.state + 1
            return [index for index, each in enumerate(earlier) if each() is not None]

    assert job.run(work, 2) == [[], []]
