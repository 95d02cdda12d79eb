"""Hosts that take no connections, as behind NAT or a one-way firewall."""

import numpy as np
import pytest

from ringfold import AttachError, Network
from tests.faults.calls import assert_all, roll_call
from tests.support.cluster import Cluster, Team
from tests.support.commands import needs_hosts
from tests.support.hosts import Hosts

pytestmark = needs_hosts

REJECT = "reject with tcp reset"


@pytest.fixture(scope="module")
def three_hosts():
    with Hosts(3) as hosts, Cluster() as cluster:
        hosts.start_coordinator(cluster, "--dead-after", 2)
        yield hosts, cluster.coordinator


@pytest.fixture
def hosts(three_hosts, cluster):
    hosts, cluster.coordinator = three_hosts
    yield hosts
    for host in range(3):
        hosts.mend(host)


def one_on_each(cluster, hosts, size=3, **options):
    return cluster.team(size, lambda rank: {"namespace": hosts.names[rank]}, **options)


def pass_on_and_sum(group):
    sent = group.send_async(np.full(4, group.rank), (group.rank + 1) % group.size)
    received = group.recv(np.zeros(4, int), (group.rank - 1) % group.size)
    sent.result()
    return int(received[0]), roll_call(group, 1), roll_call(group, 2**20), group.epoch


@pytest.mark.parametrize(("verdict", "encrypt"), [("drop", False), (REJECT, True)])
def test_a_worker_that_only_dials_out_is_a_full_member(cluster, hosts, verdict, encrypt):
    hosts.take_no_connections(1, verdict)
    team = one_on_each(cluster, hosts, min_workers=1, network=Network(encrypt=encrypt))
    assert team.run(pass_on_and_sum) == [(2, 7, 7, 1), (0, 7, 7, 1), (1, 7, 7, 1)]
    team.pop().kill()
    assert team.run(roll_call) == [3, 3]
    team.pop().kill()
    assert team.run(roll_call) == [1]


@pytest.mark.slow
def test_a_first_message_to_such_a_worker_waits_for_the_coordinator(cluster, hosts):
    hosts.take_no_connections(1)
    team = one_on_each(cluster, hosts, 2)
    cluster.coordinator.kill()
    team.start(lambda group: group.recv(0, 0) if group.rank else group.send(5, 1))
    assert not team[0].has_answered(10)
    cluster.coordinator.start()
    assert team.results() == [None, 5]


def test_two_that_reach_each_other_in_neither_direction_are_both_named(cluster, hosts):
    for host in (0, 1):
        hosts.take_no_connections(host, REJECT)
    options = {"job": cluster.new_job(), "workers": 2}
    team = Team(cluster.attach(namespace=hosts.names[i], name=f"w{i}", **options) for i in (0, 1))
    assert_all(team.outcomes(), AttachError, "w0", "w1", *hosts.addresses[:2], "firewalls")
