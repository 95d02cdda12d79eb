"""Sites and rings from simulated measurements, and how the coordinator asks for those."""

import heapq
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from ringfold_protos.protocol.links import MeasuredLink
from ringfold_protos.protocol.messages import (
    Answer,
    Join,
    Measure,
    Measured,
    Probe,
    Probed,
)
from ringfold_server.jobs import events
from ringfold_server.jobs.coordinator import Coordinator, Policy
from ringfold_server.planning.planner import Observations, first_plan, ring_hosts
from ringfold_server.runs.steps import Save, Send
from tests.support.networks import founders, links_of, random_rates, ring_rates, site_rates


def plan_for(rates):
    hellos = founders(len(rates))
    return first_plan("run", hellos[0].settings, hellos, Observations(links=links_of(rates)))


def crossings(plan, sites):
    ring = [sites[int(host)] for host in ring_hosts(plan)]
    return sum(one != other for one, other in itertools.pairwise((*ring, ring[0])))


def found_sites(plan):
    return {int(member.host): site for member, site in zip(plan.members, plan.sites, strict=False)}


@pytest.mark.parametrize("hosts", range(2, 9))
def test_a_small_rings_slowest_link_is_the_best_that_brute_force_finds(hosts):
    rings = [(0, *rest) for rest in itertools.permutations(range(1, hosts))]
    for seed in range(12):
        halves = [host % 2 for host in range(hosts)]
        rates = random_rates(hosts, seed) if seed % 3 else site_rates(halves, seed)
        either_way = np.minimum(rates, rates.T)
        best = either_way[rings, np.roll(rings, 1, axis=1)].min(axis=1).max()
        assert ring_rates(plan_for(rates), either_way).min() == best


def test_one_slow_pair_is_gone_round_and_makes_no_site():
    rates = site_rates([0] * 5, seed=0)
    rates[1, 2] /= 10
    plan = plan_for(rates)
    assert plan.sites == () and ring_rates(plan, np.minimum(rates, rates.T)).min() > rates[1, 2]


@pytest.mark.parametrize(("hosts", "count"), [(3, 2), (4, 2), (6, 3), (8, 4), (30, 3), (200, 7)])
def test_a_ring_enters_each_site_once_however_noisy_the_uplinks(hosts, count):
    for seed in range(5):
        sites = random.Random(seed).sample([host % count for host in range(hosts)], hosts)
        plan = plan_for(site_rates(sites, seed))
        assert crossings(plan, sites) == count
        assert len({(sites[host], site) for host, site in found_sites(plan).items()}) == count
        assert len(set(plan.sites)) == count


def test_a_large_ring_finds_the_few_fast_links():
    chance = np.random.default_rng(0)
    is_fast = chance.random((200, 200)) < 0.05
    rates = np.where(is_fast | is_fast.T, 1e9, 1e8)
    assert ring_rates(plan_for(rates), rates).min() == 1e9


class Measurement:
    """A coordinator, and workers that answer from a table. Measuring a pair takes one second."""

    def __init__(self, rates, founding, mute=()):
        self.rates, self.mute = rates, mute
        self.hellos = founders(len(rates), workers=founding, min_workers=1)
        self.coordinator = Coordinator(Policy(may_lack_runs=False), (), random.randbytes, 0)
        self.now, self.pairs, self.plan = 0.0, [], None
        self._due, self._busy_until = [], {}
        for hello in self.hellos[:founding]:
            self.attach(hello)

    def attach(self, hello):
        self._step(events.Opened(hello))

    def disconnect(self, worker):
        self._step(events.Closed(worker))

    def tell(self, worker, message):
        self._step(events.Received(worker, message))

    def run_until(self, condition):
        while not condition():
            assert self.now < 1000
            self.now += 0.5
            while self._due and self._due[0][0] <= self.now:
                self.tell(*heapq.heappop(self._due)[2:])
            self._step(events.Tick())
        return self

    def _step(self, event):
        step = self.coordinator.step(event, self.now)
        self.plan = next((x.record.plan for x in step.writes if isinstance(x, Save)), self.plan)
        sends = [(w, a.message) for a in step.messages if isinstance(a, Send) for w in a.workers]
        for worker, message in sends:
            if isinstance(message, Probe):
                self._answer(
                    worker, Probed(message.asked_at, message.targets[0].id, Answer.RUNNING)
                )
            elif isinstance(message, Measure):
                assert self._busy_until.get(worker, 0) <= self.now, "a host is in two pairs"
                self._busy_until[worker], peer = self.now + 1, message.peer.id
                self.pairs += [frozenset((worker, peer))] * message.dials
                if worker not in self.mute and peer not in self.mute:
                    self._answer(worker, Measured(message.number, self.rates[peer, worker], 0.001))

    def _answer(self, worker, message):
        heapq.heappush(self._due, (self.now + 1, random.random(), worker, message))


