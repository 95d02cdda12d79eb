"""Turns placed members into a plan."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ringfold_protos.permutations import ring_orders, ring_tables
from ringfold_protos.protocol.links import MeasuredLink
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_protos.protocol.plan import Member, Plan, Ring
from ringfold_protos.topology import Topology
from ringfold_server.planning.bottleneck import fastest_ring
from ringfold_server.planning.placement import Placement, given_topology
from ringfold_server.planning.sites import find_sites, rate_table
from ringfold_server.planning.tour import task_order


@dataclass(frozen=True)
class Observations:
    """What is known of the network between a run's hosts."""

    round_trip_seconds: float = 0.0
    """The longest that a probe has taken."""
    links: Collection[MeasuredLink] = ()


_NONE = Observations()


def place_founders(settings: JobSettings, founders: Sequence[Hello]) -> list[Member]:
    """Places those with the narrowest claims first, so that nobody takes what another asked for."""

    def priority(hello: Hello) -> tuple[bool, bool, bool, int]:
        return hello.task is None, not hello.devices, hello.rank is None, hello.rank or 0

    placement = Placement(settings)
    return [placement.place(hello) for hello in sorted(founders, key=priority)]


def first_plan(
    run_id: str, settings: JobSettings, founders: Sequence[Hello], seen: Observations = _NONE
) -> Plan:
    """Founders get the ranks that they want, and the others the free ones in ring order."""
    members = place_founders(settings, founders)
    plan = _laid_out(Plan(founders[0].job, run_id, 1, 1, b"", tuple(members), ()), settings, seen)

    ranks = {hello.replica or hello.id: hello.rank for hello in founders if hello.rank is not None}
    free = iter(sorted(set(range(len(members))) - set(ranks.values())))
    for place in _first_ring(plan):
        if (holder := members[place].replica or members[place].id) not in ranks:
            ranks[holder] = next(free)
    sites = dict(zip(members, plan.sites, strict=False))
    members.sort(key=lambda member: (ranks[member.replica or member.id], member.index))
    return replace(plan, members=tuple(members), sites=tuple(sites[m] for m in members if sites))


def next_plan(
    plan: Plan, settings: JobSettings, members: Sequence[Member], seen: Observations = _NONE
) -> Plan:
    epoch = plan.epoch + 1
    if tuple(members) == plan.members:
        return replace(plan, epoch=epoch)
    changed = replace(plan, epoch=epoch, membership=epoch, members=tuple(members))
    return _laid_out(changed, settings, seen)


def ring_hosts(plan: Plan) -> list[str]:
    """In the order in which the first ring reaches them."""
    return list(dict.fromkeys(plan.members[place].host for place in _first_ring(plan)))


def _first_ring(plan: Plan) -> tuple[int, ...]:
    return plan.ring_orders(Topology.parse(plan.topology).devices_per_task)[0]


def _laid_out(plan: Plan, settings: JobSettings, seen: Observations) -> Plan:
    """Gives the plan's members their topology, rings and sites."""
    members, given = plan.members, given_topology(settings)
    topology = given or _derive_topology(settings, members)
    host_of = {member.task: member.host for member in members}
    tasks = [task for task in (task_order(given) if given else sorted(host_of)) if task in host_of]
    hosts = list(dict.fromkeys([*(host_of[task] for task in tasks), *(m.host for m in members)]))
    round_trip_seconds = seen.round_trip_seconds if len(hosts) > 1 else 0.0
    site_of, bytes_per_second = dict[str, int](), 0.0
    if seen.links and len(hosts) > 1:
        site_of, bytes_per_second = _measured_ring(hosts, seen.links)
        positions = {host: position for position, host in enumerate(site_of)}
        tasks.sort(key=lambda task: positions[host_of[task]])
        own = (x for x in seen.links if x.source in site_of and x.target in site_of)
        round_trip_seconds = max((x.round_trip_seconds for x in own), default=round_trip_seconds)
    return replace(
        plan,
        topology=topology.serialized(),
        rings=_rings(settings, topology, tasks, members),
        sites=tuple(site_of[m.host] for m in members) if any(site_of.values()) else (),
        round_trip_seconds=round_trip_seconds,
        bytes_per_second=bytes_per_second,
    )


def _measured_ring(
    hosts: Sequence[str], links: Collection[MeasuredLink]
) -> tuple[dict[str, int], float]:
    """The hosts in ring order, with their sites, and the ring's slowest measured rate.

    A site that the ring enters twice counts as two. Schedules keep each site together, and would
    otherwise undo the ring's order.
    """
    rates = rate_table(hosts, links)
    sites = find_sites(rates)
    ring = fastest_ring(rates, sites)
    start = next((i for i, host in enumerate(ring) if sites[host] != sites[ring[i - 1]]), 0)
    stretches = itertools.groupby(ring[start:] + ring[:start], sites.__getitem__)
    site_of = {hosts[host]: site for site, (_, stretch) in enumerate(stretches) for host in stretch}
    return site_of, float(np.nan_to_num(np.fmin.reduce(rates[ring, np.roll(ring, 1)])))


def _rings(
    settings: JobSettings, topology: Topology, tasks: Sequence[int], members: Sequence[Member]
) -> tuple[Ring, ...]:
    width = topology.devices_per_task
    device_order = (*settings.device_order, *range(len(settings.device_order), width))
    held = {member.task * width + device for member in members for device in member.devices}
    rings = []
    for order in ring_orders(tasks, settings.subchunks, device_order):
        pred, rank = ring_tables([d for d in order if d in held], topology.num_tasks * width)
        rings.append(Ring(tuple(pred), tuple(rank)))
    return tuple(rings)


def _derive_topology(settings: JobSettings, members: Sequence[Member]) -> Topology:
    """A line of tasks along x, with each task's devices as its cores."""
    tasks = 1 + max(member.task for member in members)
    fullest = 1 + max(max(member.devices) for member in members)
    width = max(fullest, settings.subchunks, len(settings.device_order))
    shape = (tasks, 1, 1, width)
    return Topology(shape, np.moveaxis(np.indices(shape), 0, -1).reshape(tasks, width, 4))
