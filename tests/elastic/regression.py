"""A NumPy job whose state records which samples each step used."""

import numpy as np

import ringfold
from tests.support.jobs import assert_all_used, samples_in

SAMPLES, BATCH, EPOCHS = 43, 10, 4
STEPS = EPOCHS * 5
X = np.random.RandomState(0).randn(SAMPLES, 3)
Y = X @ [1, -2, 3]


def initial_state():
    return {"weights": np.zeros(3), "count": 0, "used": np.zeros((STEPS, SAMPLES))}


def gradient(weights, rows):
    return (X[rows] @ weights - Y[rows]) @ X[rows] / len(rows)


def train(before=lambda elastic: None, after=lambda elastic: None, seed=0, **options):
    with ringfold.Elastic(initial_state(), **options) as elastic:
        steps = []
        for rows in elastic.shares(SAMPLES, BATCH, epochs=EPOCHS, seed=seed):
            steps.append(elastic.step)
            before(elastic)
            state = elastic.state
            one_hot = np.bincount(rows, minlength=SAMPLES) / len(rows)
            mean, one_hot = elastic.mean((gradient(state["weights"], rows), one_hot))
            used = state["used"]
            # Samples that are still owed at the end come as further batches of the last step.
            used = np.pad(used, [(0, max(state["count"] + 1 - len(used), 0)), (0, 0)])
            used[state["count"]] = one_hot
            weights = state["weights"] - 0.1 * mean
            elastic.state = {"weights": weights, "count": state["count"] + 1, "used": used}
            after(elastic)
        assert sorted(set(steps)) == list(range(STEPS - len(set(steps)), STEPS))
        assert (elastic.step, elastic.epoch) == (STEPS, EPOCHS)
        return elastic.state


def check(state):
    """Returns each step's samples, having checked that one process learns the same from them."""
    batches, weights = list(map(samples_in, state["used"])), np.zeros(3)
    for rows in batches:
        weights -= 0.1 * gradient(weights, rows)
    np.testing.assert_allclose(state["weights"], weights, rtol=1e-10)
    assert state["count"] == len(batches)
    assert_all_used(batches, SAMPLES, EPOCHS, BATCH)
    return batches
