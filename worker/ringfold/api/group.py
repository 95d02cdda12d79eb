"""`Group`, the face of a run. It only names the calls, and `member.dispatcher` takes them on."""

from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, Self

from ringfold.api.handles import Handle, Started
from ringfold.calls.call import Call
from ringfold.calls.engine import topology_of
from ringfold.collectives.movements import (
    AllGather,
    AllToAll,
    Broadcast,
    Gather,
    Permute,
    Scatter,
    Split,
)
from ringfold.collectives.objects import AllGatherObject, BroadcastObject
from ringfold.collectives.reductions import AllReduce, Reduce, ReduceScatter
from ringfold.collectives.requests import Barrier
from ringfold.fold.ops import Op
from ringfold.member.attachment import Attachment
from ringfold.member.dispatcher import NO_VALUE, RequestFields
from ringfold_protos.topology import Topology

Pairs = Iterable[Sequence[int]]


class Group:
    """The workers of a run, as `ringfold.attach` returns them.

    Every worker makes the same collective calls in the same order. `x` is a NumPy, JAX or torch
    array, a number, or any pytree of them, and results are new values of the same kind. `out=`
    takes the result instead, and `name=` labels the call and is checked like its other options.

    Each `_async` form returns a `Handle` at once. Calls run in the order made, and `x` must stay
    unchanged until its call is done.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._dispatcher = attachment.dispatcher

    @property
    def rank(self) -> int:
        """Like `size` and `members`, it describes the workers of the last finished call."""
        return self._dispatcher.place.rank

    @property
    def size(self) -> int:
        return self._dispatcher.place.size

    @property
    def members(self) -> tuple[str, ...]:
        """The workers' names, by rank."""
        return self._dispatcher.plan.names

    @property
    def epoch(self) -> int:
        """The number of the last finished call's plan. It only grows."""
        return self._dispatcher.plan.epoch

    @property
    def topology(self) -> Topology:
        return topology_of(self._dispatcher.plan.topology)

    def all_reduce(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        algorithm: str = "auto",
        compress: str | None = None,
        name: str | None = None,
    ) -> Any:
        """The reduction of every worker's `x`, with the same bits on each.

        `op` is "sum", "mean", "prod", "min", "max", "and", "or", "xor" or a `Reducer`. `algorithm`
        is "auto", "ring", "halving_doubling" or "shuffle". `compress` is "bf16" or "int8".
        """
        return self._dispatcher.run((AllReduce, op, algorithm, compress), x, out, name)

    def all_reduce_devices(
        self, xs: Sequence[Any], op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Any:
        """Takes and returns one value for each local JAX device. A mean counts devices."""
        return self._dispatcher.run_call(self._dispatcher.prepare_devices(xs, op, out, name))[0]

    def reduce(
        self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Any:
        """The reduction on `root`, and None elsewhere."""
        return self._dispatcher.run((Reduce, op, root), x, out, name)

    def reduce_scatter(
        self, x: Any, op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Any:
        """Piece `rank` of the reduction, split on axis 0 as `numpy.array_split` does."""
        return self._dispatcher.run((ReduceScatter, op), x, out, name)

    def all_gather(
        self, x: Any, *, concat: bool = False, out: Any = None, name: str | None = None
    ) -> Any:
        """The inputs stacked by rank, or with `concat` joined on axis 0, where they may differ."""
        return self._dispatcher.run((AllGather, concat), x, out, name)

    def gather(
        self,
        x: Any,
        *,
        root: int = 0,
        concat: bool = False,
        out: Any = None,
        name: str | None = None,
    ) -> Any:
        """As `all_gather` on `root`, and None elsewhere."""
        return self._dispatcher.run((Gather, concat, root), x, out, name)

    def broadcast(self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None) -> Any:
        """Root's `x`. The others pass anything with the same shape and dtype."""
        return self._dispatcher.run((Broadcast, root), x, out, name)

    def scatter(self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None) -> Any:
        """Root's `x[rank]`. The others pass anything with the shape and dtype of root's `x`."""
        return self._dispatcher.run((Scatter, root), x, out, name)

    def all_to_all(
        self,
        x: Any,
        *,
        sizes: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
    ) -> Any:
        """`y[j]` is rank j's `x[rank]`. With `sizes`, rank j gets that many rows of axis 0."""
        return self._dispatcher.run((AllToAll, AllToAll.hashable(sizes)), x, out, name)

    def permute(self, x: Any, pairs: Pairs, *, out: Any = None, name: str | None = None) -> Any:
        """For each `(source, target)`, the target gets the source's `x`. Any other gets zeros."""
        return self._dispatcher.run((Permute, Permute.hashable(pairs)), x, out, name)

    def broadcast_object(self, value: Any, *, root: int = 0, name: str | None = None) -> Any:
        """A copy of root's `value`, which is what `all_gather_object` takes."""
        with self._dispatcher.refusing(BroadcastObject.word):
            data = BroadcastObject.encoded(*([value] if root == self.rank else []))
        gathered = self._dispatcher.run((BroadcastObject, root), data, None, name)
        return BroadcastObject.decoded(gathered)[0]

    def all_gather_object(self, value: Any, *, name: str | None = None) -> list[Any]:
        """The values by rank: None, numbers, strings, bytes, and lists and dicts of them."""
        with self._dispatcher.refusing(AllGatherObject.word):
            data = AllGatherObject.encoded(value)
        return AllGatherObject.decoded(self._dispatcher.run((AllGatherObject,), data, None, name))

    def barrier(self, *, name: str | None = None) -> None:
        """Returns once every worker has called it."""
        self._dispatcher.run((Barrier,), NO_VALUE, None, name)

    def send(self, x: Any, to: int, *, tag: int = 0, name: str | None = None) -> None:
        """Messages with one tag arrive in order. A large one may wait for its `recv`."""
        self._dispatcher.run_message(True, x, to, tag, None, name)

    def recv(
        self,
        like: Any,
        source: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        name: str | None = None,
    ) -> Any:
        """The next message from `source` with this tag. It must match `like` in shape and dtype.

        With None, it takes the first to come from any source, and returns `(value, source)`.
        """
        return self._dispatcher.run_message(False, like, source, tag, out, name)

    def split(self, color: int | None, key: int = 0, *, name: str | None = None) -> "Group | None":
        """A new group of the workers with this colour, ranked by `key` and then by their rank here.

        A worker whose colour is None gets None. The new group closes with this one, or when
        nothing refers to it any more.
        """
        with self._dispatcher.refusing("split"):
            choice = Split.choice(color, key)
        call = self._dispatcher.prepare((Split,), choice, None, name)
        choices, outcome = self._dispatcher.run_call(call)
        ranks = [] if color is None else Split.ranks_with(color, choices)
        child = self._attachment.split(f"{outcome.call}-{color}", ranks)
        return None if child is None else Group(child)

    def sync(self, state: Any, *, out: Any = None, name: str | None = None) -> Any:
        """Admits late joiners, and returns the group's state.

        A run's first `sync` gives everyone rank 0's state, and a joiner's gives it the group's.
        Every other one returns `state` itself.
        """
        return self._dispatcher.sync_tree(state, out, name)

    def all_reduce_async(
        self,
        x: Any,
        op: Op = "sum",
        *,
        out: Any = None,
        algorithm: str = "auto",
        compress: str | None = None,
        name: str | None = None,
    ) -> Handle:
        return self._start((AllReduce, op, algorithm, compress), x, out, name)

    def all_reduce_devices_async(
        self, xs: Sequence[Any], op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._handle(self._dispatcher.prepare_devices(xs, op, out, name, may_defer=True))

    def reduce_async(
        self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._start((Reduce, op, root), x, out, name)

    def reduce_scatter_async(
        self, x: Any, op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._start((ReduceScatter, op), x, out, name)

    def all_gather_async(
        self, x: Any, *, concat: bool = False, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._start((AllGather, concat), x, out, name)

    def gather_async(
        self,
        x: Any,
        *,
        root: int = 0,
        concat: bool = False,
        out: Any = None,
        name: str | None = None,
    ) -> Handle:
        return self._start((Gather, concat, root), x, out, name)

    def broadcast_async(
        self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._start((Broadcast, root), x, out, name)

    def scatter_async(
        self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._start((Scatter, root), x, out, name)

    def all_to_all_async(
        self,
        x: Any,
        *,
        sizes: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
    ) -> Handle:
        return self._start((AllToAll, AllToAll.hashable(sizes)), x, out, name)

    def permute_async(
        self, x: Any, pairs: Pairs, *, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._start((Permute, Permute.hashable(pairs)), x, out, name)

    def barrier_async(self, *, name: str | None = None) -> Handle:
        return self._start((Barrier,), NO_VALUE, None, name)

    def send_async(self, x: Any, to: int, *, tag: int = 0, name: str | None = None) -> Handle:
        return Handle(Started(*self._dispatcher.start_message(True, x, to, tag, None, name)))

    def recv_async(
        self,
        like: Any,
        source: int | None,
        *,
        tag: int = 0,
        out: Any = None,
        name: str | None = None,
    ) -> Handle:
        return Handle(Started(*self._dispatcher.start_message(False, like, source, tag, out, name)))

    def close(self) -> None:
        """Leaves the run, after giving pending calls a few seconds. It waits for no peer."""
        self._attachment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._attachment.close(error)

    def __repr__(self) -> str:
        settings = self._attachment.settings
        return f"<ringfold.Group job={settings.job!r} name={settings.name!r}>"

    def _start(self, fields: RequestFields, x: Any, out: Any, name: str | None) -> Handle:
        return self._handle(self._dispatcher.prepare(fields, x, out, name, may_defer=True))

    def _handle(self, call: Call) -> Handle:
        return Handle(Started(*self._dispatcher.start_call(call), self._dispatcher.queue))


def attachment_of(group: Group) -> Attachment:
    """The one way in for the front ends, which need more than a `Group` shows."""
    return group._attachment
