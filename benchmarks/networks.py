"""All-reduce on long, uneven and shared links, what protection costs, and planning. It needs root.

Name the parts to run, or none for all.
"""

import contextlib
import ctypes
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.contenders import Ringfold
from ringfold import _native
from ringfold_server.planning.planner import Observations, first_plan
from tests.support import networks
from tests.support.hosts import Hosts
from tests.support.wan import Line, Wan

PEERS = ("Gloo", "Open MPI")
TURNS = 3
PLANNED_HOSTS = 1024
_CIPHER_BYTES, _CIPHER_ROUNDS = 256 << 10, 200


@dataclass(frozen=True)
class Case:
    title: str
    nbytes: int
    least_seconds: float
    """The time for what the best schedule sends over its slowest link, and one round trip."""


def compare(
    line_of: Callable[[int, int], Line], host_of_rank: Sequence[int], *cases: Case, measure: bool
) -> None:
    wan, size = Wan(1 + max(host_of_rank), line_of), len(host_of_rank)
    with harness.placed(wan, host_of_rank) as placement, contextlib.ExitStack() as held:
        options: dict[str, Any] = {"placement": placement, "RINGFOLD_MEASURE": str(int(measure))}
        crews = {
            name: held.enter_context(harness.crew(name, size, "host", **options))
            for name in (*PEERS, "Ringfold")
        }
        for case in cases:
            timers = {name: _one_call(each, case.nbytes) for name, each in crews.items()}
            seconds = harness.in_turns(timers, TURNS)
            shares = (f"{case.least_seconds / each:.2f}" for each in seconds.values())
            title = f"{case.title}, {harness.show_size(case.nbytes)}"
            harness.row(title, f"{case.least_seconds * 1e3:.0f}", *shares)


def _one_call(workers: harness.Crew, nbytes: int) -> Callable[[], float]:
    """Small calls go in a batch, since a barrier lets its workers go at different times."""
    batch = 10 if nbytes < 2**20 else 1
    return lambda: max(workers.ask("benchmarks.worker:time_calls", "all_reduce", nbytes, batch, 1))


def long_link() -> None:
    title = "1 Gbit/s, 80 ms round trip"
    large, small = Case(title, 64 << 20, (64 << 20) * 8 / 1e9 + 0.08), Case(title, 4 << 10, 0.08)
    compare(lambda *_: Line(1e9, 0.04), (0, 1), large, small, measure=False)


def slow_pair() -> None:
    case = Case("5 hosts at 100 Mbit/s, one pair at 10", 4 << 20, 1.6 * (4 << 20) * 8 / 100e6)
    compare(
        lambda *pair: Line(10e6 if set(pair) == {1, 2} else 100e6), range(5), case, measure=True
    )


def two_sites() -> None:
    """The ranks alternate between the sites."""
    uplinks = [Line(100e6, 0.005) for _ in range(2)]

    def line_of(source: int, target: int) -> Line:
        return Line(1e9) if source % 2 == target % 2 else uplinks[source % 2]

    case = Case("2 sites of 2 hosts, sharing 100 Mbit/s", 16 << 20, (16 << 20) * 8 / 100e6 + 0.01)
    compare(line_of, range(4), case, measure=True)


def two_by_two() -> None:
    """The ranks of a host are neighbours, which suits the peers best."""
    case = Case("2 hosts of 2 workers, 200 Mbit/s", 16 << 20, (16 << 20) * 8 / 200e6)
    compare(lambda *_: Line(200e6), (0, 0, 1, 1), case, measure=False)


