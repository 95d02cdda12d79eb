"""A coordinator that is away, comes back, or has lost its store."""

import contextlib
import fcntl
import resource
import shutil
import signal

import pytest

from ringfold import AttachError, CoordinatorLostError, EvictedError, WorkerLostError
from ringfold_server.storage.sqlite import LOCK_NAME, SqliteStore
from ringfold_server.storage.store import StoreError
from tests.faults.calls import assert_all, await_state, hold_gil, roll_call
from tests.support.cluster import wait_until
from tests.support.commands import assert_one_line_refusal, serve_from


@pytest.fixture
def coordinator(cluster):
    return cluster.own_coordinator("--dead-after", 3)


def test_calls_carry_on_without_it_and_a_loss_waits_for_its_return(cluster, coordinator):
    team = cluster.team(4, min_workers=1)
    team.pop().kill()
    assert team.run(lambda group: (roll_call(group), group.epoch)) == [(7, 2)] * 3
    coordinator.kill()
    assert team.run(roll_call) == [7] * 3
    team.pop().kill()
    team.start(lambda group: (roll_call(group), group.epoch))
    coordinator.start()
    assert team.results() == [(3, 3)] * 2


def test_a_fault_that_finds_no_coordinator_closes_the_group(cluster, coordinator):
    team = cluster.team(3, min_workers=1, timeout=3)
    coordinator.kill()
    team.pop().kill()
    assert_all(team.attempt(roll_call), CoordinatorLostError, "outcome is unknown")


def test_without_its_state_it_never_splits_a_run(cluster, coordinator):
    team = cluster.team(3, min_workers=1)
    coordinator.kill()
    shutil.rmtree(coordinator.state_dir)
    newcomer = cluster.attach(job=team.job, min_workers=1)
    coordinator.start()
    assert_all([newcomer.outcome()], AttachError, "lost its record")
    await_state(cluster, team, "orphaned")
    assert team.run(roll_call) == [7] * 3
    team.pop().kill()
    assert_all(team.attempt(roll_call), CoordinatorLostError, "--state-dir")


def test_it_may_start_after_its_workers(cluster, coordinator):
    coordinator.kill()
    worker = cluster.attach(workers=1, name="w0")
    coordinator.start()
    worker.result()
    assert worker.run(roll_call) == 1


def test_ended_runs_are_pruned(cluster, coordinator):
    cluster.team(2).run(lambda group: group.close())
    wait_until(lambda: not coordinator.jobs())
    coordinator.kill()
    with contextlib.closing(SqliteStore(coordinator.state_dir)) as store:
        assert store.load() == []


def test_a_store_has_one_coordinator(coordinator):
    assert_one_line_refusal(serve_from(coordinator.state_dir), "another coordinator")


def test_the_stores_lock_is_of_the_kind_that_nfs_shows_to_other_hosts(tmp_path):
    with (tmp_path / LOCK_NAME).open("w") as another_hosts:
        fcntl.flock(another_hosts, fcntl.LOCK_EX)
        with pytest.raises(StoreError, match="another coordinator"):
            SqliteStore(tmp_path)


def test_a_restart_evicts_no_worker_that_holds_the_gil(cluster):
    def busy_then_sum(group):
        hold_gil(6 * group.rank)
        return roll_call(group)

    coordinator = cluster.own_coordinator("--dead-after", 1)
    team = cluster.team(2)
    team.run(roll_call)
    team.start(busy_then_sum)
    coordinator.kill()
    coordinator.start()
    assert team.results() == [3, 3]


def test_an_evicted_worker_is_told_so_after_its_runs_end_and_a_restart(cluster):
    coordinator = cluster.own_coordinator("--dead-after", 1)
    survivor, sleeper = team = cluster.team(2)
    sleeper.signal(signal.SIGSTOP)
    assert_all(team[:1].attempt(lambda group: group.barrier()), WorkerLostError, "w1 was silent")
    survivor.run(lambda group: group.close())
    wait_until(lambda: not coordinator.jobs())
    coordinator.kill()
    coordinator.start()
    sleeper.signal(signal.SIGCONT)
    assert_all(team[1:].attempt(lambda group: group.barrier()), EvictedError, "silent")


def test_a_full_disk_stops_it_before_anyone_hears_an_unstored_verdict(cluster, coordinator):
    team = cluster.team(3, min_workers=1)
    resource.prlimit(coordinator.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    team.pop().kill()
    team.start(lambda group: (roll_call(group), group.epoch))
    coordinator.process.communicate(timeout=30)
    assert coordinator.process.returncode == 1 and "disk is not full" in coordinator.log
    assert not any(worker.has_answered() for worker in team)
    coordinator.start()
    assert team.results() == [(3, 2)] * 2
