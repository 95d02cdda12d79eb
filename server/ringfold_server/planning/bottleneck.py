"""Orders hosts in a ring whose slowest link is as fast as can be found.

This is the bottleneck travelling salesman's problem. Small rings are solved exactly.
"""

import itertools
import random

import numpy as np

from ringfold_server.planning.sites import Indices, Rates, estimated

_MOST_HOSTS_SOLVED_EXACTLY = 8
# These bound the search for a larger ring. With 1,024 hosts, a rotation takes about 50 us.
_ROTATIONS = 8000
_ROTATIONS_FOR_ONE_LINK = 200


def fastest_ring(rates: Rates, sites: Indices, *, hopeful: bool = False) -> list[int]:
    """Every host once, from host 0. See `estimated` for `hopeful`."""
    rates = estimated(rates, sites, hopeful=hopeful)
    if len(rates) <= 3:
        return list(range(len(rates)))
    if len(rates) <= _MOST_HOSTS_SOLVED_EXACTLY:
        ring = _best_of_all(rates, sites)
    else:
        ring = _Search(rates, sites).improved(_greedy_ring(rates))
    return [int(host) for host in np.roll(ring, -int(np.argmin(ring)))]


def _best_of_all(rates: Rates, sites: Indices) -> Indices:
    """Of rings with the same slowest link, it takes the one that leaves its sites least often."""
    rings = np.array([(0, *rest) for rest in itertools.permutations(range(1, len(rates)))])
    successors = np.roll(rings, -1, axis=1)
    link_rates, crosses = rates[rings, successors], sites[rings] != sites[successors]
    if _are_distinct(rates, sites):
        # The links that leave a site share its uplink, so two of them get half of it each.
        leaves = crosses[:, :, None] & (sites[rings][:, :, None] == np.arange(sites.max() + 1))
        sharers = np.take_along_axis(leaves.sum(axis=1), sites[rings], axis=1)
        link_rates = link_rates / np.where(crosses, sharers, 1)
    seconds_a_byte = (1 / np.maximum(link_rates, 1)).sum(axis=1)
    best = np.lexsort((seconds_a_byte, crosses.sum(axis=1), -link_rates.min(axis=1)))[0]
    return np.asarray(rings[best])


def _are_distinct(rates: Rates, sites: Indices) -> bool:
    """Whether every link within a site is faster than every link between two."""
    crosses = sites[:, None] != sites
    within = rates[~crosses & ~np.eye(len(rates), dtype=bool)]
    return bool(crosses.any() and within.min() > rates[crosses].max())


def _greedy_ring(rates: Rates) -> Indices:
    """Always goes on by the fastest link, and so finishes each site before it leaves."""
    ring, is_unvisited = np.zeros(len(rates), np.intp), np.ones(len(rates), bool)
    for step in range(1, len(rates)):
        is_unvisited[ring[step - 1]] = False
        ring[step] = np.argmax(np.where(is_unvisited, rates[ring[step - 1]], -1))
    return ring


class _Search:
    """Replaces a ring's slowest link again and again, and never adds a link between sites."""

    def __init__(self, rates: Rates, sites: Indices) -> None:
        self._rates = rates
        self._sites = sites
        self._chance = random.Random(0)
        self._rotations_left = _ROTATIONS

    def improved(self, ring: Indices) -> Indices:
        # The links within sites get a turn of their own, since those between are all slower.
        for is_within_sites in (False, True):
            while self._rotations_left > 0:
                link_rates = self._rates[ring, np.roll(ring, -1)]
                if is_within_sites:
                    link_rates[self._crosses(ring, np.roll(ring, -1)) > 0] = np.inf
                slowest = int(np.argmin(link_rates))
                better = self._closed(np.roll(ring, -slowest - 1), link_rates[slowest])
                if better is None:
                    break
                ring = better
        return ring

    def _closed(self, path: Indices, too_slow: float) -> Indices | None:
        """Rotates a path (Pósa) until a link faster than `too_slow` joins its ends.

        A rotation links the last host to a pivot, and reverses all that follows the pivot.
        """
        for _ in range(min(_ROTATIONS_FOR_ONE_LINK, self._rotations_left)):
            self._rotations_left -= 1
            first, last, pivots, followers = path[:1], path[-1:], path[:-2], path[1:-1]
            added = self._crosses(pivots, last) + self._crosses(followers, first)
            removed = self._crosses(pivots, followers) + self._crosses(last, first)
            to_pivots = np.where(added <= removed, self._rates[last[0]][pivots], 0)
            closings = np.minimum(to_pivots, self._rates[first[0]][followers])
            if closings.max() > too_slow:
                return _rotated(path, int(np.argmax(closings)))
            if (usable := np.flatnonzero(to_pivots > too_slow)).size:
                path = _rotated(path, int(usable[self._chance.randrange(usable.size)]))
            if self._chance.random() < 0.5:
                path = path[::-1]
        return None

    def _crosses(self, sources: Indices, targets: Indices) -> Indices:
        return np.asarray(self._sites[sources] != self._sites[targets], np.intp)


def _rotated(path: Indices, pivot: int) -> Indices:
    return np.concatenate([path[: pivot + 1], path[:pivot:-1]])
