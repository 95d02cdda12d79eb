"""torch's gathers and scatters go by elements, whatever the tensors' shapes. These flatten them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ringfold.values.dtypes import Array
from ringfold.values.portable import host_array
from ringfold.values.torch_tensors import TorchTensor

_KIND = TorchTensor()


def flat(parts: Sequence[Tensor]) -> Array:
    """The elements of all the parts, end to end. One contiguous part on the CPU is not copied."""
    arrays = [host_array(part).reshape(-1) for part in parts]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, casting="no")


def squeezed(tensor: Tensor) -> Any:
    """From a GPU it is still on its way, so DDP's backward pass goes on meanwhile."""
    return _KIND.snapshot(tensor.squeeze()) if tensor.is_cuda else host_array(tensor).squeeze()


class Outputs:
    """For each leaf of a result, the tensors that take its elements, one run after another.

    Raises unless the tensors can take results like `inputs`, but of `counts` elements.
    """

    def __init__(
        self, parts: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], counts: Sequence[int]
    ) -> None:
        self.tensors = [tensor for tensors in parts for tensor in tensors]
        self._parts = parts
        for tensors, given, count in zip(parts, inputs, counts, strict=True):
            if other := next((t.dtype for t in tensors if t.dtype != given.dtype), None):
                raise TypeError(f"an output is {other}, but the input is {given.dtype}")
            if (room := sum(map(Tensor.numel, tensors))) != count:
                raise ValueError(f"the output has {room} elements, but the result has {count}")
        views = [_KIND.writable_view(tensor) for tensor in self.tensors]
        contiguous = [view for view in views if view is not None and view.flags.c_contiguous]
        self.in_place = contiguous if len(contiguous) == len(views) == len(parts) else None
        """Their own memory, if the call can write straight into it."""

    def fill(self, results: Sequence[Array] | None) -> None:
        for result, tensors in zip(results or (), self._parts, strict=False):
            start, elements = 0, result.reshape(-1)
            for tensor in tensors:
                _KIND.write(tensor, elements[start : start + tensor.numel()].reshape(tensor.shape))
                start += tensor.numel()


def check_counts(what: str, found: Sequence[int], wanted: Sequence[int]) -> None:
    if list(found) != list(wanted):
        raise ValueError(f"{what} have {list(found)} elements, but should have {list(wanted)}")
