"""`Group`, the face of a run. It only names the calls: `caller` takes them from there."""

from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

from ringfold.agreement.engine import topology_of
from ringfold.caller import NOTHING
from ringfold.collectives.base import Barrier
from ringfold.collectives.movements import (
    AllGather,
    AllToAll,
    Broadcast,
    Gather,
    Scatter,
    Split,
    hashable_sizes,
)
from ringfold.collectives.reductions import AllReduce, Reduce, ReduceScatter
from ringfold.fold.reducer import Op
from ringfold.handles import Handle
from ringfold.membership import Membership
from ringfold_protos.topology import Topology


class Group:
    """The workers of a run, as `ringfold.attach` returns them.

    Every worker makes the same collective calls in the same order. `x` is a NumPy, JAX or torch
    array, a number, or any pytree of them, and results are new values of the same kind. `out=`
    takes the result instead, and `name=` labels the call and is checked like its other options.

    Each `_async` form returns a `Handle` at once. Calls run in the order made, and `x` must stay
    unchanged until its call is done.
    """

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._caller = membership.caller

    @property
    def rank(self) -> int:
        """Like `size` and `members`, it describes the workers of the last finished call."""
        return self._caller.seat.rank

    @property
    def size(self) -> int:
        return self._caller.seat.size

    @property
    def members(self) -> tuple[str, ...]:
        """The workers' names, by rank."""
        return self._caller.plan.names

    @property
    def epoch(self) -> int:
        """The number of the last finished call's plan. It only grows."""
        return self._caller.plan.epoch

    @property
    def topology(self) -> Topology:
        return topology_of(self._caller.plan.topology)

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
        return self._caller.run(
            self._caller.prepare((AllReduce, name, op, algorithm, compress), x, out)
        )

    def all_reduce_devices(
        self, xs: Sequence[Any], op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Any:
        """Takes and returns one value for each local JAX device. A mean counts devices."""
        return self._caller.run(self._caller.prepare_devices(xs, op, name, out))

    def reduce(
        self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Any:
        """The reduction on `root`, and None elsewhere."""
        return self._caller.run(self._caller.prepare((Reduce, name, op, root), x, out))

    def reduce_scatter(
        self, x: Any, op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Any:
        """Piece `rank` of the reduction, split on axis 0 as `numpy.array_split` does."""
        return self._caller.run(self._caller.prepare((ReduceScatter, name, op), x, out))

    def all_gather(
        self, x: Any, *, concat: bool = False, out: Any = None, name: str | None = None
    ) -> Any:
        """The inputs stacked by rank, or with `concat` joined on axis 0, where they may differ."""
        return self._caller.run(self._caller.prepare((AllGather, name, concat), x, out))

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
        return self._caller.run(self._caller.prepare((Gather, name, concat, root), x, out))

    def broadcast(self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None) -> Any:
        """Root's `x`. The others pass anything with the same shape and dtype."""
        return self._caller.run(self._caller.prepare((Broadcast, name, root), x, out))

    def scatter(self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None) -> Any:
        """Root's `x[rank]`. The others pass anything with the shape and dtype of root's `x`."""
        return self._caller.run(self._caller.prepare((Scatter, name, root), x, out))

    def all_to_all(
        self,
        x: Any,
        *,
        sizes: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
    ) -> Any:
        """`y[j]` is rank j's `x[rank]`. With `sizes`, rank j gets that many rows of axis 0."""
        return self._caller.run(
            self._caller.prepare((AllToAll, name, hashable_sizes(sizes)), x, out)
        )

    def barrier(self, *, name: str | None = None) -> None:
        """Returns once every worker has called it."""
        self._caller.run(self._caller.prepare((Barrier, name), NOTHING, None))

    def send(self, x: Any, to: int, *, tag: int = 0, name: str | None = None) -> None:
        """Messages with one tag arrive in order. A large one may wait for its `recv`."""
        self._caller.run_message(x, to, tag, name, None, sends=True)

    def recv(
        self, like: Any, source: int, *, tag: int = 0, out: Any = None, name: str | None = None
    ) -> Any:
        """The next message from `source` with this tag. It must match `like` in shape and dtype."""
        return self._caller.run_message(like, source, tag, name, out, sends=False)

    def split(self, color: int | None, key: int = 0, *, name: str | None = None) -> "Group | None":
        """A new group of the workers with this colour, ranked by `key` and then by their rank here.

        A worker whose colour is None gets None. The new group closes with this one, at the latest.
        """
        with self._caller.refusing("split"):
            choice = Split.choice(color, key)
        choices = self._caller.run(self._caller.prepare((Split, name), choice, None))
        if color is None:
            return None
        number = self._caller.engine.agreement.finished
        return Group(
            self._membership.subgroup(f"{number}-{color}", Split.ranks_with(color, choices))
        )

    def sync(self, state: Any, *, out: Any = None, name: str | None = None) -> Any:
        """Admits late joiners, and returns the group's state.

        A run's first `sync` gives everyone rank 0's state, and a joiner's gives it the group's.
        Every other one returns `state` itself.
        """
        return self._caller.sync_tree(state, name, out)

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
        return self._caller.start(
            self._caller.prepare((AllReduce, name, op, algorithm, compress), x, out)
        )

    def all_reduce_devices_async(
        self, xs: Sequence[Any], op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start(self._caller.prepare_devices(xs, op, name, out))

    def reduce_async(
        self, x: Any, op: Op = "sum", *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start(self._caller.prepare((Reduce, name, op, root), x, out))

    def reduce_scatter_async(
        self, x: Any, op: Op = "sum", *, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start(self._caller.prepare((ReduceScatter, name, op), x, out))

    def all_gather_async(
        self, x: Any, *, concat: bool = False, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start(self._caller.prepare((AllGather, name, concat), x, out))

    def gather_async(
        self,
        x: Any,
        *,
        root: int = 0,
        concat: bool = False,
        out: Any = None,
        name: str | None = None,
    ) -> Handle:
        return self._caller.start(self._caller.prepare((Gather, name, concat, root), x, out))

    def broadcast_async(
        self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start(self._caller.prepare((Broadcast, name, root), x, out))

    def scatter_async(
        self, x: Any, *, root: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start(self._caller.prepare((Scatter, name, root), x, out))

    def all_to_all_async(
        self,
        x: Any,
        *,
        sizes: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
    ) -> Handle:
        return self._caller.start(
            self._caller.prepare((AllToAll, name, hashable_sizes(sizes)), x, out)
        )

    def barrier_async(self, *, name: str | None = None) -> Handle:
        return self._caller.start(self._caller.prepare((Barrier, name), NOTHING, None))

    def send_async(self, x: Any, to: int, *, tag: int = 0, name: str | None = None) -> Handle:
        return self._caller.start_message(x, to, tag, name, None, sends=True)

    def recv_async(
        self, like: Any, source: int, *, tag: int = 0, out: Any = None, name: str | None = None
    ) -> Handle:
        return self._caller.start_message(like, source, tag, name, out, sends=False)

    def close(self) -> None:
        """Leaves the run, after giving pending calls a few seconds. It waits for no peer."""
        self._membership.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._membership.close(error)

    def __repr__(self) -> str:
        settings = self._membership.settings
        return f"<ringfold.Group job={settings.job!r} name={settings.name!r}>"
