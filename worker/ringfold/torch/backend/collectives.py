"""torch's collectives on a `Group`. The methods' names and arguments are those that torch calls."""

import math
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from ringfold.api.group import Group, attachment_of
from ringfold.api.handles import Handle, Started
from ringfold.calls.call import Call
from ringfold.collectives.movements import (
    AllGather,
    AllGatherRows,
    AllToAll,
    Broadcast,
    Gather,
    Scatter,
)
from ringfold.collectives.reductions import AllReduce, AllReduceInPlace, Reduce, ReduceScatter
from ringfold.collectives.requests import Barrier
from ringfold.member.dispatcher import NO_VALUE, RequestFields
from ringfold.torch.backend.buffers import Outputs, check_counts, flat, squeezed
from ringfold.torch.backend.compat import hide_from_compiler
from ringfold.torch.backend.monitored_barrier import MonitoredBarrier
from ringfold.torch.backend.profiling import profiled
from ringfold.torch.backend.reductions import Reduction
from ringfold.torch.backend.work import Work
from ringfold.values.portable import host_array

NAME = "ringfold"

Tensors = list[Tensor]

_NO_REDUCTION = Reduction("")


@hide_from_compiler
class Collectives:
    """Each method checks its arguments inside `refusing`, so the others hear of a bad call too."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._rank, self._size = group.rank, group.size
        self._dispatcher = attachment_of(group).dispatcher
        self._limit: timedelta | None = None
        self._calls_made = 0
        self._monitored_barrier = MonitoredBarrier(group)

    def getBackendName(self) -> str:
        return NAME

    def shutdown(self) -> None:
        self.group.close()

    def abort(self) -> None:
        attachment_of(self.group).close(RuntimeError("the process group was aborted"))

    def set_timeout(self, timeout: timedelta) -> None:
        """A shorter one bounds each wait. The run's own, which evicts, is fixed at its start."""
        if timeout.total_seconds() > (longest := self._dispatcher.queue.timeout):
            message = f"this group was made with a timeout of {longest:g} s, which cannot grow"
            warnings.warn(message, stacklevel=2)
        self._limit = timeout

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        """`TORCH_DISTRIBUTED_DEBUG=DETAIL` compares it between the ranks."""
        return self._calls_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0, so there is nothing to agree on."""

    # Reductions.

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if tensors and tensors[0].is_sparse:
            return self.allreduce_sparse(tensors, opts)
        return self._reduce(AllReduce, (), tensors, opts)

    allreduce_coalesced = allreduce

    def allreduce_sparse(self, tensors: Tensors, opts: Any = None) -> Work:
        with self._dispatcher.refusing("all_reduce"):
            if Reduction.of(opts, tensors, self._size) != Reduction("sum"):
                raise ValueError("sparse tensors can only be summed")
            x = [(tensor._indices().T, tensor._values()) for tensor in tensors]

        def finish(joined: list[tuple[Tensor, Tensor]]) -> None:
            for tensor, (indices, values) in zip(tensors, joined, strict=True):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    total = torch.sparse_coo_tensor(
                        indices.T, values, tensor.shape, check_invariants=True
                    )
                    tensor.copy_(total.coalesce())

        name = f"sparse sum of {[list(tensor.shape) for tensor in tensors]}"[:200]
        call = self._dispatcher.prepare((AllGather, True), x, None, name)
        return self._run("all_reduce", call, opts, tensors, finish)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._reduce(Reduce, (opts.rootRank,), tensors, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self._reduce_scatter([output], [[whole]], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._reduce_scatter(outputs, [[whole] for whole in inputs], opts)

    def _reduce(self, kind: Any, options: RequestFields, tensors: Tensors, opts: Any) -> Work:
        with self._dispatcher.refusing(kind.word):
            reduction = Reduction.of(opts, tensors, self._size)
            x = [squeezed(reduction.operand(tensor)) for tensor in tensors]
            outputs = _each_into_itself(tensors)
        if kind is AllReduce and len(x) == 1 and x[0].nbytes >= AllReduceInPlace.LEAST_BYTES:
            kind = AllReduceInPlace  # The backend's jobs are fixed.
        fields = (kind, reduction.op, *options)
        return self._move(fields, x, outputs, [each.shape for each in x], opts, reduction)

    def _reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._dispatcher.refusing(ReduceScatter.word):
            reduction = Reduction.of(opts, outputs, self._size)
            x = [flat(list(map(reduction.operand, parts))) for parts in inputs]
            counts = list(map(self._counts_by_rank, inputs))
            own = [each[self._rank] for each in counts]
            into = Outputs([[output] for output in outputs], [parts[0] for parts in inputs], own)
        fields = (ReduceScatter, reduction.op, tuple(zip(*counts, strict=True)))
        return self._move(fields, x, into, [(count,) for count in own], opts, reduction)

    # Movements.

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        with self._dispatcher.refusing(Broadcast.word):
            x, outputs = (
                [host_array(tensor).squeeze() for tensor in tensors],
                _each_into_itself(tensors),
            )
        return self._move((Broadcast, opts.rootRank), x, outputs, [each.shape for each in x], opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        with self._dispatcher.refusing(AllGather.word):
            x, counts = [flat([part]) for part in inputs], list(map(self._counts_by_rank, outputs))
            check_counts("the inputs", list(map(len, x)), [each[self._rank] for each in counts])
            into = Outputs(outputs, inputs, totals := list(map(sum, counts)))
        fields = (AllGatherRows, tuple(zip(*counts, strict=True)))
        return self._move(fields, x, into, [(total,) for total in totals], opts)

    def allgather_coalesced(
        self, by_rank: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        if [len(tensors) for tensors in by_rank] != [len(inputs)] * self._size:
            with self._dispatcher.refusing(AllGather.word):
                raise ValueError("the outputs must be a list like the inputs for each rank")
        return Collectives.allgather(
            self, list(map(list, zip(*by_rank, strict=True))), inputs, opts
        )

    def all_gather_single(self, output: Tensor, part: Tensor, opts: Any = None) -> Work:
        return Collectives.allgather(self, [[output]], [part], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return Collectives.allgather(self, [[output] for output in outputs], inputs, opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        with self._dispatcher.refusing(Gather.word):
            x, into = [flat([part]) for part in inputs], Outputs([], [], [])
            if self._rank == opts.rootRank:
                for parts, given in zip(outputs, x, strict=True):
                    check_counts(
                        "the outputs", self._counts_by_rank(parts), [len(given)] * self._size
                    )
                into = Outputs(outputs, inputs, [self._size * len(given) for given in x])
        shapes = [(self._size, len(given)) for given in x]
        return self._move((Gather, False, opts.rootRank), x, into, shapes, opts)

    def gather_single(self, output: Tensor, part: Tensor, opts: Any) -> Work:
        return Collectives.gather(self, [[output]], [part], opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        with self._dispatcher.refusing(Scatter.word):
            counts = list(map(Tensor.numel, outputs))
            x: list[Any] = [o.new_empty((self._size, o.numel()), device="meta") for o in outputs]
            into = _each_into_itself(outputs)
            if self._rank == opts.rootRank:
                for parts, count in zip(inputs, counts, strict=True):
                    check_counts("the inputs", self._counts_by_rank(parts), [count] * self._size)
                x = [flat(p).reshape(self._size, n) for p, n in zip(inputs, counts, strict=True)]
                into = Outputs([[output] for output in outputs], [p[0] for p in inputs], counts)
        return self._move((Scatter, opts.rootRank), x, into, [(count,) for count in counts], opts)

    def all_to_all_single(
        self,
        output: Tensor,
        whole: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        with self._dispatcher.refusing(AllToAll.word):
            sent, expected = self._splits(whole, input_rows), self._splits(output, output_rows)
        return self._all_to_all([output], [whole], sent, expected, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        sent, expected = (list(map(Tensor.numel, parts)) for parts in (inputs, outputs))
        return self._all_to_all(outputs, inputs, sent, expected, opts)

    def _all_to_all(
        self, outputs: Tensors, inputs: Tensors, sent: list[int], expected: list[int], opts: Any
    ) -> Work:
        # Always by sizes: whether this worker's are even says nothing of the others'.
        with self._dispatcher.refusing(AllToAll.word):
            x, into = [flat(inputs)], Outputs([outputs], inputs[:1], [sum(expected)])
        out = into.in_place and [into.in_place[0].reshape(-1)]
        call = self._dispatcher.prepare((AllToAll, tuple(sent)), x, out, None)
        call.expected_rows = tuple((count,) for count in expected)
        return self._run(AllToAll.word, call, opts, outputs, None if out else into.fill)

    def barrier(self, opts: Any = None) -> Work:
        call = self._dispatcher.prepare((Barrier,), NO_VALUE, None, None)
        return self._run(Barrier.word, call, opts, [], None)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        seconds = self._dispatcher.queue.timeout
        if isinstance(limit := getattr(opts, "timeout", opts), timedelta) and limit >= timedelta():
            seconds = limit.total_seconds()
        self._monitored_barrier.run(seconds, names_all=wait_all_ranks)

    # Messages.

    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        with profiled("send", tensors) as follow:
            handle = self.group.send_async([flat([t]) for t in tensors], destination, tag=tag)
            return follow(Work(tensors, limit=self._limit).follow(handle))

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        into = _each_into_itself(tensors)
        out = into.in_place and [view.reshape(-1) for view in into.in_place]
        like = out or [flat([torch.empty_like(t, device="cpu")]) for t in tensors]

        def finish(result: Any) -> None:
            values, work.source = result if source is None else (result, source)
            if not out:
                into.fill(values)

        work = Work(tensors, finish, self._limit)
        with profiled("recvAnySource" if source is None else "recv", tensors) as follow:
            return follow(work.follow(self.group.recv_async(like, source, tag=tag, out=out)))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return Collectives.recv(self, tensors, None, tag)

    # Calls.

    def _counts_by_rank(self, parts: Tensors) -> tuple[int, ...]:
        """`parts` is a tensor for each rank, or one that holds an equal share for each."""
        if len(parts) == self._size:
            return tuple(map(Tensor.numel, parts))
        if len(parts) != 1:
            raise ValueError(f"the list has {len(parts)} tensors, but there are {self._size} ranks")
        if (count := parts[0].numel()) % self._size:
            raise ValueError(f"{count} elements do not divide among {self._size} ranks")
        return (count // self._size,) * self._size

    def _splits(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        rows = rows or [len(tensor) // self._size] * self._size
        if len(rows) != self._size or sum(rows) != len(tensor):
            raise ValueError(
                f"{len(tensor)} rows cannot be split as {rows} among {self._size} ranks"
            )
        return [count * math.prod(tensor.shape[1:]) for count in rows]

    def _move(
        self,
        fields: RequestFields,
        x: list[Any],
        into: Outputs,
        shapes: Sequence[tuple[int, ...]],
        opts: Any,
        reduction: Reduction = _NO_REDUCTION,
    ) -> Work:
        """`shapes` are those of the results."""
        out = None
        if into.in_place and reduction.divisor is None:
            out = [view.reshape(shape) for view, shape in zip(into.in_place, shapes, strict=True)]

        def finish(results: list[Any] | None) -> None:
            arrays = (
                host_array(each) if isinstance(each, Tensor) else each for each in results or ()
            )
            into.fill(list(map(reduction.finished, arrays)))

        call = self._dispatcher.prepare(fields, x, out, reduction.name, may_defer=_is_async(opts))
        return self._run(fields[0].word, call, opts, into.tensors, None if out else finish)

    def _run(
        self,
        word: str,
        call: Call,
        opts: Any,
        tensors: Tensors,
        finish: Callable[[Any], Any] | None,
    ) -> Work:
        self._calls_made += 1
        own_limit = getattr(opts, "timeout", timedelta())
        limit = own_limit if own_limit > timedelta() else self._limit
        dispatcher, work = self._dispatcher, Work(tensors, finish, limit)
        with profiled(word, tensors) as follow:
            if limit or _is_async(opts):
                handle = Handle(Started(*dispatcher.start_call(call), dispatcher.queue))
                return follow(work.follow(handle))
            work.complete(lambda: dispatcher.run_call(call)[0]).wait()
            return work


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _each_into_itself(tensors: Tensors) -> Outputs:
    return Outputs([[tensor] for tensor in tensors], tensors, list(map(Tensor.numel, tensors)))
