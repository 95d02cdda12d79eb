"""`epochs` and `map`."""

import itertools
import random

import jax.numpy as jnp
import numpy as np
import pytest

import ringfold
from ringfold import Indices, MismatchError
from tests.support.cluster import Team
from tests.support.jobs import admit, die, folder, me, preempt, the_same


def one_epoch(elastic, reach=lambda elastic: None):
    for step in elastic.steps(Indices(8, 2)):
        reach(elastic)
        for rows in step:
            step.add(np.full(2, rows.mean()) * elastic.step)
        elastic.state = elastic.state + step.mean()


def train(reach=lambda elastic: None, before_loop=lambda elastic: None, **options):
    """Returns what the code round each loop has seen."""
    seen = {}
    with ringfold.Elastic(np.zeros(2), **options) as elastic:
        for epoch, name in elastic.epochs(enumerate("abc")):
            elastic.state = elastic.state / 2 + np.random.rand()
            before_loop(elastic)
            one_epoch(elastic, reach)
            scores = elastic.map(lambda rows: elastic.state[0] + np.random.rand(), Indices(5, 2))
            elastic.state = elastic.state + sum(scores)
            seen[name] = elastic.state.round(9).tolist(), elastic.step, epoch == elastic.epoch
    return seen


@pytest.fixture(scope="module")
def alone(lasting_cluster):
    return lasting_cluster.worker().run(lambda _: train())


def join_at(step):
    return lambda elastic: elastic.step == step and admit(elastic, "late")


def since(name, seen):
    return {key: value for key, value in seen.items() if key >= name}


@pytest.mark.parametrize(("step", "item"), [(5, "b"), (7, "c")], ids=["in a loop", "at its end"])
def test_a_joiner_and_a_resumed_job_begin_at_the_runs_item_and_see_no_wrong_state(
    job, alone, step, item
):
    team = Team([*job.start(lambda: train(join_at(step)), 1), job.joiner(train, "late")])
    assert team.results() == [alone, since(item, alone)]

    saved = job.folder / "saved"
    job.start(
        lambda: train(lambda e: e.step == step and preempt(), checkpoints=saved), 2
    ).outcomes()
    assert job.run(lambda: train(checkpoints=saved), 2) == [since("b", alone)] * 2
    assert job.run(lambda: train(checkpoints=saved), 1) == [{}]


def test_a_map_or_a_mean_before_the_loop_gives_a_joiner_and_a_resumed_job_what_the_run_got(job):
    def work(reach=lambda elastic: None, **options):
        got = []

        def evaluate(elastic):
            got.append(elastic.map(lambda rows: float(elastic.state[0] + rows[0]), Indices(5, 2)))
            got.append(float(elastic.mean(elastic.state[0])))

        train(reach, evaluate, **options)
        return got

    team = Team([*job.start(lambda: work(join_at(5)), 2), job.joiner(work, "late")])
    first, _, joined = team.results()
    saved = job.folder / "saved"
    job.start(lambda: work(lambda e: e.step == 5 and preempt(), checkpoints=saved), 2).outcomes()
    assert [joined] == job.run(lambda: work(checkpoints=saved), 1) == [first[2:]]


def test_a_joiner_with_fewer_items_than_the_run_fails_alone(job, alone):
    def short():
        with ringfold.Elastic(np.zeros(2)) as elastic:
            for _ in elastic.epochs(1):
                one_epoch(elastic)

    team = job.start(lambda: train(join_at(5)), 2)
    assert isinstance(job.joiner(short, "late").outcome(), Exception)
    assert team.results() == [alone] * 2


def test_a_list_that_is_shuffled_in_place_is_found_to_differ_on_a_joiner(job):
    def work(reach):
        batches = list(range(20))
        with ringfold.Elastic(np.zeros(1)) as elastic:
            for epoch in elastic.epochs(3):
                random.Random(epoch).shuffle(batches)
                for step in elastic.steps(batches, accumulate=5):
                    reach(elastic)
                    list(step)
        return elastic.step

    team = job.start(lambda: work(join_at(5)), 1)
    error = job.joiner(lambda: work(lambda _: None), "late").outcome()
    assert "the order of the data differs" in str(error) and team.results() == [12]


def test_what_rank_0_notes_before_a_break_is_saved(job):
    def work(epochs):
        state = {"weight": np.zeros(1), "best": 9.0}
        with ringfold.Elastic(state, checkpoints=job_folder / "saved") as elastic:
            for epoch in elastic.epochs(epochs):
                for step in elastic.steps(Indices(4, 2)):
                    list(step)
                if elastic.group.rank == 0:
                    elastic.state["best"] = float(5 - epoch)
                if epoch == 2:
                    break
        return elastic.state["best"]

    job_folder = job.folder
    job.run(lambda: work(5), 2)
    assert job.run(lambda: work(0), 1) == [3.0]


def test_items_go_on_through_a_functions_batches_and_a_held_iterator_ends_with_its_item(job):
    def work():
        seen = []
        with ringfold.Elastic(np.zeros(1)) as elastic:
            for accumulate in elastic.epochs([1, 4, 2]):
                bar = enumerate(elastic.steps(lambda number: number, accumulate=accumulate))
                for count, step in bar:
                    seen += step
                    if count == 1:
                        break
            with pytest.raises(RuntimeError, match="this step is over"):
                step.mean()
            first, second = (elastic.map(lambda _: np.random.rand(), [0, 1]) for _ in range(2))
        return seen, len({*first, *second})

    assert job.run(work, 1) == [(list(range(14)), 4)]


