"""Starts each contender's workers, and gives the contenders turns. Those not in turn sleep."""

import argparse
import contextlib
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any, TypeVar

from ringfold.control.private_coordinator import PrivateCoordinator
from tests.support.cluster import Cluster, in_namespace
from tests.support.hosts import Hosts

T = TypeVar("T")

ROOT = Path(__file__).parents[1]
MPICH = ROOT / "build" / "mpich"
INTEL_MPI = ROOT / "build" / "impi"
BARE_LIBRARY = ROOT / "build" / "bare.so"
CONTENDERS = {
    "Ringfold": "benchmarks.contenders:Ringfold",
    "Gloo": "benchmarks.contenders:Gloo",
    "Open MPI": "benchmarks.contenders:Mpi",
    "MPICH": "benchmarks.contenders:Mpi",
    "Open MPI sm": "benchmarks.contenders:Mpi",
    "MPICH release_gather": "benchmarks.contenders:Mpi",
    "Intel MPI": "benchmarks.contenders:Mpi",
    "JAX psum": "benchmarks.contenders:JaxPsum",
    "bare C": "benchmarks.bare:BareC",
}
ONLY_ON = {
    **dict.fromkeys(["Gloo", "JAX psum"], "tcp"),
    **dict.fromkeys(["Open MPI sm", "MPICH release_gather"], "host"),
}
TRANSPORTS = {"host": "one host", "tcp": "TCP"}
_ANSWER_SECONDS = 900
_TURN_SECONDS = 0.15
# Small calls are timed in batches of about this many bytes, each call with its own array.
_BATCH_BYTES = 2 << 20
_MOST_IN_A_BATCH = 200


class Crew:
    def __init__(self, connections: Sequence[Connection]) -> None:
        self._connections = connections

    def ask(self, function: str, *arguments: Any) -> list[Any]:
        """Runs `module:function(contender, rank, size, *arguments)` on every worker."""
        for connection in self._connections:
            connection.send((function, arguments))
        return self.answers()

    def answers(self) -> list[Any]:
        if not all(connection.poll(_ANSWER_SECONDS) for connection in self._connections):
            raise TimeoutError("a benchmark worker does not answer")
        return [connection.recv() for connection in self._connections]


@dataclass(frozen=True)
class Placement:
    """Workers on separate hosts."""

    hosts: Hosts
    host_of_rank: Sequence[int]
    coordinator: str

    def of(self, rank: int) -> tuple[list[str], dict[str, str]]:
        """A rank's command prefix and variables."""
        return in_namespace(self.hosts.names[self.host_of_rank[rank]]), {
            "RINGFOLD_COORDINATOR": self.coordinator,
            "MASTER_ADDR": self.hosts.addresses[self.host_of_rank[0]],
            "GLOO_SOCKET_IFNAME": "eth0",
        }


@contextlib.contextmanager
def placed(hosts: Hosts, host_of_rank: Sequence[int]) -> Iterator[Placement]:
    with hosts, Cluster() as cluster:
        yield Placement(hosts, host_of_rank, hosts.start_coordinator(cluster).address)


