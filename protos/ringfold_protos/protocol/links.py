"""What is known of the network between hosts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MeasuredLink:
    """One direction between two hosts. A rate of 0 means that neither could dial the other."""

    source: str
    target: str
    bytes_per_second: float
    round_trip_seconds: float = 0.0


def ring_pairs(hosts: Sequence[str]) -> list[tuple[str, str]]:
    """Each host of a ring with its successor."""
    return list(itertools.pairwise((*hosts, *hosts[:1])))
