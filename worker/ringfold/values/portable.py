"""A leaf as an array and a description, from which another process can make the same leaf."""

import base64
import sys
from typing import Any, NamedTuple

import numpy as np

from ringfold.values import objects
from ringfold.values.dtypes import Array, Spec, bytes_of, dtype_named, narrowed
from ringfold.values.leaves import kind_of

# Checkpoints hold these names.
_KINDS = {
    "Kind": "numpy",
    "NumpyScalar": "scalar",
    "PythonNumber": "python",
    "JaxArray": "jax",
    "TorchTensor": "torch",
}


class Description(NamedTuple):
    """It is made of JSON's values. `shape`, `dtype`, `carries` and `part` are those of a `Spec`."""

    kind: str
    shape: list[int]
    dtype: str
    carries: str
    part: str
    is_weak: bool
    device: str = "cpu"
    """The type of a torch tensor's."""

    @classmethod
    def of(cls, leaf: Any) -> "Description":
        kind = kind_of(leaf)
        spec, name = kind.spec(leaf), _KINDS.get(type(kind).__name__)
        if name is None:
            raise TypeError(f"a {type(leaf).__name__} is no NumPy, JAX or torch array")
        is_weak = bool(getattr(leaf, "weak_type", False))
        device = leaf.device.type if name == "torch" else "cpu"
        return cls(
            name, list(spec.shape), spec.dtype.name, spec.carries, spec.part, is_weak, device
        )

    @property
    def spec(self) -> Spec:
        return Spec(tuple(self.shape), dtype_named(self.dtype), self.carries, self.part)


def host_array(leaf: Any) -> Array:
    kind = kind_of(leaf)
    return kind.to_host(leaf, kind.spec(leaf))


def rebuilt(array: Array, description: Description, own: Any = None) -> Any:
    """A leaf of that kind and dtype. Where it can, it has the device and the sharding of `own`."""
    leaf = _placed(array, description, own)
    return kind_of(leaf).with_weak_type(leaf, description.is_weak)


def encode(value: Any, root: str) -> bytes:
    """As `objects.encode`, for values that may also hold arrays of any framework."""

    def encode_leaf(leaf: Any, path: str) -> Any:
        if not hasattr(leaf, "dtype"):
            raise TypeError(
                f"a {type(leaf).__name__} cannot be sent: use arrays, numbers, strings, and lists "
                "and dicts of them"
            )
        return [Description.of(leaf), base64.b64encode(bytes_of(host_array(leaf)).data).decode()]

    return objects.encode(value, root, encode_leaf)


def decode(data: bytes) -> Any:
    def decode_leaf(encoded: Any) -> Any:
        description = Description(*encoded[0])
        array = np.frombuffer(bytearray(base64.b64decode(encoded[1])), description.spec.dtype)
        return rebuilt(array.reshape(description.shape), description)

    return objects.decode(data, decode_leaf)


def _placed(array: Array, description: Description, own: Any) -> Any:
    kind, spec, is_own_kind = description.kind, description.spec, False
    if own is not None:
        own_kind = kind_of(own)
        own_spec, is_own_kind = own_kind.spec(own), _KINDS.get(type(own_kind).__name__) == kind
        if own_spec.part != spec.part:
            raise ValueError(f"this worker holds {own_spec}, but its counterparts hold {spec}")
        if is_own_kind and own_spec.text() == spec.text():
            return own_kind.from_host(array, own)
    if kind == "jax":
        keeps_place = is_own_kind and own_spec.shape == spec.shape and own.committed
        return _jax_array(array, spec, own if keeps_place else None)
    if spec.carries == "float0":
        return narrowed(array, sys.modules["jax"].dtypes.float0)
    dtype = dtype_named(spec.carries) if spec.carries else spec.dtype
    if kind == "torch" and (torch := sys.modules.get("torch")):
        has_device = description.device == "cpu" or torch.accelerator.is_available()
        device = own.device if is_own_kind else description.device if has_device else None
        like = torch.empty(0, dtype=getattr(torch, dtype.name), device=device)
        return kind_of(like).from_host(array, like)
    value = narrowed(array, np.dtype(dtype))
    return value.item() if kind == "python" else value[()] if kind == "scalar" else value


def _jax_array(array: Array, spec: Spec, own: Any) -> Any:
    import jax

    from ringfold.values.jax_arrays import JaxArray

    if spec.carries.startswith("key"):
        if spec.carries != str(jax.random.key(0).dtype):
            raise TypeError(f"a random key of the type {spec.carries} cannot be made here")
        return jax.random.wrap_key_data(jax.device_put(array))
    dtype = dtype_named(spec.carries) if spec.carries else spec.dtype
    shape, sharding = (spec.shape, None) if own is None else (own.shape, own.sharding)
    place = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)  # type: ignore[no-untyped-call]
    return JaxArray().from_host(array, place)
