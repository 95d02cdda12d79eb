"""`ringfold.torch.Elastic` beside DDP on Gloo and torchft: healthy steps, memory, kills and joins.

The slow link needs root, and torchft the environment that `make bench-elastic` gives it.
"""

import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, Listener
from typing import Any, NamedTuple

from benchmarks import harness
from ringfold.control.private_coordinator import PrivateCoordinator
from tests.support.hosts import Hosts, can_make_hosts

TORCHFT = harness.ROOT / "build" / "torchft" / "bin"
TURNS = 9
FAULTS = 6
STEPS = 6
"""In each turn, and round each fault."""

Place = Callable[[int], tuple[list[str], Mapping[str, str]]]


class Attempt(NamedTuple):
    steps: int
    """How many had been kept by its end."""
    end: float
    drawn: int
    used: int
    workers: int


class Job:
    def __init__(self, kind: str, size: int, held: contextlib.ExitStack, place: Place) -> None:
        self.workers: list[Connection] = []
        self.attempts: list[list[Attempt]] = []
        self.steps = 0
        self._kind, self._size, self._held, self._place = kind, size, held, place
        self._control = held.enter_context(tempfile.TemporaryDirectory()) + "/control"
        self._listener = held.enter_context(Listener(self._control, backlog=size))
        self._port = harness.free_ports(1)
        self._ranks = itertools.count()
        self.add_workers(size)
        self.train(3)

    def add_workers(self, count: int) -> None:
        """Returns once they have started up."""
        python = TORCHFT / "python" if self._kind == "Torchft" else sys.executable
        new = []
        for rank in itertools.islice(self._ranks, count):
            prefix, variables = self._place(rank)
            arguments = map(str, (self._control, self._kind, rank, self._size, self._port))
            env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables
            command = [*prefix, python, "-m", "benchmarks.trainers", *arguments]
            start(self._held, command, env=env, cwd=harness.ROOT)
            new.append(self._held.enter_context(self._listener.accept()))
        for worker in new:
            worker.recv()
        self.workers += new

    def ask(self, *request: Any) -> list[Any]:
        for worker in self.workers:
            worker.send(request)
        return [worker.recv() for worker in self.workers]

    def train(self, steps: int, *, kills: bool = False, joins: bool = False) -> list[float]:
        """The seconds from each kept step to the next, for the slowest worker that stayed."""
        first, self.steps = self.steps, self.steps + steps
        victim, veterans = self.workers[0] if kills else None, self.workers[: -1 if joins else None]
        if joins:
            self.workers[-1].send(("train", self.steps, None))
            time.sleep(0.5)  # It is waiting by the time that the others go on.
        ends = [time.monotonic()]
        for worker in veterans:
            worker.send(("train", self.steps, first + 2 if worker is victim else None))
        attempts = {w: [Attempt(*each) for each in iter(w.recv, None)] for w in self.workers}
        self.attempts += attempts.values()
        self.workers = [worker for worker in self.workers if worker is not victim]
        witnesses = [attempts[worker] for worker in veterans if worker is not victim]
        for step in range(first + 1, self.steps + 1):
            ends.append(max(min(a.end for a in each if a.steps >= step) for each in witnesses))
        return [later - earlier for earlier, later in itertools.pairwise(ends)]


def start(held: contextlib.ExitStack, command: list[Any], **options: Any) -> None:
    log = None if os.environ.get("VERBOSE") else subprocess.DEVNULL
    process = held.enter_context(subprocess.Popen(command, stdout=log, stderr=log, **options))
    held.callback(process.kill)


@contextlib.contextmanager
def on_loopback(kind: str, size: int, transport: str = "tcp") -> Iterator[Job]:
    with contextlib.ExitStack() as held:
        env = {"RINGFOLD_TRANSPORT": transport}
        if kind == "Ringfold":
            own = held.enter_context(
                contextlib.closing(PrivateCoordinator.start(log=subprocess.DEVNULL))
            )
            env |= {"RINGFOLD_COORDINATOR": str(own.address), "RINGFOLD_TOKEN": own.token}
        elif kind == "Torchft":
            address = f"127.0.0.1:{harness.free_ports(1)}"
            tuning = "--heartbeat_timeout_ms=500 --join_timeout_ms=1000 --quorum_tick_ms=10"
            start(
                held,
                [
                    TORCHFT / "torchft_lighthouse",
                    f"--bind={address}",
                    "--min_replicas=2",
                    *tuning.split(),
                ],
            )
            env["TORCHFT_LIGHTHOUSE"] = f"http://{address}"
        yield Job(kind, size, held, lambda rank: ([], env))


def compare_healthy(title: str, jobs: Mapping[str, Job]) -> None:
    steps = {
        name: lambda job=job: statistics.median(job.train(STEPS)) for name, job in jobs.items()
    }
    seconds = harness.in_turns(steps, TURNS)
    digests = [digest for job in jobs.values() for digest in job.ask("digest")]
    assert max(digests) - min(digests) < 1e-3, f"the parameters differ: {digests}"
    harness.heading(title, "step (ms)", "DDP / this", "peak (MiB)", "over start-up (MiB)")
    for name, job in jobs.items():
        speed = f"{seconds[name] * 1e3:.0f}", f"{seconds['DDP on Gloo'] / seconds[name]:.2f}"
        harness.row(name, *speed, *(f"{mib:.0f}" for mib in max(job.ask("memory"))))


def loopback() -> None:
    contenders = {
        "DDP on Gloo": on_loopback("Ddp", 2),
        "torchft": on_loopback("Torchft", 2),
        "Ringfold, TCP": on_loopback("Ringfold", 2),
        "Ringfold, shared memory": on_loopback("Ringfold", 2, "auto"),
    }
    with contextlib.ExitStack() as held:
        jobs = {name: held.enter_context(each) for name, each in contenders.items()}
        compare_healthy("2 workers, loopback", jobs)


def slow_link() -> None:
    if not can_make_hosts():
        print("\nThe slow link is left out, since it needs root and iproute2.")
        return
    with harness.placed(Hosts(2), (0, 1)) as placement, contextlib.ExitStack() as held:
        placement.hosts.limit("1gbit")
        kinds = {"DDP on Gloo": "Ddp", "Ringfold, TCP": "Ringfold"}
        compare_healthy(
            "2 workers, 1 Gbit/s", {n: Job(k, 2, held, placement.of) for n, k in kinds.items()}
        )


def faults() -> None:
    """A kill's pause is its step's time less a healthy one's of 3 workers, and so is a join's."""
    columns = "steps kept", "samples lost", "healthy (ms)", "each kill (ms)", "each join (ms)"
    harness.heading(f"3 workers, {FAULTS} kills and joins", *columns)
    reductions, broadcasts, stops = [], [], []
    for name, kind in {"torchft": "Torchft", "Ringfold, TCP": "Ringfold"}.items():
        healthy, kills, joins = [], [], []
        with on_loopback(kind, 3) as job:
            for _ in range(FAULTS):
                healthy += job.train(STEPS)
                kills.append(max(job.train(STEPS, kills=True)))
                if kind == "Ringfold":
                    reductions.append(max(job.ask("time_call", "all_reduce")))
                job.add_workers(1)
                joins.append(max(job.train(STEPS, joins=True)))
                if kind == "Ringfold":
                    stops.append(max(job.ask("longest_stop", STEPS)[:-1]))
                    broadcasts.append(max(job.ask("time_call", "broadcast")))
            assert len(set(job.ask("digest"))) == 1, "the parameters differ"
        usual = statistics.median(healthy)
        attempts = [attempt for each in job.attempts for attempt in each]
        lost = sum(attempt.drawn - attempt.used for attempt in attempts)
        # A step that is thrown away shows as two attempts that end on the same count.
        repeats = {
            b.steps
            for each in job.attempts
            for a, b in itertools.pairwise(each)
            if a.steps == b.steps and b.workers
        }
        pauses = (", ".join(f"{(s - usual) * 1e3:.0f}" for s in each) for each in (kills, joins))
        kept = f"{job.steps} of {job.steps + len(repeats)}"
        harness.row(name, kept, lost, f"{usual * 1e3:.0f}", *pauses)
    reduction, broadcast = (statistics.median(each) * 1e3 for each in (reductions, broadcasts))
    print(f"\nThe survivors reduce the gradients in {reduction:.0f} ms.", end=" ")
    print(f"A broadcast of the state to all three takes {broadcast:.0f} ms.")
    stopped = ", ".join(f"{each * 1e3:.0f}" for each in stops)
    print(f"Of each join's pause, Ringfold's veterans stood between two steps for {stopped} ms.")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("loopback", "slow_link", "faults"):
        globals()[part]()
