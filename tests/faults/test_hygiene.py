"""Addresses, strays, waiting, exits, forks and stale state."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ringfold import AttachError, Network, Rings, WorkerLostError
from ringfold.transport import dialing, handshake, segments, stepping
from ringfold_protos.address import Address
from tests.faults.calls import assert_all, await_state, break_links, roll_call
from tests.support.cluster import Team, wait_until
from tests.support.commands import is_running


def addresses(cluster, team):
    return [Address.parse(member.address) for member in cluster.coordinator.plan(team.job).members]


def test_a_worker_advertises_its_route_on_one_port_of_its_range(cluster):
    team = cluster.team(3, network=Network(ports="18470-18479"))
    assert team.run(lambda group: group.split(0).all_to_all(np.ones(3)).sum()) == [3] * 3
    assert all(a.host == "127.0.0.1" and 18470 <= a.port < 18480 for a in addresses(cluster, team))


def test_ipv6(cluster):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    cluster.own_coordinator(listen="[::1]:0")
    team = cluster.team(2, network=Network("tcp"))
    assert team.run(roll_call) == [3, 3] and addresses(cluster, team)[0].host == "::1"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"network": Network(advertise="0.0.0.0")}, "RINGFOLD_ADVERTISE"),
        ({"workers": 3}, "workers=3"),
        ({"rings": Rings(subchunks=2)}, "subchunks=2"),
        ({"rank": 0}, "rank 0 is already held by w0"),
        ({"task": 0, "devices": [1]}, "w0"),
        ({"name": "x" * 257}, "256"),
    ],
)
def test_a_newcomer_that_does_not_fit_is_refused_alone(cluster, options, cause):
    job = {"job": cluster.new_job(), "workers": 2}
    first = cluster.attach(**job, name="w0", rank=0, task=0, devices=[1])
    wait_until(lambda: cluster.coordinator.jobs(job["job"]))
    assert_all([cluster.attach(**job | options).outcome()], AttachError, cause)
    assert cluster.attach(**job).result() is first.result() is None


@pytest.fixture(scope="module")
def beset(lasting_cluster):
    team = lasting_cluster.team(2)
    return team, lasting_cluster.coordinator.plan(team.job)


@settings(max_examples=50)
@given(st.sampled_from([b"", handshake.MAGIC]), st.binary(max_size=300))
def test_junk_on_the_data_port_fails_nothing(beset, start, junk):
    team, plan = beset
    address = Address.parse(plan.members[1].address)
    with socket.create_connection((address.host, address.port)) as stray:
        stray.sendall(start + junk)
        assert team.run(lambda group: (group.all_reduce(1), group.epoch)) == [(2, 1)] * 2


def test_a_wrong_secret_opens_no_link(beset):
    team, plan = beset
    name = handshake.LinkName(plan.run_id, 1, plan.members[0].id, plan.members[1].id, 5)
    request, patience = handshake.Request(name), {"connect_seconds": 5, "cut_seconds": 5}
    with pytest.raises(PermissionError):
        stepping.finish(dialing.dial(plan.members[1].address, request, b"wrong", **patience))
    address = Address.parse(plan.members[1].address)
    with socket.create_connection((address.host, address.port), 10) as forger:
        forger.sendall(request.with_nonce())
        challenge = forger.recv(handshake.NONCE_BYTES + handshake.PROOF_BYTES, socket.MSG_WAITALL)
        forger.sendall(challenge[handshake.NONCE_BYTES :])
        assert forger.recv(1) == b""
    assert team.run(lambda group: (roll_call(group), group.epoch)) == [(3, 1)] * 2


def test_silent_strays_delay_no_new_link_and_are_dropped(cluster):
    team = cluster.team(2)
    address = addresses(cluster, team)[1]
    with contextlib.ExitStack() as stack:
        connect = socket.create_connection
        strays = [
            stack.enter_context(connect((address.host, address.port), 20)) for _ in range(300)
        ]
        team[0].run(break_links)
        assert team.run(lambda group: (roll_call(group), group.epoch)) == [(3, 2)] * 2
        assert {stray.recv(1) for stray in strays} == {b""}


def test_without_shared_memory_links_use_tcp(cluster):
    def shared_mappings(group):
        return roll_call(group), "ringfold-link" in Path("/proc/self/maps").read_text()

    assert cluster.team(2).run(shared_mappings) == [(3, True)] * 2
    team, job = Team([cluster.worker(), cluster.worker()]), cluster.new_job()
    team.run(lambda _: setattr(segments, "accept", lambda offer: None))
    for rank, worker in enumerate(team):
        worker.start_attach(cluster.coordinator.address, job=job, workers=2, name=f"w{rank}")
    team.results()
    assert team.run(shared_mappings) == [(3, False)] * 2


@pytest.mark.parametrize(
    "wait", [roll_call, lambda g: g.barrier_async().result(), lambda g: g.recv(0, 1)]
)
def test_a_wait_sleeps_and_answers_ctrl_c(cluster, wait):
    def interrupted(group):
        roll_call(group)
        start = time.thread_time()
        threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            wait(group)
        return time.thread_time() - start

    waiter, other = cluster.team(2)
    other.start(roll_call)
    assert waiter.start(interrupted).result(10) < 0.25


def test_attaching_has_a_deadline_and_answers_ctrl_c(cluster):
    assert_all([cluster.attach(workers=2, timeout=1).outcome()], AttachError, "only 1 of the 2")
    job = cluster.new_job()
    worker = cluster.attach(job=job, workers=2)
    wait_until(lambda: cluster.coordinator.jobs(job))
    worker.signal(signal.SIGINT)
    assert isinstance(worker.outcome(5), KeyboardInterrupt)
    wait_until(lambda: not cluster.coordinator.jobs(job))


def script_beside(cluster, code):
    """A real interpreter as rank 1, since it is its exit that is tested."""
    job = cluster.new_job()
    peer = cluster.attach(job=job, workers=2, rank=0, name="w0")
    attach = f"ringfold.attach({cluster.coordinator.address!r}, job={job!r}, workers=2, name='w1')"
    command = [sys.executable, "-c", f"import os, time, ringfold; group = {attach}\n{code}"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    peer.result()
    return peer, process


def test_pending_calls_drain_at_exit(cluster):
    peer, process = script_beside(cluster, "group.all_reduce_async(2)")
    assert peer.run(lambda group: group.all_reduce(1)) == 3
    assert process.communicate(timeout=30) == ("", "") and process.returncode == 0


def test_an_uncaught_exception_ends_the_process_and_peers_learn_why(cluster):
    peer, process = script_beside(cluster, "group.recv_async(0, 0); raise KeyError('typo')")
    process.communicate(timeout=30)
    assert process.returncode == 1
    assert_all([peer.start(roll_call).outcome()], WorkerLostError, "w1 left after KeyError: 'typo'")


def test_a_forked_child_is_unharmed_and_cannot_hide_its_parents_death(cluster):
    code = """
import warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # Python's own, from 3.12.
if os.fork() == 0:
    try:
        group.barrier()
    except ringfold.RingfoldError as error:
        print(os.getpid(), error, flush=True)
    time.sleep(60)
group.barrier()
time.sleep(60)
"""
    peer, process = script_beside(cluster, code)
    child, refusal = process.stdout.readline().split(" ", 1)
    try:
        assert "forked child cannot use it" in refusal
        peer.run(lambda group: group.barrier())
        process.kill()
        assert_all([peer.start(roll_call).outcome(8)], WorkerLostError, "w1 died")
        assert is_running(child)
    finally:
        os.kill(int(child), signal.SIGKILL)
        process.kill()
    assert process.communicate()[1] == ""


def test_a_fork_leaves_the_parents_sockets_as_they_were(cluster):
    def fork(_):
        socket.setdefaulttimeout(60)
        ours, _theirs = multiprocessing.Pipe()
        if (child := os.fork()) == 0:
            os._exit(socket.getdefaulttimeout() != 60)
        return os.waitpid(child, 0)[1], os.get_blocking(ours.fileno())

    assert cluster.team(1).run(fork) == [(0, True)]


def test_a_waiting_place_lasts_only_as_long_as_its_worker(cluster):
    job = cluster.new_job()
    dead = cluster.attach(job=job, workers=2, rank=0)
    wait_until(lambda: cluster.coordinator.jobs(job))
    dead.kill()
    wait_until(lambda: not cluster.coordinator.jobs(job))
    assert cluster.team(2, job=job).run(roll_call) == [3, 3]


def test_a_restarted_job_never_meets_its_old_run(cluster):
    old = cluster.team(3)
    old[0].start(lambda group: group.all_reduce(np.full(300_000, 64)))
    await_state(cluster, old, "stuck")
    old[2].kill()
    assert_all(old[:1].outcomes(), WorkerLostError, "w2")
    assert cluster.team(3, job=old.job).run(roll_call) == [7] * 3
