"""Each library behind one face, in its best ordinary configuration. This runs in the workers.

A contender's `prepare(collective, x)` returns a function that makes one call and returns the
result. Whatever can be done before the clock starts, such as allocating, is done in `prepare`.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.worker import aligned

Call = Callable[[], Any]


class Ringfold:
    """A plain call: the result is a new array, and the input stays intact."""

    def __init__(self, rank: int, size: int, port: int) -> None:
        import ringfold

        self.group = ringfold.attach(workers=size, rank=rank)
        self.barrier = self.group.barrier
        self.adding = ringfold.Reducer(lambda a, b: a + b)

    def prepare(self, collective: str, x: np.ndarray) -> Call:
        group = self.group
        if collective == "all_reduce_tree":
            leaves = [leaf.copy() for leaf in np.array_split(x, 1000)]
            return lambda: group.all_reduce(leaves)
        if collective == "broadcast_in_place":
            return lambda: group.broadcast(x, out=x)
        if collective == "all_reduce_reducer":
            return lambda: group.all_reduce(x, self.adding)
        if collective.startswith("all_reduce_"):
            compress = collective.removeprefix("all_reduce_")
            return lambda: group.all_reduce(x, compress=compress)
        if collective == "round_trip":
            send, recv = group.send, group.recv
            if group.rank == 0:
                return lambda: send(x, 1) or recv(x, 1)
            return lambda: send(echo := recv(x, 0), 0) or echo
        call = getattr(group, collective)
        return lambda: call(x)


class JittedRingfold(Ringfold):
    def __init__(self, rank: int, size: int, port: int) -> None:
        import jax

        import ringfold.jax

        super().__init__(rank, size, port)
        self.jax = jax
        self.all_reduce = jax.jit(lambda x: ringfold.jax.all_reduce(x, self.group))

    def prepare(self, collective: str, x: np.ndarray) -> Call:
        on_device = self.jax.device_put(x)
        return lambda: self.all_reduce(on_device).block_until_ready()


class Gloo:
    """In place."""

    backend = "gloo"

    def __init__(self, rank: int, size: int, port: int) -> None:
        import torch
        import torch.distributed as dist

        host = os.environ.get("MASTER_ADDR", "127.0.0.1")
        dist.init_process_group(self.backend, f"tcp://{host}:{port}", rank=rank, world_size=size)
        self.torch, self.dist, self.rank, self.size = torch, dist, rank, size
        self.barrier = dist.barrier

    def prepare(self, collective: str, x: np.ndarray) -> Call:
        all_reduce, tensor = self.dist.all_reduce, self.torch.from_numpy(x)
        return lambda: all_reduce(tensor) or tensor


class TorchRingfold(Gloo):
    backend = "ringfold"

    def __init__(self, rank: int, size: int, port: int) -> None:
        import ringfold.torch  # noqa: F401

        super().__init__(rank, size, port)


class Mpi:
    """Any of the MPIs, in place or into arrays that already exist."""

    def __init__(self, rank: int, size: int, port: int) -> None:
        from mpi4py import MPI

        self.mpi, self.world = MPI, MPI.COMM_WORLD
        assert (self.world.rank, self.world.size) == (rank, size)
        self.barrier = self.world.Barrier

    def prepare(self, collective: str, x: np.ndarray) -> Call:
        if collective == "round_trip":
            send, recv = self.world.Send, self.world.Recv
            if self.world.rank == 0:
                return lambda: send(x, 1) or recv(x, 1) or x
            return lambda: recv(x, 0) or send(x, 0) or x
        world, in_place, is_root = self.world, self.mpi.IN_PLACE, self.world.rank == 0
        if collective == "all_reduce":
            all_reduce = world.Allreduce
            return lambda: all_reduce(in_place, x) or x
        if collective.startswith("broadcast"):
            broadcast = world.Bcast
            return lambda: broadcast(x) or x
        if collective == "reduce":
            reduce, given, out = world.Reduce, *((in_place, x) if is_root else (x, None))
            return lambda: reduce(given, out) or x
        call, shape = {
            "all_gather": (world.Allgather, (world.size, *x.shape)),
            "gather": (world.Gather, (world.size, *x.shape)),
            "reduce_scatter": (world.Reduce_scatter_block, x.shape[1:]),
            "scatter": (world.Scatter, x.shape[1:]),
            "all_to_all": (world.Alltoall, x.shape),
        }[collective]
        out = aligned(math.prod(shape)).reshape(shape)
        return lambda: call(x, out) or out


class JaxOnGloo:
    """One `jax.distributed` job, whose collectives on the CPU are Gloo's."""

    def __init__(self, rank: int, size: int, port: int) -> None:
        import jax

        jax.distributed.initialize(
            f"127.0.0.1:{port}", size, rank, coordinator_bind_address=f"127.0.0.1:{port}"
        )
        self.jax, self.size = jax, size


class JaxPsum(JaxOnGloo):
    """A jitted `psum` over one CPU device in each process."""

    def __init__(self, rank: int, size: int, port: int) -> None:
        super().__init__(rank, size, port)
        jax = self.jax
        mesh = jax.make_mesh((size,), ("workers",))
        self.sharding = jax.NamedSharding(mesh, jax.P("workers"))
        psum = jax.shard_map(
            lambda x: jax.lax.psum(x, "workers"),
            mesh=mesh,
            in_specs=jax.P("workers"),
            out_specs=jax.P(),
        )
        self.psum = jax.jit(psum)
        self.barrier = self.prepare("all_reduce", np.zeros(1, np.float32))

    def prepare(self, collective: str, x: np.ndarray) -> Call:
        shards = [self.jax.device_put(x, self.jax.local_devices()[0])]
        spread = self.jax.make_array_from_single_device_arrays(
            (self.size * x.size,), self.sharding, shards
        )
        return lambda: self.psum(spread).block_until_ready()
