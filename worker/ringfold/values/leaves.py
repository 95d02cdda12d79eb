"""Which kind a leaf is. A framework is imported only if the user has imported it already."""

import functools
import sys
from typing import Any

import numpy as np

from ringfold.values.kinds import NUMPY, Kind, NumpyScalar, PythonNumber, ShapeOnly
from ringfold.values.torch_tensors import TorchTensor


def lone_kind(value: Any) -> Kind | None:
    """That of a Python number or a plain torch or JAX array. None for all else, such as a tree."""
    class_: type = type(value)
    return _kind_of_class(class_)


@functools.lru_cache(maxsize=64)
def _kind_of_class(class_: type) -> Kind | None:
    if class_ in (bool, int, float, complex):
        return PythonNumber()
    if (torch := sys.modules.get("torch")) and class_ is torch.Tensor:
        return TorchTensor()
    if class_.__name__ == "ArrayImpl" and class_.__module__.startswith("jaxlib"):
        from ringfold.values.jax_arrays import JaxArray

        return JaxArray()
    return None


def kind_of(leaf: Any) -> Kind:
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if isinstance(leaf, np.ndarray):
        if hasattr(leaf, "mask"):
            raise TypeError("a masked array would lose its mask: fill it first")
        return NUMPY
    if isinstance(leaf, np.generic):
        return NumpyScalar()
    if isinstance(leaf, int | float | complex):
        return PythonNumber()
    if torch and isinstance(leaf, torch.Tensor):
        return TorchTensor()
    if jax and isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        from ringfold.values.jax_arrays import JaxArray, has_devices, is_key

        if isinstance(leaf, jax.Array) or has_devices(leaf) or is_key(leaf):
            return JaxArray()
    if hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        return ShapeOnly()
    raise TypeError(f"a {type(leaf).__name__} cannot be sent: pass arrays and numbers")
