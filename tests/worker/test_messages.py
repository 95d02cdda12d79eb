"""`send` and `recv`, through shared memory and over TCP."""

import contextlib
import itertools
import os
import random
import signal
import socket
import threading
import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ringfold import (
    CallTimeoutError,
    MembershipChangedError,
    MismatchError,
    Network,
    RingfoldError,
    WorkerLostError,
)
from ringfold.messages.watch import Evidence, Finding, MessageWatch
from tests.support.cluster import wait_until
from tests.support.internals import message_sockets_of

MIB = 2**20


@pytest.fixture(scope="module", params=["auto", "tcp"])
def network(request):
    return Network(request.param)


@pytest.fixture(scope="module")
def team(network, lasting_cluster):
    return lasting_cluster.team(4, network=network)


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


@pytest.mark.parametrize("count", [1, 2**20])
def test_a_recv_from_any_source_takes_each_senders_messages_in_order(team, count):
    def gather(group):
        if group.rank:
            return [group.send(np.full(count, 10.0 * group.rank + n), 0, tag=9) for n in range(3)]
        early = [group.recv_async(np.empty(count), None, tag=9) for _ in range(4)]
        found = [handle.result() for handle in early]
        found += [group.recv(np.empty(count), None, tag=9) for _ in range(5)]
        return {rank: [x[-1] for x, source in found if source == rank] for rank in (1, 2, 3)}

    assert team.run(gather)[0] == {1: [10, 11, 12], 2: [20, 21, 22], 3: [30, 31, 32]}


def test_the_earliest_recv_that_fits_gets_a_message(team):
    def post(group):
        if group.rank == 0:
            handles = [group.recv_async(0, source, tag=8) for source in (2, None, 1, None)]
        group.barrier()
        for number in range(3 * (group.rank == 1)):
            group.send(number, 0, tag=8)
        found = [handle.result() for handle in handles[1:]] if group.rank == 0 else None
        group.barrier()
        if group.rank == 2:
            group.send(7, 0, tag=8)
        return found and [handles[0].result(), *found]

    assert team.run(post)[0] == [7, (0, 1), 1, (2, 1)]


def test_a_recv_from_any_source_reports_each_loss_once_and_outlives_a_leaver(cluster):
    def listen(group):
        return group.recv(0, None)

    server, leaver, victim, last = cluster.team(4, min_workers=1)
    leaver.run(lambda group: (group.send(1, 0), group.close()))
    assert server.run(listen) == (1, 1)
    server.start(listen)
    victim.kill()
    error = server.outcome()
    assert isinstance(error, WorkerLostError) and "w2" in str(error)
    last.run(lambda group: (group.send(3, 0), group.close()))
    assert server.run(listen) == (3, 3)
    assert "every other worker" in str(server.start(listen).outcome())


def test_a_recv_from_any_source_can_time_out_and_be_tried_again(cluster):
    receiver, sender = cluster.team(2, timeout=2)
    assert isinstance(receiver.start(lambda group: group.recv(0, None)).outcome(), CallTimeoutError)
    sender.run(lambda group: group.send(5, 0))
    assert receiver.run(lambda group: group.recv(0, None)) == (5, 1)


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


def test_a_message_outlives_its_senders_leaving(cluster, network):
    first, second = cluster.team(2, network=network)
    first.run(lambda group: (group.send(5, 1), group.close()))
    assert second.run(lambda group: group.recv(0, 0)) == 5


@pytest.mark.parametrize("linked", [False, True])
def test_a_lost_sender_raises(cluster, network, linked):
    first, second = pair = cluster.team(2, network=network)
    if linked:
        pair.run(lambda group: group.recv(0, 0) if group.rank else group.send(1, 1))
    second.start(lambda group: group.recv(0, 0))
    first.kill()
    error = second.outcome(10)
    assert isinstance(error, WorkerLostError) and "w0" in str(error)


