"""What an operator sees of a coordinator's jobs."""

from dataclasses import dataclass

from ringfold_protos.address import Address
from ringfold_protos.protocol.links import MeasuredLink, ring_pairs
from ringfold_protos.protocol.messages import PROTOCOL, Progress, Training
from ringfold_protos.text import printable

LINK_HEADINGS = ("measured from", "to", "rate", "round trip", "on the ring")
ENCRYPTED, IN_THE_CLEAR, ON_ONE_HOST = "encrypted", "in the clear", "on one host"
"""How the links of a run carry its bytes."""


def run_label(run_id: str, encryption: str) -> str:
    """Which of a job's runs this is, and how its bytes travel."""
    parts = run_id and f"run {run_id[:8]}", encryption and f"links {encryption}"
    return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    state: str
    """One of "running", "waiting", "late", "silent", "draining", "gone" and "joining"."""
    rank: int | None = None
    host: str = ""
    address: str = ""
    task: int | None = None
    devices: tuple[int, ...] = ()
    progress: Progress | None = None
    """The last that was heard of it."""
    site: int | None = None

    @property
    def host_label(self) -> str:
        host = Address.parse(self.address).host
        return host if self.site is None else f"{host} (site {self.site})"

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
class Straggler:
    """The worker that the others have lately waited for most."""

    name: str
    address: str
    seconds: float
    """How much longer than it the typical other worker waits."""
    per: str
    """What those seconds are for: a "step" of an `Elastic`, or else a "call"."""
    share: float
    """The same, as a share of the time."""

    @property
    def summary(self) -> str:
        lag = f"{self.seconds:.1f} s" if self.seconds >= 1 else f"{self.seconds * 1e3:.3g} ms"
        return (
            f"the others wait for {printable(self.name)} at {self.address}, by {lag} a {self.per} "
            f"({self.share:.0%} of their time)"
        )


@dataclass(frozen=True)
class JobStatus:
    job: str
    state: str
    """One of "starting", "running", "stuck", "recovering", "silent", "ended" and "orphaned"."""
    summary: str
    """One sentence. For a stuck job, it names the call and who is missing."""
    workers: tuple[WorkerStatus, ...]
    run_id: str = ""
    epoch: int = 0
    changes: tuple[Change, ...] = ()
    evictions: int = 0
    min_workers: int | None = None
    links: tuple[MeasuredLink, ...] = ()
    ring_hosts: tuple[str, ...] = ()
    """The order in which the rings visit the hosts, if they are laid from `links`."""
    straggler: Straggler | None = None
    training: Training | None = None
    encryption: str = ""
    """For a run: `ENCRYPTED`, `IN_THE_CLEAR` or `ON_ONE_HOST`."""
    evicted: tuple[str, ...] = ()
    """As that of an `EndedRun`."""

    @property
    def run_label(self) -> str:
        return run_label(self.run_id, self.encryption)

    def link_rows(self) -> list[tuple[str, ...]]:
        """Cells under `LINK_HEADINGS`: the ring's links in order, then the rest from the slowest.

        A host is shown as its workers' address, with its site if there are several.
        """
        names = {worker.host: worker.host_label for worker in self.workers if worker.address}
        positions = {pair: position for position, pair in enumerate(ring_pairs(self.ring_hosts))}

        def order(link: MeasuredLink) -> tuple[int, float]:
            return positions.get((link.source, link.target), len(positions)), link.bytes_per_second

        return [
            (
                names.get(link.source, link.source),
                names.get(link.target, link.target),
                f"{link.bytes_per_second / 125e3:,.0f} Mbit/s" if link.bytes_per_second else "cut",
                f"{link.round_trip_seconds * 1e3:.1f} ms" if link.bytes_per_second else "",
                "yes" if (link.source, link.target) in positions else "",
            )
            for link in sorted(self.links, key=order)
        ]

    def most_telling(self, most: int) -> list[WorkerStatus]:
        """That many workers in their usual order, among them first whoever holds the job up."""

        def interest(index: int) -> tuple[bool, bool]:
            worker = self.workers[index]
            straggles = self.straggler is not None and self.straggler.address == worker.address
            return not (straggles or worker.state in ("late", "silent")), worker.state == "gone"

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
    leader: str = ""
    """The address of the coordinator that leads, if its store is etcd."""
    problem: str = ""
    """Why the coordinator cannot write its store for now, and so settles no fault."""
