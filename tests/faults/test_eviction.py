"""Workers that are not to blame stay, and status says what a verdict waits for."""

import queue
import signal
import socket
import time

import pytest

from ringfold import EvictedError, Network, WorkerLostError
from ringfold.transport.listener import Listener
from ringfold.transport.probes import Prober
from ringfold_protos.protocol.messages import Answer, Probe, Target
from tests.faults.calls import assert_all, hold_gil, reset_connections, roll_call
from tests.support.cluster import Cluster, wait_until


@pytest.fixture(scope="module")
def impatient():
    with Cluster() as cluster:
        yield cluster.own_coordinator("--dead-after", 1)


@pytest.fixture
def cluster(impatient):
    with Cluster(impatient) as cluster:
        yield cluster


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_resets_of_all_a_workers_connections_go_unnoticed(cluster, transport):
    def sums(group):
        for step in range(9):
            if step % 3 == group.rank:
                reset_connections()
            assert roll_call(group) == 7
        return group.epoch > 1

    assert cluster.team(3, network=Network(transport)).run(sums) == [True] * 3


def test_a_worker_whose_gil_keeps_it_from_calling_back_is_waited_for(cluster):
    def reset_then_busy(group):
        if group.rank:
            reset_connections()
            hold_gil(4)
        return roll_call(group)

    team = cluster.team(2, network=Network("tcp"))
    team.run(roll_call)
    team.start(reset_then_busy)
    summary = "the verdict waits for w1 (holding the GIL)"
    wait_until(lambda: cluster.coordinator.jobs(team.job)[0].summary == summary)
    assert team.results() == [3, 3]


def test_a_worker_that_waits_for_a_late_one_in_a_subgroup_is_not_evicted(cluster):
    def step(group):
        pair = group.split(0 if group.rank else None)
        if group.rank == 2:
            time.sleep(60)
        elif pair:
            time.sleep(1)  # So that the parent's call is the first to time out.
            pair.barrier()
        return group.barrier() or group.members

    team = cluster.team(3, min_workers=1, timeout=3)
    assert team.start(step)[:2].results() == [("w0", "w1")] * 2


@pytest.mark.parametrize("min_workers", [None, 1])
def test_a_recv_from_a_frozen_peer_has_it_evicted(cluster, min_workers):
    receiver, sender = team = cluster.team(2, min_workers=min_workers)
    team.run(lambda group: group.send(0, 0) if group.rank else group.recv(0, 1))
    sender.signal(signal.SIGSTOP)
    assert_all([receiver.start(lambda g: g.recv(0, 1)).outcome(20)], WorkerLostError, "w1")
    sender.signal(signal.SIGCONT)
    assert_all([sender.start(lambda group: group.barrier()).outcome()], EvictedError, "silent")
    receiver.kill()
    assert_all([sender.start(lambda group: group.recv(0, 0)).outcome()], EvictedError, "silent")


def test_waiting_for_a_frozen_worker_excuses_lateness_until_that_one_is_evicted(cluster):
    def step(group):
        first, second = group.split(0 if group.rank else None), group.split(group.rank // 2)
        if group.rank == 2:
            signal.raise_signal(signal.SIGSTOP)
        elif first:
            first.barrier()
        return second.barrier() or second.members

    cluster.own_coordinator("--dead-after", 8)
    team = cluster.team(3, min_workers=1, timeout=1.5)
    assert team.start(step)[:2].results() == [("w0", "w1")] * 2


def test_a_suspended_job_is_still_elastic_when_it_wakes(cluster):
    team = cluster.team(3, min_workers=1, timeout=2)
    for worker in team:
        worker.signal(signal.SIGSTOP)
    wait_until(lambda: not cluster.coordinator.jobs(team.job))
    for worker in team:
        worker.signal(signal.SIGCONT)
    wait_until(lambda: cluster.coordinator.jobs(team.job))
    team.pop().kill()
    assert team.run(roll_call) == [3, 3]


def test_a_newcomer_takes_a_frozen_runs_name_but_evicts_nobody(cluster):
    old = cluster.team(2, min_workers=1)
    for worker in old:
        worker.signal(signal.SIGSTOP)
    wait_until(
        lambda: {w.state for w in cluster.coordinator.jobs(old.job)[0].workers} == {"silent"}
    )
    assert cluster.team(1, job=old.job, min_workers=1).run(lambda group: group.size) == [1]
    for worker in old:
        worker.signal(signal.SIGCONT)
    assert old.run(lambda group: (reset_connections(), roll_call(group))[1]) == [3, 3]


def test_a_data_port_answers_probes_only_for_its_own_members():
    answers = queue.SimpleQueue()
    prober = Prober(lambda probed: answers.put(probed.answer))
    listener = Listener(socket.AF_INET, "127.0.0.1", [0])

    def ask(member, port=listener.port, seconds=30):
        prober.start(Probe(0, (Target(member, f"127.0.0.1:{port}"),), seconds))
        return answers.get(timeout=60)

    listener.acceptor.add_member(7)
    assert (ask(7), ask(8)) == (Answer.BUSY, Answer.REFUSED)
    listener.acceptor.vouch_for_python(60)
    assert ask(7) is Answer.RUNNING
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert ask(7, frozen.getsockname()[1], 0.1) is Answer.NONE
    listener.close()
    assert ask(7) is Answer.REFUSED
