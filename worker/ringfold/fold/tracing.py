"""Turns an op into checked, traced functions of one dtype."""

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ringfold.fold import xla
from ringfold.fold.ops import BUILT_IN, CustomOp, Op, partial_dtype
from ringfold.values.dtypes import Dtype, family

Binary = Callable[[Any, Any], Any]

_COUNT = jax.ShapeDtypeStruct((), np.int32, weak_type=True)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class TracedReducer:
    """Two reducers are equal if their traced programs and labels are."""

    fingerprint: str
    label: str | None
    dtype: Dtype
    """That of its operands and results."""
    fold: Binary = field(compare=False)
    finish: Binary | None = field(compare=False)
    """Takes the totals, and the number of contributors as an int32 scalar."""


@functools.lru_cache(maxsize=256)
def trace(op: Op, dtype: Dtype) -> TracedReducer:
    """Raises `TypeError` if the op cannot reduce arrays of `dtype`."""
    partial = partial_dtype(op, dtype)
    if isinstance(op, CustomOp):
        return _trace_own(op, partial)
    built_in = BUILT_IN[op]
    if family(dtype) not in built_in.families:
        raise TypeError(f"op={op!r} makes no sense for {dtype}")
    is_bool_product = op == "prod" and dtype == np.bool_
    fold = jax.lax.bitwise_and if is_bool_product else getattr(jax.lax, built_in.function)
    return TracedReducer(op, None, partial, fold, _divide if built_in.divides else None)


def _divide(total: jax.Array, count: jax.Array) -> jax.Array:
    if family(total.dtype) == "complex":
        return jax.lax.complex(_divide(total.real, count), _divide(total.imag, count))
    return total / count.astype(total.dtype)


def _trace_own(reducer: CustomOp, dtype: Dtype) -> TracedReducer:
    is_64_bit = dtype.itemsize == (16 if family(dtype) == "complex" else 8)
    with xla.private_tracing(x64=is_64_bit):
        fold, program = _elementwise(reducer._fn, "fn", dtype, takes_count=False)
        finish = None
        if reducer._finish is not None:
            finish, more = _elementwise(reducer._finish, "finish", dtype, takes_count=True)
            program += more
    fingerprint = hashlib.sha256(program.encode()).hexdigest()[:32]
    return TracedReducer(fingerprint, reducer._name, dtype, fold, finish)


def _elementwise(
    function: Binary, role: str, dtype: Dtype, *, takes_count: bool
) -> tuple[Binary, str]:
    """Traces `function` on single elements and maps that, so it cannot mix neighbours."""

    def reducer(first: Any, second: Any) -> Any:
        return function(first, second)

    for shape in ((3,), ()):
        operand = jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]
        operands = (operand, _COUNT if takes_count else operand)
        try:
            jaxpr, result = jax.make_jaxpr(reducer, return_shape=True)(*operands)
        except Exception as error:
            problem = f"is no elementwise JAX function of {dtype}: {error}"
            raise TypeError(f"the Reducer's {role} {problem}") from error
        found = getattr(result, "shape", None), getattr(result, "dtype", type(result).__name__)
        if found != (shape, dtype):
            raise TypeError(
                f"the Reducer's {role} must keep shape and dtype, but turns {dtype} of shape "
                f"{shape} into {found[1]} of shape {found[0]}"
            )

    def replay(first: Any, second: Any) -> Any:
        return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, first, second)[0]

    def mapped(first: Any, second: Any) -> Any:
        with jax.enable_x64(x64):
            return jax.vmap(replay, in_axes=(0, None if takes_count else 0))(first, second)

    x64 = jax.enable_x64.value
    return mapped, xla.lower(replay, *operands).as_text()
