"""Links that silently stop carrying anything, between network namespaces."""

import pytest

from ringfold import AttachError, EvictedError, Network
from ringfold.control.client import fetch_status
from ringfold_protos.address import Address
from tests.faults.calls import assert_all, roll_call
from tests.support.cluster import wait_until
from tests.support.commands import needs_hosts
from tests.support.hosts import SWITCH_ADDRESS, Hosts

pytestmark = needs_hosts


@pytest.fixture
def hosts(cluster):
    with Hosts(3) as hosts:
        options = ("--insecure", "--dead-after", 2)
        cluster.own_coordinator(*options, listen=f"{SWITCH_ADDRESS}:0", namespace=hosts.switch)
        yield hosts


@pytest.fixture
def team(cluster, hosts):
    team = cluster.team(3, lambda rank: {"namespace": hosts.names[rank]}, min_workers=1)
    assert team.run(roll_call, 2**21) == [7] * 3
    return team


@pytest.mark.parametrize("both_ways", [True, False])
def test_a_link_that_stays_cut_costs_its_higher_end(hosts, team, both_ways):
    hosts.deafen(0, hosts.addresses[1])
    if both_ways:
        hosts.deafen(1, hosts.addresses[0])
    first, second, third = team.attempt(roll_call)
    assert (first, third) == (5, 5)
    assert_all([second], EvictedError, "kept losing its link to w0")


def test_a_host_cut_from_its_peers_goes_whatever_its_rank(hosts, team):
    hosts.deafen(0, *hosts.addresses[1:])
    first, *others = team.attempt(roll_call)
    assert isinstance(first, EvictedError) and others == [6, 6]


def test_a_host_cut_from_everyone_returns_nothing_and_later_learns_why(hosts, team):
    hosts.deafen(0, *hosts.addresses[1:], SWITCH_ADDRESS)
    assert team.start(roll_call)[1:].results() == [6, 6]
    assert not team[0].has_answered()
    hosts.mend(0)
    assert_all(team[:1].outcomes(), EvictedError, "cut off")


def test_a_host_cut_only_from_the_coordinator_carries_on(cluster, hosts, team):
    def is_silent(_):
        return fetch_status(address, Network()).jobs[0].workers[0].state == "silent"

    address = Address.parse(cluster.coordinator.address)
    hosts.deafen(0, SWITCH_ADDRESS)
    wait_until(lambda: team[1].run(is_silent))
    assert team.run(lambda g: ({roll_call(g) for _ in range(50)}, g.epoch)) == [({7}, 1)] * 3


def test_a_loopback_address_is_refused_across_hosts(cluster, hosts, team):
    network = Network(advertise="127.0.0.1")
    late = cluster.attach(namespace=hosts.switch, job=team.job, min_workers=1, network=network)
    assert_all([late.outcome()], AttachError, "RINGFOLD_ADVERTISE")
