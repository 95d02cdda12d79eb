"""Workers that disagree, and values that cannot be sent. The group outlives both."""

import collections

import jax
import numpy as np
import pytest

from ringfold import MismatchError, Network, Reducer

X = np.ones((3, 4), np.float32)
LARGE = np.ones(2**20, np.float32)
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture(scope="module", params=["auto", "tcp"])
def team(request, lasting_cluster):
    return lasting_cluster.team(3, network=Network(request.param), timeout=600)


def assert_usable(team):
    assert team.run(lambda group: group.all_reduce(1 << group.rank)) == [7] * 3


def summing(x, *arguments, **options):
    return lambda group: group.all_reduce(x, *arguments, **options)


DISAGREEMENTS = {
    "collective": (summing(X), lambda g: g.broadcast(X), "all_reduce(", "broadcast("),
    "barrier": (summing(LARGE), lambda g: g.barrier(), "all_reduce(", "barrier("),
    "sync": (lambda g: g.sync(X), summing(X), "sync(", "all_reduce("),
    "op": (summing(X), summing(X, "max"), "op='sum'", "op='max'"),
    "reducer": (summing(X, Reducer(jax.lax.add)), summing(X, Reducer(jax.lax.mul)), "Red", "Red"),
    "root": (lambda g: g.reduce(X), lambda g: g.reduce(X, root=1), "root=0", "root=1"),
    "two roots": (
        lambda g: g.broadcast(LARGE),
        lambda g: g.broadcast(LARGE, root=g.rank),
        "root=0",
        "root=1",
    ),
    "name": (summing(X, name="loss"), summing(X, name="norm"), "'loss'", "'norm'"),
    "algorithm": (summing(LARGE), summing(LARGE, algorithm="shuffle"), "'auto'", "'shuffle'"),
    "compress": (summing(X), summing(X, compress="int8"), "all_reduce(", "compress='int8'"),
    "shape": (summing(X), summing(X.T), "x = float32[3, 4]", "x = float32[4, 3]"),
    "length": (summing(LARGE), summing(LARGE[:8]), "float32[1048576]", "float32[8]"),
    "dtype": (summing(X), summing(X.view(np.int32)), "float32[3, 4]", "int32[3, 4]"),
    "empty shape": (summing(X[:0]), summing(X[:, :0]), "float32[0, 4]", "float32[3, 0]"),
    "empty dtype": (summing(np.ones(0)), summing(np.ones(0, int)), "float64[0]", "int64[0]"),
    "key": (summing({"a": X}), summing({"b": X}), "x['a']", "x['b']"),
    "container": (summing([X, X]), summing((X, X)), "list(*, *)", "tuple(*, *)"),
    "named tuple": (summing((X, X)), summing(Pair(X, X)), "x[0]", "x.first"),
    "empty tree": (summing({}), summing([]), "dict()", "list()"),
    "leaf count": (summing([X]), summing([X, X]), "the structure", "x[1] = float32[3, 4]"),
    "one leaf in many": (
        summing([X] * 500),
        summing([X] * 400 + [X[0]] + [X] * 99),
        "x[400] = float32[3, 4]",
        "x[400] = float32[4]",
    ),
    "uneven rows": (
        lambda g: g.all_gather(X, concat=True),
        lambda g: g.all_gather(X.T, concat=True),
        "float32[any, 4]",
        "float32[any, 3]",
    ),
}


@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_everyone_hears_who_passed_what_and_the_next_call_works(team, kind):
    usual, odd, *shown = DISAGREEMENTS[kind]
    errors = team.attempt(lambda group: (odd if group.rank == 1 else usual)(group))
    assert [type(error) for error in errors] == [MismatchError] * 3
    assert len({str(error).partition(": ")[2] for error in errors}) == 1
    lines = (line.strip().split(": ", 1) for line in str(errors[0]).splitlines()[1:-1])
    passed = {name: call for names, call in lines for name in names.split(", ")}
    others = {passed["w0"], passed["w2"]} - {"no call yet"}  # The verdict waits for nobody.
    assert shown[1] in passed["w1"] and len(others) == 1 and shown[0] in others.pop()
    assert_usable(team)


def test_only_the_faulty_one_of_queued_calls_raises(team):
    def three_calls(group):
        handles = [group.all_reduce_async(np.ones(n)) for n in (5, 6 + (group.rank == 2), 7)]
        with pytest.raises(MismatchError):
            handles[1].result()
        return handles[0].result().sum(), handles[2].result().sum()

    assert team.run(three_calls) == [(15, 21)] * 3


def test_the_framework_and_the_layout_are_no_disagreement(team):
    def total(group):
        x = [X, jax.numpy.asarray(X), X.astype(">f4", order="F")][group.rank]
        return float(group.all_reduce({"x": x})["x"].sum())

    assert team.run(total) == [36] * 3


def reducing_with(fn, **options):
    return summing({"w": X}, Reducer(fn, **options))


REFUSALS = {
    "string": (summing({"w": X, "note": "text"}), TypeError, "x['note']: a str"),
    "strings": (summing([np.array(["a"])]), TypeError, "x[0]: dtype <U1"),
    "objects": (lambda g: g.all_gather([X, np.array([None])]), TypeError, "x[1]: dtype object"),
    "object": (summing({"model": object()}), TypeError, "x['model']: a object"),
    "dates": (summing(np.zeros(2, "datetime64[s]")), TypeError, "x: dtype datetime64"),
    "masked": (summing(np.ma.ones(2)), TypeError, "x: a masked array"),
    "huge integer": (summing([2**70]), ValueError, "x[0]: the integer does not fit"),
    "no data": (summing(jax.ShapeDtypeStruct((2,), "float32")), TypeError, "x: a ShapeDtype"),
    "mean of integers": (summing({"n": 1, "w": X}, "mean"), TypeError, "x['n']: op='mean'"),
    "op": (summing(X, "total"), ValueError, "op must be one of"),
    "function as op": (summing(X, np.add), TypeError, "op must be a name or"),
    "algorithm": (summing(X, algorithm="tree"), ValueError, "algorithm must be"),
    "compressed integers": (summing([1], compress="int8"), TypeError, "x[0]: compress is for"),
    "root": (lambda g: g.broadcast(X, root=3), ValueError, "root must be a rank from 0 to 2"),
    "negative root": (lambda g: g.gather(X, root=-1), ValueError, "root must be a rank"),
    "fractional root": (lambda g: g.reduce(X, root=0.0), TypeError, "root must be an integer"),
    "rows": (lambda g: g.scatter([X.T]), ValueError, "x[0]: axis 0 has 4 rows"),
    "no axis": (lambda g: g.reduce_scatter({"n": 1}), ValueError, "x['n']: a 0-d value"),
    "sizes": (lambda g: g.all_to_all(X, sizes=[1, 1, 2]), ValueError, "sizes adds up to 4"),
    "colour": (lambda g: g.split("red"), TypeError, "color and key must be"),
    "reducer's shape": (reducing_with(lambda a, b: (a + b).sum()), TypeError, "x['w']: the Red"),
    "reducer's dtype": (reducing_with(lambda a, b: a > b), TypeError, "into bool"),
    "finish's dtype": (reducing_with(jax.lax.add, finish=lambda t, n: n), TypeError, "finish must"),
    "NumPy reducer": (reducing_with(np.add), TypeError, "no elementwise JAX function"),
    "out's shape": (summing(X, out=np.ones(12, np.float32)), ValueError, "out is float32[12]"),
    "out is a list": (summing(X, out=[X.copy()]), ValueError, "same tree structure"),
    "out is no list": (summing([X], out=X.copy()), ValueError, "same tree structure"),
    "out's dtype": (summing([X], out=[np.ones((3, 4))]), TypeError, "out[0] is float64"),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_refusal_comes_at_once_and_takes_its_number(team, kind):
    bad_call, error_type, cause = REFUSALS[kind]
    error = team[1].start(bad_call).outcome()
    assert type(error) is error_type and cause in str(error)
    for mismatch in team[::2].attempt(summing(X)):
        assert isinstance(mismatch, MismatchError) and cause in str(mismatch)
    assert_usable(team)


def test_a_call_that_everyone_is_refused_leaves_no_trace(team):
    assert [type(error) for error in team.attempt(summing("text"))] == [TypeError] * 3
    assert_usable(team)


@pytest.mark.parametrize("lookalike", [1.0, True])
def test_an_earlier_valid_call_does_not_let_a_bad_one_through(team, lookalike):
    team.run(lambda group: group.broadcast(X, root=1))
    errors = team.attempt(lambda group: group.broadcast(X, root=lookalike))
    assert [type(error) for error in errors] == [TypeError] * 3
