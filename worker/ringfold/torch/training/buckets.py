"""Parameters whose gradients travel in one call, and what the workers tell each other of them."""

from collections.abc import Iterable
from dataclasses import dataclass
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
_IS_NEW = 1
_IS_DENSE = 2
_IS_STALE = 4
_AXES_SHIFT = 3


@dataclass(eq=False)
class Slot:
    name: str
    parameter: Any
    is_table: bool
    arrivals: int = 0
    """How many gradients it has had in this backward pass. A reentrant one may bring several."""
    most_arrivals: int | None = None
    """In any pass so far. So no bucket waits for a parameter that is never used."""
    is_new: bool = False
    """Whether its gradient has grown since it was last averaged."""
    is_stale: bool = False
    """Whether it has grown since it was sent."""
    is_autograds: bool = False
    """Whether autograd made its `.grad`, so that nothing else views that memory."""

    @property
    def is_complete(self) -> bool:
        return self.arrivals >= (1 if self.most_arrivals is None else self.most_arrivals)

    @property
    def flags(self) -> int:
        gradient = self.parameter.grad
        is_dense = gradient is not None and gradient.layout == torch.strided
        axes = 0 if gradient is None or is_dense else gradient.sparse_dim()
        states = self.is_new * _IS_NEW | is_dense * _IS_DENSE | self.is_stale * _IS_STALE
        return states | axes << _AXES_SHIFT

    def take(self, mean: Tensor, flags: int, rows: Array | None, correction: float) -> None:
        """Makes `mean` the gradient, unless no worker had one."""
        parameter, own = self.parameter, self.parameter.grad
        if correction != 1 and flags & _IS_NEW:
            mean *= correction
        if not flags & _IS_DENSE:
            if axes := flags >> _AXES_SHIFT:
                used = None if rows is None else torch.from_numpy(rows)
                parameter.grad = to_sparse(mean, axes, used, parameter.layout)
        elif (own is None or self.is_autograds) and _is_laid_out_as(parameter, mean):
            parameter.grad = mean
        else:
            parameter.grad = dense_gradient(parameter)
            local(parameter.grad).copy_(mean)


class Bucket:
    def __init__(self, slots: list[Slot]) -> None:
        self.slots = slots
        # A shard's key says which it is, so that it can only meet its counterpart.
        self._keys = [
            f"{slot.name}: {layout_of(slot.parameter)}" if is_dtensor(slot.parameter) else slot.name
            for slot in slots
        ]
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
        pairs = zip(self._keys, self.slots, strict=True)
        return {key: local(dense_gradient(slot.parameter)) for key, slot in pairs}

    def census(self) -> tuple[Array, dict[str, Array]]:
        """The slots' flags, and the rows of each sparse table that were used."""
        tables = [slot for slot in self.slots if slot.is_table]
        rows = {slot.name: rows_used(slot.parameter).bool().numpy() for slot in tables}
        return np.array([slot.flags for slot in self.slots], np.uint8), rows

    def take(self, means: dict[str, Tensor], census: Any, correction: float) -> None:
        flags, rows = census
        for key, slot, its_flags in zip(self._keys, self.slots, flags.tolist(), strict=True):
            slot.take(means[key], its_flags, rows.get(slot.name), correction)
            slot.is_new = slot.is_autograds = False


def is_stale(census: Any) -> bool:
    """Whether some worker sent the bucket too soon."""
    return bool((census[0] & _IS_STALE).any())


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