def protection() -> None:
    kinds = {
        "unchecked": {"contender": "benchmarks.networks:Unchecked", "RINGFOLD_ENCRYPT": "0"},
        "checksums": {"RINGFOLD_ENCRYPT": "0"},
        "TLS": {},
    }
    with harness.placed(Hosts(2), (0, 1)) as placement, contextlib.ExitStack() as held:
        crews = {
            name: held.enter_context(harness.crew("Ringfold", 2, placement=placement, **options))
            for name, options in kinds.items()
        }
        print(f"\n{_native.OPENSSL_VERSION}")
        columns = (f"{name} (us)" for name in (*kinds, "the cipher"))
        harness.heading("unshaped link", *columns, "TLS / checksums", "TLS / those and the cipher")
        for nbytes in (4 << 10, 256 << 10, 4 << 20, 64 << 20):
            timers = {
                name: harness.timer(each, "all_reduce", nbytes) for name, each in crews.items()
            }
            timers["cipher"] = lambda nbytes=nbytes: max(
                crews["TLS"].ask("benchmarks.networks:cipher_seconds", nbytes)
            )
            _, plain, encrypted, cipher = seconds = harness.in_turns(timers, 9).values()
            ratios = (f"{encrypted / each:.2f}" for each in (plain, plain + cipher))
            harness.row(
                harness.show_size(nbytes), *(f"{each * 1e6:,.0f}" for each in seconds), *ratios
            )


def cipher_seconds(contender: Any, rank: int, size: int, nbytes: int) -> float:
    """Each of 2 workers encrypts and decrypts so many bytes in a call. This times only that, in
    the same library, on a buffer that stays in the cache."""
    crypto = ctypes.CDLL(_native.extension.__file__)
    crypto.EVP_CIPHER_CTX_new.restype = crypto.EVP_aes_128_gcm.restype = ctypes.c_void_p
    data, written, seconds = ctypes.create_string_buffer(_CIPHER_BYTES), ctypes.c_int(), 0.0
    for encrypts in (0, 1):
        context = ctypes.c_void_p(crypto.EVP_CIPHER_CTX_new())
        crypto.EVP_CipherInit(
            context, ctypes.c_void_p(crypto.EVP_aes_128_gcm()), data, data, encrypts
        )
        contender.barrier()
        start = time.perf_counter()
        for _ in range(_CIPHER_ROUNDS):
            assert crypto.EVP_CipherUpdate(context, data, ctypes.byref(written), data, len(data))
        seconds += time.perf_counter() - start
        crypto.EVP_CIPHER_CTX_free(context)
    return seconds * nbytes / (_CIPHER_ROUNDS * len(data))


class Unchecked(Ringfold):
    """No setting turns checksums off, so this takes them out of its links."""

    def __init__(self, rank: int, size: int, port: int) -> None:
        _native.LinkEnd.checked = _native.LinkEnd.plain
        super().__init__(rank, size, port)


def planning() -> None:
    sites = np.random.default_rng(0).integers(8, size=PLANNED_HOSTS)
    tables = {
        "8 sites": networks.site_rates(sites, seed=0),
        "random rates": networks.random_rates(PLANNED_HOSTS, seed=0),
    }
    harness.heading(f"{PLANNED_HOSTS} hosts, every pair", "plan (s)", "slowest link / a bound")
    for name, rates in tables.items():
        founders, seen = networks.founders(PLANNED_HOSTS), Observations(0, networks.links_of(rates))
        start = time.perf_counter()
        plan = first_plan("run", founders[0].settings, founders, seen)
        seconds, either_way = time.perf_counter() - start, np.minimum(rates, rates.T)
        np.fill_diagonal(either_way, 0)
        # A ring uses two links of every host, and some link between sites.
        bound = np.sort(either_way)[:, -2].min()
        if plan.sites:
            bound = either_way[sites[:, None] != sites].max()
        slowest = networks.ring_rates(plan, either_way).min()
        harness.row(name, f"{seconds:.2f}", f"{slowest / bound:.2f}")


def main() -> None:
    shaped, others = (long_link, slow_pair, two_sites, two_by_two), (protection, planning)
    wanted = [each for each in (*shaped, *others) if each.__name__ in sys.argv[1:]]
    if not wanted or wanted[0] in shaped:
        harness.heading("the least time over the time taken", "least (ms)", *PEERS, "Ringfold")
    for part in wanted or (*shaped, *others):
        part()


if __name__ == "__main__":
    main()
