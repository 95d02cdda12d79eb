"""Reductions: the built-in ones, and users' own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ringfold.values.dtypes import Dtype, family


class Reducer:
    """A reduction given by a JAX function, to pass as `op`.

    `fn(a, b)` must be associative, commutative and elementwise. `finish(total, count)` runs once
    on each finished element. Both see floats of under 32 bits as float32. `name` becomes the
    `op_name` of their XLA instructions.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        *,
        name: str | None = None,
        finish: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        if not callable(fn) or not (finish is None or callable(finish)):
            raise TypeError("a Reducer's fn and finish must be functions")
        if not isinstance(name, str | None):
            raise TypeError(f"a Reducer's name must be a string, not {type(name).__name__}")
        self._fn = fn
        self._name = name
        self._finish = finish

    @property
    def name(self) -> str | None:
        return self._name

    def hlo(self, dtype: DTypeLike) -> str:
        """The optimized HLO of the fold that runs this reducer on `dtype`."""
        from ringfold.fold.program import fold_for

        return fold_for(self, np.dtype(dtype), None).executable.hlo()

    def __repr__(self) -> str:
        return f"Reducer({getattr(self._fn, '__name__', 'fn')}, name={self._name!r})"


Op = str | Reducer


@dataclass(frozen=True)
class BuiltIn:
    function: str
    """Its name in `jax.lax`."""
    families: tuple[str, ...]
    divides: bool = False
    rounds: bool = True
    """Whether a result can need more digits than its operands have."""


BUILT_IN = {
    "sum": BuiltIn("add", ("integer", "float", "complex")),
    "mean": BuiltIn("add", ("float", "complex"), divides=True),
    "prod": BuiltIn("mul", ("bool", "integer", "float", "complex")),
    "min": BuiltIn("min", ("bool", "integer", "float"), rounds=False),
    "max": BuiltIn("max", ("bool", "integer", "float"), rounds=False),
    "and": BuiltIn("bitwise_and", ("bool", "integer")),
    "or": BuiltIn("bitwise_or", ("bool", "integer")),
    "xor": BuiltIn("bitwise_xor", ("bool", "integer")),
}


def check_op(op: object) -> None:
    if not isinstance(op, str | Reducer):
        raise TypeError(f"op must be a name or a ringfold.Reducer, not {type(op).__name__}")
    if isinstance(op, str) and op not in BUILT_IN:
        raise ValueError(f"op must be one of {', '.join(BUILT_IN)} or a Reducer, not {op!r}")


def partial_dtype(op: Op, dtype: Dtype) -> Dtype:
    """Where folds accumulate. Small floats would overflow or stall, so they round only once."""
    is_small_float = family(dtype) == "float" and dtype.itemsize < 4
    rounds = isinstance(op, Reducer) or BUILT_IN[op].rounds
    return np.dtype(np.float32) if is_small_float and rounds else dtype
