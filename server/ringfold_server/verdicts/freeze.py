"""A frozen epoch: the reports that have come for it."""

from dataclasses import dataclass, field

from ringfold_protos.protocol.messages import Cause, Report

Link = frozenset[int]
"""The ids of its two ends."""


@dataclass
class Freeze:
    since: float
    reports: dict[int, Report] = field(default_factory=dict)
    waiting_since: dict[int, float] = field(default_factory=dict)
    """When each member first said that it is in a call."""
    unreachable: set[int] = field(default_factory=set)
    timed_out_call: int | None = None
    describing: bool = False
    """Whether the members were asked for the details of their calls."""
    probed_links_at: float | None = None
    """When all members were asked to probe the ends of the links that keep failing."""
    failed_probes: set[Link] = field(default_factory=set)

    def add(self, worker: int, report: Report, now: float) -> None:
        self.reports[worker] = report
        self.unreachable.update(report.unreachable)
        if report.is_in_call:
            self.waiting_since.setdefault(worker, now)
        if report.cause is Cause.TIMEOUT:
            self.timed_out_call = max(report.entered, self.timed_out_call or 0)
