"""Every collective against NumPy, over dtypes, shapes, layouts and trees, on real processes."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfold import MismatchError, Network, Rings, _native
from ringfold.lowering import tuning
from ringfold.schedules.choice import Costs
from tests.support.cluster import Team
from tests.support.values import DTYPES, OPS, Leaf, assert_same, reduction, trees

TEAMS = {
    "alone": (1, {}),
    "three in shared memory": (3, {}),
    "four on two TCP rings": (4, {"rings": Rings(subchunks=2), "network": Network("tcp")}),
}

few = settings(max_examples=20)
ranks = st.integers(0, 11)
row_counts = st.lists(st.integers(0, 3), min_size=4, max_size=4)
reducibles = st.sampled_from(list(OPS)).flatmap(
    lambda op: st.tuples(st.just(op), trees(OPS[op][1]))
)


@pytest.fixture(scope="module", params=TEAMS)
def team(request, lasting_cluster):
    size, options = TEAMS[request.param]
    return lasting_cluster.team(size, **options)


def call(group, collective, tree_of, options_of):
    """Checks what only the worker can see: the result's kind, and that the input is intact."""
    tree = tree_of(group.rank)
    x = jax.tree.map(lambda leaf: leaf.value(group.rank), tree)
    result = getattr(group, collective)(x, **options_of(group.rank))
    assert_same(x, jax.tree.map(lambda leaf: leaf.numbers(group.rank), tree))
    for given_, found in zip(jax.tree.leaves(x), jax.tree.leaves(result), strict=False):
        assert (type(found), found.dtype) == (type(given_), given_.dtype)
    return jax.tree.map(np.asarray, result)


def check(team, collective, tree_of, definition, options_of=lambda rank: {}):
    """`definition(inputs, rank)` gives one leaf of a rank's result."""
    everyones = [tree_of(rank) for rank in range(len(team))]
    inputs = [jax.tree.map(lambda x, r=r: x.numbers(r), tree) for r, tree in enumerate(everyones)]
    for rank, found in enumerate(team.run(call, collective, tree_of, options_of)):
        if collective in ("reduce", "gather") and rank != options_of(rank)["root"]:
            assert found is None
        else:
            assert_same(found, jax.tree.map(lambda *xs, r=rank: definition(xs, r), *inputs))


def with_rows(tree, rows):
    return jax.tree.map(lambda leaf: leaf.with_rows(rows), tree)


@few
@given(reducibles, st.sampled_from(["auto", "ring", "halving_doubling", "shuffle"]))
def test_all_reduce(team, reducible, algorithm):
    op, tree = reducible
    options = {"op": op, "algorithm": algorithm}
    check(team, "all_reduce", lambda _: tree, lambda xs, _: reduction(op, xs), lambda _: options)


@few
@given(reducibles, ranks)
def test_reduce(team, reducible, root):
    op, tree = reducible
    options = {"op": op, "root": root % len(team)}
    check(team, "reduce", lambda _: tree, lambda xs, _: reduction(op, xs), lambda _: options)


@few
@given(reducibles, st.integers(0, 6))
def test_reduce_scatter(team, reducible, rows):
    op, tree = reducible

    def piece(inputs, rank):
        return np.array_split(reduction(op, inputs), len(inputs))[rank]

    check(team, "reduce_scatter", lambda _: with_rows(tree, rows), piece, lambda _: {"op": op})


@few
@given(trees(), st.none() | ranks)
def test_gathers_stack(team, tree, root):
    options = {} if root is None else {"root": root % len(team)}
    collective = "gather" if options else "all_gather"
    check(team, collective, lambda _: tree, lambda xs, _: np.stack(xs), lambda _: options)


@few
@given(trees(), st.none() | ranks, row_counts)
def test_gathers_join_uneven_parts(team, tree, root, rows):
    options = {"concat": True} | ({} if root is None else {"root": root % len(team)})
    check(
        team,
        "all_gather" if root is None else "gather",
        lambda rank: with_rows(tree, rows[rank]),
        lambda inputs, _: np.concatenate(inputs),
        lambda _: options,
    )


@few
@given(trees(), ranks)
def test_broadcast(team, tree, root):
    root %= len(team)
    check(team, "broadcast", lambda _: tree, lambda xs, _: xs[root], lambda _: {"root": root})


@few
@given(trees(), ranks)
def test_scatter(team, tree, root):
    root, tree = root % len(team), with_rows(tree, len(team))
    check(team, "scatter", lambda _: tree, lambda xs, r: xs[root][r], lambda _: {"root": root})


@few
@given(trees())
def test_all_to_all(team, tree):
    tree = with_rows(tree, len(team))
    check(team, "all_to_all", lambda _: tree, lambda xs, rank: np.stack([x[rank] for x in xs]))


@few
@given(trees(), st.lists(row_counts, min_size=4, max_size=4))
def test_uneven_all_to_all(team, tree, sizes):
    sizes = [row[: len(team)] for row in sizes]

    def pieces(inputs, rank):
        cuts = (np.cumsum(row) for row in sizes)
        return np.concatenate([np.split(x, at)[rank] for x, at in zip(inputs, cuts, strict=False)])

    check(
        team,
        "all_to_all",
        lambda rank: with_rows(tree, sum(sizes[rank])),
        pieces,
        lambda rank: {"sizes": sizes[rank]},
    )


@pytest.fixture(scope="module")
def pair(lasting_cluster):
    return lasting_cluster.team(2)


