"""What is known of the network between hosts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MeasuredLink:
    """One direction between two hosts. A rate of 0 means that neither could dial the other."""

    source: str
    target: str
    bytes_per_second: float
    round_trip_seconds: float = 0.0
