"""A frozen epoch: the reports that have come, and the members that cannot be waited for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ringfold_protos.protocol.messages import Cause, Report
from ringfold_server.runs.actions import Departure
from ringfold_server.runs.presence import Presence

# After a timeout, a member that cannot even report within this long is one of the late ones.
_LATE_REPORT_SECONDS = 2.0


@dataclass(frozen=True)
class Loss:
    reason: str
    """Completes a sentence that starts with the member's name."""
    is_late: bool = False


@dataclass
class Freeze:
    since: float
    reports: dict[int, Report] = field(default_factory=dict)
    unreachable: set[int] = field(default_factory=set)
    timed_out_call: int | None = None
    describing: bool = False
    """Whether the members were asked for the details of their calls."""
    probing_since: float | None = None

    def add(self, worker: int, report: Report) -> None:
        self.reports[worker] = report
        self.unreachable.update(report.unreachable)
        if report.cause is Cause.TIMEOUT:
            self.timed_out_call = max(report.entered, self.timed_out_call or 0)

    def losses(
        self,
        presence: Presence,
        leavers: Mapping[int, Departure],
        *,
        dead_after: float,
        timeout: float,
        now: float,
    ) -> dict[int, Loss]:
        """The members that the verdict goes without, as things stand."""
        losses = {worker: Loss(leaver.reason) for worker, leaver in leavers.items()}
        for worker in presence.silent(dead_after, now):
            losses[worker] = Loss(f"was silent for {dead_after:g} s")
        for worker, absence in presence.absent.items():
            if absence.hung_up and worker in self.unreachable:
                losses[worker] = Loss("died, or was cut off")

        late = Loss(f"did not make the call within {timeout:g} s", is_late=True)
        wait_seconds = timeout if self.timed_out_call is None else _LATE_REPORT_SECONDS
        for worker in presence.connected:
            report = self.reports.get(worker)
            if report is None:
                if now - self.since >= wait_seconds:
                    losses[worker] = late
            elif self.timed_out_call is not None and report.entered < self.timed_out_call:
                losses[worker] = late
        return losses