@few
@given(trees(), st.integers(0, 3))
def test_send_and_recv(pair, tree, tag):
    def swap(group):
        x, peer = jax.tree.map(lambda leaf: leaf.value(group.rank), tree), 1 - group.rank
        sending = group.send_async(x, peer, tag=tag)
        received = group.recv(x, peer, tag=tag)
        sending.result()
        return jax.tree.map(np.asarray, received)

    for rank, found in enumerate(pair.run(swap)):
        assert_same(found, jax.tree.map(lambda leaf, rank=rank: leaf.numbers(1 - rank), tree))


@pytest.mark.parametrize("op", OPS)
def test_each_op_takes_every_dtype_that_it_can_and_refuses_the_rest(pair, op):
    tree = [Leaf(dtype, (300,)) for dtype in OPS[op][1]]
    check(pair, "all_reduce", lambda _: tree, lambda xs, _: reduction(op, xs), lambda _: {"op": op})
    for dtype in set(DTYPES) - set(OPS[op][1]):
        for error in pair.attempt(
            call, "all_reduce", lambda _, d=dtype: Leaf(d, ()), lambda _: {"op": op}
        ):
            assert isinstance(error, TypeError) and f"no sense for {dtype}" in str(error)


@few
@given(trees(DTYPES), st.permutations(range(4)), st.sets(st.integers(0, 3)))
def test_permute(team, tree, targets, senders):
    pairs = [(s, t) for s, t in enumerate(targets) if s in senders and max(s, t) < len(team)]
    sources = {target: source for source, target in pairs}

    def definition(inputs, rank):
        return inputs[sources[rank]] if rank in sources else np.zeros_like(inputs[rank])

    check(team, "permute", lambda _: tree, definition, lambda _: {"pairs": pairs})


def test_permute_refuses_what_is_no_permutation(team):
    def refusals(group):
        for pairs in ([(0, 0), (0, 0)], [(0, 9)], [(0.0, 0)], [0], 3):
            with pytest.raises((TypeError, ValueError), match=r"pairs|rank|source"):
                group.permute(1, pairs)
        return group.permute_async(np.ones(10**6), zip([0], [0], strict=True)).result().sum()

    assert team.run(refusals) == [10**6] + [0] * (len(team) - 1)


plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.complex_numbers() | st.floats()
    | st.text(st.characters()) | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers() | st.binary(), inner),
    max_leaves=9,
)  # fmt: skip


@few
@given(st.lists(plain_values, min_size=4, max_size=4), ranks)
def test_objects(team, values, root):
    def calls(group):
        mine = values[group.rank]
        copy = group.broadcast_object(mine if group.rank == root else object(), root=root)
        return [copy, *group.all_gather_object(mine)]

    root %= len(team)
    for found in team.run(calls):
        assert list(map(exactly, found)) == list(map(exactly, [values[root], *values[: len(team)]]))


def test_an_integer_of_any_length(team):
    assert all(team.run(lambda group: group.broadcast_object(-(7**9000)) == -(7**9000)))


def exactly(value):
    """Tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to itself."""
    if isinstance(value, list | dict):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return type(value), [(exactly(key), exactly(item)) for key, item in items]
    return value if type(value) is int else (type(value), repr(value))


def test_an_object_that_would_need_pickle_is_refused_and_the_others_hear_of_it(team):
    def gather(group):
        return group.all_gather_object({"seen": [{1} if group.rank == 0 else None]})

    first, *others = team.attempt(gather)
    assert isinstance(first, TypeError) and "value['seen'][0]: a set cannot be sent" in str(first)
    assert all(isinstance(error, MismatchError) for error in others)


@pytest.mark.parametrize("subchunks", [1, 2])
def test_no_schedule_of_the_rings_order_changes_a_bit(cluster, subchunks):
    """Small calls, direct ones and the ring take turns at sizes that the links set."""

    def digests(group):
        random, found = np.random.default_rng(group.rank), []
        for count in (7, 900, 2500, 9000, 40_000, 90_001):
            x = random.standard_normal(count, np.float32) * 10.0 ** random.integers(
                -3, 4, count, np.int8
            ).astype(np.float32)
            ring, own = group.all_reduce(x, algorithm="ring"), group.reduce_scatter(x, "mean")
            assert x.nbytes <= 2**17 or (group.all_reduce(x) == ring).all()
            found.append((own.tobytes(), np.asarray(group.reduce(x, root=1), np.float32).tobytes()))
        return found

    def without_shortcuts(_):
        for name in ("SHARED_MEMORY", "LOOPBACK"):
            setattr(tuning, name, replace(getattr(tuning, name), kept_bytes=0, costs=Costs()))

    options = {"rings": Rings(subchunks=subchunks), "workers": 4, "job": cluster.new_job()}
    plain = Team(cluster.worker() for _ in range(4))
    plain.run(without_shortcuts)
    for rank, worker in enumerate(plain):
        worker.start_attach(cluster.coordinator.address, rank=rank, **options)
    plain.results()
    transport = "auto" if subchunks == 1 else "tcp"
    usual = cluster.team(4, rings=options["rings"], network=Network(transport))
    assert usual.run(digests) == plain.run(digests)


def test_the_root_of_a_broadcast_into_its_input_needs_no_other_memory(cluster):
    def peak_of_the_pool(group):
        x, peaks = np.full(2**20, group.rank + 1.0), []
        for value in (x, x, [x]):
            assert group.broadcast(value, out=value) is value and (x == 1).all()
            peaks.append(_native.result_pool.live_bytes + _native.result_pool.idle_bytes)
        return max(peaks)

    assert cluster.team(2).run(peak_of_the_pool) == [0, 0]
