import itertools
import math
import random

import numpy as np
import pytest

from ringfold import Topology, ring_permutations
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_server.planning.placement import Refusal
from ringfold_server.planning.planner import first_plan, next_plan
from ringfold_server.planning.tour import task_order


def jumps(topology):
    """The steps of the closed tour that go between hosts with no neighbouring devices."""
    order = task_order(topology)
    assert sorted(order) == list(range(topology.num_tasks))
    hosts = topology.device_coordinates[list(order)]
    pairs = zip(hosts, np.roll(hosts, 1, axis=0), strict=True)
    return sum(np.abs(a[:, None] - b[None]).sum(axis=2).min() > 1 for a, b in pairs)


def grid(extents, without=()):
    cells = [cell for cell in itertools.product(*map(range, extents)) if cell not in without]
    random.Random(0).shuffle(cells)
    return Topology([*extents, 1], [[[*cell, 0]] for cell in cells])


@pytest.mark.parametrize("name", ["v2-32", "v3-128", "v4-128", "v4-64", "v5e-256", "v5p-1536"])
def test_a_slice_is_toured_through_neighbours_however_its_hosts_are_numbered(name):
    topology = Topology.from_slice(name)
    shuffled = np.random.default_rng(0).permutation(topology.device_coordinates)
    assert jumps(topology) == jumps(Topology(topology.mesh_shape, shuffled)) == 0


@pytest.mark.parametrize("extents", list(itertools.product([1, 2, 3, 5], [1, 3, 4], [1, 2, 3])))
def test_a_grid_has_a_closed_tour_whenever_one_exists(extents):
    cells = math.prod(extents)
    is_closed = cells <= 2 or (cells % 2 == 0 and sum(extent > 1 for extent in extents) >= 2)
    assert jumps(grid(extents)) == (0 if is_closed else 1)


@pytest.mark.parametrize(
    ("extents", "holes"),
    [((3, 3, 1), [(1, 1, 0)]), ((5, 5, 1), [(0, 0, 0)]), ((6, 6, 1), [(2, 2, 0), (2, 3, 0)])],
)
def test_a_tour_goes_round_missing_hosts(extents, holes):
    assert jumps(grid(extents, holes)) == 0


def test_hosts_with_no_neighbours_are_all_listed():
    assert jumps(grid((5, 1, 1), [(1, 0, 0), (3, 0, 0)])) == 3


def plan_for(claims, **options):
    settings = JobSettings(len(claims), **options)
    hellos = [
        Hello(
            "job", index, f"w{index}", address="a:1", settings=settings, timeout_seconds=1, **claim
        )
        for index, claim in enumerate({"host": "h"} | claim for claim in claims)
    ]
    return first_plan("run", settings, hellos)


def test_a_full_derived_topology_has_tensorflows_rings():
    claims = [{"task": task, "devices": (d,)} for task in range(3) for d in range(4)]
    plan = plan_for(claims, subchunks=2, device_order=(2, 0, 3, 1))
    tables = [list(r.pred) for r in plan.rings], [list(r.rank) for r in plan.rings]
    assert tables == ring_permutations(3, 2, [2, 0, 3, 1])


def test_hosts_become_tasks_and_unheld_devices_are_spliced_out():
    plan = plan_for([{"host": host} for host in "abaa"])
    assert Topology.parse(plan.topology).device_coordinates.shape == (2, 3, 4)
    assert [member.name for member in plan.members] == ["w0", "w2", "w3", "w1"]
    assert plan.rings[0].pred == (3, 0, 1, 2, -1, -1)
    assert plan.rings[0].rank == (0, 1, 2, 3, -1, -1)


def test_rings_follow_the_tour_and_enter_each_host_once():
    topology = Topology.from_slice("v5e-16")
    plan = plan_for([{}] * 16, topology=topology.serialized(), subchunks=4)
    for order in plan.ring_orders(4):
        tasks = [plan.members[rank].task for rank in order]
        assert [task for task, _ in itertools.groupby(tasks)] == list(task_order(topology))


def test_a_worker_stands_where_its_first_device_does():
    plan = plan_for(
        [{"devices": (0, 3), "rank": 0}, {"devices": (1,)}, {"devices": (2,)}], subchunks=2
    )
    assert plan.ring_orders(4) == ((0, 1, 2), (2, 0, 1))


def test_claims_beat_workers_that_came_earlier_and_claimed_nothing():
    plan = plan_for([{}, {"task": 0, "devices": (0,), "rank": 1}])
    assert [(m.name, m.devices) for m in plan.members] == [("w0", (1,)), ("w1", (0,))]


def test_a_device_cannot_be_claimed_twice():
    with pytest.raises(Refusal, match="device 1 of task 0 is already held by w0"):
        plan_for([{"task": 0, "devices": (0, 1)}, {"task": 0, "devices": (1,)}])


def test_only_a_change_of_members_changes_the_membership():
    first, settings = plan_for([{}] * 3), JobSettings(3)
    second = next_plan(first, settings, first.members)
    third = next_plan(second, settings, first.members[::2])
    assert [(p.epoch, p.membership) for p in (first, second, third)] == [(1, 1), (2, 1), (3, 3)]
    assert third.rings[0].pred == (2, -1, 0)
