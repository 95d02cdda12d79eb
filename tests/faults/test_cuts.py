"""Links that silently stop carrying anything, between network namespaces."""

import time

import pytest

from ringfold import AttachError, EvictedError, Network, WorkerLostError
from ringfold.control.client import fetch_status
from ringfold_protos.address import Addresses
from tests.faults.calls import assert_all, roll_call
from tests.support.cluster import Team, wait_until
from tests.support.commands import needs_hosts
from tests.support.hosts import SWITCH_ADDRESS, Hosts

pytestmark = needs_hosts


@pytest.fixture
def hosts(cluster):
    with Hosts(3) as hosts:
        hosts.start_coordinator(cluster, "--dead-after", 2)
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

    address = Addresses.parse(cluster.coordinator.address)
    hosts.deafen(0, SWITCH_ADDRESS)
    wait_until(lambda: team[1].run(is_silent))
    assert team.run(lambda g: ({roll_call(g) for _ in range(50)}, g.epoch)) == [({7}, 1)] * 3


def test_a_loopback_address_is_refused_across_hosts(cluster, hosts, team):
    network = Network(advertise="127.0.0.1")
    late = cluster.attach(namespace=hosts.switch, job=team.job, min_workers=1, network=network)
    assert_all([late.outcome()], AttachError, "RINGFOLD_ADVERTISE")


def test_an_outage_just_short_of_dead_after_evicts_nobody(hosts, team):
    def sum_and_pass_on(group):
        group.send(group.rank, (group.rank + 1) % 3)
        return group.recv(0, (group.rank - 1) % 3), roll_call(group)

    team.run(sum_and_pass_on)
    time.sleep(1.5)  # The time for which a link was idle must not count as silence.
    with hosts.unplugged(2):
        team.start(sum_and_pass_on)
        time.sleep(1.6)
    assert team.results() == [(2, 7), (0, 7), (1, 7)]


def test_an_idle_link_outlasts_a_brief_loss_and_is_found_once_dead(hosts, team):
    def message(group):
        return group.send(5, 0) if group.rank else group.recv(0, 1)

    team[:2].run(message)
    with hosts.unplugged(1):
        time.sleep(2.5)  # Two keepalives are lost.
    assert team[:2].run(message) == [5, None]
    assert team.run(lambda group: (roll_call(group), group.epoch)) == [(7, 1)] * 3
    hosts.deafen(0, hosts.addresses[1])
    assert_all(team[:1].attempt(message), WorkerLostError, "cut off")


def test_joiners_that_cannot_reach_the_veterans_go_however_many_they_are(cluster, hosts):
    def sync(group):
        return group.sync(0), group.members

    team = cluster.team(2, lambda rank: {"namespace": hosts.names[0]}, min_workers=1)
    team.run(sync)
    hosts.deafen(0, hosts.addresses[1])
    options = {"namespace": hosts.names[1], "job": team.job, "min_workers": 1}
    joiners = Team(cluster.attach(**options) for _ in range(3))
    joiners.results()
    joiners.start(sync)
    while not all(joiner.has_answered() for joiner in joiners):
        time.sleep(0.5)  # A long step, in which they all arrive.
        assert team.run(sync) == [(0, ("w0", "w1"))] * 2
    assert_all(joiners.outcomes(), EvictedError, "kept losing its link")
