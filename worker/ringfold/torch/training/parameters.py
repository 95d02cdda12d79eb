"""A model's parameters, as local steps merge them."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import nn

from ringfold.elastic.local.fragments import Index
from ringfold.state.packing import Leaf
from ringfold.torch.training import sharding
from ringfold.torch.training.buckets import Slot
from ringfold.torch.training.tensors import is_dtensor, local, part_of
from ringfold.values.dtypes import Array, Spec
from ringfold.values.leaves import kind_of
from ringfold.values.parts import Part
from ringfold.values.portable import host_array


class TorchParameters:
    """Only the part that is being merged leaves its device."""

    def __init__(self, slots: Sequence[Slot], modules: Sequence[nn.Module]) -> None:
        self._parameters = {slot.name: slot.parameter for slot in slots}
        self._modules = modules
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and parameter.layout != torch.strided:
                raise TypeError(f"{name} is sparse, so Local cannot merge it")
        self.nbytes = sum(each.numel() * each.element_size() for each in self._parameters.values())

    def trained(self) -> list[str]:
        return [name for name, each in self._parameters.items() if each.requires_grad]

    def specs(self) -> dict[str, Spec]:
        own = {name: local(self._parameters[name]) for name in self.trained()}
        return {name: kind_of(each).spec(each) for name, each in own.items()}

    def part(self, name: str) -> Part | None:
        parameter = self._parameters[name]
        return part_of(parameter) if is_dtensor(parameter) else None

    def note_start(self) -> None:
        """They are always changed in place."""

    def read(self, indices: Mapping[str, Index]) -> Iterator[tuple[str, Array]]:
        for name, index in indices.items():
            view = local(self._parameters[name])[index]
            yield name, host_array(view).reshape(view.shape)

    def write(self, indices: Mapping[str, Index], values: Mapping[str, Array]) -> None:
        sharding.reshard(self._modules)
        for name, index in indices.items():
            view = local(self._parameters[name])[index]
            with torch.no_grad():
                view.copy_(kind_of(view).from_host(np.ascontiguousarray(values[name]), view))

    def among(self, leaves: Sequence[Leaf]) -> Iterator[tuple[int, str]]:
        own = {name: local(each) for name, each in self._parameters.items()}
        names = {
            _place_of(each): name for name, each in own.items() if each.layout == torch.strided
        }
        for number, leaf in enumerate(leaves):
            if leaf.heading.is_tensor and (name := names.get(_place_of(leaf.value))):
                yield number, name


def _place_of(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype
