"""Local steps that a `map` interrupts, and so merges."""

import functools

import numpy as np
import pytest

import ringfold
from ringfold import Indices, Local, MismatchError
from tests.support.jobs import assert_failed, the_same

PLAIN = Local(lr=1, momentum=0)


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3, min_workers=1)


def run(group, body, local=PLAIN, steps=6):
    with ringfold.Elastic(np.zeros(1), group=group, local=local) as elastic:
        for step in elastic.steps(Indices(3 * steps, 3)):
            body(elastic, step)
    return elastic.state.item()


def update(elastic, step, state=None):
    state = elastic.state if state is None else state
    list(step)
    elastic.state = state + elastic.group.rank
    return elastic.state


def evaluate(elastic):
    """There are fewer batches than workers."""
    return elastic.map(lambda _: elastic.state.item(), range(2))


def test_a_map_after_the_update_sees_the_merged_model(team):
    def body(elastic, step):
        update(elastic, step)
        assert evaluate(elastic) == [elastic.step + 1] * 2

    assert team.run(run, body) == [6] * 3


def test_momentum_decays_by_steps_when_a_merge_comes_early(team):
    def body(elastic, step):
        update(elastic, step)
        evaluate(elastic)

    # Each merge comes after half of `steps`, so half of the momentum is left.
    fresh, carried = 1 + 0.25, 0.25**2 * (1 - 0.5) / (1 - 0.25)
    found = team.run(run, body, Local(2, lr=1, momentum=0.25, fragments=1), 3)
    assert found == [pytest.approx(3 * fresh + carried * (1 + 1.5))] * 3


@pytest.mark.parametrize("is_before_update", [False, True])
def test_weights_that_are_put_back_after_a_map_pass_by_the_outer_update(team, is_before_update):
    def body(elastic, step):
        if not is_before_update:
            update(elastic, step)
        if elastic.step == 5:
            evaluate(elastic)
            elastic.state = 0 * elastic.state + 7
            assert evaluate(elastic) == [7, 7]
        if is_before_update:
            update(elastic, step, elastic.state - elastic.group.rank * (elastic.step == 5))

    assert team.run(run, body, Local()) == [7] * 3


def test_a_function_may_read_the_state_for_its_first_batch_alone(team):
    def body(elastic, step):
        held, cached = update(elastic, step), functools.cache(lambda: elastic.state.item())
        assert elastic.map(lambda _: cached(), range(9)) == [elastic.step + 1] * 9
        return held

    assert team.run(run, body) == [6] * 3


def test_weights_of_a_sites_own_are_not_evaluated_after_the_loop(job):
    def work():
        with ringfold.Elastic(np.zeros(1), local=PLAIN) as elastic:
            for step in elastic.steps(Indices(6, 2)):
                update(elastic, step)
            elastic.state = elastic.state + elastic.group.rank
            evaluate(elastic)

    assert_failed(job.start(work, 2).outcomes(), MismatchError, "states differ")


def goes_on_with_earlier_arrays(elastic, step):
    state = elastic.state
    if elastic.step == 2:
        elastic.map(lambda _: elastic.state, range(3))
    update(elastic, step, state)


def evaluates_earlier_arrays(elastic, step):
    elastic.map(functools.partial(np.add, update(elastic, step)), range(3))


def updates_after_the_map(elastic, step):
    list(step)
    evaluate(elastic)
    elastic.state = elastic.state + elastic.group.rank


def passes_again_after_the_map(elastic, step):
    update(elastic, step)
    evaluate(elastic)
    list(step)


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (goes_on_with_earlier_arrays, RuntimeError, r"never merged.*after map\(\)"),
        (evaluates_earlier_arrays, RuntimeError, r"Read elastic.state inside the function"),
        (updates_after_the_map, MismatchError, "before a step's micro-batches or after its update"),
        (passes_again_after_the_map, RuntimeError, "cannot be iterated over again"),
    ],
)
def test_a_script_whose_map_would_spoil_a_merge_is_refused(job, body, kind, message):
    outcomes = job.start(lambda: run(None, body), 2).outcomes()
    assert_failed(outcomes, kind, message)


def test_a_break_after_a_map_keeps_its_model(team):
    def work(group):
        with ringfold.Elastic(np.zeros(1), group=group, local=Local()) as elastic:
            for step in elastic.steps(Indices(30, 3)):
                update(elastic, step)
                if elastic.step == 3:
                    seen, _ = evaluate(elastic)
                    break
        return seen, elastic.state.item()

    seen, last = the_same(team.run(work))
    assert seen == last > 4
