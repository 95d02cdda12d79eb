"""Layouts, sizes and numbers that have hurt the users of other libraries."""

import hashlib

import jax
import ml_dtypes
import numpy as np
import pytest

from ringfold import Network, Rings
from tests.support.internals import native_queue
from tests.support.values import FLOATS, SMALL_FLOATS, dtype_named

ALGORITHMS = ["auto", "ring", "halving_doubling", "shuffle"]


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(3)


def grid(rank):
    return np.arange(12.0).reshape(3, 4) * (rank + 1)


OUTS = {
    "plain": lambda x: np.zeros((3, 4)),
    "fortran": lambda x: np.zeros((3, 4), order="F"),
    "strided": lambda x: np.zeros((3, 8))[:, ::2],
    "swapped": lambda x: np.zeros((3, 4), ">f8"),
    "the input": lambda x: x,
    "the input reversed": lambda x: x[::-1],
}


@pytest.mark.parametrize("kind", OUTS)
def test_out_is_written_through(team, kind):
    def reduce_into(group):
        x = grid(group.rank)
        out = OUTS[kind](x)
        assert group.all_reduce(x, out=out) is out
        return out

    for out in team.run(reduce_into):
        np.testing.assert_array_equal(out, grid(5))


def test_out_may_swap_the_leaves_of_its_input(team):
    def swap(group):
        a, b = np.full(100_000, 1.0), np.full(100_000, 2.0)
        group.all_reduce([a, b], out=[b, a])
        return set(a), set(b)

    assert team.run(swap) == [({6}, {3})] * 3


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (lambda: np.broadcast_to(0.0, (3, 4)), "read-only"),
        (lambda: np.lib.stride_tricks.as_strided(np.zeros(4), (3, 4), (0, 8)), "overlap"),
        (lambda: jax.numpy.zeros((3, 4)), "cannot be written"),
    ],
)
def test_an_out_that_cannot_hold_the_result_is_refused(team, out, cause):
    for error in team.attempt(lambda group: group.all_reduce(grid(0), out=out())):
        assert isinstance(error, TypeError | ValueError) and cause in str(error)


def test_numbers_keep_their_type(team):
    x = {"int": 2**60, "float": 0.5, "complex": 1j, "scalar": np.float16(1), "0-d": np.ones(())}
    for total in team.run(lambda group: group.all_reduce(x)):
        assert total == {key: 3 * value for key, value in x.items()}
        assert {k: type(v) for k, v in total.items()} == {k: type(v) for k, v in x.items()}


