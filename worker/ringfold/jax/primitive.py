"""The one primitive behind every collective: its types, derivatives and batching."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ringfold.collectives.movements import AllGather, Broadcast, Permute
from ringfold.collectives.reductions import Reduce, ReduceScatter
from ringfold.jax import lowering
from ringfold.jax.compat import dispatching, ordering
from ringfold.jax.compat.lowering import needs_devices
from ringfold.jax.jit_call import JitCall
from ringfold.jax.operation import Operation
from ringfold.values.dtypes import FLOAT0
from ringfold.values.jax_arrays import kept_partitions, spec_of
from ringfold.values.tree import Tree

collective_p: Any = Primitive("ringfold")
collective_p.multiple_results = True


def bind(operation: Operation, leaves: Sequence[Any]) -> list[Any]:
    results: list[Any] = collective_p.bind(*leaves, operation=operation)
    return results


def _types(*avals: Any, operation: Operation) -> tuple[list[Any], frozenset[Any]]:
    inputs = list(map(spec_of, avals))
    results = []
    for aval, given, result in zip(avals, inputs, operation.outputs_for(inputs), strict=True):
        if aval.sharding.spec.unreduced:
            raise TypeError("an unreduced array cannot be sent: reshard it first")
        shape = result.shape[: aval.ndim + len(result.shape) - len(given.shape)]
        partitions = kept_partitions(aval.sharding, aval.shape, shape)
        results.append(aval.update(shape=shape, sharding=aval.sharding.update(spec=partitions)))
    return results, ordering.EFFECTS


def _eagerly(*leaves: Any, operation: Operation) -> list[Any]:
    ordering.await_programs()
    arrays = [x if getattr(x, "dtype", None) == FLOAT0 else jnp.asarray(x) for x in leaves]
    tree = Tree(arrays, operation.structure)
    results = JitCall(operation, tree.specs).run_eagerly(tree.to_host(arrays))
    return [kind.from_host(r, x) for kind, r, x in zip(tree.kinds, results, arrays, strict=True)]


collective_p.def_effectful_abstract_eval(_types)
collective_p.def_impl(_eagerly)
needs_devices(collective_p)
dispatching.install()
mlir.register_lowering(collective_p, lowering.in_place, platform="cpu", cacheable=False)
mlir.register_lowering(collective_p, lowering.through_host, cacheable=False)


# Derivatives. Zeros are sent like any value, since they may be zeros on this worker alone.


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, operation: Operation) -> Any:
    op = getattr(operation.request, "op", "sum")
    if op not in ("sum", "mean"):
        raise NotImplementedError(f"op={op!r} has no derivative: use jax.lax.stop_gradient")
    results = bind(operation, primals)
    inexact = [i for i, x in enumerate(primals) if jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)]
    linear = operation.on_leaves(len(inexact), operation.request)
    linear = replace(linear, rows=operation.rows and tuple(operation.rows[i] for i in inexact))
    moved = bind(linear, [ad.instantiate_zeros(tangents[index]) for index in inexact])
    derivatives = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    for index, derivative in zip(inexact, moved, strict=True):
        derivatives[index] = derivative
    return results, derivatives


def _transpose(cotangents: Sequence[Any], *primals: Any, operation: Operation) -> list[Any]:
    leaves, request = list(map(ad.instantiate_zeros, cotangents)), operation.request
    avals = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in primals]
    if isinstance(request, ReduceScatter):
        rows = tuple(aval.shape[0] for aval in avals)
        results = bind(
            replace(operation.on_leaves(len(leaves), AllGather(concat=True)), rows=rows), leaves
        )
        if request.op == "mean":
            results = [result / operation.place.size for result in results]
    elif isinstance(request, AllGather):
        pieces = bind(operation.on_leaves(len(leaves), ReduceScatter("sum")), leaves)
        results = [piece.reshape(aval.shape) for piece, aval in zip(pieces, avals, strict=True)]
    elif isinstance(request, Broadcast):
        results = bind(operation.on_leaves(len(leaves), Reduce("sum", request.root)), leaves)
    elif isinstance(request, Reduce):
        results = bind(operation.on_leaves(len(leaves), Broadcast(request.root)), leaves)
    elif isinstance(request, Permute):
        backwards = Permute(tuple((target, source) for source, target in request.pairs))
        results = bind(replace(operation, request=backwards), leaves)
    else:
        results = bind(operation, leaves)  # Sums, means and all_to_all are their own transposes.
    pairs = zip(results, primals, strict=True)
    return [_sharded_as(x.aval, r) if ad.is_undefined_primal(x) else None for r, x in pairs]


def _sharded_as(aval: Any, cotangent: Any) -> Any:
    """A result whose rows did not divide among the devices has lost their explicit sharding."""
    is_alike = jax.typeof(cotangent).sharding.spec == aval.sharding.spec
    return cotangent if is_alike else jax.sharding.reshard(cotangent, aval.sharding)


ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose


# Batching. A batch is one call, with its axis where the collective does not look.


def _batch(_: Any, leaves: Sequence[Any], axes: Sequence[Any], *, operation: Operation) -> Any:
    place = 0 if operation.is_elementwise else -1
    pairs = zip(leaves, axes, strict=True)
    results = bind(operation, [x if a is None else jnp.moveaxis(x, a, place) for x, a in pairs])
    found = zip(results, axes, strict=True)
    return results, [None if axis is None else place % result.ndim for result, axis in found]


batching.fancy_primitive_batchers[collective_p] = _batch
