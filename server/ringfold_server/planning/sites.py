"""Turns measured links into a table of rates, and finds the sites in it."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from ringfold_protos.protocol.links import MeasuredLink

Rates = NDArray[np.float64]
"""Bytes a second between every two hosts, in the slower direction. NaN stands for unmeasured."""
Indices = NDArray[np.intp]

# Links that differ by less than this factor may differ only by the noise of measuring.
_LEAST_GAP = 1.7
# Measurements that share an uplink split it between them, which a gap this wide rises above.
_CLEAR_GAP = 3.0
# An unmeasured link counts for this share of those like it, so that a measured one is preferred.
_DOUBT = 0.6


def rate_table(hosts: Sequence[str], links: Iterable[MeasuredLink]) -> Rates:
    index = {host: number for number, host in enumerate(hosts)}
    known = [link for link in links if link.source in index and link.target in index]
    rates = np.full((len(hosts), len(hosts)), np.nan)
    sources, targets = [index[x.source] for x in known], [index[x.target] for x in known]
    rates[sources, targets] = [link.bytes_per_second for link in known]
    return np.asarray(np.fmin(rates, rates.T))


def find_sites(rates: Rates) -> Indices:
    """A number for each host's site.

    The fastest links that connect all hosts form a spanning tree. If its rates fall into a fast
    and a slow group, the slow ones are what lies between the sites. One slow pair makes no site,
    since the tree goes round it.
    """
    order, joining_rates = _spanning_tree(rates)
    descending = np.sort(joining_rates[joining_rates > 0])[::-1]
    gaps = descending[:-1] / descending[1:]
    sites = np.zeros(len(rates), np.intp)
    if gaps.size and gaps.max() >= _LEAST_GAP:
        # Of several levels the slowest counts, since that is where the time goes.
        slow = descending[1:][gaps >= min(gaps.max(), _CLEAR_GAP)][-1]
        sites[order] = np.cumsum((joining_rates > 0) & (joining_rates <= slow))
    return sites


def estimated(rates: Rates, sites: Indices, *, hopeful: bool) -> Rates:
    """Fills in each unmeasured link from the fastest that is known between the same two sites.

    If none is known, `hopeful` supposes that the two are really one site, so that a ring tries it.
    """
    sources, targets = np.nonzero(rates > 0)
    if not sources.size:
        return np.nan_to_num(rates, nan=1.0)
    known, count = rates[sources, targets], sites.max() + 1
    between = np.full((count, count), np.nan)
    np.fmax.at(between, (sites[sources], sites[targets]), known)
    within = np.median(known[sites[sources] == sites[targets]])
    np.fill_diagonal(between, within)
    between[np.isnan(between)] = within * _DOUBT if hopeful else known.min()
    return np.where(np.isnan(rates), _DOUBT * between[np.ix_(sites, sites)], rates)


def _spanning_tree(rates: Rates) -> tuple[Indices, Rates]:
    """Prim's algorithm: the hosts in the order that they join the tree, and at what rates.

    It takes in all of a site before it leaves, so each site is one stretch of the order.
    """
    order, joining_rates = np.zeros(len(rates), np.intp), np.zeros(len(rates))
    best, is_outside = np.zeros(len(rates)), np.ones(len(rates), bool)
    for step in range(len(rates)):
        host = order[step] = np.argmax(np.where(is_outside, best, -1))
        joining_rates[step], is_outside[host] = best[host], False
        best = np.fmax(best, rates[host])
    return order, joining_rates
