"""Tells a link that broke once from one that stays cut, and chooses whom that costs."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

Pair = frozenset[int]

_STRIKES = 3


@dataclass(frozen=True)
class LinkFaults:
    """The links between live members that have failed since a call last committed."""

    committed: int
    since: float
    pairs: frozenset[Pair] = frozenset()
    strikes: int = 0

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(sorted({worker for pair in self.pairs for worker in pair}))

    def again(self, pairs: frozenset[Pair]) -> "LinkFaults":
        return LinkFaults(self.committed, self.since, self.pairs | pairs, self.strikes + 1)

    def culprit(self, ranks: Mapping[int, int], wait_seconds: float, now: float) -> int | None:
        """Once the faults have persisted: the end with more failed links, else the higher rank."""
        if self.strikes < _STRIKES or now - self.since < wait_seconds:
            return None
        failed_links = Counter(worker for pair in self.pairs for worker in pair)
        return max(failed_links, key=lambda worker: (failed_links[worker], ranks[worker]))