def test_a_message_that_never_comes_closes_only_its_tag(cluster):
    def wait_in_vain(group):
        first, second = group.recv_async(0, 0, tag=1), group.recv_async(0, 0, tag=1)
        large = group.send_async(np.ones(MIB), 0, tag=3)
        for wait in (lambda: group.recv(0, 0), first.result, second.result, large.result):
            with pytest.raises(CallTimeoutError, match="w0"):
                wait()

    sender, receiver = cluster.team(2, timeout=3)
    receiver.run(wait_in_vain)
    sender.run(lambda group: [group.send(5 + tag, 1, tag=tag) for tag in range(3)])
    assert isinstance(receiver.start(lambda g: g.recv(0, 0)).outcome(), CallTimeoutError)
    assert receiver.run(lambda group: group.recv(0, 0, tag=2)) == 7
    withdrawn = sender.start(lambda group: group.recv(np.ones(MIB), 1, tag=3)).outcome()
    assert isinstance(withdrawn, WorkerLostError)


def test_any_number_of_tags_share_one_link_of_the_transport_that_collectives_use(cluster, network):
    def resources_after(group, tags):
        for tag in tags:
            group.recv(0, 0, tag=tag) if group.rank else group.send(tag, 1, tag=tag)
        wait_until(lambda: all(each.name != "ringfold-dial" for each in threading.enumerate()))
        message_sockets_of(group)  # By then the accepting thread has closed the segment's file.
        segments = Path("/proc/self/maps").read_text().count("ringfold-link")
        return len(os.listdir("/proc/self/fd")), threading.active_count(), segments

    pair = cluster.team(2, network=network)
    at_first = pair.run(resources_after, [0])
    assert pair.run(resources_after, [*range(1000), 2**63 - 1]) == at_first
    assert {segments for *_, segments in at_first} == {2 if network.transport == "auto" else 0}


def test_a_message_that_a_blocking_recv_reads_along_with_its_own_reaches_its_handle(team):
    def receive(group):
        for _ in range(300):
            handle = group.recv_async(0, 0, tag=21)
            time.sleep(0.003)  # The progress thread goes to sleep on the link.
            group.send(0, 0, tag=20)
            assert (group.recv(0, 0, tag=22), handle.result(10)) == (2, 1)

    def send(group):
        for _ in range(300):
            group.recv(0, 1, tag=20), group.send(2, 1, tag=22), group.send(1, 1, tag=21)

    team[0].start(send)
    team[1].run(receive)
    team[0].result()


def test_short_messages_need_no_recv_yet(team):
    def send_all_then_receive(group):
        peer, block = group.rank ^ 1, np.full(MIB, group.rank, np.uint8)
        for number in range(3000):
            group.send(number, peer, tag=5)
        group.send(block, peer, tag=6)
        group.barrier()
        in_order = [group.recv(0, peer, tag=5) for _ in range(3000)] == list(range(3000))
        return in_order, set(group.recv(block, peer, tag=6).tolist())

    assert team.run(send_all_then_receive) == [(True, {rank ^ 1}) for rank in range(4)]


def test_a_receiver_keeps_only_so_much_and_a_later_tag_still_gets_through(team):
    def flood(group):
        handles = [group.send_async(np.full(MIB, i, np.uint8), 1, tag=7) for i in range(40)]
        group.send(0, 1, tag=8)
        finished = sum(handle.done() for handle in handles)
        group.send(finished, 1, tag=8)
        return [handle.result() for handle in handles]

    def drain(group):
        finished = [group.recv(0, 0, tag=8) for _ in range(2)][1]
        return finished, [group.recv(np.empty(MIB, np.uint8), 0, tag=7).max() for _ in range(40)]

    team[0].start(flood)
    finished, received = team[1].run(drain)
    assert finished < 16 and received == list(range(40)) and team[0].result()


