"""Tells whether a step has written to any parameter, cheaply enough to ask at every step.

torch counts a tensor's writes, but not those through `.data`, by which scripts clip weights and
keep moving averages. So a few elements of each are compared too, on their own device.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ringfold.torch.training.holders import tensors_in

_SAMPLED_ELEMENTS = 64


class Look(NamedTuple):
    addresses: list[int]
    versions: list[int]
    samples: list[Tensor]


class ParameterWatch:
    def __init__(self, holders: Sequence[Any]) -> None:
        found = {id(tensor): tensor for each in holders for _, tensor in tensors_in(each)}
        dense = (each for each in found.values() if each.layout == torch.strided)
        self._parameters = [each for each in dense if not each.is_inference()]
        self._addresses: list[int] = []
        self._views: list[list[Tensor]] = []

    def look(self) -> Look:
        own = [getattr(each, "_local_tensor", each) for each in self._parameters]
        if (addresses := [each.data_ptr() for each in own]) != self._addresses:
            self._addresses, self._views = addresses, _sampling_views(own)
        versions = [each._version for each in self._parameters]
        return Look(addresses, versions, list(map(torch.cat, self._views)))

    def have_changed_since(self, earlier: Look) -> bool:
        now = self.look()
        pairs = zip(now.samples, earlier.samples, strict=True)
        return now[:2] != earlier[:2] or not all(_have_same_bits(*pair) for pair in pairs)


def _sampling_views(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """In groups that one kernel can gather."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.data_ptr() and tensor.numel():
            flat = tensor.detach().permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1])
            if flat.is_contiguous():
                stride = tensor.numel() // _SAMPLED_ELEMENTS + 1
                groups[tensor.device, tensor.dtype].append(flat.view(-1)[::stride])
    return list(groups.values())


def _have_same_bits(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
