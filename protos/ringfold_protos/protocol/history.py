"""What an operator sees of past and present runs. Times are seconds since 1970, in UTC."""

from dataclasses import dataclass
from datetime import datetime

RUNNING = "running"
FINISHED = "finished"
FAILED = "failed"
STOPPED = "stopped"
"""An operator ended it."""
PREEMPTED = "preempted"
"""Its last workers left on notice, having saved what there was to save."""
UNKNOWN = "unknown"
"""No member has called since the coordinator restarted. If one does, it is running again."""
LOST = "lost"
"""Its members fell silent. Should they wake, it is running again."""


@dataclass(frozen=True)
class MemberChange:
    """The start of a run is its first."""

    epoch: int
    reason: str
    workers: int | None = None
    """How many it left. This and `time` are None in what a store of version 1 held."""
    time: float | None = None


@dataclass(frozen=True)
class RunHistory:
    job: str
    run_id: str
    outcome: str
    reason: str = ""
    started_at: float | None = None
    ended_at: float | None = None
    changes: tuple[MemberChange, ...] = ()
    earlier_changes: int = 0
    """How many came before `changes`, and are no longer kept or were not asked for."""
    encryption: str = ""
    """As in its status when it last spanned hosts. Empty if it never started, or before 0.3."""


@dataclass(frozen=True)
class History:
    runs: tuple[RunHistory, ...]
    """In the order in which they started. Subgroups have none."""


def local_time(time: float | None) -> str:
    if time is None:
        return "an unknown time"
    return datetime.fromtimestamp(time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