def test_a_worker_may_pass_over_all_its_micro_batches(job):
    def work():
        with ringfold.Elastic(np.zeros(1)) as elastic:
            for step in elastic.steps(Indices(4, 4, shuffle=False), micro_batch=2):
                for rows in step:
                    if rows[0] == 0:
                        step.add(np.full(1, 3.0))
                elastic.state = step.mean()
        return elastic.state.tolist()

    assert job.run(work, 2) == [[3.0]] * 2


def test_a_joiner_waits_for_the_next_item_if_it_would_have_to_repeat_a_call(job, alone):
    def work():
        return train(join_at(5), lambda elastic: elastic.group.barrier())

    assert Team([*job.start(work, 2), job.joiner(work, "late")]).results()[2] == since("c", alone)


def test_a_joiner_that_makes_a_call_on_its_way_fails_alone(job, alone):
    team = job.start(lambda: train(join_at(5)), 2)
    error = job.joiner(lambda: train(before_loop=lambda e: e.group.barrier()), "late").outcome()
    assert isinstance(error, MismatchError) and team.results() == [alone] * 2


def test_outside_epochs_a_second_loop_warns_and_nobody_runs_through_the_first(job):
    def work(reach):
        with ringfold.Elastic(np.zeros(2), checkpoints=folder() / "saved") as elastic:
            for epoch in range(3):
                one_epoch(elastic, reach)
                (folder() / f"{me()}-{epoch}").touch()

    (founder,) = job.start(lambda: work(join_at(5)), 1)
    refused = job.joiner(lambda: work(lambda _: None), "late").outcome()
    founder.result()
    assert "the run is past this loop" in str(refused) and "elastic.epochs(n)" in str(refused)
    assert sum("second loop" in line for line in founder.log()) == 1
    assert not list(job.folder.glob("late-*"))
    with pytest.raises(ValueError, match="the checkpoint is past this loop"):
        job.run(lambda: work(lambda _: None), 1)


def test_an_item_may_have_two_loops_unless_a_checkpoint_could_fall_into_the_second(job):
    def work(**options):
        items = []
        with ringfold.Elastic(np.zeros(2), **options) as elastic:
            for item in elastic.epochs(2):
                one_epoch(elastic)
                one_epoch(elastic, lambda elastic: options or join_at(5)(elastic))
                items.append(item)
        return items, elastic.state.tolist()

    (first, state), (second, same) = Team([*job.start(work, 1), job.joiner(work, "late")]).results()
    assert (first, second, state) == ([0, 1], [1], same)
    with pytest.raises(RuntimeError, match="second loop in one item"):
        job.run(lambda: work(checkpoints=folder() / "saved"), 1)


def test_an_item_whose_loop_has_ended_is_not_repeated_after_a_break(job):
    def work():
        with ringfold.Elastic(np.zeros(2), checkpoints=folder() / "saved") as elastic:
            for epoch in elastic.epochs(itertools.count()):  # noqa: B007
                one_epoch(elastic)
                break
        return epoch, elastic.step

    assert job.run(work, 1) + job.run(work, 1) == [(0, 4), (1, 8)]


@pytest.mark.parametrize("kind", [list, iter])
def test_map_counts_each_batch_once_whoever_dies(job, kind):
    def work():
        def evaluate(number):
            if me() == "w0" and number > 2:
                die()
            calls.append(number)
            return {"square": jnp.array([number**2]), "text": (str(number), np.float16(1))}

        calls = []
        with ringfold.Elastic(0) as elastic:
            results = elastic.map(evaluate, kind(range(150)))
            assert elastic.step == 0 and len(calls) < 100 and elastic.map(evaluate, kind([])) == []
        return repr(results)

    expected = [{"square": jnp.array([n**2]), "text": (str(n), np.float16(1))} for n in range(150)]
    assert job.start(work, 3)[1:].results() == [repr(expected)] * 2


def test_map_inside_a_step_leaves_the_steps_random_numbers_alone(job):
    def work(evaluates):
        draws = []
        with ringfold.Elastic(0) as elastic:
            for step in elastic.steps(Indices(4, 2)):
                list(step)
                if evaluates:
                    assert len(set(elastic.map(lambda _: np.random.rand(), range(4)))) == 4
                draws.append(np.random.rand())
        return draws

    the_same(job.run(lambda: work(True), 2) + job.run(lambda: work(False), 1))


def test_what_map_cannot_do_is_an_error(job):
    def work():
        with ringfold.Elastic(0) as elastic:
            with pytest.raises(TypeError, match=r"\[0\]: a set cannot be sent|\[2\]: a set"):
                elastic.map(lambda number: {number}, range(4))
            with pytest.raises(TypeError, match="a source that ends"):
                elastic.map(abs, abs)
            with pytest.raises(RuntimeError, match="inside map"):
                elastic.map(elastic.mean, [1.0, 2.0])
            with pytest.raises(MismatchError, match="sources for map"):
                elastic.map(abs, range(2 + elastic.group.rank))

    job.run(work, 2)
