"""Chooses which pairs of hosts to measure."""

import ipaddress
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence

from ringfold_protos.address import Address
from ringfold_protos.protocol.links import MeasuredLink, ring_pairs
from ringfold_server.planning.bottleneck import fastest_ring
from ringfold_server.planning.sites import find_sites, rate_table

Pair = tuple[str, str]

MOST_HOSTS_MEASURED_FULLY = 32
_MOST_CANDIDATE_RINGS = 24


def among_founders(
    hosts: Sequence[str], links: Callable[[], Iterable[MeasuredLink]]
) -> Iterator[list[Pair]]:
    """Batches of pairs. Measure each before asking for the next, which depends on `links()`.

    Give `hosts` in the order of their addresses, in which sites are often already apart.
    """
    if len(hosts) <= MOST_HOSTS_MEASURED_FULLY:
        yield list(itertools.combinations(hosts, 2))
        return
    yield ring_pairs(hosts)
    # If addresses alternate between sites, the first ring shows no fast link at all.
    yield ring_pairs(random.Random(0).sample(hosts, len(hosts)))
    tried: list[str] = []
    for _ in range(_MOST_CANDIDATE_RINGS):
        rates = rate_table(hosts, links())
        ring = [hosts[each] for each in fastest_ring(rates, find_sites(rates), hopeful=True)]
        if ring == tried:
            return
        yield ring_pairs(tried := ring)


def for_joiner(host: str, ring_hosts: Sequence[str]) -> list[Pair]:
    """Its links to all of a small ring, or to hosts spread evenly round a large one."""
    stride = 1 + max(len(ring_hosts) - 1, 0) // MOST_HOSTS_MEASURED_FULLY
    return [(host, other) for other in ring_hosts[::stride] if other != host]


def address_order(address: str) -> tuple[bytes, str]:
    """Sorts numeric addresses by their value, and names by their text."""
    host = Address.parse(address).host
    try:
        return ipaddress.ip_address(host).packed, ""
    except ValueError:
        return b"", host
