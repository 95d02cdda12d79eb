"""Modules' buffers, such as BatchNorm's statistics. Every worker takes rank 0's, as under DDP."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from ringfold.state.buffers import Buffers, Values
from ringfold.state.registry import Item, Placement
from ringfold.torch.training.tensors import local


class ModuleBuffers(Buffers):
    """Those of the state dicts travel with each step's gradients.

    The others are mostly constants and caches, which may be large. So they are only compared, and
    one whose shape depends on a worker's own inputs stays that worker's own.
    """

    def __init__(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        self._modules = modules
        self.unsaved = Item("buffers", Placement.RANK_0, self._save_others, self._load_others)

    def current(self) -> Values:
        return self._tensors(are_persistent=True)

    def copies(self) -> Values:
        return {name: buffer.clone() for name, buffer in self.current().items()}

    def write(self, values: Values) -> None:
        for name, buffer in self.current().items() if values else ():
            if name in values and values[name].shape == buffer.shape:
                buffer.data.copy_(values[name])  # A graph that was retained stays usable.

    def _save_others(self) -> Values:
        return self._tensors(are_persistent=False)

    def _load_others(self, values: Values) -> None:
        for path, module, name, own in self._entries(are_persistent=False):
            if (value := values.get(path)) is None:
                continue
            if own is None:
                device = next((parameter.device for parameter in module.parameters()), None)
                module._buffers[name] = value.to(device)
            elif local(own).shape == value.shape:
                if own.dtype != value.dtype:
                    own.data = own.data.to(value.dtype)
                with torch.inference_mode(own.is_inference()):
                    _write_if_other(local(own), value.to(own.device))

    def _tensors(self, *, are_persistent: bool) -> Values:
        return {
            path: local(buffer)
            for path, _, _, buffer in self._entries(are_persistent=are_persistent)
            if buffer is not None and buffer.layout == torch.strided and not buffer.is_meta
        }

    def _entries(
        self, *, are_persistent: bool
    ) -> Iterator[tuple[str, nn.Module, str, Tensor | None]]:
        """A module may replace a buffer at any time, so they are looked up afresh."""
        for path, module in self._modules:
            for name, buffer in module._buffers.items():
                if (name not in module._non_persistent_buffers_set) == are_persistent:
                    yield f"{path}.{name}", module, name, buffer


def _write_if_other(buffer: Tensor, value: Tensor) -> None:
    """A constant may be an expanded view, such as `position_ids`, which cannot be written to."""
    if not torch.equal(buffer, value):
        buffer.data.copy_(value)
