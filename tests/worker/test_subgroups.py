"""`split`: calls among some of the workers."""

import contextlib
import signal
from unittest import mock

import pytest

from ringfold import AttachError, WorkerLostError
from ringfold.calls.engine import Engine
from ringfold.control import session
from tests.faults.calls import assert_all


@pytest.fixture(scope="module")
def team(lasting_cluster):
    return lasting_cluster.team(4)


def test_split_groups_by_colour_and_ranks_by_key(team):
    def halves(group):
        with group.split(group.rank % 2, key=-group.rank) as half:
            return half.rank, half.members, half.all_reduce(1 << group.rank), group.all_reduce(1)

    evens, odds = ("w2", "w0"), ("w3", "w1")
    expected = [(1, evens, 5, 4), (1, odds, 10, 4), (0, evens, 5, 4), (0, odds, 10, 4)]
    assert team.run(halves) == expected


def test_a_subgroup_splits_again_and_may_leave_workers_out(team):
    def nested(group):
        if three := group.split(0 if group.rank else None):
            return three.split(three.rank // 2).all_gather(group.rank).tolist()
        return None

    assert team.run(nested) == [None, [1, 2], [1, 2], [3]]


def test_a_split_that_fails_on_one_worker_fails_on_all_and_the_next_works(team):
    def split_twice(group):
        refusal = contextlib.nullcontext()
        if group.rank == 3:
            refusal = mock.patch.object(session, "channel_to", side_effect=OSError("no channel"))
        with refusal, pytest.raises(AttachError, match="no channel"):
            group.split(group.rank % 2 or None)
        return group.split(group.rank % 2).size

    assert team.run(split_twice) == [2] * 4


@pytest.mark.parametrize("min_workers", [None, 1])
@pytest.mark.parametrize("step", ["__init__", "await_enrolment", "await_start"])
def test_a_kill_inside_split_has_one_outcome(cluster, step, min_workers):
    def split(group):
        if group.rank == 3:
            setattr(Engine, step, lambda *_: signal.raise_signal(signal.SIGKILL))
        half = group.split(group.rank % 2)
        return half.barrier() or half.members

    found = cluster.team(4, min_workers=min_workers).start(split)[:3].outcomes()
    if min_workers:
        assert found == [("w0", "w2"), ("w1",), ("w0", "w2")]
    else:
        assert_all(found, WorkerLostError, "split", "w3 died")
