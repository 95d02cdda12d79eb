"""Flags that travel with the merges, such as a callback's wish to stop."""

import enum
from collections.abc import Iterable, Sequence

_FLAGS_OF_A_TOPIC = 8


class Topic(enum.IntEnum):
    """Where in a step a framework asks."""

    START = 0
    END = 1


class Wishes:
    def __init__(self) -> None:
        self.granted = 0
        """Those of any worker's that all have heard, and that nobody has acted on."""
        self._untold = 0

    def make(self, topic: Topic, flags: Iterable[bool]) -> None:
        self._untold |= sum(flag << place for place, flag in enumerate(flags, _first(topic)))

    def tell(self) -> int:
        untold, self._untold = self._untold, 0
        return untold

    def take(self, topic: Topic, count: int) -> Sequence[bool]:
        bits = [1 << _first(topic) + place for place in range(count)]
        flags = [bool(self.granted & bit) for bit in bits]
        self.granted &= ~sum(bits)
        return flags

    def load(self, granted: int) -> None:
        self.granted = granted


def _first(topic: Topic) -> int:
    return topic * _FLAGS_OF_A_TOPIC
