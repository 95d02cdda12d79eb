"""The functions that users call. `x` is a pytree of arrays, numbers and references."""

import contextlib
import operator
from typing import Any

import jax

from ringfold.api.group import Group, Pairs, attachment_of
from ringfold.collectives.movements import AllGather, AllToAll, Broadcast, Permute
from ringfold.collectives.pieces import require_axis
from ringfold.collectives.reductions import AllReduce, ReduceScatter
from ringfold.collectives.requests import RankAndSize, Request
from ringfold.fold.ops import Op, check_op
from ringfold.jax import primitive
from ringfold.jax.compat import ordering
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


def ppermute(x: Any, group: Group, pairs: Pairs, *, name: str | None = None) -> Any:
    """As `Group.permute`."""
    return _call(x, group, name, Permute(Permute.hashable(pairs)))


def average_gradients(
    group: Group, optimizer: Any = None, *, compress: str | None = None, name: str | None = None
) -> Any:
    """Wraps an optax optimizer, so that all of it sees the gradients' mean over the group.

    Every worker then skips the same steps under `apply_if_finite`, and the state is the
    optimizer's own. Without an optimizer, it is a transformation to chain first.
    """
    import optax

    def mean(x: Any) -> Any:
        return all_reduce(x, group, "mean", compress=compress, name=name)

    if optimizer is None:
        return optax.stateless(lambda gradients, _: mean(gradients))
    if isinstance(optimizer, optax.GradientTransformation):
        optimizer = optax.with_extra_args_support(optimizer)
    elif not isinstance(optimizer, optax.MultiSteps):
        raise TypeError(f"optimizer must be one of optax's, not a {type(optimizer).__name__}")

    def update(gradients: Any, state: Any, params: Any = None, **extras: Any) -> Any:
        if "value_fn" in extras:
            raise TypeError("a line search would see only this worker's loss: take fixed steps")
        # The loss steers schedules such as reduce_on_plateau, which must not drift apart either.
        local = {key: extras[key] for key in ("value", "grad") if key in extras}
        gradients, means = mean((gradients, local)) if local else (mean(gradients), {})
        return optimizer.update(gradients, state, params, **extras | means)

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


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
    dispatcher.fence = ordering.await_programs
    ordering.traced_queues.add(dispatcher.queue)
    # A joiner may compile an all_reduce before its sync, so that the others never wait for that.
    place, membership, rows = RankAndSize(0, 1), 0, None
    if request.by_rank:
        plan = dispatcher.acknowledged_plan
        place, membership = dispatcher.place_in(plan), plan.membership
    # Checked here, since vmap would give a number an axis.
    joins_rows = request == AllGather(concat=True)
    if joins_rows or isinstance(request, ReduceScatter | AllToAll):
        require_axis(Tree([jax.ShapeDtypeStruct(x.shape, int) for x in operands], structure))
        rows = tuple(place.size * len(x) for x in operands) if joins_rows else None
    operation = Operation(dispatcher, place, membership, request, name, structure, rows)
    with jax.named_scope(name) if name else contextlib.nullcontext():
        results = primitive.bind(operation, operands)
    for index, reference in references.items():
        reference[...], results[index] = results[index], reference
    return unflatten(structure, results)
