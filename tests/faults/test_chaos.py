"""`steps` on real replicas, under several random faults at a time."""

import contextlib
import os
import random

import pytest

from tests.support.chaos import DEAD_AFTER, DEAF_HOST, SLOTS, Faults, Job, held_by
from tests.support.cluster import wait_until
from tests.support.hosts import SWITCH_ADDRESS, Hosts, can_make_hosts

# Allocators keep some of what they are given back.
SLACK_MIB = 8


@pytest.fixture
def job(cluster, tmp_path, is_local):
    """Where namespaces cannot be made, there are no outages and no unreachable joiners."""
    with Hosts(4) if can_make_hosts() else contextlib.nullcontext() as hosts:
        where = {"listen": f"{SWITCH_ADDRESS}:0", "namespace": hosts.switch} if hosts else {}
        cluster.own_coordinator("--dead-after", DEAD_AFTER, **where)
        if hosts:
            hosts.deafen(DEAF_HOST, *hosts.addresses)
        job = Job(cluster, hosts, tmp_path, is_local)
        job.start(0)
        job.await_steps([0])
        yield job
        print(*cluster.coordinator.log.splitlines()[-20:], sep="\n")


def held_at_rest(job, pid, at_most=None):
    """With slot 0 alone, so that its place in the ring makes no difference."""

    def has_settled():
        held = held_by(pid)
        return held.descriptors <= at_most.descriptors and held.threads <= at_most.threads and held

    for slot in set(SLOTS[1:]) & job.workers.keys():
        job.kill(slot)
        job.await_absence(slot)
    return wait_until(has_settled) if at_most else held_by(pid)


@pytest.mark.parametrize(
    ("is_local", "count"),
    [
        (False, 40),
        (True, 16),
        *(pytest.param(x, 1000, marks=pytest.mark.slow) for x in (False, True)),
    ],
)
@pytest.mark.timeout(3600)
def test_no_step_is_wrong_no_innocent_is_evicted_and_nothing_leaks(job, count):
    def strike_until(total, restarts):
        job.fill()
        while faults.counts.total() < total:
            faults.strike(restarts=restarts)

    faults = Faults(job, random.Random(int(os.environ.get("SEED", count))))
    job.fill()
    worker = job.workers[0][0].process.pid
    at_first = held_at_rest(job, worker)
    strike_until(count / 2, restarts=True)
    # From here on one coordinator serves, so that it too can be seen not to leak.
    coordinator = job.cluster.coordinator.process.pid
    halfway = {pid: held_at_rest(job, pid) for pid in (worker, coordinator)}
    strike_until(count, restarts=False)
    at_last = {
        worker: held_at_rest(job, worker, at_first),
        coordinator: held_at_rest(job, coordinator, halfway[coordinator]),
    }
    print(f"{faults.counts.total()} faults in {job.stop()} steps: {dict(faults.counts)}")
    print(f"worker: at first {at_first}, halfway {halfway[worker]}, at last {at_last[worker]}")
    print(f"coordinator: halfway {halfway[coordinator]}, at last {at_last[coordinator]}")
    assert all(at_last[pid].mib <= halfway[pid].mib + SLACK_MIB for pid in halfway)
