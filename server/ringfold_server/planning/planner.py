"""Turns placed members into a plan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ringfold_protos.permutations import ring_orders, ring_tables
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_protos.protocol.plan import Member, Plan, Ring
from ringfold_protos.topology import Topology
from ringfold_server.planning.placement import Placement, given_topology
from ringfold_server.planning.tour import task_order


def place_founders(settings: JobSettings, founders: Sequence[Hello]) -> list[Member]:
    """Places those with the narrowest claims first, so that nobody takes what another asked for."""

    def priority(hello: Hello) -> tuple[bool, bool, bool, int]:
        return hello.task is None, not hello.devices, hello.rank is None, hello.rank or 0

    placement = Placement(settings)
    return [placement.place(hello) for hello in sorted(founders, key=priority)]


def first_plan(run_id: str, settings: JobSettings, founders: Sequence[Hello]) -> Plan:
    """Founders get the ranks that they want, and the others the free ones in ring order."""
    members = place_founders(settings, founders)
    topology, rings = _lay_rings(settings, members)
    plan = Plan(founders[0].job, run_id, 1, 1, topology.serialized(), tuple(members), rings)

    ranks = {hello.replica or hello.id: hello.rank for hello in founders if hello.rank is not None}
    free = iter(sorted(set(range(len(members))) - set(ranks.values())))
    for place in plan.ring_orders(topology.devices_per_task)[0]:
        if (holder := members[place].replica or members[place].id) not in ranks:
            ranks[holder] = next(free)
    members.sort(key=lambda member: (ranks[member.replica or member.id], member.index))
    return replace(plan, members=tuple(members))


def next_plan(plan: Plan, settings: JobSettings, members: Sequence[Member]) -> Plan:
    epoch = plan.epoch + 1
    if tuple(members) == plan.members:
        return replace(plan, epoch=epoch)
    topology, rings = _lay_rings(settings, members)
    return Plan(plan.job, plan.run_id, epoch, epoch, topology.serialized(), tuple(members), rings)


def _lay_rings(
    settings: JobSettings, members: Sequence[Member]
) -> tuple[Topology, tuple[Ring, ...]]:
    given = given_topology(settings)
    topology = given or _derive_topology(settings, members)
    tasks = task_order(given) if given else range(topology.num_tasks)
    width = topology.devices_per_task
    device_order = (*settings.device_order, *range(len(settings.device_order), width))
    held = {member.task * width + device for member in members for device in member.devices}
    rings = []
    for order in ring_orders(tasks, settings.subchunks, device_order):
        pred, rank = ring_tables([d for d in order if d in held], topology.num_tasks * width)
        rings.append(Ring(tuple(pred), tuple(rank)))
    return topology, tuple(rings)


def _derive_topology(settings: JobSettings, members: Sequence[Member]) -> Topology:
    """A line of tasks along x, with each task's devices as its cores."""
    tasks = 1 + max(member.task for member in members)
    fullest = 1 + max(max(member.devices) for member in members)
    width = max(fullest, settings.subchunks, len(settings.device_order))
    shape = (tasks, 1, 1, width)
    return Topology(shape, np.moveaxis(np.indices(shape), 0, -1).reshape(tasks, width, 4))
