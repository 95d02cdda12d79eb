"""What an operator sees of a coordinator's jobs."""

from dataclasses import dataclass

from ringfold_protos.messages import Progress


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    state: str
    """One of "running", "waiting" for others, "late" for them, "silent", "gone", or "joining"."""
    rank: int | None = None
    host: str = ""
    address: str = ""
    task: int | None = None
    devices: tuple[int, ...] = ()
    progress: Progress | None = None


@dataclass(frozen=True)
class Change:
    """Why the members of `epoch` differ from those before."""

    epoch: int
    reason: str


@dataclass(frozen=True)
class JobStatus:
    job: str
    state: str
    """One of "starting", "running", "stuck", "recovering", "ended" and "orphaned"."""
    summary: str
    """One sentence. For a stuck job, it names the call and who is missing."""
    workers: tuple[WorkerStatus, ...]
    run_id: str = ""
    epoch: int = 0
    changes: tuple[Change, ...] = ()
    evictions: int = 0


@dataclass(frozen=True)
class Status:
    jobs: tuple[JobStatus, ...]
