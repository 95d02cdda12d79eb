"""Each kind of leaf that a user can pass, and its way to host memory and back.

No framework is imported here: a leaf can only be a JAX or torch array if its user imported that.
"""

import sys
from typing import Any

import numpy as np

from ringfold.values.dtypes import Array, Dtype, Spec, family


class Kind:
    """NumPy arrays, which the other kinds are told apart from."""

    has_data = True

    def spec(self, leaf: Any) -> Spec:
        return Spec(tuple(leaf.shape), _sendable(leaf.dtype))

    def is_ready(self, leaf: Any) -> bool:
        """False while a device is still computing it."""
        return True

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        """The values in row-major order. It copies only what is strided or on a device."""
        return np.asarray(leaf, spec.dtype, order="C")

    def from_host(self, array: Array, like: Any) -> Any:
        return array.astype(like.dtype, copy=False)

    def writable_view(self, leaf: Any) -> Array | None:
        """For `out=`: the leaf's own memory if NumPy can see it, else None, or else a refusal."""
        if not isinstance(leaf, np.ndarray):
            raise TypeError(f"a {type(leaf).__name__} cannot be written to")
        if not leaf.flags.writeable:
            raise ValueError("it is read-only")
        return np.asarray(leaf)

    def write(self, leaf: Any, array: Array) -> None:
        np.copyto(leaf, array)


class _NumpyScalar(Kind):
    def from_host(self, array: Array, like: Any) -> Any:
        return array[()]


class _PythonNumber(Kind):
    def spec(self, leaf: Any) -> Spec:
        kind = next(kind for kind in (bool, int, float, complex) if isinstance(leaf, kind))
        return Spec((), np.dtype(kind))

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        try:
            return np.asarray(leaf, spec.dtype)
        except OverflowError:
            raise ValueError("the integer does not fit in 64 bits") from None

    def from_host(self, array: Array, like: Any) -> Any:
        return array.item() if array.ndim == 0 else array


class _ShapeOnly(Kind):
    has_data = False

    def spec(self, leaf: Any) -> Spec:
        shape = tuple(int(extent) for extent in leaf.shape)
        if any(extent < 0 for extent in shape):
            raise ValueError(f"the shape {shape} has a negative extent")
        return Spec(shape, _sendable(leaf.dtype))

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        raise TypeError(f"a {type(leaf).__name__} is no NumPy, JAX or torch array")

    def from_host(self, array: Array, like: Any) -> Any:
        return array


class _Jax(Kind):
    def is_ready(self, leaf: Any) -> bool:
        is_traced = isinstance(leaf, sys.modules["jax"].core.Tracer)
        return is_traced or leaf.is_deleted() or bool(leaf.is_ready())

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        if isinstance(leaf, sys.modules["jax"].core.Tracer):
            raise TypeError("it is being traced: inside jax.jit or jax.grad, use ringfold.jax")
        if leaf.is_deleted():
            raise ValueError("it has been deleted, or donated")
        if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise ValueError("it is sharded across other processes")
        return super().to_host(leaf, spec)

    def from_host(self, array: Array, like: Any) -> Any:
        jax = sys.modules["jax"]
        first_device = min(like.sharding.addressable_devices, key=lambda device: device.id)
        fits = array.shape == like.shape or like.sharding.is_fully_replicated
        # An uncommitted input gets an uncommitted result, so that no jitted caller recompiles.
        target = None if not like.committed else like.sharding if fits else first_device
        with jax.enable_x64(True), jax.default_device(first_device):
            return jax.device_put(array, target, may_alias=True)


class _JaxKey(_Jax):
    """Random keys travel as their raw words."""

    def is_ready(self, leaf: Any) -> bool:
        return super().is_ready(sys.modules["jax"].random.key_data(leaf))

    def spec(self, leaf: Any) -> Spec:
        return super().spec(sys.modules["jax"].random.key_data(leaf))

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        return super().to_host(sys.modules["jax"].random.key_data(leaf), spec)

    def from_host(self, array: Array, like: Any) -> Any:
        random = sys.modules["jax"].random
        words = super().from_host(array, random.key_data(like))
        return random.wrap_key_data(words, impl=random.key_impl(like))


class _Torch(Kind):
    def spec(self, leaf: Any) -> Spec:
        if leaf.layout != sys.modules["torch"].strided:
            raise TypeError(f"a tensor with layout {leaf.layout} cannot be sent: make it dense")
        return super().spec(leaf)

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        if leaf.is_meta:
            raise TypeError("a tensor on the meta device holds no data")
        return self._view(leaf.detach().resolve_conj().resolve_neg().contiguous().cpu())

    def from_host(self, array: Array, like: Any) -> Any:
        words = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
        tensor = sys.modules["torch"].from_numpy(words).view(like.dtype)
        return tensor if like.is_meta else tensor.to(like.device)

    def writable_view(self, leaf: Any) -> Array | None:
        if leaf.is_meta:
            raise TypeError("a tensor on the meta device holds no data")
        is_visible = leaf.is_cpu and not leaf.is_conj() and not leaf.is_neg()
        return self._view(leaf.detach()) if is_visible else None

    def write(self, leaf: Any, array: Array) -> None:
        if (view := self.writable_view(leaf)) is not None:
            np.copyto(view, array)
        else:
            leaf.detach().copy_(self.from_host(array, leaf))

    @staticmethod
    def _view(tensor: Any) -> Array:
        dtype = _sendable(tensor.dtype)
        if dtype.isbuiltin != 1:  # torch hands NumPy only the dtypes that NumPy itself defines.
            tensor = tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
        array: Array = tensor.numpy().view(dtype)
        return array


NUMPY = Kind()


def kind_of(leaf: Any) -> Kind:
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if isinstance(leaf, np.ndarray):
        if hasattr(leaf, "mask"):
            raise TypeError("a masked array would lose its mask: fill it first")
        return NUMPY
    if isinstance(leaf, np.generic):
        return _NumpyScalar()
    if isinstance(leaf, int | float | complex):
        return _PythonNumber()
    if jax and isinstance(leaf, jax.Array):
        return _JaxKey() if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else _Jax()
    if torch and isinstance(leaf, torch.Tensor):
        return _Torch()
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return _ShapeOnly()
    raise TypeError(f"a {type(leaf).__name__} cannot be sent: pass arrays and numbers")


def _sendable(dtype: Any) -> Dtype:
    if type(dtype).__module__ == "torch":
        import ml_dtypes

        name = str(dtype).removeprefix("torch.")
        dtype = getattr(ml_dtypes, name, name)
    try:
        found: Dtype = np.dtype(dtype)
    except TypeError:
        raise TypeError(f"dtype {dtype} cannot be sent") from None
    if family(found) is None:
        raise TypeError(f"dtype {found} cannot be sent")
    return found if found.isnative else found.newbyteorder("=")
