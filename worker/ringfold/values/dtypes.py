"""The dtypes that can be sent, and the wider ones that carry those with no whole bytes."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Dtype = np.dtype[Any]
Array = np.ndarray[Any, Any]

FLOAT0 = np.dtype([("float0", np.void, 0)])
"""JAX's dtype for the gradient of an integer. It has a shape, but no bits."""

_FAMILIES = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex"}
# Each holds every value exactly, and a sum that is narrowed again wraps or rounds as it should.
_CARRIERS = {"int": np.int8, "uint": np.uint8, "float": np.float32}


def family(dtype: Dtype) -> str | None:
    """One of "bool", "integer", "float" and "complex", or None for a dtype that cannot be sent."""
    if _is_ml_dtype(dtype):
        return "float" if dtype.name.startswith(("bfloat16", "float8")) else None
    if dtype.type in (np.longdouble, np.clongdouble):
        return None  # Their layout differs between machines, and XLA has neither.
    return _FAMILIES.get(dtype.kind)


def dtype_named(name: str) -> Dtype:
    import ml_dtypes

    found: Dtype = np.dtype(getattr(ml_dtypes, name, name))
    return found


def numpy_dtype(dtype: Any) -> Any:
    """NumPy's name for one of torch's dtypes. Any other is returned as it is."""
    if type(dtype).__module__ != "torch":
        return dtype
    try:
        found = dtype_named(str(dtype).removeprefix("torch."))
    except TypeError:
        return dtype
    return found if family(found) else dtype  # torch packs its dtypes of under a byte.


@dataclass(frozen=True)
class Spec:
    """An array's shape, and its dtype in this machine's byte order, as it is sent."""

    shape: tuple[int, ...]
    dtype: Dtype
    carries: str = field(default="", compare=False)
    """The name of the user's dtype, if `dtype` only carries it."""
    part: str = field(default="", compare=False)
    """Which shards it holds, if it is not the whole of the user's array."""
    has_all_rows: bool = field(default=True, compare=False)
    element_axes: int = field(default=0, compare=False)
    """How many of its last axes make up one of the user's elements, as a random key's words do."""

    @classmethod
    def of(cls, shape: tuple[int, ...], dtype: Any) -> "Spec":
        """Raises `TypeError` for a dtype that cannot be sent."""
        try:
            found: Dtype = np.dtype(dtype)
        except TypeError:
            raise TypeError(f"dtype {dtype} cannot be sent") from None
        if family(found) is not None:
            return cls(shape, found if found.isnative else found.newbyteorder("="))
        if found == FLOAT0:
            return cls((*shape, 0), np.dtype(np.float32), "float0", element_axes=1)
        carrier = next((c for name, c in _CARRIERS.items() if found.name.startswith(name)), None)
        if carrier is None or not _is_ml_dtype(found):
            raise TypeError(f"dtype {found} cannot be sent")
        return cls(shape, np.dtype(carrier), found.name)

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row(self) -> "Spec":
        return replace(self, shape=self.shape[1:])

    def stacked(self, rows: int) -> "Spec":
        return replace(self, shape=(rows, *self.shape))

    def text(self, *, any_rows: bool = False) -> str:
        extents = ["any", *self.shape[1:]] if any_rows else self.shape
        shown = f"{self.carries or self.dtype}[{', '.join(map(str, extents))}]"
        return f"{shown}, {self.part}" if self.part else shown

    def __str__(self) -> str:
        return self.text()


def narrowed(array: Array, dtype: Any) -> Array:
    """From the array that was sent back to the user's dtype."""
    if array.dtype == dtype:
        return array
    return np.zeros(array.shape[:-1], dtype) if dtype == FLOAT0 else array.astype(dtype)


def bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def scaled(array: Array, factor: float) -> Array:
    """What has no weight must not count even if it is NaN, as a mean over no tokens is."""
    result = np.zeros_like(array)
    if factor:
        wide = np.float32 if array.itemsize < 4 else array.dtype
        np.multiply(array, factor, out=result, dtype=wide, casting="unsafe")
    return result


def _is_ml_dtype(dtype: Dtype) -> bool:
    return dtype.type.__module__.startswith("ml_dtypes")
