"""The dtypes that can be sent."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

Dtype = np.dtype[Any]
Array = np.ndarray[Any, Any]

_FAMILIES = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}


def family(dtype: Dtype) -> str | None:
    """One of "bool", "integer", "float" and "complex", or None for a dtype that cannot be sent."""
    if dtype.type.__module__.startswith("ml_dtypes"):
        return "float" if dtype.name.startswith(("bfloat16", "float8")) else None
    if dtype.type in (np.longdouble, np.clongdouble):
        return None  # Their layout differs between machines, and XLA has neither.
    return _FAMILIES.get(dtype.kind)


@dataclass(frozen=True)
class Spec:
    """An array's shape, and its dtype in this machine's byte order."""

    shape: tuple[int, ...]
    dtype: Dtype

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row(self) -> "Spec":
        return Spec(self.shape[1:], self.dtype)

    def stacked(self, rows: int) -> "Spec":
        return Spec((rows, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"
