"""torch's tensors. torch is not imported here, since a user who has a tensor has imported it."""

import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from ringfold import _native
from ringfold.values import cuda_copies
from ringfold.values.dtypes import Array, Dtype, Spec, numpy_dtype
from ringfold.values.kinds import Kind


class TorchTensor(Kind):
    def spec(self, leaf: Any) -> Spec:
        _check_is_dense(leaf)
        if hasattr(leaf, "to_local"):
            raise TypeError("a DTensor cannot be sent: pass its to_local() or its full_tensor()")
        return Spec(tuple(leaf.shape), _dtype_for(leaf.dtype))

    def is_ready(self, leaf: Any) -> bool:
        return cuda_copies.is_free(leaf)

    def snapshot(self, leaf: Any) -> Any:
        if leaf.is_cuda:
            _check_has_data(leaf)
            return cuda_copies.start_to_host(leaf)
        return super().snapshot(leaf)

    def note_caller(self, leaf: Any) -> None:
        if leaf.is_cuda:
            cuda_copies.callers_stream(leaf)

    def to_host(self, leaf: Any, spec: Spec) -> Array:
        """It pins no memory, which a checkpoint would leave locked for the whole of a state."""
        if (view := self.host_view(leaf)) is not None:
            return view
        _check_has_data(leaf)
        cuda_copies.await_free(leaf)
        self.note_caller(leaf)
        if not _is_visible(leaf) or not leaf.is_contiguous():
            leaf = leaf.detach().resolve_conj().resolve_neg().contiguous().cpu()
        return _view(leaf)

    def host_view(self, leaf: Any) -> Array | None:
        try:
            is_plain = type(leaf) is sys.modules["torch"].Tensor and _is_visible(leaf)
            if not (is_plain and leaf.is_contiguous()):
                return None
            storage, address = leaf.untyped_storage(), leaf.data_ptr()
            room = storage.data_ptr() + storage.nbytes() - address
            return _native.array_at(address, leaf.shape, _dtype_for(leaf.dtype), room, storage)
        except (RuntimeError, TypeError):  # It is sparse, nested, freed, or inside `torch.func`.
            return None

    def from_host(self, array: Array, like: Any) -> Any:
        tensor = _on_host(array, like.dtype)
        if like.is_cpu:
            return tensor
        if like.is_cuda:
            return cuda_copies.to_device(tensor, like.device)
        return tensor if like.is_meta else tensor.to(like.device)

    def writable_view(self, leaf: Any) -> Array | None:
        if (view := self.host_view(leaf)) is not None:
            return view
        _check_has_data(leaf)
        if leaf.is_cuda:
            cuda_copies.expect_write(leaf)
        elif not leaf.is_cpu:
            sys.modules["torch"].accelerator.current_stream(leaf.device).synchronize()
        return _view(leaf) if _is_visible(leaf) else None

    def write(self, leaf: Any, array: Array) -> None:
        """Any thread may call it, whatever mode the tensor was made in."""
        if _is_visible(leaf):
            np.copyto(_view(leaf), array)
        elif leaf.is_cuda:
            cuda_copies.write(leaf, _on_host(array, leaf.dtype))
        else:
            with sys.modules["torch"].inference_mode():
                leaf.copy_(self.from_host(array, leaf))


def _on_host(array: Array, dtype: Any) -> Any:
    words = array if array.dtype.isbuiltin == 1 else array.view(f"i{array.itemsize}")
    tensor = sys.modules["torch"].from_numpy(words)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


@functools.cache
def _dtype_for(dtype: Any) -> Dtype:
    return Spec.of((), numpy_dtype(dtype)).dtype


def _check_is_dense(tensor: Any) -> None:
    if tensor.layout != sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError(f"a tensor with layout {tensor.layout} cannot be sent: make it dense")


def _check_has_data(tensor: Any) -> None:
    _check_is_dense(tensor)  # A sparse tensor can find a dense one's prepared call.
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device holds no data")


def _unwrapped(tensor: Any) -> Any:
    """Inside `torch.func.grad` and its like, a tensor only stands for the one that has the data."""
    functorch = sys.modules["torch"]._C._functorch
    while functorch.is_gradtrackingtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    if functorch.is_batchedtensor(tensor):
        raise TypeError("a tensor cannot be sent from inside vmap: send the whole batch after it")
    return tensor


def _is_visible(tensor: Any) -> bool:
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def _view(tensor: Any) -> Array:
    """`Tensor.numpy()` would make the storage unresizable for good, and FSDP resizes its own."""
    dtype = _dtype_for(tensor.dtype)
    if tensor.numel() == 0:
        return np.empty(tensor.shape, dtype)
    if hasattr(tensor, "wait"):  # The pending result of a functional collective.
        tensor = tensor.wait()
    tensor = _unwrapped(tensor)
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