def test_64_bits_survive_without_jaxs_x64(team):
    x = np.array([2**62 // 3 + 1]), np.array([1 + 2.0**-50])
    for integers, floats in team.run(lambda group: group.all_reduce(x)):
        assert (integers[0], floats[0]) == (3 * x[0][0], 3 * x[1][0])


def test_only_a_shape_is_needed_where_no_data_is_read(team):
    def receive(group):
        like = grid(0) if group.rank == 0 else jax.ShapeDtypeStruct((3, 4), np.float64)
        return group.broadcast(like).tolist(), group.scatter(like).tolist()

    assert team.run(receive) == [(grid(0).tolist(), row) for row in grid(0).tolist()]


def test_thousands_of_leaves_are_one_call(team):
    def reduce_tree(group):
        tree = [np.full(i % 7, i, (np.float32, np.int16)[i % 2]) for i in range(3000)]
        before = native_queue(group).entered
        total = group.all_reduce(tree)
        is_right = all(np.array_equal(a, 3 * b) for a, b in zip(total, tree, strict=True))
        return is_right, native_queue(group).entered - before

    assert team.run(reduce_tree) == [(True, 1)] * 3


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
def test_nan_propagates_from_any_rank(team, op):
    def poisoned(group):
        x = np.where(np.arange(4) == group.rank, np.nan, 1)
        tree = [x.astype(dtype_named(name)) for name in FLOATS]
        totals = (t for a in ALGORITHMS for t in group.all_reduce(tree, op, algorithm=a))
        return {tuple(np.isnan(total.astype(float))) for total in totals}

    assert team.run(poisoned) == [{(True, True, True, False)}] * 3


@pytest.mark.parametrize("name", SMALL_FLOATS)
def test_small_floats_neither_overflow_nor_stall(team, name):
    dtype = dtype_named(name)
    limits = ml_dtypes.finfo(dtype)
    largest = min(float(limits.max), 2.0**100)
    step = 2.0 ** (limits.nmant + 1)  # Adding 1 to it rounds back down.

    def reduce_everywhere(group):
        found = set()
        for algorithm in ALGORITHMS:
            terms = np.roll([step, 1, 1], group.rank).repeat(20_000).astype(dtype)
            found |= set(group.all_reduce(terms, algorithm=algorithm).astype(float))
            found |= {float(group.all_reduce(dtype.type(largest), "mean", algorithm=algorithm))}
        return found

    assert team.run(reduce_everywhere) == [{step + 2, largest}] * 3


def noise(rank, count=70_001):
    return np.random.default_rng(rank).standard_normal(count, np.float32) * 10.0**rank


def test_shuffles_bits_depend_on_no_placement_subchunks_or_fusion(cluster):
    def shuffled(group):
        x = noise(group.rank)
        whole = group.all_reduce(x, algorithm="shuffle")
        parts = group.all_reduce([np.ones(5, np.float32), *np.split(x, [9])], algorithm="shuffle")
        return whole.tobytes(), np.concatenate(parts[1:]).tobytes()

    left_to_right = (((noise(0) + noise(1)) + noise(2)) + noise(3)).tobytes()
    for team in (
        cluster.team(4),
        cluster.team(4, lambda rank: {"devices": [[2, 0, 3, 1][rank]]}, rings=Rings(subchunks=4)),
        cluster.team(4, lambda rank: {"task": 3 - rank}, network=Network("tcp")),
    ):
        assert team.run(shuffled) == [(left_to_right, left_to_right)] * 4


@pytest.mark.parametrize("size", [2, 3])
def test_no_result_depends_on_the_transport(cluster, size):
    def digests(group):
        options = [{"algorithm": a} for a in ALGORITHMS] + [{"compress": "int8"}]
        counts = (9, 5000, 30_000, 300_001)  # Each has its own schedules under "auto".
        totals = (group.all_reduce(noise(group.rank, n), **o) for o in options for n in counts)
        return [hashlib.sha256(total).hexdigest() for total in totals]

    teams = (cluster.team(size, network=Network(transport)) for transport in ("auto", "tcp"))
    found = [each for team in teams for each in team.run(digests)]
    assert found == [found[0]] * 2 * size


def test_torch_tensors_come_back_as_they_went(cluster):
    pytest.importorskip("torch")

    def reduce_tensors(group):
        import torch

        base = torch.arange(6.0).reshape(2, 3)
        tree = [base.T, base.bfloat16(), base.long(), (base * 1j).conj(), base.requires_grad_()]
        out = torch.zeros(3, 2).T
        group.all_reduce(base, out=out)
        totals = zip([*group.all_reduce(tree), out], [*tree, base], strict=True)
        return all(a.dtype == b.dtype and torch.equal(a, 2 * b) for a, b in totals)

    assert cluster.team(2).run(reduce_tensors) == [True, True]


@pytest.mark.slow
def test_more_than_two_to_the_32_elements(cluster):
    def reduce_huge(group):
        x = np.tile(np.arange(251, dtype=np.uint8), 2**32 // 251 + 4096)
        x += group.rank
        rows = group.all_reduce(x).reshape(-1, 251)
        expected = np.arange(251, dtype=np.uint8) * 2 + 1
        return x.size > 2**32 and all((part == expected).all() for part in np.array_split(rows, 64))

    assert cluster.team(2).start(reduce_huge).results(170) == [True, True]
