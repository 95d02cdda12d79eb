"""`split`, `send` and `recv`: calls among some of the workers."""

import numpy as np
import pytest

from ringfold import CallTimeoutError, MismatchError, WorkerLostError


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


def test_messages_keep_their_order_within_a_tag_and_tags_do_not_block_each_other(team):
    def sender(group):
        large = group.send_async(np.ones(2**23), 1, tag=1)
        for number in range(5):
            group.send(number, 1, tag=2)
        large.result()

    team[0].start(sender)
    received = team[1].run(
        lambda g: ([g.recv(0, 0, tag=2) for _ in range(5)], g.recv(np.empty(2**23), 0, tag=1).sum())
    )
    assert received == ([0, 1, 2, 3, 4], 2**23) and team[0].result() is None


def test_a_pending_recv_holds_up_no_collective(team):
    def ring(group):
        handle = group.recv_async(0, (group.rank - 1) % 4)
        group.barrier()
        group.send(group.rank, (group.rank + 1) % 4)
        return handle.result()

    assert team.run(ring) == [3, 0, 1, 2]


@pytest.mark.parametrize("count", [3, 2**21])
def test_a_message_of_another_shape_is_refused_and_the_next_arrives(team, count):
    team[2].start(lambda group: (group.send(np.ones(count), 3), group.send(7, 3)))
    error = team[3].start(lambda group: group.recv(np.ones(4), 2)).outcome()
    assert isinstance(error, MismatchError) and f"w2 sent x = float64[{count}]" in str(error)
    assert team[3].run(lambda group: group.recv(0, 2)) == 7
    team[2].result()


def test_a_message_outlives_its_senders_leaving(cluster):
    first, second = cluster.team(2)
    first.run(lambda group: (group.send(5, 1), group.close()))
    assert second.run(lambda group: group.recv(0, 0)) == 5


@pytest.mark.parametrize("linked", [False, True])
def test_a_lost_sender_raises(cluster, linked):
    first, second = pair = cluster.team(2)
    if linked:
        pair.run(lambda group: group.recv(0, 0) if group.rank else group.send(1, 1))
    second.start(lambda group: group.recv(0, 0))
    first.kill()
    error = second.outcome(10)
    assert isinstance(error, WorkerLostError) and "w0" in str(error)


def test_a_message_that_never_comes_times_out(cluster):
    error = cluster.team(2, timeout=3)[1].start(lambda group: group.recv(0, 0)).outcome()
    assert isinstance(error, CallTimeoutError) and "w0" in str(error)
