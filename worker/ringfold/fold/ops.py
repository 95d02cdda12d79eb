"""What a reduction is, before any of it is traced: a built-in op, or a user's functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ringfold.values.dtypes import Dtype, family


class CustomOp:
    """The functions of a `ringfold.Reducer`. Each instance is traced once for each dtype."""

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        name: str | None,
        finish: Callable[[Any, Any], Any] | None,
    ) -> None:
        self._fn = fn
        self._name = name
        self._finish = finish


Op = str | CustomOp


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


def plain_name(name: str) -> str:
    """A member of a string enum equals its value, but prints as its own name."""
    return str.__str__(name)


def check_op(op: object) -> None:
    if not isinstance(op, str | CustomOp):
        raise TypeError(f"op must be a name or a ringfold.Reducer, not {type(op).__name__}")
    if isinstance(op, str) and op not in BUILT_IN:
        raise ValueError(f"op must be one of {', '.join(BUILT_IN)} or a Reducer, not {op!r}")


def partial_dtype(op: Op, dtype: Dtype) -> Dtype:
    """Where folds accumulate. Small floats would overflow or stall, so they round only once."""
    is_small_float = family(dtype) == "float" and dtype.itemsize < 4
    rounds = isinstance(op, CustomOp) or BUILT_IN[op].rounds
    return np.dtype(np.float32) if is_small_float and rounds else dtype
