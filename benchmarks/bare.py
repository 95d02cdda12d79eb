"""The contender that runs bare.c, with the schedule that Ringfold would choose for each size."""

import ctypes
import functools
import mmap
import os
import socket
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.harness import BARE_LIBRARY, patiently
from benchmarks.worker import aligned
from ringfold.lowering import tuning
from ringfold.schedules import choice, direct
from ringfold.schedules.steps import Layout
from ringfold.transport import congestion

_SCHEDULES = {direct.exchange: 0, direct.star: 1}
_SHUFFLE = 2  # It also stands for the ring, which sends as many frames of the same sizes.


class _Method(ctypes.Structure):
    _fields_ = (
        ("schedule", ctypes.c_int),
        *((flag, ctypes.c_bool) for flag in ("has_barrier", "splices", "bypasses_cache")),
    )


class BareC:
    def __init__(self, rank: int, size: int, port: int) -> None:
        self.library = ctypes.CDLL(str(BARE_LIBRARY))
        self.barrier = self.library.barrier
        self.layout = Layout(rank, (tuple(range(size)),))
        self.links = _connected(rank, size, port)
        self.tuning, address = tuning.LOOPBACK, None
        if os.environ["RINGFOLD_TRANSPORT"] != "tcp":
            self.tuning, self.memory = tuning.SHARED_MEMORY, self._shared_memory()
            address = ctypes.byref(ctypes.c_char.from_buffer(self.memory))
        for link in self.links.values():
            link.setblocking(False)
        by_rank = (self.links[peer].fileno() if peer != rank else -1 for peer in range(size))
        shares_cores = size > len(os.sched_getaffinity(0))
        self.library.attach(rank, size, shares_cores, (ctypes.c_int * size)(*by_rank), address)

    def prepare_batch(self, arrays: Sequence[np.ndarray]) -> Callable[[], list[np.ndarray]]:
        nbytes, links, size = arrays[0].nbytes, self.tuning, self.layout.size
        method = _Method(
            _SCHEDULES.get(choice.all_reduce(self.layout, nbytes, links.costs), _SHUFFLE),
            nbytes > links.kept_bytes,
            nbytes >= links.zero_copy_from_bytes,
            links.bypasses_cache(2 * nbytes * size),
        )
        results = [aligned(array.size) for array in arrays]
        pointers = [
            (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in each))
            for each in (arrays, results)
        ]
        arguments = *pointers, len(arrays), ctypes.c_size_t(nbytes), ctypes.byref(method)
        return lambda: (self.library.all_reduce_each(*arguments), list(results))[1]

    def _shared_memory(self) -> mmap.mmap:
        """Rank 0 makes it, and keeps its descriptor open for the others to find."""
        if self.layout.rank == 0:
            descriptor = os.memfd_create("bare")
            os.ftruncate(descriptor, ctypes.c_size_t.in_dll(self.library, "shared_bytes").value)
            for link in self.links.values():
                link.sendall(f"/proc/{os.getpid()}/fd/{descriptor}".encode())
        else:
            descriptor = os.open(self.links[0].recv(100), os.O_RDWR)
        return mmap.mmap(descriptor, 0)


def _connected(rank: int, size: int, port: int) -> dict[int, socket.socket]:
    links = {}
    with socket.create_server(("127.0.0.1", port + rank)) as listener:
        congestion.stop_pacing(listener)
        for peer in range(rank):
            address = "127.0.0.1", port + peer
            links[peer] = patiently(functools.partial(_dial, address))
            links[peer].sendall(bytes([rank]))
        while len(links) < size - 1:
            link = listener.accept()[0]
            links[link.recv(1)[0]] = link
    for link in links.values():
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links


def _dial(address: tuple[str, int]) -> socket.socket:
    congestion.stop_pacing(link := socket.socket())
    link.connect(address)
    return link
