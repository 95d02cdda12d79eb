"""The one primitive behind every collective: its lowering, derivatives and batching."""

import collections
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ringfold import _native
from ringfold.collectives.movements import AllGather, Broadcast
from ringfold.collectives.reductions import AllReduce, Reduce, ReduceScatter
from ringfold.jax import compat
from ringfold.jax.operation import Operation
from ringfold.values.dtypes import Array
from ringfold.values.kinds import kind_of

_TARGET = "ringfold_collective"

collective_p: Any = Primitive("ringfold")
collective_p.multiple_results = True


def bind(operation: Operation, leaves: Sequence[Any]) -> list[Any]:
    results: list[Any] = collective_p.bind(*leaves, operation=operation)
    return results


def _shapes(*avals: Any, operation: Operation) -> tuple[list[Any], set[Any]]:
    pairs = zip(avals, operation.compiled(avals).outputs, strict=True)
    return [jax.core.ShapedArray(s.shape, s.dtype, a.weak_type) for a, s in pairs], {compat.ORDER}


def _eagerly(*leaves: Any, operation: Operation) -> list[Any]:
    compat.await_programs()
    arrays = list(map(jnp.asarray, leaves))
    results = operation.compiled(arrays).run_eagerly([np.asarray(x, order="C") for x in arrays])
    return [kind_of(x).from_host(result, x) for x, result in zip(arrays, results, strict=True)]


collective_p.def_effectful_abstract_eval(_shapes)
collective_p.def_impl(_eagerly)


# Lowering.


class _Keepalive:
    """JAX drops this with the compiled program, even while that is still waiting to run.

    So the registration then joins those that were dropped most recently, and lives on for a while.
    """

    _dropped: ClassVar[collections.deque[_native.JitRegistration]] = collections.deque(maxlen=4096)

    def __init__(self, registration: _native.JitRegistration) -> None:
        weakref.finalize(self, self._dropped.append, registration)


def _lower_in_place(ctx: Any, *operands: Any, operation: Operation) -> list[Any]:
    registration = _native.JitRegistration(operation.compiled(ctx.avals_in))
    ctx.module_context.add_keepalive(_Keepalive(registration))
    return compat.emit_in_place(ctx, operands, _TARGET, call=np.int64(registration.number))


def _lower_through_host(ctx: Any, *operands: Any, operation: Operation) -> list[Any]:
    call = operation.compiled(ctx.avals_in)

    def run(*inputs: Array) -> tuple[Array, ...]:
        return tuple(call.run_through_host([np.asarray(x, order="C") for x in inputs]))

    return compat.emit_through_host(ctx, operands, run)


jax.ffi.register_ffi_target(_TARGET, _native.jit_handler, platform="cpu")
mlir.register_lowering(collective_p, _lower_in_place, platform="cpu", cacheable=False)
mlir.register_lowering(collective_p, _lower_through_host, cacheable=False)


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
    else:
        results = bind(operation, leaves)  # Sums, means and all_to_all are their own transposes.
    return [r if ad.is_undefined_primal(x) else None for r, x in zip(results, primals, strict=True)]


ad.primitive_jvps[collective_p] = _jvp
ad.primitive_transposes[collective_p] = _transpose


# Batching. A batch is one call, with its axis where the collective does not look.


def _batch(_: Any, leaves: Sequence[Any], axes: Sequence[Any], *, operation: Operation) -> Any:
    place = 0 if isinstance(operation.request, AllReduce | Broadcast | Reduce) else -1
    pairs = zip(leaves, axes, strict=True)
    results = bind(operation, [x if a is None else jnp.moveaxis(x, a, place) for x, a in pairs])
    found = zip(results, axes, strict=True)
    return results, [None if axis is None else place % result.ndim for result, axis in found]


batching.fancy_primitive_batchers[collective_p] = _batch
