"""What `sync` and `average_gradients` need to know of a tensor that may be a DTensor."""

import sys
from typing import Any

from torch import Tensor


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


def layout_of(tensor: Tensor) -> str:
    """What workers must agree on. Memory formats may differ, since values go by index."""
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    return f"{text}, {sharding_of(tensor)}" if is_dtensor(tensor) else text
