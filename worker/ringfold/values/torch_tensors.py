"""torch's tensors. torch is not imported here, since a user who has a tensor has imported it."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from ringfold.values.dtypes import Array, Dtype, Spec, numpy_dtype
from ringfold.values.kinds import Kind


class TorchTensor(Kind):
    def spec(self, leaf: Any) -> Spec:
        _check_is_dense(leaf)
        if hasattr(leaf, "to_local"):
            raise TypeError("a DTensor cannot be sent: pass its to_local() or its full_tensor()")
        return Spec(tuple(leaf.shape), _dtype_for(leaf.dtype))

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        _prepare(leaf)
        if not _is_visible(leaf) or not leaf.is_contiguous():
            leaf = leaf.detach().resolve_conj().resolve_neg().contiguous().cpu()
        return _view(leaf)

    def from_host(self, array: Array, like: Any) -> Any:
        words = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
        tensor = sys.modules["torch"].from_numpy(words).view(like.dtype)
        return tensor if like.is_meta else tensor.to(like.device)

    def writable_view(self, leaf: Any) -> Array | None:
        _prepare(leaf)
        return _view(leaf) if _is_visible(leaf) else None

    def write(self, leaf: Any, array: Array) -> None:
        """Any thread may call it, whatever mode the tensor was made in."""
        if _is_visible(leaf):
            np.copyto(_view(leaf), array)
            return
        with sys.modules["torch"].inference_mode():
            leaf.copy_(self.from_host(array, leaf))


@functools.cache
def _dtype_for(dtype: Any) -> Dtype:
    return Spec.of((), numpy_dtype(dtype)).dtype


def _check_is_dense(tensor: Any) -> None:
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"a tensor with layout {tensor.layout} cannot be sent: make it dense")


def _prepare(tensor: Any) -> None:
    """On the caller's thread, whose stream may still be writing the tensor or reading it."""
    _check_is_dense(tensor)  # A sparse tensor can find a dense one's prepared call.
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device holds no data")
    if not tensor.is_cpu:
        sys.modules["torch"].accelerator.current_stream(tensor.device).synchronize()


def _is_visible(tensor: Any) -> bool:
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def _view(tensor: Any) -> Array:
    """`Tensor.numpy()` would make the storage unresizable for good, and FSDP resizes its own."""
    dtype = _dtype_for(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    if hasattr(tensor, "wait"):  # The pending result of a functional collective.
        tensor = tensor.wait()
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    last = sum(stride * (extent - 1) for stride, extent in zip(strides, tensor.shape, strict=True))
    end = (tensor.storage_offset() + 1) * dtype.itemsize + last
    if not tensor.data_ptr() or tensor.untyped_storage().nbytes() < end:
        raise ValueError(
            f"the {type(tensor).__name__} holds no data, or its storage has been freed"
        )
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    # The storage is kept too, since the tensor can be given another.
    owner = SimpleNamespace(__array_interface__=interface, storage=tensor.untyped_storage())
    return np.asarray(owner).view(dtype)