def started(rates, founding=None, **options):
    measurement = Measurement(rates, founding or len(rates), **options)
    return measurement.run_until(lambda: measurement.plan)


def test_up_to_32_hosts_every_pair_is_measured_once_in_parallel_rounds():
    measurement = started(random_rates(32, seed=0))
    assert len(measurement.pairs) == len(set(measurement.pairs)) == 32 * 31 // 2
    assert measurement.now <= 31 * 1.25


@pytest.mark.parametrize("arrangement", ["in blocks", "alternating", "shuffled"])
def test_more_hosts_measure_only_candidate_rings_and_still_find_their_sites(arrangement):
    sites = [host % 4 for host in range(100)]
    if arrangement != "alternating":
        sites = sorted(sites) if arrangement == "in blocks" else random.Random(0).sample(sites, 100)
    measurement = started(site_rates(sites, seed=0))
    assert crossings(measurement.plan, sites) == len(set(measurement.plan.sites)) == 4
    assert len(measurement.pairs) < 8 * 100


def test_a_joiner_measures_only_its_own_links_and_applies_after_that():
    measurement = started(site_rates([0, 1, 0, 1, 0], seed=0), founding=4)
    (run,) = measurement.coordinator.jobs.runs.values()
    measurement.pairs.clear()
    measurement.attach(measurement.hellos[4])
    measurement.tell(4, Join(b"", ""))
    assert not run.waiting_room.applicants()
    measurement.run_until(run.waiting_room.applicants)
    assert set(measurement.pairs) == {frozenset((4, other)) for other in range(4)}


def test_a_second_joiner_on_a_host_measures_afresh_when_the_first_goes():
    measurement = started(site_rates([0] * 4, seed=0), founding=3)
    (run,) = measurement.coordinator.jobs.runs.values()
    first = replace(measurement.hellos[3], id=9)
    run.measuring.links["0", "3"] = MeasuredLink("0", "3", 0.0)
    measurement.mute = {9}
    measurement.attach(first)
    measurement.attach(measurement.hellos[3])
    measurement.now += 1
    measurement.disconnect(9)
    measurement.run_until(lambda: run.measuring.is_idle)
    assert all(run.measuring.links[host, "3"].bytes_per_second for host in "012")


def test_a_joiner_can_come_back_to_a_restarted_coordinator_before_any_member():
    measurement = started(site_rates([0] * 3, seed=0), founding=2)
    (run,) = measurement.coordinator.jobs.runs.values()
    measurement.coordinator = Coordinator(Policy(), [run.record], random.randbytes, 0)
    measurement.attach(replace(measurement.hellos[2], run_id=run.plan.run_id))
    (restored,) = measurement.coordinator.jobs.runs.values()
    assert list(restored.joiners) == [2] and restored.measuring.links == run.measuring.links


def test_a_worker_that_never_measures_does_not_keep_the_job_from_starting():
    measurement = started(site_rates([0] * 8, seed=0), mute={3})
    assert len(measurement.plan.members) == 8
    assert sum(3 in pair for pair in measurement.pairs) == 2