def test_messages_of_any_size_arrive_whatever_the_order_of_the_recvs(team):
    def message(sender, tag, index):
        dice = random.Random(f"{sender} {tag} {index}")
        count = dice.choice([0, 1, 1023, 1024, 1025, 32_768, 32_769, 600_000])
        return [np.arange(count) + dice.randrange(1000), np.int8(index)]

    def shuffle_and_swap(group):
        dice, peers = random.Random(group.rank), {*range(4)} - {group.rank}
        streams = [(sends, peer, tag) for sends in (0, 1) for peer in peers for tag in (10, 11)]
        counts, handles = dict.fromkeys(streams, 0), []
        for stream in dice.sample(streams * 8, 8 * len(streams)):
            sends, peer, tag = stream
            x = message(group.rank if sends else peer, tag, counts[stream])
            counts[stream] += 1
            start = group.send_async if sends else group.recv_async
            handles.append((start(x, peer, tag=tag), None if sends else x))
        for handle, expected in handles:
            np.testing.assert_equal(handle.result(), expected)

    team.run(shuffle_and_swap)


def test_messages_outlive_a_change_of_epoch(cluster, network):
    def disagree_in_between(group):
        start = group.recv_async if group.rank else group.send_async
        handle = start(np.ones(4 * MIB), 1 - group.rank)
        with pytest.raises(MismatchError):
            group.barrier(name=str(group.rank))
        return handle.result() is None or handle.result().sum()

    assert cluster.team(2, network=network).run(disagree_in_between) == [True, 4 * MIB]


@pytest.mark.parametrize("suffix", ["", "_async"])
def test_once_the_ranks_have_closed_up_a_message_to_one_fails_as_a_broadcast_does(cluster, suffix):
    def pass_on(group, names):
        def make(rank):
            made = getattr(group, word + suffix)(7 if word == "send" else 0, rank)
            return made.result() if suffix else made

        word, peer = ("send", 2) if group.rank == 0 else ("recv", 0)
        is_involved = group.rank in (0, 2)
        assert group.all_reduce(1) == 3
        if not is_involved:
            return None
        with pytest.raises(MembershipChangedError, match="the members are now"):
            make(peer)
        return make(group.members.index(names[peer]))

    team = cluster.team(4, min_workers=1)
    names = team[0].run(lambda group: group.members)
    team.pop(1).kill()
    assert team.run(pass_on, names) == [None, 7, None]


def test_all_that_was_sent_outlives_the_sender(cluster, network):
    sender, receiver = cluster.team(2, network=network)
    receiver.start(lambda g: [g.recv(np.empty(3 * MIB, np.int8), 0).min() for _ in range(8)])
    sender.run(lambda g: ([g.send(np.full(3 * MIB, i, np.int8), 1) for i in range(8)], g.close()))
    assert receiver.result() == list(range(8))


def interrupt_soon():
    threading.Timer(0.15, os.kill, [os.getpid(), signal.SIGINT]).start()


def test_ctrl_c_in_a_recv_closes_only_its_tag(cluster):
    def interrupted(group):
        interrupt_soon()
        with pytest.raises(KeyboardInterrupt):
            group.recv(0, 0)
        with pytest.raises(RingfoldError, match="was interrupted"):
            group.recv(0, 0)

    sender, receiver = cluster.team(2)
    receiver.run(interrupted)
    sender.run(lambda group: group.send(4, 1, tag=1))
    assert receiver.run(lambda group: group.recv(0, 0, tag=1)) == 4


