"""Dead, frozen and late workers, and links that break."""

import os
import signal
import threading

import numpy as np
import pytest

from ringfold import (
    CallTimeoutError,
    EvictedError,
    MembershipChangedError,
    Network,
    WorkerLostError,
)
from ringfold.lowering import tuning
from tests.faults.calls import assert_all, await_state, break_links, hold_gil, own_bit, roll_call
from tests.support.cluster import wait_until


@pytest.fixture(params=["auto", "tcp"])
def network(request):
    return Network(request.param)


def test_survivors_finish_the_call_even_in_place(cluster, network):
    def mean_in_place(group):
        x = np.full(2**21, 3.0 * own_bit(group))
        return set(group.all_reduce(x, "mean", out=x)), group.rank, group.members

    team = cluster.team(4, min_workers=2, network=network)
    team.run(mean_in_place)
    victim = team.pop(1)
    team.start(mean_in_place)
    await_state(cluster, team, "stuck")
    victim.kill()
    assert team.results() == [({13.0}, rank, ("w0", "w2", "w3")) for rank in range(3)]
    for log in ("".join(team[0].log()), cluster.coordinator.log.rpartition(team.job)[2]):
        assert log.count("epoch 2 has 3 workers: w1 died") == 1


def test_queued_calls_outlive_a_second_loss_during_recovery(cluster, network):
    def queue(group):
        handles = [group.all_reduce_async(np.full(99_999, own_bit(group) * n)) for n in (1, 2, 3)]
        return [(*set(handle.result().tolist()), handle.members) for handle in handles]

    team = cluster.team(4, min_workers=1, network=network)
    team[3].signal(signal.SIGSTOP)
    team[:2].start(queue)
    team[2].kill()
    await_state(cluster, team, "recovering")
    team[3].kill()
    assert team[:2].results() == [[(3 * n, ("w0", "w1")) for n in (1, 2, 3)]] * 2


def test_a_subgroup_recovers_by_itself(cluster):
    def split_then_sum(group):
        half = group.split(group.rank // 3)
        if group.rank == 1:
            signal.raise_signal(signal.SIGKILL)
        return roll_call(half), roll_call(group)

    team = cluster.team(4, min_workers=1).start(split_then_sum)
    del team[1]
    assert team.results() == [(5, 13), (5, 13), (8, 13)]


def test_a_call_by_rank_raises_once_and_then_works(cluster):
    team = cluster.team(3, min_workers=1)
    team.pop(0).kill()
    assert team.run(roll_call) == [6, 6]
    assert_all(team.attempt(lambda g: g.broadcast(own_bit(g))), MembershipChangedError, "w0 died")
    assert team.run(lambda group: group.broadcast(own_bit(group))) == [2, 2]


def test_on_loss_raise_tells_every_survivor(cluster):
    team = cluster.team(3, min_workers=1, on_loss="raise")
    team.pop().kill()
    assert_all(team.attempt(roll_call), MembershipChangedError, "all_reduce", "w2")
    assert team.run(roll_call) == [3, 3]


def test_a_fixed_run_ends_but_keeps_the_calls_that_the_leaver_completed(cluster):
    team = cluster.team(3)
    team[:2].start(roll_call)
    team[2].run(lambda group: (roll_call(group), group.close()))
    assert team[:2].results() == [7, 7]
    assert cluster.team(1, job=team.job).run(roll_call) == [1]
    for _ in range(2):
        assert_all(team[:2].attempt(roll_call), WorkerLostError, "w2 left")


def test_links_that_break_between_live_workers_go_unnoticed(cluster, network):
    def sums_under_fire(group):
        totals = []
        for step in range(20):
            if step % 6 == group.rank:
                threading.Timer(0.001, break_links, [group]).start()
            totals.append((roll_call(group), group.broadcast(step + group.rank)))
        return totals, group.epoch > 1

    found = cluster.team(3, network=network).run(sums_under_fire)
    assert found == [([(7, step) for step in range(20)], True)] * 3


def test_a_frozen_worker_is_evicted_and_may_attach_again(cluster):
    coordinator = cluster.own_coordinator("--dead-after", 1)
    team = cluster.team(3, min_workers=1)
    team[2].signal(signal.SIGSTOP)
    assert team[:2].run(roll_call) == [3, 3]
    team[2].signal(signal.SIGCONT)
    assert_all(team[2:].attempt(roll_call), EvictedError, "silent")
    team[2].start_attach(coordinator.address, job=team.job, min_workers=1).result()


def test_a_peer_that_holds_the_gil_and_stops_reading_is_only_late(cluster):
    def busy_then_receive(group):
        if group.rank:
            hold_gil(4)
        return group.broadcast(np.full(2**23, group.rank + 1)).min(), group.epoch

    cluster.own_coordinator("--dead-after", 1)
    assert cluster.team(2, network=Network("tcp")).run(busy_then_receive) == [(1, 1)] * 2


def test_a_late_worker_is_named_in_a_warning_and_then_in_the_timeout(cluster):
    team = cluster.team(3, timeout=5)
    assert_all(team[:2].attempt(lambda g: g.barrier(name="end")), CallTimeoutError, "w2", "'end'")
    assert any(
        "call 1 (barrier 'end') has waited" in line and "w2" in line for line in team[0].log()
    )


def test_an_elastic_job_evicts_a_worker_that_stays_late(cluster):
    team = cluster.team(3, min_workers=1, timeout=3)
    assert team[:2].run(roll_call) == [3, 3]
    wait_until(lambda: isinstance(team[2].start(roll_call).outcome(), EvictedError))


def test_pages_that_a_leaver_had_lent_and_then_changed_reach_no_result(cluster):
    def broadcast(group, x=None):
        return set(group.broadcast(np.ones(2**18) if x is None else x).tolist())

    def lend_what_fits_the_sockets(_):
        object.__setattr__(tuning.LOOPBACK, "zero_copy_from_bytes", 2 << 20)

    def give_up_and_overwrite(group):
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            broadcast(group, x := np.ones(2**18))
        x.fill(-1)

    coordinator = cluster.own_coordinator("--dead-after", 1)
    root, receiver = team = cluster.team(2, min_workers=1, network=Network("tcp"))
    team.run(lend_what_fits_the_sockets)
    team.run(lambda group: [broadcast(group) for _ in range(20)])  # The sockets' buffers grow.
    receiver.start(broadcast)
    await_state(cluster, team, "stuck")
    coordinator.kill()  # So that its notice cannot come before the bytes are read.
    receiver.signal(signal.SIGSTOP)
    root.run(give_up_and_overwrite)
    receiver.signal(signal.SIGCONT)
    coordinator.start()
    assert isinstance(receiver.outcome(), MembershipChangedError)
