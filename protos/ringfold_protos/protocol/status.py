"""What an operator sees of a coordinator's jobs."""

from dataclasses import dataclass

from ringfold_protos.protocol.messages import PROTOCOL, Progress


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
    """The last that was heard of it."""

    @property
    def place(self) -> str:
        if self.task is None:
            return ""
        noun = "device" if len(self.devices) == 1 else "devices"
        devices = f", {noun} {','.join(map(str, self.devices))}" if self.devices else ""
        return f"task {self.task}{devices}"

    @property
    def last_call(self) -> str:
        if self.progress is None or self.progress.entered < 0:
            return ""
        return f"{self.progress.entered} ({self.progress.label})"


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
    min_workers: int | None = None

    def most_telling(self, most: int) -> list[WorkerStatus]:
        """That many workers in their usual order, among them first whoever holds the job up."""

        def interest(index: int) -> tuple[bool, bool]:
            state = self.workers[index].state
            return state not in ("late", "silent"), state == "gone"

        chosen = sorted(range(len(self.workers)), key=interest)[:most]
        return [self.workers[index] for index in sorted(chosen)]


@dataclass(frozen=True)
class EndedRun:
    job: str
    run_id: str
    lost_ranks: tuple[int, ...] = ()
    """The members whose loss ended it, if one did."""
    finishers: tuple[str, ...] = ()
    """Those that made its last call and then left in good order. With none, the run failed."""
    evicted: tuple[str, ...] = ()
    """The latest that it went on without, because they were dead, silent or late."""
    min_workers: int | None = None


@dataclass(frozen=True)
class Status:
    jobs: tuple[JobStatus, ...]
    protocol: int = PROTOCOL
    """The version that the coordinator asks of workers."""
    ended: tuple[EndedRun, ...] = ()
    """Recent runs, subgroups aside. It lets a launcher tell a finished job from one never begun."""
