"""The functions that users call. `x` is a pytree of arrays, numbers and references."""

import contextlib
import operator
from typing import Any

import jax

from ringfold.api.group import Group, attachment_of
from ringfold.collectives.movements import AllGather, AllToAll, Broadcast
from ringfold.collectives.pieces import require_axis
from ringfold.collectives.reductions import AllReduce, ReduceScatter
from ringfold.collectives.requests import RankAndSize, Request
from ringfold.fold.ops import Op, check_op
from ringfold.jax import compat, primitive
from ringfold.jax.expression import Expression
from ringfold.jax.operation import Operation
from ringfold.values.tree import Tree, blaming_leaf, flatten, unflatten


def all_reduce(
    x: Any,
    group: Group,
    op: Op = "sum",
    *,
    algorithm: str = "auto",
    compress: str | None = None,
    name: str | None = None,
) -> Any:
    """As `Group.all_reduce`. A `jax.Ref` is reduced in place. A loss causes no retrace."""
    check_op(op)
    return _call(x, group, name, AllReduce(op, algorithm, compress))


def reduce_scatter(x: Any, group: Group, op: Op = "sum", *, name: str | None = None) -> Any:
    """As `Group.reduce_scatter`."""
    check_op(op)
    return _call(x, group, name, ReduceScatter(op))


def all_gather(x: Any, group: Group, *, concat: bool = False, name: str | None = None) -> Any:
    """As `Group.all_gather`, but every worker must pass as many rows."""
    return _call(x, group, name, AllGather(bool(concat)))


def broadcast(x: Any, group: Group, *, root: Any = 0, name: str | None = None) -> Any:
    """As `Group.broadcast`. `root` must be known when the program is compiled."""
    constant = Expression.of(root).resolve_constant()
    if isinstance(constant, bool):
        raise TypeError("root must be an integer, not bool")
    if constant is None:
        raise TypeError("root must be a constant integer, but depends on the program's arguments")
    return _call(x, group, name, Broadcast(operator.index(constant)))


def all_to_all(x: Any, group: Group, *, name: str | None = None) -> Any:
    """As `Group.all_to_all`, without `sizes`."""
    return _call(x, group, name, AllToAll())


def average_gradients(group: Group, *, compress: str | None = None, name: str | None = None) -> Any:
    """An optax transformation that averages gradients over the group. Chain it first."""
    import optax

    def average(updates: Any, _: Any) -> Any:
        return all_reduce(updates, group, "mean", compress=compress, name=name)

    return optax.stateless(average)


def _call(x: Any, group: Group, name: str | None, request: Request) -> Any:
    if not isinstance(group, Group):
        raise TypeError(f"group must be a ringfold.Group, not {type(group).__name__}")
    if not isinstance(name, str | None):
        raise TypeError(f"name must be a string, not {type(name).__name__}")
    leaves, structure = flatten(x)
    operands, references = [], {}
    for index, leaf in enumerate(leaves):
        with blaming_leaf(structure, index):
            if (expression := Expression.of(leaf)).kind != "resource":
                operands.append(expression.as_op())
            elif isinstance(request, AllGather | ReduceScatter):
                raise TypeError(f"{request.word} changes the shape, so it cannot work in place")
            else:
                references[index] = expression._value
                operands.append(references[index][...])

    dispatcher = attachment_of(group).dispatcher
    dispatcher.fence = compat.await_programs
    compat.traced_queues.add(dispatcher.queue)
    # A joiner may compile an all_reduce before its sync, so that the others never wait for that.
    place, membership, rows = RankAndSize(0, 1), 0, None
    if request.by_rank:
        plan = dispatcher.acknowledged_plan
        place, membership = dispatcher.place_in(plan), plan.membership
    # Checked here, since vmap would give a number an axis.
    joins_rows = request == AllGather(concat=True)
    if joins_rows or isinstance(request, ReduceScatter | AllToAll):
        require_axis(Tree(list(map(jax.typeof, operands)), structure))
        rows = tuple(place.size * len(x) for x in operands) if joins_rows else None
    operation = Operation(dispatcher, place, membership, request, name, structure, rows)
    with jax.named_scope(name) if name else contextlib.nullcontext():
        results = primitive.bind(operation, operands)
    for index, reference in references.items():
        reference[...], results[index] = results[index], reference
    return unflatten(structure, results)
