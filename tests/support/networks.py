"""Simulated measurements. Host i is named "i", and its worker has the id i."""

import itertools

import numpy as np

from ringfold_protos.protocol.links import MeasuredLink
from ringfold_protos.protocol.messages import Hello, JobSettings
from ringfold_server.planning.planner import ring_hosts


def founders(hosts, workers=None, **options):
    settings = JobSettings(workers or hosts, measure=True, **options)
    return [
        Hello(
            "job", i, f"w{i}", str(i), f"10.0.{i // 256}.{i % 256}:1", settings, timeout_seconds=9
        )
        for i in range(hosts)
    ]


def random_rates(hosts, seed):
    """From 10 Mbit/s to 10 Gbit/s, and different in each direction."""
    return 1.25 * 10 ** np.random.default_rng(seed).uniform(6, 9, (hosts, hosts))


def site_rates(sites, seed):
    """Pairs that are measured together share the uplinks, and so get anything from half of one."""
    chance, sites = np.random.default_rng(seed), np.array(sites)
    within, between = (chance.uniform(least, 1, (len(sites),) * 2) for least in (0.8, 0.5))
    return np.where(sites[:, None] == sites, 1.25e9 * within, 1.25e8 * between)


def links_of(rates):
    pairs, table = itertools.permutations(range(len(rates)), 2), rates.tolist()
    return [
        MeasuredLink(str(source), str(target), table[source][target]) for source, target in pairs
    ]


def ring_rates(plan, rates):
    ring = list(map(int, ring_hosts(plan)))
    return rates[ring, np.roll(ring, -1)]
