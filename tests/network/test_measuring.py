"""Rings from real measurements, and long links."""

import json
import time

import numpy as np
import pytest

from ringfold import Rings
from tests.faults.calls import roll_call
from tests.support.cluster import RINGFOLD, in_namespace
from tests.support.commands import needs_hosts, run
from tests.support.internals import sockets_of
from tests.support.wan import Line, Wan

pytestmark = needs_hosts

NBYTES = 1 << 20


def status(cluster, wan, *options):
    command = [*RINGFOLD, "status", "--coordinator", cluster.coordinator.address, *options]
    return run(*in_namespace(wan.switch), *command).stdout


def large_sum(group):
    return set(group.all_reduce(np.ones(NBYTES // 4, np.float32)).tolist())


def test_sites_are_found_shown_spared_and_kept_through_a_join(cluster):
    """Even hosts are one site and odd hosts the other, so the ranks alternate between them."""
    uplinks = [Line(10e6), Line(10e6)]

    def line_of(source, target):
        return Line(100e6) if source % 2 == target % 2 else uplinks[source % 2]

    def uplink_arrays(team):
        assert team.run(large_sum) == [{len(team)}] * len(team)
        wan.carried.clear()
        team.run(large_sum)
        return sum(n for (a, b), n in wan.carried.items() if a % 2 == 0 and b % 2) / NBYTES

    def stall_once(source, target, packet):
        """As a busy router or host does, in the middle of measuring a fast link."""
        if wan.carried[0, 2] > NBYTES / 2:
            wan.tap = None
            time.sleep(0.8)
        return packet

    with Wan(5, line_of) as wan:
        wan.start_coordinator(cluster)
        wan.tap = stall_once
        options = {"rings": Rings(measure=True), "min_workers": 1}
        team = cluster.team(4, lambda rank: {"namespace": wan.names[rank]}, **options)
        assert 1 <= uplink_arrays(team) < 1.25
        assert "10.77.0.1 (site " in status(cluster, wan)

        team.append(cluster.attach(namespace=wan.names[4], job=team.job, name="w4", **options))
        team[4].result()
        team[4].start(lambda group: group.sync(0))
        while len(set(team[:4].run(lambda group: (group.sync(0), group.size)[1])) - {5}):
            pass
        team[4].result()
        assert 1 <= uplink_arrays(team) < 1.25
        (job,) = json.loads(status(cluster, wan, "--json"))["jobs"]
        sites = [worker["site"] for worker in job["workers"]]
        assert sites[0] == sites[2] == sites[4] != sites[1] == sites[3]
        assert len({frozenset((x["source"], x["target"])) for x in job["links"]}) == 10


@pytest.mark.slow
def test_the_ring_goes_round_a_slow_pair(cluster):
    with Wan(5, lambda *pair: Line(10e6 if set(pair) == {1, 2} else 100e6)) as wan:
        wan.start_coordinator(cluster)
        env = {"RINGFOLD_MEASURE": "1"}
        team = cluster.team(5, lambda rank: {"namespace": wan.names[rank]}, env=env)
        wan.carried.clear()
        assert team.run(large_sum) == [{5}] * 5
        assert wan.carried[1, 2] + wan.carried[2, 1] < NBYTES / 10


def test_a_long_link_gets_more_connections_and_the_same_bits(cluster):
    def sums(group):
        noise = np.random.default_rng(group.rank).standard_normal(2**21, np.float32)
        totals = [group.all_reduce(noise[:count])[::101].tobytes() for count in (1000, 2**21)]
        return totals, roll_call(group), len(sockets_of(group))

    def on_hosts(*hosts):
        return cluster.team(3, lambda rank: {"namespace": wan.names[hosts[rank]]}).run(sums)[0]

    # The switch itself takes some milliseconds on a busy machine, so the long link is far longer.
    with Wan(4, lambda *pair: Line(delay_seconds=0.04 * (3 in pair))) as wan:
        wan.start_coordinator(cluster)
        near, far = on_hosts(0, 1, 2), on_hosts(0, 1, 3)
    assert near[:2] == far[:2] and far[2] > near[2]
