"""A kind of leaf is its way to host memory and back. These are the kinds that need no framework."""

from typing import Any

import numpy as np

from ringfold.values.dtypes import Array, Spec, narrowed, numpy_dtype
from ringfold.values.parts import Part


class Kind:
    """NumPy arrays, which the other kinds are told apart from."""

    def spec(self, leaf: Any) -> Spec:
        return Spec.of(tuple(leaf.shape), leaf.dtype)

    def part(self, leaf: Any) -> Part | None:
        """Of an array that spans processes, what this one holds."""
        return None

    def is_ready(self, leaf: Any) -> bool:
        """False while a device is still computing it."""
        return True

    def snapshot(self, leaf: Any) -> Any:
        """If `to_host` would wait for a device, a leaf with the value to come. Otherwise None."""
        return None if self.is_ready(leaf) else leaf

    def note_caller(self, leaf: Any) -> None:
        """On the caller's thread, for a leaf that only says what a result should be like."""

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        """The values in row-major order. It copies only what is strided or on a device."""
        if spec.carries == "float0":
            return np.empty(spec.shape, spec.dtype)
        return np.asarray(leaf, spec.dtype, order="C")

    def host_view(self, leaf: Any) -> Array | None:
        """What `to_host` gives, if that is quick to get and has the leaf's own dtype. It raises
        nothing, since only the general way tells the other workers of an error."""
        return None

    def from_host(self, array: Array, like: Any) -> Any:
        return narrowed(array, like.dtype)

    def with_weak_type(self, leaf: Any, is_weak: bool) -> Any:
        """Only JAX arrays have weak types."""
        return leaf

    def writable_view(self, leaf: Any) -> Array | None:
        """For `out=`: the leaf's own memory if NumPy can see it, else None, or else a refusal."""
        if not isinstance(leaf, np.ndarray):
            raise TypeError("it cannot be written to: pass a NumPy array or a torch tensor")
        if not leaf.flags.writeable:
            raise ValueError("it is read-only")
        return np.asarray(leaf)

    def write(self, leaf: Any, array: Array) -> None:
        np.copyto(leaf, narrowed(array, leaf.dtype))


class NumpyScalar(Kind):
    def from_host(self, array: Array, like: Any) -> Any:
        return narrowed(array, like.dtype)[()]


class PythonNumber(Kind):
    def spec(self, leaf: Any) -> Spec:
        kind = next(kind for kind in (bool, int, float, complex) if isinstance(leaf, kind))
        return Spec((), np.dtype(kind))

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        try:
            return np.asarray(leaf, spec.dtype)
        except OverflowError:
            raise ValueError("the integer does not fit in 64 bits") from None

    def host_view(self, leaf: Any) -> Array | None:
        return np.array(leaf) if type(leaf) is not int or -(2**63) <= leaf < 2**63 else None

    def from_host(self, array: Array, like: Any) -> Any:
        return array.item() if array.ndim == 0 else array


class ShapeOnly(Kind):
    def spec(self, leaf: Any) -> Spec:
        if isinstance(leaf, Spec):
            return leaf
        shape = tuple(int(extent) for extent in leaf.shape)
        if any(extent < 0 for extent in shape):
            raise ValueError(f"the shape {shape} has a negative extent")
        return Spec.of(shape, numpy_dtype(leaf.dtype))

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        raise TypeError(f"a {type(leaf).__name__} is no NumPy, JAX or torch array")

    def from_host(self, array: Array, like: Any) -> Any:
        return narrowed(array, like.dtype) if self.spec(like).carries else array


NUMPY = Kind()
