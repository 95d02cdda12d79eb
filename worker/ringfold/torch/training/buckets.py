"""Parameters whose gradients travel in one call, and what the workers tell each other of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringfold.torch.training.sparsity import dense_gradient, rows_used, to_sparse
from ringfold.torch.training.tensors import is_dtensor, layout_of, local
from ringfold.values.dtypes import Array

# Smaller buckets start sooner, and larger ones take fewer calls.
_BUCKET_BYTES = 16 << 20

# A slot's flags, which are joined over the workers. The higher bits count a sparse one's axes.
_IS_DENSE = 1
_IS_STALE = 2
_AXES_SHIFT = 2

Census = tuple[Array, dict[str, Array]]
"""The slots' flags, and the rows of each sparse table that were used."""


@dataclass(eq=False)
class Slot:
    name: str
    parameter: Any
    is_table: bool
    keeps_memory: bool = False
    """Whether the script made its `.grad`, so that something else may view that memory."""
    arrivals: int = 0
    """How many gradients it has had from this micro-batch. Each backward pass may bring several."""
    most_arrivals: int | None = None
    """From any micro-batch so far. So no bucket waits for a parameter that is never used."""
    is_new: bool = False
    """Whether its gradient has grown since it was last averaged."""
    is_stale: bool = False
    """Whether it has grown since it was sent."""
    carried: Tensor | None = None
    """What `.grad` held when the sums began. All workers have it, and no factor may touch it."""
    has_carried: bool = False
    is_spent: bool = False
    """Whether an optimizer has used its gradient since that was averaged."""
    key: str = field(init=False)

    def __post_init__(self) -> None:
        # A shard's key says which it is, so that it can only meet its counterpart.
        is_shard = is_dtensor(self.parameter)
        self.key = f"{self.name}: {layout_of(self.parameter)}" if is_shard else self.name

    @property
    def is_complete(self) -> bool:
        return self.arrivals >= (1 if self.most_arrivals is None else self.most_arrivals)

    @property
    def flags(self) -> int:
        gradient = self.parameter.grad
        is_dense = gradient is not None and gradient.layout == torch.strided
        axes = 0 if gradient is None or is_dense else gradient.sparse_dim()
        return is_dense * _IS_DENSE | self.is_stale * _IS_STALE | axes << _AXES_SHIFT

    def set_aside(self) -> None:
        """Leaves in `.grad` only zeros or nothing, so that the sums there can be scaled alone."""
        gradient = self.parameter.grad
        self.keeps_memory = gradient is not None
        if gradient is not None and (gradient.layout != torch.strided or local(gradient).any()):
            self.carried, self.parameter.grad = gradient, None
            self.keeps_memory, self.has_carried = False, True

    def take(self, mean: Tensor, flags: int, rows: Array | None, scale: float) -> None:
        """Makes `mean` the gradient, unless no worker had one."""
        parameter = self.parameter
        if scale != 1 and flags & ~_IS_STALE:
            mean *= scale
        if not flags & _IS_DENSE:
            if axes := flags >> _AXES_SHIFT:
                used = None if rows is None else torch.from_numpy(rows)
                parameter.grad = to_sparse(mean, axes, used, parameter.layout)
        elif (parameter.grad is None or not self.keeps_memory) and _is_laid_out_as(parameter, mean):
            parameter.grad = mean
        else:
            parameter.grad = dense_gradient(parameter)
            local(parameter.grad).copy_(mean)
        self.is_spent &= not flags
        self.put_back()

    def put_back(self) -> None:
        carried, gradient = self.carried, self.parameter.grad
        if carried is not None and gradient is not None:
            is_dense = carried.layout == torch.strided
            carried = carried.add_(gradient) if is_dense else gradient + carried
        if carried is not None:
            self.parameter.grad = carried
        self.carried, self.is_new = None, False


class Bucket:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        self._complete = 0

    def open(self) -> None:
        self._complete = 0

    def is_complete(self) -> bool:
        while self._complete < len(self.slots) and self.slots[self._complete].is_complete:
            self._complete += 1
        return self._complete == len(self.slots)

    def gradients(self) -> dict[str, Tensor]:
        for slot in self.slots:
            slot.is_stale = False
        return {slot.key: local(dense_gradient(slot.parameter)) for slot in self.slots}


def census_of(slots: Sequence[Slot]) -> Census:
    rows = {slot.name: rows_used(slot.parameter).bool().numpy() for slot in slots if slot.is_table}
    return np.array([slot.flags for slot in slots], np.uint8), rows


def is_stale(census: Census) -> bool:
    """Whether some worker sent a bucket too soon."""
    return bool((census[0] & _IS_STALE).any())


def take_means(
    slots: Sequence[Slot], means: Mapping[str, Tensor], census: Census, scale: float
) -> None:
    flags, rows = census
    with torch.no_grad():
        for slot, its_flags in zip(slots, flags.tolist(), strict=True):
            slot.take(means[slot.key], its_flags, rows.get(slot.name), scale)


def into_buckets(slots: Iterable[Slot]) -> list[Bucket]:
    """Shards go by their whole size, so that a replica's workers make the same calls."""
    filled: list[list[Slot]] = []
    room = 0
    for slot in slots:
        if room <= 0:
            filled.append([])
            room = _BUCKET_BYTES
        filled[-1].append(slot)
        room -= slot.parameter.numel() * slot.parameter.element_size()
    return list(map(Bucket, filled))


def _is_laid_out_as(parameter: Tensor, mean: Tensor) -> bool:
    is_plain = not is_dtensor(parameter) and parameter.layout == torch.strided
    return is_plain and parameter.stride() == mean.stride()