@contextlib.contextmanager
def crew(
    name: str,
    size: int,
    transport: str = "tcp",
    *,
    contender: str | None = None,
    placement: Placement | None = None,
    **settings: str,
) -> Iterator[Crew]:
    """`transport` is "tcp" or "host". `settings` are further variables."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        control = str(folder / "control")
        listener = stack.enter_context(Listener(control, backlog=size))
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | settings
        env["RINGFOLD_JOB"] = folder.name  # Crews may share a coordinator.
        env["RINGFOLD_TRANSPORT"] = "tcp" if transport == "tcp" else "auto"
        if name.startswith("Ringfold") and placement is None:
            own = stack.enter_context(contextlib.closing(PrivateCoordinator.start()))
            env |= {"RINGFOLD_COORDINATOR": str(own.address), "RINGFOLD_TOKEN": own.token}
        worker = [sys.executable, "-m", "benchmarks.worker", control, contender or CONTENDERS[name]]
        worker += [str(size), str(free_ports(size))]
        if name == "Open MPI" and placement:
            launches = [_open_mpi_on_hosts(placement, folder)]
        elif name in _MPI_LAUNCHERS:
            launches = [_MPI_LAUNCHERS[name](size, transport)]
        else:
            places = (placement.of(rank) if placement else ([], {}) for rank in range(size))
            launches = [(p, v | {"BENCHMARK_RANK": str(r)}) for r, (p, v) in enumerate(places)]
        for prefix, variables in launches:
            process = subprocess.Popen(
                [*prefix, *worker], env=env | variables, cwd=ROOT, stdout=sys.stderr
            )
            stack.callback(_end, process)
        connections = [stack.enter_context(listener.accept()) for _ in range(size)]
        workers = Crew(connections)
        workers.answers()
        yield workers
        for connection in connections:
            connection.send(None)


@contextlib.contextmanager
def crews(names: Iterable[str], size: int, transport: str) -> Iterator[dict[str, Crew]]:
    """Of those that can use the transport."""
    with contextlib.ExitStack() as stack:
        able = (name for name in names if ONLY_ON.get(name, transport) == transport)
        yield {name: stack.enter_context(crew(name, size, transport)) for name in able}


def parser(description: str, sizes: str, names: Iterable[str]) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--sizes", type=each(parse_size), default=sizes)
    options.add_argument("--workers", type=each(int), default="2,4")
    options.add_argument("--transports", type=each(str), default=",".join(TRANSPORTS))
    options.add_argument(
        "--contenders", type=each(str), default=",".join(filter(is_installed, names))
    )
    options.add_argument("--turns", type=int, default=5)
    return options


def each(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item) for item in text.split(",")]


def is_installed(name: str) -> bool:
    return name != "Intel MPI" or (INTEL_MPI / "lib").is_dir()


def in_turns(measures: Mapping[str, Callable[[], float]], turns: int) -> dict[str, float]:
    """Each measure's median. They alternate, so that a slow minute of the machine hits all."""
    figures: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(turns):
        for name, measure in measures.items():
            figures[name].append(measure())
    return {name: statistics.median(values) for name, values in figures.items()}