@pytest.mark.parametrize("nbytes", [3 * MIB, 40 * MIB])
def test_ctrl_c_while_a_send_moves_spares_other_tags_and_no_changed_byte_arrives(
    cluster, network, nbytes
):
    def send_until_interrupted(group):
        x = np.ones(nbytes, np.int8)
        group.send(0, 1)
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            while True:
                group.send(x, 1, tag=1)
        x[:] = 2
        group.send(7, 1)

    def receive(group):
        group.recv(0, 0)
        last, largest = group.recv_async(0, 0), {1}
        while not last.done():
            handle = group.recv_async(np.empty(nbytes, np.int8), 0, tag=1)
            wait_until(lambda handle=handle: handle.done() or last.done())
            with contextlib.suppress(WorkerLostError, TimeoutError):
                largest.add(handle.result(1).max())
        return last.result(), largest

    sender, receiver = cluster.team(2, network=network)
    receiver.start(receive)
    sender.run(send_until_interrupted)
    assert receiver.result() == (7, {1})


def test_ctrl_c_while_a_recv_moves_spares_other_tags_and_nothing_more_is_written(cluster, network):
    def send(group):
        x = np.ones(40 * MIB, np.int8)
        for _ in range(2000):
            group.send_async(x, 1, tag=1)
        group.send(group.recv(0, 1), 1)

    def receive_until_interrupted(group):
        like, out = np.zeros((2, 40 * MIB), np.int8)
        group.recv(like, 0, tag=1)
        with pytest.raises(KeyboardInterrupt):
            interrupt_soon()
            while True:
                group.recv(like, 0, tag=1, out=out)
        out[:] = 0
        group.send(7, 0)
        return group.recv(0, 0), out.max()

    sender, receiver = cluster.team(2, network=network)
    sender.start(send)
    assert receiver.run(receive_until_interrupted) == (7, 0)


def test_a_lost_link_closes_the_tags_that_used_it_and_others_get_a_new_one(cluster, network):
    def lose_link(group):
        group.send(1, 1) if group.rank == 0 else group.recv(0, 0)
        group.barrier()
        if group.rank == 0:
            message_sockets_of(group)[0].shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not message_sockets_of(group))

    def exchange(group, tag):
        return group.recv(0, 0, tag=tag) if group.rank else group.send(5, 1, tag=tag)

    pair = cluster.team(2, network=network)
    pair.run(lose_link)
    assert all(isinstance(error, WorkerLostError) for error in pair.attempt(exchange, 0))
    assert pair.run(exchange, 1) == [None, 5]


@given(
    st.integers(1, 40), st.integers(0, 60), st.integers(0, 60), st.lists(st.booleans(), min_size=1)
)
def test_a_message_is_given_up_at_the_first_moment_that_it_has_a_reason(
    timeout, parts_at, is_cut_at, links
):
    """Times are in tenths of a second, and the peer's own word may come and go."""
    watch = MessageWatch()
    reasons = {Finding.PARTED: parts_at + 10, Finding.CUT: is_cut_at, Finding.LATE: timeout}
    for now, has_link in enumerate(itertools.cycle(links)):
        evidence = Evidence(now == parts_at, has_link, now >= is_cut_at)
        if (finding := watch.look(evidence, Fraction(timeout, 10), Fraction(now, 10))) in reasons:
            break
        assert finding is (Finding.SOUND if has_link else Finding.UNLINKED)
    assert now == reasons[finding] == min(reasons.values())


def test_a_timeout_closes_its_tag_to_warm_messages_too(cluster, network):
    def receiver(group):
        x = np.zeros(3)
        for _ in range(3):
            group.recv(x, 0, tag=5)
        with pytest.raises(CallTimeoutError):
            group.recv(x, 0, tag=5)

    def after_the_late_one(group):
        assert group.recv(np.zeros(3), 0, tag=6).sum() == 3
        with pytest.raises(CallTimeoutError):
            group.recv(np.zeros(3), 0, tag=5)

    team = cluster.team(2, network=network, timeout=2)
    team[0].start(lambda group: [group.send(np.ones(3), 1, tag=5) for _ in range(3)])
    team[1].run(receiver)
    team[0].result()
    team[0].run(lambda group: [group.send(np.ones(3), 1, tag=tag) for tag in (5, 6)])
    team[1].run(after_the_late_one)
