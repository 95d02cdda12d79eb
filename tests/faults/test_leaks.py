"""What a worker or a coordinator holds is bounded, and is given back."""

import gc
import threading
import time

import numpy as np
import pytest

import ringfold
from ringfold import AttachError, RingfoldError
from ringfold.agreement.outbox import Outbox
from ringfold.api.group import attachment_of
from ringfold.calls import queue
from ringfold.control.client import fetch_status
from ringfold.messages import point_to_point
from ringfold.process import memory
from ringfold.values import pool
from ringfold_protos.address import Addresses
from ringfold_protos.limits import MAX_JOBS, MAX_PAST_RUNS
from ringfold_protos.protocol.messages import Dismissal, Hello, JobSettings, Leave, Progress
from ringfold_server.jobs import coordinator, events, names
from tests.faults.calls import assert_all
from tests.support.cluster import Team, wait_until
from tests.support.internals import native_queue, resources
from tests.support.short_runs import run_briefly, store_bytes


def await_no_more_than(worker, at_first):
    wait_until(lambda: all(np.less_equal(worker.run(resources), at_first)), 20)


def test_many_attaches_and_closes_leak_nothing(cluster):
    address, job = cluster.coordinator.address, cluster.new_job()

    def cycles(_, rank, count):
        for _ in range(count):
            with pytest.raises(RingfoldError):
                ringfold.attach(address, job=f"{job}/{rank}", workers=2, timeout=0.02)
            with ringfold.attach(address, job=job, workers=2, rank=rank) as group:
                group.split(0).all_reduce_async(np.ones(99_999)).result()
                group.recv(0, 0) if rank else group.send(1, 1)
                group.barrier()

    def cycle(count):
        Team(worker.start(cycles, rank, count) for rank, worker in enumerate(team)).results()

    team = [cluster.worker(), cluster.worker()]
    cycle(2)
    at_first = team[0].run(resources)
    cycle(15)
    await_no_more_than(team[0], at_first)
    wait_until(lambda: not cluster.coordinator.jobs(job))


def test_what_departed_peers_held_is_freed(cluster):
    def talk(group):
        while group.sync(0) is not None and group.size == 1:
            pass
        group.send(np.ones(2**16), 1 - group.rank, tag=1)  # This one is never received.
        group.send(0, 1 - group.rank)
        group.recv(0, 1 - group.rank)

    def kept(group):
        messages = attachment_of(group).dispatcher._messages
        links = messages.links
        return sum(map(len, (messages._failures, links.peers, links.failures, links.sockets)))

    def meet_and_lose_a_peer():
        joiner = cluster.attach(job=team.job, min_workers=1)
        joiner.result()
        Team([veteran, joiner]).run(talk)
        joiner.kill()
        assert isinstance(veteran.start(lambda group: group.recv(0, 1)).outcome(), RingfoldError)
        veteran.run(lambda group: group.barrier())

    (veteran,) = team = cluster.team(1, min_workers=1)
    meet_and_lose_a_peer()
    at_first = veteran.run(resources)
    for _ in range(3):
        meet_and_lose_a_peer()
    wait_until(lambda: veteran.run(kept) == 0, 20)
    await_no_more_than(veteran, at_first)


def test_a_dropped_subgroup_is_freed_once_its_calls_and_children_are(cluster):
    def drop_many(group):
        gc.disable()  # As large training jobs do.
        for _ in range(5):
            group.split(0).barrier()

    def use_through_a_handle_and_a_child(group):
        child = group.split(0).split(0)
        if group.rank == 0:
            return group.split(0).all_gather_async(0).result().tolist(), child.all_gather(0).size
        late = group.split(0)
        time.sleep(1)  # The monitor looks for dropped groups four times a second.
        return late.all_gather(1).tolist(), child.all_gather(0).size

    team = cluster.team(2)
    assert team.run(use_through_a_handle_and_a_child) == [([0, 1], 2)] * 2
    wait_until(lambda: len(cluster.coordinator.jobs(team.job)) == 1)
    at_first = team[0].run(resources)
    team.run(drop_many)
    wait_until(lambda: len(cluster.coordinator.jobs(team.job)) == 1)
    await_no_more_than(team[0], at_first)


def test_a_run_whose_workers_are_all_killed_leaves_status_and_frees_its_name(cluster):
    team = cluster.team(2, min_workers=1)
    for worker in team:
        worker.kill()
    wait_until(lambda: not cluster.coordinator.jobs(team.job), 8)
    assert cluster.team(1, job=team.job, min_workers=1).run(lambda group: group.epoch) == [1]


