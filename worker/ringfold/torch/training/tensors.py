"""What joins, checkpoints and the averaging need to know of a tensor that may be a DTensor."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ringfold.values.parts import Part, Ranges


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """The memory that this worker holds of it."""
    own: Tensor = tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()
    return own


def sharding_of(tensor: Any) -> str:
    """Equal for the shards of two replicas only if they hold the same elements."""
    mesh = tensor.device_mesh
    axes = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    return ", ".join(
        f"{placement!r}" if placement.is_replicate() else f"{placement!r} at {index} of {size}"
        for placement, index, size in axes
    )


def part_of(tensor: Any, shape: Sequence[int] | None = None) -> Part | None:
    """What this worker holds of a DTensor, or of one of `shape` that is sharded as it is."""
    if any(placement.is_partial() for placement in tensor.placements):
        return None
    mesh, shape = tensor.device_mesh, tensor.shape if shape is None else shape
    cuts = list(zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False))
    along = [tuple(c for c in cuts if getattr(c[0], "dim", None) == i) for i in range(len(shape))]
    return Part.of(shape, map(_ranges_held, shape, along))


@functools.cache
def _ranges_held(extent: int, cuts: tuple[tuple[Any, int, int], ...]) -> Ranges:
    """It has torch cut a row of indices, since FSDP over tensor parallelism cuts in strides."""
    held = torch.arange(extent, device="cpu")
    for placement, count, index in cuts:
        row = held.reshape([1] * placement.dim + [-1])
        held = placement._split_tensor(row, count, with_padding=False)[0][index].reshape(-1)
    runs = np.split(held.numpy(), np.flatnonzero(np.diff(held.numpy()) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs if len(run))


def whole_layout_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def layout_of(tensor: Tensor) -> str:
    """What workers must agree on. Memory formats may differ, since values go by index."""
    text = whole_layout_of(tensor)
    return f"{text}, {sharding_of(tensor)}" if is_dtensor(tensor) else text
