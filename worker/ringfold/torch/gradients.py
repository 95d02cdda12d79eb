"""`average_gradients`, which an elastic job uses instead of DDP."""

from typing import Any

import torch
from torch import Tensor

from ringfold.api.group import Group
from ringfold.torch.tensors import is_dtensor, layout_of, local

_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)


def average_gradients(group: Group, model: torch.nn.Module, *, compress: str | None = None) -> None:
    """Replaces each parameter's gradient by its mean over the group, in place and in one call.

    A gradient that this worker lacks counts as zeros, and stays None only if all lack it. One that
    is sparse wherever it exists stays sparse. After an error the gradients are as they were.
    """
    # A shard's key says which it is, so that it can only meet its counterpart.
    parameters = {
        f"{name}: {layout_of(p)}" if is_dtensor(p) else name: p
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    tables = {id(m.weight) for m in model.modules() if isinstance(m, _TABLES) and m.sparse}
    dense = {name: _dense_gradient(p) for name, p in parameters.items()}
    rows = {name: _rows_used(p) for name, p in parameters.items() if id(p) in tables}
    gradients = [p.grad for p in parameters.values()]
    sparse_axes = [
        0 if g is None or g.layout == torch.strided else g.sparse_dim() for g in gradients
    ]
    # Their means tell every worker whether a gradient is dense somewhere, whether it is sparse
    # somewhere, and then along how many axes.
    census = [
        torch.tensor([float(g is not None and g.layout == torch.strided) for g in gradients]),
        torch.tensor([float(axes > 0) for axes in sparse_axes]),
        torch.tensor([float(axes) for axes in sparse_axes]),
    ]
    x = {name: local(gradient) for name, gradient in dense.items()}, rows, census
    group.all_reduce(x, "mean", compress=compress, out=x)

    shares = zip(*map(Tensor.tolist, census), strict=True)
    for (name, p), (dense_share, sparse_share, axes) in zip(
        parameters.items(), shares, strict=True
    ):
        if dense_share:
            p.grad = dense[name]
        elif sparse_share:
            p.grad = _sparse(dense[name], round(axes / sparse_share), rows.get(name), p.layout)


def _dense_gradient(parameter: Any) -> Any:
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


def _rows_used(table: Tensor) -> Tensor:
    """A row whose gradient is zero still counts, since SparseAdam decays its moments."""
    used = torch.zeros(len(table))
    if table.grad is not None and table.grad.is_sparse:
        used[table.grad._indices()[0].cpu()] = 1
    return used


def _sparse(mean: Tensor, axes: int, used: Tensor | None, layout: torch.layout) -> Tensor:
    if layout not in (torch.strided, torch.sparse_coo):
        return mean.to_sparse(layout=layout)
    if used is None or axes != 1:
        return mean.to_sparse(axes)
    rows = (used.to(mean.device).bool() | mean.flatten(1).any(1)).nonzero().T
    return torch.sparse_coo_tensor(
        rows, mean[rows[0]], mean.shape, is_coalesced=True, check_invariants=False
    )
