"""`split`: calls among some of the workers."""

import pytest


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
