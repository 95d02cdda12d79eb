"""A process group on a `Group`. Its methods' names and arguments are those that torch calls."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ringfold.api.group import Group, attachment_of
from ringfold.torch import rendezvous
from ringfold.torch.work import Work

NAME = "ringfold"

Tensors = list[Tensor]

_OPS = {
    "SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


def create(options: Any, _: Any) -> "ProcessGroup":
    rank, size = options.group_rank, options.group_size
    if not dist.is_initialized():
        group = rendezvous.attach(options.store, rank, size, options.timeout.total_seconds())
        return ProcessGroup(group, options.group_id)
    world = dist.group.WORLD
    ranks = list(options.global_ranks_in_group or range(size))
    # Groups of different ranks can have one name.
    key = f"{options.group_id}-{hashlib.sha256(repr(ranks).encode()).hexdigest()[:8]}"
    if isinstance(world, ProcessGroup):
        group = Group(attachment_of(world.group).subgroup(key, ranks))
    else:
        seconds = options.timeout.total_seconds()
        group = rendezvous.attach(options.store, rank, size, seconds, f"/{key}")
    return ProcessGroup(group, options.group_id)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Group, name: str) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.group = group
        self._name = name

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    @property
    def group_name(self) -> Any:
        return self._name

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        attachment_of(self.group).close(RuntimeError("the process group was aborted"))

    # Reductions.

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if tensors and tensors[0].is_sparse:
            return self._allreduce_sparse(tensors, opts)
        return self._call("all_reduce", opts, tensors, tensors, _op(opts, tensors), out=tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        op = _op(opts, tensors)
        return self._call("reduce", opts, tensors, tensors, op, root=opts.rootRank, out=tensors)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced(outputs, list(map(torch.stack, inputs)), opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(inputs, outputs, strict=True)
        rows = [whole.reshape(self.size(), *output.shape) for whole, output in pairs]
        out = [output.unsqueeze(0) for output in outputs]
        return self._call("reduce_scatter", opts, outputs, rows, _op(opts, inputs), out=out)

    # Movements.

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        return self._call("broadcast", opts, tensors, tensors, root=opts.rootRank, out=tensors)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        is_uneven = any(part.shape != parts[0].shape for parts in outputs for part in parts)
        x = [tensor.reshape(-1) for tensor in inputs] if is_uneven else inputs
        finish = _spreading(outputs)
        return self._call("all_gather", opts, outputs[0], x, concat=is_uneven, finish=finish)

    def allgather_coalesced(
        self, by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        if [len(tensors) for tensors in by_rank] != [len(inputs)] * self.size():
            raise ValueError("the outputs must be a list like the inputs for each rank")
        return self.allgather(list(map(list, zip(*by_rank, strict=True))), inputs, opts)

    def all_gather_single(self, output: Tensor, part: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [part], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        out = [output.view(self.size(), *part.shape) for output, part in pairs]
        return self._call("all_gather", opts, outputs, inputs, out=out)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        finish = _spreading(outputs) if self.rank() == opts.rootRank else None
        return self._call("gather", opts, outputs, inputs, root=opts.rootRank, finish=finish)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        if self.rank() == opts.rootRank:
            x = list(map(torch.stack, inputs))
        else:
            x = [part.new_empty((self.size(), *part.shape), device="meta") for part in outputs]
        return self._call("scatter", opts, outputs, x, root=opts.rootRank, out=outputs)

    def all_to_all_single(
        self,
        output: Tensor,
        whole: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        # Always by sizes: whether this worker's are even says nothing of the others'.
        sizes = list(input_rows) or [len(whole) // self.size()] * self.size()
        return self._call("all_to_all", opts, [output], whole, sizes=sizes, out=output)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        x, sizes = [torch.cat([part.reshape(-1) for part in inputs])], [*map(Tensor.numel, inputs)]
        return self._call("all_to_all", opts, outputs, x, sizes=sizes, finish=_spreading([outputs]))

    def barrier(self, opts: Any = None) -> Work:
        return self._call("barrier", opts, [])

    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        return self._call(
            "send", None, tensors, list(map(torch.flatten, tensors)), destination, tag=tag
        )

    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        like, finish = list(map(torch.flatten, tensors)), _spreading([[each] for each in tensors])
        return self._call("recv", None, tensors, like, source, tag=tag, finish=finish)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        raise NotImplementedError("the ringfold backend cannot receive from any source: give src")

    def _allreduce_sparse(self, tensors: Tensors, opts: Any) -> Work:
        if _op(opts, tensors) != "sum":
            raise ValueError("sparse tensors can only be summed")

        def finish(joined: list[tuple[Tensor, Tensor]]) -> None:
            for tensor, (indices, values) in zip(tensors, joined, strict=True):
                total = torch.sparse_coo_tensor(
                    indices.T, values, tensor.shape, check_invariants=True
                )
                tensor.copy_(total.coalesce())

        x = [(tensor._indices().T, tensor._values()) for tensor in tensors]
        return self._call("all_gather", opts, tensors, x, concat=True, finish=finish)

    def _call(
        self,
        collective: str,
        opts: Any,
        tensors: Any,
        *arguments: Any,
        finish: Callable[[Any], object] | None = None,
        **options: Any,
    ) -> Work:
        work = Work(tensors, finish)
        if getattr(opts, "asyncOp", True):
            return work.follow(getattr(self.group, f"{collective}_async")(*arguments, **options))
        result = getattr(self.group, collective)(*arguments, **options)
        work.complete(lambda: result).wait()
        return work


def _op(opts: Any, tensors: Tensors) -> str:
    op = getattr(opts, "reduceOp", opts)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name not in _OPS:
        raise ValueError(f"the ringfold backend has no ReduceOp.{name}")
    sums_bools = name == "SUM" and all(tensor.dtype == torch.bool for tensor in tensors)
    return "or" if sums_bools else _OPS[name]


def _spreading(outputs: list[Tensors]) -> Callable[[Tensors], None]:
    """Copies consecutive runs of each result's elements into its list of tensors."""

    def spread(results: Tensors) -> None:
        for result, parts in zip(results, outputs, strict=True):
            runs = result.reshape(-1).split([part.numel() for part in parts])
            for part, run in zip(parts, runs, strict=True):
                if part.dtype != run.dtype:
                    raise TypeError(f"an output is {part.dtype}, but the result is {run.dtype}")
                part.copy_(run.view(part.shape))

    return spread
