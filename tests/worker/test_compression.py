import itertools

import numpy as np
import pytest

from ringfold.fold.table import fold_for
from ringfold.schedules import choice, rewrites
from ringfold.schedules.steps import Layout
from tests.support.internals import bytes_sent

ALGORITHMS = ["ring", "halving_doubling", "shuffle"]
# The most that one coding can cost, as a share of the largest magnitude that it codes.
STEP = {"bf16": 2**-8, "int8": 1 / 252}


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3)


@pytest.fixture(params=STEP)
def compress(request):
    return request.param


def noise(rank, count):
    return np.random.default_rng(rank).standard_normal(count, np.float32)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("count", [1, 257, 300_001])
def test_everyone_gets_the_same_bits_within_the_bound(team, compress, algorithm, count):
    totals = team.run(
        lambda g: g.all_reduce(noise(g.rank, count), compress=compress, algorithm=algorithm)
    )
    inputs = np.array([noise(rank, count) for rank in range(3)], np.float64)
    bound = 3 * STEP[compress] * np.abs(inputs).max(axis=1).sum()
    assert len({total.tobytes() for total in totals}) == 1
    assert np.abs(totals[0] - inputs.sum(axis=0)).max() <= bound


def test_nan_and_infinity_stay_where_they_are(team, compress):
    def poisoned(group):
        x = np.ones(1000, np.float32)
        x[3 * group.rank :][:3] = np.nan, np.inf, -np.inf
        x[9] = np.inf if group.rank else -np.inf
        return group.all_reduce(x, "mean", compress=compress)

    for mean in team.run(poisoned):
        np.testing.assert_allclose(mean, [np.nan, np.inf, -np.inf] * 3 + [np.nan] + [1] * 990, 0.02)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e38])
def test_extreme_magnitudes_stay_finite(team, compress, scale):
    x = np.full(600, scale, np.float32)
    for total in team.run(lambda group: group.all_reduce(x, compress=compress)):
        np.testing.assert_allclose(total, 3 * scale, 0.02)


def test_every_float_keeps_its_dtype(team, compress):
    tree = [np.ones(300, dtype) for dtype in ("float16", "float32", "float64")]
    for total, x in zip(
        team.run(lambda g: g.all_reduce(tree, compress=compress))[0], tree, strict=True
    ):
        assert total.dtype == x.dtype and np.allclose(total, 3, 0.02)


@pytest.mark.parametrize(("compress", "share"), [("bf16", 1 / 2), ("int8", 260 / 1024)])
def test_fewer_bytes_travel(team, compress, share):
    def bytes_of_a_call(group, compress):
        before = bytes_sent(group)
        group.all_reduce(np.ones(2**20, np.float32), compress=compress)
        return bytes_sent(group) - before

    ratio = team.run(bytes_of_a_call, compress)[0] / team.run(bytes_of_a_call, None)[0]
    assert ratio == pytest.approx(share, 0.01)


def test_a_small_leaf_is_not_drowned_by_a_large_neighbour(team):
    tree = [np.full(3, 1e6, np.float32), np.full(500, 1e-3, np.float32), np.float32(5e4)]
    for totals in team.run(lambda group: group.all_reduce(tree, compress="int8")):
        for total, x in zip(totals, tree, strict=True):
            np.testing.assert_allclose(total, 3 * x, 0.02)


@pytest.mark.parametrize("compress", [None, "bf16"])
def test_the_fold_has_a_kernel_for_every_step_of_every_all_reduce(compress):
    fold = fold_for("mean", np.dtype(np.float16), compress)
    algorithms = [*choice.NAMED.values(), *choice.REPLICATED.values()]
    algorithms += [] if compress else choice.REPLICATED
    for algorithm, size in itertools.product(algorithms, range(2, 18)):
        kernels = set()
        for rank in range(size):
            schedule = algorithm(Layout(rank, (tuple(range(size)),)), 1000)
            steps = itertools.chain(*(rewrites.compressed(schedule) if compress else schedule))
            for step in steps:
                sources = tuple(source.form for source in step.sources)
                kernels.add(fold.kernel(sources, step.targets[0].form, step.finishes))
        assert kernels - {None}