def timer(workers: Crew, collective: str, nbytes: int) -> Callable[[], float]:
    """Measures the seconds of a call, as its slowest worker saw them."""

    def measure(batch: int, rounds: int) -> float:
        return max(workers.ask("benchmarks.worker:time_calls", collective, nbytes, batch, rounds))

    if nbytes >= 2**29:
        return lambda: measure(1, 1)
    batch = min(max(_BATCH_BYTES // nbytes, 1), _MOST_IN_A_BATCH)
    rough = measure(min(batch, 10), 1)
    batch = max(min(batch, int(_TURN_SECONDS / 3 / rough)), 1)
    rounds = min(max(int(_TURN_SECONDS / rough / batch), 2), 15)
    return lambda: measure(batch, rounds)


def time_in_turns(
    crews: Mapping[str, Crew], collective: str, nbytes: int, turns: int
) -> dict[str, float]:
    return in_turns({name: timer(one, collective, nbytes) for name, one in crews.items()}, turns)


def speed_up(seconds: Mapping[str, float], peers: Iterable[str] | None = None) -> float:
    """The fastest peer's time over Ringfold's. By default the peers are all the MPIs."""
    times = (seconds[name] for name in peers or _MPI_LAUNCHERS if name in seconds)
    return min(times, default=math.nan) / seconds["Ringfold"]


def ratio_table(title: str, sizes: Sequence[int], rows: Mapping[str, Sequence[float]]) -> None:
    heading(title, *map(show_size, sizes), "geometric mean")
    for name, ratios in rows.items():
        mean = math.prod(ratios) ** (1 / len(ratios))
        row(name, *(f"{ratio:.2f}" for ratio in (*ratios, mean)))


def show_setting(transport: str, workers: int) -> str:
    return f"{TRANSPORTS[transport]}, {workers}"


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    row("---", *["--:"] * (len(cells) - 1))


def show_size(nbytes: int) -> str:
    unit = min((nbytes.bit_length() - 1) // 10, 3)
    return f"{nbytes / 1024**unit:g} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def parse_size(text: str) -> int:
    unit = "BKMG".find(text[-1].upper())
    return int(float(text[:-1]) * 1024**unit) if unit >= 0 else int(text)


def patiently(connect: Callable[[], T]) -> T:
    for _ in range(600):
        with contextlib.suppress(ConnectionRefusedError):
            return connect()
        time.sleep(0.1)
    return connect()


def _open_mpi(size: int, transport: str) -> tuple[list[str], dict[str, str]]:
    command = [
        str(Path(sys.executable).with_name("mpirun")),
        "--allow-run-as-root",
        "-n",
        str(size),
    ]
    command += [
        "--mca",
        "pml",
        "ob1",
        "--mca",
        "btl",
        "tcp,self" if transport == "tcp" else "sm,self",
    ]
    command += ["--mca", "btl_tcp_if_include", "lo"]
    if size > len(os.sched_getaffinity(0)):
        command += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    return command, {}


def _open_mpi_on_hosts(placement: Placement, folder: Path) -> tuple[list[str], dict[str, str]]:
    """A script stands in for ssh, so Open MPI knows which ranks share a host, and shares memory."""
    hosts = placement.hosts
    hostfile, agent = folder / "hosts", folder / "enter"
    hostfile.write_text("".join(f"{hosts.addresses[host]}\n" for host in placement.host_of_rank))
    agent.write_text(
        "#!/bin/sh\nhost=$((${1##*.} - 1)); shift\n"
        f'exec ip netns exec {hosts.switch}-$host unshare --uts sh -c "hostname host$host; $*"\n'
    )
    agent.chmod(0o755)
    mpirun = Path(sys.executable).with_name("mpirun")
    options = (
        f"--allow-run-as-root -n {len(placement.host_of_rank)} --hostfile {hostfile} --map-by seq "
        f"--bind-to none --prtemca plm_ssh_agent {agent} --prtemca plm_ssh_no_tree_spawn 1 "
        "--mca pml ob1 --mca btl tcp,sm,self --mca mpi_yield_when_idle 1"
    )
    return [*in_namespace(hosts.switch), str(mpirun), *options.split()], {}


def _mpich(size: int, transport: str) -> tuple[list[str], dict[str, str]]:
    variables = {
        "MPI4PY_LIBMPI": str(MPICH / "lib" / "libmpi.so.12"),
        "LD_LIBRARY_PATH": str(MPICH / "lib"),
        # Not UCX, which misreads its peers' addresses under MPIR_CVAR_NOLOCAL.
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
    }
    if transport == "tcp":
        variables |= {"MPIR_CVAR_NOLOCAL": "1"}
    command = [str(MPICH / "bin" / "mpiexec"), "-hosts", "127.0.0.1", "-n", str(size)]
    if size > len(os.sched_getaffinity(0)):
        variables["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    else:
        command += ["-bind-to", "core"]
    return command, variables


def _open_mpi_sm(size: int, transport: str) -> tuple[list[str], dict[str, str]]:
    """Its collectives for shared memory. The better `xhc` is in no 5.0 release."""
    command, variables = _open_mpi(size, transport)
    return [*command, "--mca", "coll_sm_priority", "100"], variables


def _mpich_release_gather(size: int, transport: str) -> tuple[list[str], dict[str, str]]:
    command, variables = _mpich(size, transport)
    return command, variables | {
        "MPIR_CVAR_ALLREDUCE_COMPOSITION": "3",  # Wholly in shared memory.
        "MPIR_CVAR_ALLREDUCE_POSIX_INTRA_ALGORITHM": "release_gather",
    }


def _intel_mpi(size: int, transport: str) -> tuple[list[str], dict[str, str]]:
    """On one host it chooses its own shared-memory collectives, and it binds to cores itself."""
    variables = {
        "I_MPI_ROOT": str(INTEL_MPI),
        "MPI4PY_LIBMPI": str(INTEL_MPI / "lib" / "libmpi.so.12"),
        "LD_LIBRARY_PATH": str(INTEL_MPI / "lib"),
        "FI_PROVIDER_PATH": str(INTEL_MPI / "lib" / "libfabric"),
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
        "I_MPI_FABRICS": "ofi" if transport == "tcp" else "shm",
    }
    if transport == "tcp":
        # Its collectives would otherwise go through shared memory whatever the fabric.
        variables["I_MPI_COLL_INTRANODE"] = "pt2pt"
    if size > len(os.sched_getaffinity(0)):
        variables |= {"I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
    launcher = [str(INTEL_MPI / "bin" / "mpiexec.hydra"), "-launcher", "fork", "-iface", "lo"]
    return [*launcher, "-localhost", "127.0.0.1", "-hosts", "127.0.0.1", "-n", str(size)], variables


_MPI_LAUNCHERS = {
    "Open MPI": _open_mpi,
    "MPICH": _mpich,
    "Open MPI sm": _open_mpi_sm,
    "MPICH release_gather": _mpich_release_gather,
    "Intel MPI": _intel_mpi,
}


def free_ports(count: int) -> int:
    """The first of a row of free ports, below the range that the kernel hands out."""
    while True:
        first = random.randrange(20000, 30000)
        with contextlib.suppress(OSError):
            for port in range(first, first + count):
                socket.create_server(("127.0.0.1", port)).close()
            return first


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(20)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()