def hello(number):
    return Hello(f"job {number}", number, "w", "host", "127.0.0.1:1", JobSettings(1), 1e9)


def test_runs_whose_workers_are_all_gone_take_no_jobs_place(monkeypatch):
    def is_refused(number):
        actions = server.step(events.Opened(hello(number)), now=number).messages
        return any(isinstance(getattr(each, "message", None), Dismissal) for each in actions)

    monkeypatch.setattr(names, "MAX_JOBS", 2)
    server = coordinator.Coordinator(coordinator.Policy(), [], np.random.default_rng(0).bytes, 0)
    assert [is_refused(number) for number in (1, 2, 3)] == [False, False, True]
    for number in range(4, 20):
        server.step(events.Closed(number - 1 if number > 4 else 2), now=number)
        assert not is_refused(number)
    assert len(server.jobs.runs) <= 4


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_ten_thousand_runs_leave_the_store_the_history_and_the_status_bounded(cluster):
    def sizes(runs):
        run_briefly(server, runs)
        wait_until(lambda: not server.jobs())
        status = fetch_status(Addresses.parse(server.address), ringfold.Network())
        return store_bytes(server), len(status.ended), len(server.history())

    server = cluster.own_coordinator("--quiet")
    full, later = sizes(6000), sizes(4000)
    assert later[0] <= 1.1 * full[0] and later[1] <= 2 * MAX_JOBS + 1
    assert later[2] == full[2] == MAX_PAST_RUNS


def test_the_pool_is_empty_after_the_last_close(cluster):
    def idle_bytes(group):
        kept = group.all_gather(np.ones(2**16))
        group.all_gather(np.ones(2**17))
        while_open = pool.pool.idle_bytes
        group.close()
        del kept
        return while_open > 0, pool.pool.idle_bytes

    assert cluster.team(1).run(idle_bytes) == [(True, 0)]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}),
        ("0::/", {"memory.max": "8192", "memory.high": "4096"}),
        ("4:cpu,memory:/outside\n0::/", {"memory/memory.limit_in_bytes": "4096"}),
    ],
    ids=["a parent's", "a container's", "version 1"],
)
def test_a_cgroups_memory_limit_is_found(tmp_path, membership, files):
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in files.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert memory.limit_bytes(tmp_path) == 4096


def test_the_pool_keeps_an_eighth_of_that_limit_at_most(cluster):
    def idle_bytes(group):
        [group.all_gather(np.ones(2**17)) for _ in range(8)]
        return pool.pool.idle_bytes

    worker = cluster.worker()
    worker.run(lambda _: setattr(memory, "limit_bytes", lambda: 16 << 20))
    worker.start_attach(cluster.coordinator.address, job=cluster.new_job(), workers=1).result()
    assert worker.run(idle_bytes) == 2 << 20


def test_a_caller_with_too_many_pending_calls_waits_for_room(cluster):
    def flood(group):
        queue.MOST_PENDING = point_to_point.MOST_PENDING = 4
        dispatcher, most = attachment_of(group).dispatcher, 0
        time.sleep(0.3 * group.rank)
        for _ in range(20):
            last = group.barrier_async()
            most = max(most, len(dispatcher.queue._pending))
        last.result()
        if group.rank == 0:
            for _ in range(4):
                group.recv_async(0, 1)
            waiter = threading.Thread(target=group.recv_async, args=(0, 1))
            waiter.start()
            waiter.join(0.3)
            return most, waiter.is_alive()
        return None

    assert cluster.team(2).run(flood)[0] == (4, True)


def test_heartbeats_do_not_pile_up_while_the_coordinator_is_away():
    outbox = Outbox(hello(1))
    outbox.reopen()
    for message in (*map(Progress, range(100)), Leave(99)):
        outbox.put(message)
    assert [outbox.take() for _ in range(3)] == [hello(1), Progress(99), Leave(99)] and not outbox


def test_a_variable_sets_the_time_that_a_wait_spins(cluster):
    def sleeps(group):
        pump = native_queue(group).pump
        before = pump.slept_seconds
        time.sleep(0.05 * group.rank)
        group.barrier()
        return pump.slept_seconds > before

    def five_waits(spin):
        team = cluster.team(2, lambda _: {"env": {"RINGFOLD_SPIN": spin}})
        return [team.run(sleeps)[0] for _ in range(5)]

    assert any(five_waits("0")) and not all(five_waits("1"))
    refusal = cluster.attach(env={"RINGFOLD_SPIN": "-1"}, workers=1).outcome()
    assert_all([refusal], AttachError, "RINGFOLD_SPIN")
