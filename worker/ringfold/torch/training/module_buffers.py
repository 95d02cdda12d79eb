"""Keeps modules' buffers, such as BatchNorm's statistics, the same on all workers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ringfold.elastic.exchange import Exchange, Pending
from ringfold.torch.training.tensors import local

Values = dict[str, Tensor]


class ModuleBuffers:
    """Rank 0's count, as under DDP. Those that a state dict leaves out are each worker's own."""

    exchange: Exchange

    def __init__(self, modules: Sequence[tuple[str, torch.nn.Module]]) -> None:
        self._modules = modules
        self._agreed: Values = {}
        self._held: Values | None = None
        self.note_agreement()

    def __bool__(self) -> bool:
        return bool(self._agreed or self._current())

    def note_agreement(self) -> None:
        self._agreed = self.copies()

    def has_drifted(self) -> bool:
        """Such as through a forward pass that came after the backward pass."""
        agreed, current = self._agreed, self._current()
        return agreed.keys() != current.keys() or not all(
            torch.equal(buffer, agreed[name].to(buffer.device)) for name, buffer in current.items()
        )

    def start_broadcast(self) -> Pending:
        return self.exchange.start_broadcast(self._current(), "buffers")

    def take(self, agreed: Values) -> None:
        self.write(agreed)
        self._agreed = agreed
        self._held = self._held and agreed

    def hold(self) -> None:
        """Stand-in samples are about to run, and must leave no trace."""
        self._held = self.copies()

    def restore(self) -> None:
        self.write(self._held or {})

    def release(self) -> None:
        self.restore()
        self._held = None

    def copies(self) -> Values:
        return {name: buffer.clone() for name, buffer in self._current().items()}

    def write(self, values: Values) -> None:
        for name, buffer in self._current().items() if values else ():
            if name in values and values[name].shape == buffer.shape:
                buffer.data.copy_(values[name])  # A graph that was retained stays usable.

    def _current(self) -> Values:
        """A module may replace a buffer at any time, so they are looked up afresh."""
        return {
            f"{path}.{name}": local(buffer)
            for path, module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None
            and buffer.layout == torch.strided
            and name not in module._non_persistent_buffers_set
        }
