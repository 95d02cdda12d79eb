"""How the earlier attempts at one call failed. It tells a link that broke from one that is cut."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from ringfold_server.verdicts.freeze import Link


@dataclass(frozen=True)
class Failures:
    """Those of one link."""

    count: int
    unbroken_since: float
    """Every attempt since then has failed about as soon as it could."""


@dataclass(frozen=True)
class Retries:
    call: int = -1
    since: float = 0.0
    """When the call first failed, or last timed out."""
    retried_at: float = 0.0
    links: Mapping[Link, Failures] = field(default_factory=dict)
    never_crossed: frozenset[Link] | None = None
    """The links on which every round of probes has failed, once there has been one."""
    timeouts: int = 0
    """Those for which nobody was late."""
    excuses: int = 0
    """The timeouts for which only members that were themselves kept waiting were late."""

    def of_call(self, call: int, now: float) -> "Retries":
        return self if call == self.call else Retries(call, since=now, retried_at=now)

    def with_probes(self, failed: Iterable[Link]) -> "Retries":
        earlier = self.never_crossed
        return replace(
            self,
            never_crossed=frozenset(failed) if earlier is None else earlier.intersection(failed),
        )

    def with_failures(self, links: Iterable[Link], now: float, *, is_unbroken: bool) -> "Retries":
        known = {
            link: each if is_unbroken else replace(each, unbroken_since=now)
            for link, each in self.links.items()
        }
        for link in links:
            earlier = known.get(link, Failures(0, now))
            known[link] = replace(earlier, count=earlier.count + 1)
        return replace(self, links=known)
