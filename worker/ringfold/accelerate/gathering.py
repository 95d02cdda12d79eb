"""Joins what the workers have passed to `gather`, as Accelerate does for its processes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map


def joined(values: Sequence[Any], own: Any) -> Any:
    """Tensors are joined by rows, wherever they are nested. Anything else makes one list."""
    if not _holds_only_tensors(own):
        return [item for each in values for item in (each if isinstance(each, list) else [each])]

    def rows(*tensors: torch.Tensor) -> torch.Tensor:
        if len({each.shape[1:] for each in tensors}) > 1:
            shapes = [list(each.shape) for each in tensors]
            raise ValueError(f"cannot gather the shapes {shapes}: call pad_across_processes first")
        return torch.cat([torch.atleast_1d(each) for each in tensors])

    return tree_map(rows, *values) if values else tree_map(lambda each: rows(each)[:0], own)


def reduced(values: Sequence[Any], reduction: str, scale: float) -> Any:
    factor = scale / len(values) if reduction == "mean" else scale
    return tree_map(lambda *each: sum(each) if factor == 1 else sum(each) * factor, *values)


def first_rows(value: Any, count: int) -> Any:
    """Scripts repeat a loss for each sample of a full batch, even if the batch is short."""
    if not _holds_only_tensors(value):
        return value[:count] if isinstance(value, list) else value
    return tree_map(lambda each: each[:count] if each.ndim else each, value)


def lengths(value: Any, axis: int) -> list[int]:
    return [each.shape[axis] if each.ndim > axis else 0 for each in tree_leaves(value)]


def padded(value: Any, axis: int, wanted: Sequence[int], filler: int, *, at_start: bool) -> Any:
    def pad(tensor: torch.Tensor) -> torch.Tensor:
        if (length := next(remaining)) == 0 or tensor.shape[axis] == length:
            return tensor
        shape = list(tensor.shape)
        shape[axis] = length - shape[axis]
        parts = [tensor, tensor.new_full(shape, filler)]
        return torch.cat(parts[::-1] if at_start else parts, axis)

    remaining = iter(wanted)
    return tree_map(pad, value)


def are_alike(values: Sequence[Any]) -> bool:
    """Up to the last bits in which devices differ."""

    def is_close(one: Any, other: Any) -> bool:
        if not torch.is_tensor(one):
            return bool(one == other)
        return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, equal_nan=True)

    first, *others = map(tree_leaves, values)
    return all(len(first) == len(each) and all(map(is_close, first, each)) for each in others)


def _holds_only_tensors(value: Any) -> bool:
    return bool(leaves := tree_leaves(value)) and all(map(torch.is_tensor, leaves))
