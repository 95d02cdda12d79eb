"""Gradients travel dense and laid out as their parameters. This takes them there and back."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ringfold.torch.training.tensors import is_dtensor

_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def sparse_tables(modules: Iterable[torch.nn.Module]) -> set[int]:
    """The ids of the embeddings' weights whose gradients are sparse."""
    return {id(m.weight) for m in modules if isinstance(m, _TABLES) and m.sparse}


def dense_gradient(parameter: Any) -> Any:
    """Fused optimizers pair a parameter with its gradient by memory order, so zeros follow it."""
    if (gradient := parameter.grad) is not None:
        if is_dtensor(gradient) and gradient.placements != parameter.placements:
            # A replica that lacks it could not know that the others' are partial sums.
            return gradient.redistribute(placements=parameter.placements)
        if gradient.layout == torch.strided and 0 in gradient.stride():
            return torch.empty_like(parameter).copy_(gradient)  # It is expanded from fewer values.
        return (
            parameter.grad if parameter.grad.layout == torch.strided else parameter.grad.to_dense()
        )
    zeros = torch.zeros_like(parameter)
    return zeros if zeros.layout == torch.strided else zeros.to_dense()


def rows_used(table: Tensor) -> Tensor:
    """A row whose gradient is zero still counts, since SparseAdam decays its moments."""
    used = torch.zeros(len(table))
    if table.grad is not None and table.grad.is_sparse:
        used[table.grad._indices()[0].cpu()] = 1
    return used


def to_sparse(mean: Tensor, axes: int, used: Tensor | None, layout: torch.layout) -> Tensor:
    if layout not in (torch.strided, torch.sparse_coo):
        return mean.to_sparse(layout=layout)
    if used is None or axes != 1:
        return mean.to_sparse(axes)
    rows = (used.to(mean.device).bool() | mean.flatten(1).any(1)).nonzero().T
    return torch.sparse_coo_tensor(
        rows, mean[rows[0]], mean.shape, is_coalesced=True, check_invariants=False
    )
